// What attention's kernels are made of: tiles of tokens in shared memory, and a warp's two products with them.
//
// A block owns 64 tokens of one head, 16 for each warp, and streams all that head's tokens past them. Sums lie in
// registers as mma.sync leaves them, in both precisions: of each 16x8 piece, lane l has rows l / 4 and l / 4 + 8,
// columns 2 * (l % 4) and the next. So the scores can be the next product's operand without leaving the registers.
#pragma once

#include "cuda/packed.h"

namespace minidnn::cuda::attention {

constexpr int kThreads = 128, kOwned = 64;
constexpr int kBand = 64;  // The channels in a tile. A smaller head is filled up with zeros, and a larger has several.

template <int kColumns>
using Sums = float[kColumns / 8][4];

MINIDNN_DEVICE int lane() { return threadIdx.x % 32; }
MINIDNN_DEVICE int warp_top() { return threadIdx.x / 32 * 16; }
// Where element e of piece j of a thread's sums lies in its block's.
MINIDNN_DEVICE int row_of(int e) { return warp_top() + lane() / 4 + e / 2 * 8; }
MINIDNN_DEVICE int column_of(int j, int e) { return 8 * j + lane() % 4 * 2 + e % 2; }

// Calls use(j, e) for each element of a thread's sums.
template <int kColumns, class Use>
MINIDNN_DEVICE void for_each_sum(Use use) {
  MINIDNN_UNROLL
  for (int j = 0; j < kColumns / 8; ++j) {
    MINIDNN_UNROLL
    for (int e = 0; e < 4; ++e) use(j, e);
  }
}

// One head's queries, keys or values in global memory, or their like: a row for each token.
template <class T>
struct Matrix {
  T* tensor;
  unsigned start;
  int pitch, rows, columns;

  MINIDNN_DEVICE unsigned offset(int row, int column) const { return start + unsigned(row) * pitch + column; }
  MINIDNN_DEVICE T* at(int row, int column) const { return tensor + offset(row, column); }

  // The part from a row and a band on.
  MINIDNN_DEVICE Matrix from(int row, int band) const {
    return {tensor, offset(row, band * kBand), pitch, rows - row, columns - band * kBand};
  }
  // Heads lie side by side, so if one's size is not whole groups then their starts are not aligned either.
  MINIDNN_DEVICE bool is_aligned() const { return columns % kGroup == 0; }
};

// Rows of 16-byte chunks, which are permuted so that the same chunk of 8 neighbouring rows covers all banks.
template <class T, int kRows>
struct Tile {
  static constexpr int kPerChunk = 16 / sizeof(T), kChunks = kBand / kPerChunk, kRowBytes = 16 * kChunks;
  static constexpr int kBytes = kRows * kRowBytes, kRowStep = kThreads / kChunks;
  static_assert(kRowStep % 8 == 0);

  char* data;

  // A constant `skip` of rows, which must be a multiple of 8, folds into the instruction's offset.
  MINIDNN_DEVICE char* chunk(unsigned row, unsigned chunk, int skip = 0) const {
    return data + (row * kRowBytes + (chunk ^ row % 8) * 16) + skip * kRowBytes;
  }
  MINIDNN_DEVICE T* element(unsigned row, unsigned column) const {
    return reinterpret_cast<T*>(chunk(row, column / kPerChunk)) + column % kPerChunk;
  }

  // Starts to copy the matrix's corner. What lies outside the matrix becomes zero.
  MINIDNN_DEVICE void fill(const Matrix<const T>& from) const {
    if (from.is_aligned()) {
      const int row = threadIdx.x / kChunks, column = threadIdx.x % kChunks * kPerChunk;
      MINIDNN_UNROLL
      for (int skip = 0; skip < kRows; skip += kRowStep) {
        const bool real = row + skip < from.rows && column < from.columns;
        const T* source = from.tensor + (real ? from.offset(row + skip, column) : 0);
        ptx::copy_async<false>(chunk(row, threadIdx.x % kChunks, skip), source, real);
      }
    } else {
      const int column = threadIdx.x % kBand;
      MINIDNN_ROLLED
      for (int row = threadIdx.x / kBand; row < kRows; row += kThreads / kBand) {
        *element(row, column) = row < from.rows && column < from.columns ? *from.at(row, column) : T{};
      }
    }
  }

  // Takes a warp's sums, with each of the thread's two rows multiplied by its own factor.
  MINIDNN_DEVICE void put(const Sums<kBand>& sums, float upper, float lower) const {
    for_each_sum<kBand>([&](int j, int e) {
      if (e % 2) return;
      const float factor = e ? lower : upper, left = sums[j][e] * factor, right = sums[j][e + 1] * factor;
      T* const to = element(row_of(e), column_of(j, e));
      if constexpr (std::is_same_v<T, Bf16>) {
        *reinterpret_cast<uint32_t*>(to) = ptx::pack_bf16(left, right);
      } else {
        *reinterpret_cast<float2*>(to) = {left, right};
      }
    });
  }

  // Copies to the matrix's corner as much as fits.
  MINIDNN_DEVICE void drain(const Matrix<T>& to) const {
    const int per_thread = to.is_aligned() ? kPerChunk : 1, rows = min(kRows, to.rows);
    MINIDNN_ROLLED
    for (unsigned at = threadIdx.x * per_thread; at < unsigned(rows * kBand); at += kThreads * per_thread) {
      const int row = at / kBand, column = at % kBand;
      if (column >= to.columns) break;
      T* const target = to.at(row, column);
      if (to.is_aligned()) {
        *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(element(row, column));
      } else {
        *target = *element(row, column);
      }
    }
  }
};

// sums += the warp's rows of `own` times the transpose of `passing`.
template <int kRows>
MINIDNN_DEVICE void add_dots(Sums<kRows>& sums, const Tile<Bf16, kOwned>& own, const Tile<Bf16, kRows>& passing) {
  const int matrix = lane() / 8, row = lane() % 8;
  MINIDNN_UNROLL
  for (int k = 0; k < kBand / 8; k += 2) {
    uint32_t a[4];
    ptx::load_matrices<false>(a, own.chunk(warp_top() + matrix % 2 * 8 + row, k + matrix / 2));
    MINIDNN_UNROLL
    for (int j = 0; j < kRows / 8; j += 2) {
      uint32_t b[4];
      ptx::load_matrices<false>(b, passing.chunk(matrix / 2 * 8 + row, k + matrix % 2, 8 * j));
      ptx::mma(sums[j], a, b[0], b[1]);
      ptx::mma(sums[j + 1], a, b[2], b[3]);
    }
  }
}

template <int kRows>
MINIDNN_DEVICE void add_dots(Sums<kRows>& sums, const Tile<float, kOwned>& own, const Tile<float, kRows>& passing) {
  MINIDNN_ROLLED
  for (int k = 0; k < kBand / 4; ++k) {
    for_each_sum<kRows>([&](int j, int e) {
      const float4 a = *reinterpret_cast<const float4*>(own.chunk(row_of(0), k, e / 2 * 8));
      const float4 b = *reinterpret_cast<const float4*>(passing.chunk(column_of(0, e), k, 8 * j));
      sums[j][e] = sums[j][e] + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    });
  }
}

// sums += weights times `passing`. In bf16 the weights are rounded first.
template <int kRows>
MINIDNN_DEVICE void add_weighted(Sums<kBand>& sums, const Sums<kRows>& weights, const Tile<Bf16, kRows>& passing) {
  const int matrix = lane() / 8, row = lane() % 8;
  MINIDNN_UNROLL
  for (int k = 0; k < kRows / 8; k += 2) {
    const float (&left)[4] = weights[k], (&right)[4] = weights[k + 1];
    const uint32_t a[4] = {ptx::pack_bf16(left[0], left[1]), ptx::pack_bf16(left[2], left[3]),
                           ptx::pack_bf16(right[0], right[1]), ptx::pack_bf16(right[2], right[3])};
    MINIDNN_UNROLL
    for (int j = 0; j < kBand / 8; j += 2) {
      uint32_t b[4];
      ptx::load_matrices<true>(b, passing.chunk(matrix % 2 * 8 + row, j + matrix / 2, 8 * k));
      ptx::mma(sums[j], a, b[0], b[1]);
      ptx::mma(sums[j + 1], a, b[2], b[3]);
    }
  }
}

// The four lanes that share a row take each other's weights in turn.
template <int kRows>
MINIDNN_DEVICE void add_weighted(Sums<kBand>& sums, const Sums<kRows>& weights, const Tile<float, kRows>& passing) {
  MINIDNN_ROLLED
  for (int other = 0; other < 4; ++other) {
    for_each_sum<kRows>([&](int k, int e) {
      if (e >= 2) return;
      const float upper = ptx::shuffle_xor(weights[k][e], other), lower = ptx::shuffle_xor(weights[k][e + 2], other);
      const int row = column_of(0, e) ^ 2 * other;
      MINIDNN_UNROLL
      for (int j = 0; j < kBand / 8; ++j) {
        const float2 b = *reinterpret_cast<const float2*>(passing.element(row, column_of(j, 0)) + 8 * k * kBand);
        sums[j][0] += upper * b.x;
        sums[j][1] += upper * b.y;
        sums[j][2] += lower * b.x;
        sums[j][3] += lower * b.y;
      }
    });
  }
}

// Streams two matrices through shared memory, kRows tokens at a time, past kOwn tiles of the block's own tokens.
template <class T, int kOwn, int kRows>
class Pipeline {
 public:
  using Own = Tile<T, kOwned>;
  using Passing = Tile<T, kRows>;
  static constexpr int kSharedBytes = kOwn * Own::kBytes + 4 * Passing::kBytes;
  static_assert(kSharedBytes <= 64 << 10, "all that a block can have on sm_75");

  Matrix<const T> owned[kOwn], streamed[2];
  int bands, band;  // The block computes one band of its results.

  MINIDNN_DEVICE static Own own(int i) { return {ptx::shared_memory() + i * Own::kBytes}; }
  MINIDNN_DEVICE static Passing passing(unsigned top, int i) {
    return {own(kOwn).data + (top / kRows % 2 * 2 + i) * Passing::kBytes};
  }

  // Calls use() with the tokens from `top` on in the tiles, once for each band. The block's own band comes last, and
  // stays. With one band, the next tokens are copied meanwhile. The whole block must call it.
  template <class Use>
  MINIDNN_DEVICE void for_each_band(int top, Use use) const {
    MINIDNN_ROLLED
    for (int i = 1; i <= bands; ++i) {
      if (top == 0 || bands > 1) {
        const int next = band + i < bands ? band + i : band + i - bands;
        __syncthreads();  // Slower warps are still reading the last band.
        MINIDNN_UNROLL
        for (int j = 0; j < kOwn; ++j) own(j).fill(owned[j].from(0, next));
        fetch(top, next);
      }
      ptx::wait_copies<0>();
      __syncthreads();  // Other warps' copies must have landed, and their reads of the tokens before these ended.
      if (bands == 1 && top + kRows < streamed[0].rows) fetch(top + kRows, 0);
      use();
    }
  }

 private:
  MINIDNN_DEVICE void fetch(int top, int next_band) const {
    passing(top, 0).fill(streamed[0].from(top, next_band));
    passing(top, 1).fill(streamed[1].from(top, next_band));
    ptx::commit_copies();
  }
};

}  // namespace minidnn::cuda::attention
