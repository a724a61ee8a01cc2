// Prefetching for kernels that walk a row of pixels out of memory's order, which the processor does not foresee.
#pragma once

#include <array>

#include "cpu/kernel.h"

namespace minidnn::cpu {

// While a kernel works on one row in some steps, fetches each tensor's share of a later row, in order and evenly.
class RowFetcher {
 public:
  // A tensor has one share for each of the kernel's `rows`.
  RowFetcher(int64_t row, int64_t rows, int64_t steps) : row_(row), rows_(rows), steps_(steps) {}

  // Asks for the share that follows this row's, after skipping `ahead` floats. Small tensors are in cache already.
  void add(const Tensor& tensor, int64_t ahead = 0) {
    if (!tensor || tensor.size() < kLeastFloats || count_ == streams_.size()) return;
    const int64_t begin = (row_ + 1) * tensor.size() / rows_ + ahead;
    streams_[count_++] = {tensor.data() + std::clamp<int64_t>(begin, 0, tensor.size()),
                          ceil_div(tensor.size(), rows_ * steps_)};
  }

  void add(std::initializer_list<const Tensor*> tensors) {
    for (const Tensor* tensor : tensors) add(*tensor);
  }

  MINIDNN_INLINE void step() {
    for (size_t i = 0; i < count_; ++i) {
      Stream& stream = streams_[i];
      const float *at = stream.at, *end = at + stream.floats;
      stream.at = end;
      for (; at < end; at += 2 * kLineFloats) {
        fetch_to_l2(at);
        fetch_to_l2(at + kLineFloats);
      }
    }
  }

 private:
  static constexpr int64_t kLeastFloats = 2 << 20;

  struct Stream {
    const float* at;
    int64_t floats;  // At each step.
  };
  int64_t row_, rows_, steps_;
  size_t count_ = 0;
  std::array<Stream, 10> streams_;
};

}  // namespace minidnn::cpu
