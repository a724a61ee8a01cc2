// Batch normalisation, forward or backward, in two passes over the pixels: one for two sums a channel, and one to
// apply them. Each would only wait on memory, so a neighbouring op may do it instead, while the pixels are in cache.
#pragma once

#include "cpu/kernel.h"

namespace minidnn::cpu {

class BatchNorm {
 public:
  // The op and the context outlive it.
  static std::shared_ptr<BatchNorm> of(const BatchNormForward& op, Context& context);
  static std::shared_ptr<BatchNorm> of(const BatchNormBackward& op, Context& context);
  virtual ~BatchNorm() = default;

  // The op before promises to give every pixel to add_to_sums, in one of this many tasks.
  void leave_sums(int64_t tasks);
  void clear_sums(int64_t task) const;
  virtual void add_to_sums(Range pixels, int64_t task) const = 0;

  // The op after promises to give every pixel to apply.
  void leave_applying() { applies_ = false; }
  virtual void apply(Range pixels) const = 0;

  // Does what has not been left to others.
  void run();
  std::string name() const;

  // What each pass touches beside the tensor that it shares with its neighbour.
  Tensors summed, applied;

 protected:
  BatchNorm(const Tensor& x, Context& context);

  // Two rows of totals.
  double* sums_of(int64_t task) const { return context_.norm_sums.data<double>() + task * 2 * channels_; }
  // From the totals over all pixels to the op's per-channel results, and to what `apply` needs.
  virtual void conclude(const double* totals) = 0;

  const int64_t pixels_, channels_;

 private:
  Context& context_;
  int64_t tasks_;
  bool sums_ = true, applies_ = true;
};

}  // namespace minidnn::cpu
