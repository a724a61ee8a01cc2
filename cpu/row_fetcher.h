// Prefetching for kernels that walk a row of pixels out of memory's order, which the processor does not foresee.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernel.h"

namespace minidnn::cpu {

// While a kernel works on one row in some steps, fetches each tensor's share of a later row, in order and evenly.
class RowFetcher {
 public:
  // A tensor has one share for each of the kernel's `rows`.
  RowFetcher(int64_t row, int64_t rows, int64_t steps) : row_(row), rows_(rows), steps_(steps) {}

  // Asks for the share that follows this row's, after skipping `ahead` elements. Small tensors are in cache already,
  // and one that has two roles is fetched for its first.
  void add(const Tensor& tensor, int64_t ahead = 0) {
    if (!tensor || tensor.size() < kLeastElements || count_ == streams_.size()) return;
    const std::byte* data = tensor.data<std::byte>();
    if (std::any_of(&streams_[0], &streams_[count_], [&](const Stream& other) { return other.data == data; })) return;
    const int64_t begin = std::clamp<int64_t>((row_ + 1) * tensor.size() / rows_ + ahead, 0, tensor.size());
    streams_[count_++] = {data, data + begin * size_of(tensor.dtype), ceil_div(tensor.bytes(), rows_ * steps_)};
  }

  void add(std::initializer_list<const Tensor*> tensors) {
    for (const Tensor* tensor : tensors) add(*tensor);
  }

  MINIDNN_INLINE void step() {
    for (size_t i = 0; i < count_; ++i) {
      Stream& stream = streams_[i];
      const std::byte *at = stream.at, *end = at + stream.bytes;
      stream.at = end;
      for (; at < end; at += 2 * kLineBytes) {
        fetch_to_l2(at);
        fetch_to_l2(at + kLineBytes);
      }
    }
  }

 private:
  static constexpr int64_t kLeastElements = 2 << 20;

  struct Stream {
    const std::byte *data, *at;
    int64_t bytes;  // At each step.
  };
  int64_t row_, rows_, steps_;
  size_t count_ = 0;
  std::array<Stream, 10> streams_;
};

}  // namespace minidnn::cpu
