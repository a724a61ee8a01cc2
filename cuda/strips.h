// Shares a table of pixels and channels among one wave of large blocks, for kernels that keep values for each channel.
// blockIdx.x picks a strip of about 64 channels, and the blocks of a strip take its rows by turns.
#pragma once

#include "cuda/view.h"

namespace minidnn::cuda {

class Strips {
 public:
  static constexpr int kThreads = 512;

  Strips(int channels, int rows, int most_slices, const Tuning& tuning)
      : width_(width_of(channels / kGroup)), depth_(kThreads / width_.value()), channels_(channels), rows_(rows) {
    slices_ = std::clamp(tuning.multiprocessors / count(), 1, std::min(most_slices, ceil_div(rows, depth_)));
  }

  int slices() const { return slices_; }
  Shape shape(size_t shared_bytes) const { return {dim3(count(), slices_), kThreads, shared_bytes}; }

  // A block is `width` columns of `depth` threads, and a few spare ones. A column has one group of channels.
  MINIDNN_INLINE const Divisor& width() const { return width_; }
  MINIDNN_INLINE int depth() const { return depth_; }
  MINIDNN_DEVICE int rank() const { return width_.divide(threadIdx.x).quotient; }
  MINIDNN_DEVICE int lane() const { return width_.divide(threadIdx.x).remainder; }
  MINIDNN_DEVICE int first_group() const { return blockIdx.x * width_.value(); }
  MINIDNN_DEVICE int groups() const { return min(width_.value(), channels_ / kGroup - first_group()); }
  MINIDNN_DEVICE int channel() const { return (first_group() + lane()) * kGroup; }
  MINIDNN_DEVICE bool has_column() const { return rank() < depth_ && lane() < groups(); }

  // A thread's rows go from the last to the first, which is where the kernel before has left data in L2, and where the
  // one after will want it. They are negative once they run out.
  MINIDNN_DEVICE int first_row() const { return has_column() ? rows_ - 1 - int(blockIdx.y) * depth_ - rank() : -1; }
  MINIDNN_DEVICE int row_step() const { return slices_ * depth_; }

  template <int N>
  MINIDNN_DEVICE Spots<N> spots(int row, int step) const {
    return several<N>([&](int i) { return row >= i * step ? (row - i * step) * channels_ + channel() : -1; });
  }

 private:
  // Whole lines of 128 bytes if the channels allow, and otherwise equal strips.
  static int width_of(int groups) { return ceil_div(groups, std::max(groups / 8, 1)); }
  int count() const { return ceil_div(channels_ / kGroup, width_.value()); }

  Divisor width_;
  int depth_, channels_, rows_, slices_;
};

}  // namespace minidnn::cuda
