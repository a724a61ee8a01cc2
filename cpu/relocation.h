// Moves a prediction's tensors out of the planner's arena, into memory that is laid out for the caches.
#pragma once

#include <optional>
#include <vector>

#include "minidnn/ops.h"

namespace minidnn::cpu {

class Relocation {
 public:
  // Empty unless the ops are a prediction (Gather::predicts) and each tensor that they write holds the whole batch.
  static std::optional<Relocation> of(const std::vector<Op>& ops);

  int samples() const { return samples_; }
  int64_t weight_bytes() const { return weight_bytes_; }
  // For one sample: what the ops write in all, and the memory that takes when it is reused.
  int64_t written_bytes() const;
  int64_t footprint() const { return place(1, false).back(); }

  // The ops for one thread and fewer samples, in as little memory as is simple.
  std::vector<Op> for_one_thread(int samples) const;

  // The ops for all threads, with the results where they were. Only tensors of one size share memory, so each thread
  // writes the same part of it every time, and need not take its lines from another's cache.
  std::vector<Op> for_all_threads() const;

 private:
  // What one op writes, and later ones read.
  struct Value {
    int64_t sample_bytes;
    size_t born, last_read;
  };
  static constexpr size_t kConstant = SIZE_MAX;

  // Each value's offset, and then their end.
  std::vector<int64_t> place(int samples, bool by_size) const;
  std::vector<Op> moved(int samples, bool by_size, bool results_too) const;

  std::vector<Op> ops_;
  std::vector<Value> values_;
  std::vector<size_t> uses_;  // The value of each of the ops' tensors in turn, or kConstant.
  int samples_ = 0;
  int64_t weight_bytes_ = 0;
};

}  // namespace minidnn::cpu
