// A convolution's U, or its transpose, in the form that its products read fastest.
#pragma once

#include <optional>

#include "cpu/conv_plan.h"

namespace minidnn::cpu {

class Filter {
 public:
  // The plan outlives it.
  Filter(const ConvPlan& plan, bool transposed, Context& context);

  int64_t plane_floats() const { return plane_floats_; }
  int64_t floats() const { return plane_floats_ * l_.planes; }

  // Makes it at `u`, on all threads.
  void lower(const Tensor& w, float* u) const;

  Right plane(const float* u, int index) const {
    return {u + index * plane_floats_, 0, int16_ ? Right::kQuantized : Right::kPacked};
  }

 private:
  void pack(const float* w, Range rows, Range panel, float* u, Worker& worker) const;
  void quantize(const float* w, int64_t stretch, Range panel, float* u, Worker& worker) const;

  const Lowering& l_;
  Context& context_;
  const bool int16_, transposed_;
  const int64_t rows_, columns_, plane_floats_;
};

// The U of steady weights, which is made again only when they have changed.
class KeptFilter {
 public:
  // Programs that lower the same weights in the same way share one.
  static std::shared_ptr<KeptFilter> of(const Tensor& w, const ConvPlan& plan, const Filter& filter, Context& context);

  const float* current(const Tensor& w, const Filter& filter);

 private:
  std::mutex mutex_;  // Threads that predict apart get here together.
  Pages pages_;
  std::optional<uint64_t> version_;
};

}  // namespace minidnn::cpu
