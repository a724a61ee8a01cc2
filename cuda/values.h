// What all kernels work with: groups of 8 channels, quick division and block-wide reduction.
#pragma once

#include <algorithm>
#include <cmath>

#include "cuda/ptx.h"
#include "cuda/recorder.h"

#define MINIDNN_DEVICE __device__ __forceinline__
#define MINIDNN_UNROLL _Pragma("unroll")
#define MINIDNN_ROLLED _Pragma("unroll 1")

namespace minidnn::cuda {

constexpr int kGroup = 8;    // Channels that a thread handles at once: 16 bytes of bf16.
constexpr int kBlock = 256;  // Threads in a block of every kernel but the matrix product.

template <class T>
MINIDNN_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

MINIDNN_DEVICE int thread_index() { return int(blockIdx.x * kBlock + threadIdx.x); }

// One value for each channel of a group.
struct Group {
  float value[kGroup];

  MINIDNN_DEVICE float operator[](int j) const { return value[j]; }
  MINIDNN_DEVICE void merge(const Group& other) {
    MINIDNN_UNROLL
    for (int j = 0; j < kGroup; ++j) value[j] += other[j];
  }
};

// The group whose channel j is f(j).
template <class F>
MINIDNN_DEVICE Group each(F f) {
  Group result;
  MINIDNN_UNROLL
  for (int j = 0; j < kGroup; ++j) result.value[j] = f(j);
  return result;
}

// Half j of a run of words, the low half first.
MINIDNN_DEVICE uint32_t half_word(const uint32_t (&words)[4], int j) {
  return j % 2 ? words[j / 2] >> 16 : words[j / 2] & 0xffff;
}

MINIDNN_DEVICE Group load(const float* from) {
  const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

MINIDNN_DEVICE void store(float* to, const Group& v) {
  reinterpret_cast<float4*>(to)[0] = {v[0], v[1], v[2], v[3]};
  reinterpret_cast<float4*>(to)[1] = {v[4], v[5], v[6], v[7]};
}

// Divides numbers from 0 to 2^31 - 1 by a fixed one, with a multiplication (Granlund and Montgomery, 1994).
class Divisor {
 public:
  struct Result {
    int quotient, remainder;
  };

  MINIDNN_INLINE constexpr Divisor(int divisor) : divisor_(divisor) {
    while ((int64_t{1} << shift_) < divisor) ++shift_;
    multiplier_ = uint32_t((((uint64_t{1} << shift_) - divisor) << 32) / divisor + 1);
  }

  MINIDNN_INLINE int value() const { return divisor_; }
  MINIDNN_INLINE Result divide(int n) const {
    const int quotient = int((uint32_t(uint64_t{multiplier_} * uint32_t(n) >> 32) + n) >> shift_);
    return {quotient, n - quotient * divisor_};
  }

 private:
  int divisor_;
  uint32_t multiplier_ = 0, shift_ = 0;
};

struct Place {
  int image, y, x;
};

// Finds a pixel of a stack of images from its number.
struct Raster {
  Divisor h, w;

  MINIDNN_INLINE Place operator()(int pixel) const {
    const auto [line, x] = w.divide(pixel);
    const auto [image, y] = h.divide(line);
    return {image, y, x};
  }
};

// Gives each group of a tensor a thread, or each `at_once` groups.
class Groups {
 public:
  struct Share {
    bool real;  // False for the last block's spare threads.
    int at, pixel, channel;
  };

  explicit Groups(const Tensor& tensor) : count_(int(tensor.size() / kGroup)), per_pixel_(tensor.c / kGroup) {}

  Shape shape(int at_once = 1) const { return {dim3(ceil_div(count_, kBlock * at_once)), kBlock}; }
  MINIDNN_DEVICE int channels() const { return per_pixel_.value() * kGroup; }
  MINIDNN_DEVICE Share share(int i = 0, int at_once = 1) const {
    const int index = int((blockIdx.x * at_once + i) * kBlock + threadIdx.x);
    const auto [pixel, group] = per_pixel_.divide(index);
    return {index < count_, int(unsigned(index) * kGroup), pixel, group * kGroup};
  }

 private:
  int count_;
  Divisor per_pixel_;
};

// A table with a row a step, of which the clock's cursor picks one.
template <class T>
class StepTable {
 public:
  StepTable(const Tensor& table, const Tensor& clock)
      : data_(table.data<T>()), clock_(clock.data<uint32_t>()), rows_(table.n), columns_(table.c) {}

  MINIDNN_DEVICE T* row() const { return data_ + clock_[kCursor] % rows_ * columns_; }

 private:
  T* data_;
  const uint32_t* clock_;
  uint32_t rows_, columns_;
};

// Finds the sample of a data set that each row of the batch stands for.
class Samples {
 public:
  Samples(const Batch& batch, const Tensor& data) : order_(batch.order, batch.clock), count_(data.n) {}

  MINIDNN_DEVICE int64_t operator[](int row) const { return order_.row()[row] % count_; }

 private:
  StepTable<uint32_t> order_;
  uint32_t count_;
};

// A block's threads as `width` independent columns, each shared by kBlock / width threads. Both are powers of two.
class Columns {
 public:
  // With at least `depth` threads to a column, if a block has that many.
  static Columns with_depth(int depth) {
    Columns columns;
    while (columns.shift_ > 0 && columns.depth() < depth) --columns.shift_;
    return columns;
  }

  MINIDNN_INLINE int width() const { return 1 << shift_; }
  MINIDNN_INLINE int depth() const { return kBlock >> shift_; }
  // The thread's column in the whole grid, and its place in that column.
  MINIDNN_DEVICE int column() const { return int((blockIdx.x << shift_) + (threadIdx.x & (width() - 1))); }
  MINIDNN_DEVICE int rank() const { return int(threadIdx.x >> shift_); }

 private:
  int shift_ = 8;
  static_assert(kBlock == 1 << 8);
};

// Merges the states of all threads whose numbers are equal modulo `width`, in a fixed order, and gives each of
// them the result. The whole block must call it, and have a state of shared memory for each of its kThreads.
template <int kThreads = kBlock, class State>
MINIDNN_DEVICE State reduce(State state, int width = 1) {
  State* states = reinterpret_cast<State*>(ptx::shared_memory());
  const int thread = threadIdx.x;
  if (width == kThreads) return state;
  __syncthreads();  // What shared memory held before may still be being read.
  states[thread] = state;
  MINIDNN_ROLLED
  for (int half = kThreads / 2; half >= width; half /= 2) {
    __syncthreads();  // The upper half's states must be written before the lower half reads them.
    if (thread < half) {
      state.merge(states[thread + half]);
      states[thread] = state;
    }
  }
  __syncthreads();  // The last merge must be written before its column reads it.
  return states[thread & (width - 1)];
}

}  // namespace minidnn::cuda
