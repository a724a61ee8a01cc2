#include "cpu/microkernel.h"

#include "cpu/int16.h"

namespace minidnn::cpu {
namespace {

// Steps through the depth between two turns at prefetching: about 24 cycles of a full panel's work.
constexpr int kTurn = kPanelVectors == 4 ? 2 : 4;

struct Fp32Sums {
  using Sum = Vec;
  static constexpr bool kScaled = false;
  static constexpr int kProducts = 1;  // In each lane, at each step.

  MINIDNN_INLINE static Sum add_product(Sum sum, Vec a, Vec b) { return sum + a * b; }
};

struct Int16Sums {
  using Sum = IntVec;
  static constexpr bool kScaled = true;
  static constexpr int kProducts = 2;

  MINIDNN_INLINE static Sum add_product(Sum sum, Vec a, Vec b) { return dot_pairs(sum, IntVec(a), IntVec(b)); }
};

template <class Sums, Left::Layout kLayout, int kVectors, int kRows>
void microkernel(Strip& strip, int tiles, Lookahead& lookahead) {
  alignas(Vec) static constexpr float kZeros[kMaxPanelVectors * kLanes] = {};
  constexpr bool kTransposed = kLayout == Left::kTransposed, kIndexed = kLayout == Left::kIndexed;
  constexpr int kTurnProducts = kTurn * kRows * kVectors * kLanes * Sums::kProducts;
  const Strip& s = strip;
  const ptrdiff_t row_step = kTransposed ? 1 : s.a.stride, depth_step = kTransposed ? s.a.stride : 1;
  const ptrdiff_t b_stride = s.b_stride, c_stride = s.c_stride, addend_stride = s.addend_stride;
  const int turns = s.depth / kTurn, later_step = std::min<float>(lookahead.pace * kTurnProducts + 1, kLineBytes);
  const float* addend = s.addend ? s.addend : kZeros;
  float* c = s.c;
  for (int first = 0; first < tiles * kRows; first += kRows) {
    typename Sums::Sum sums[kRows][kVectors];
    const float* result = c;
    MINIDNN_UNROLL
    for (int i = 0; i < kRows; ++i, result += c_stride) {
      asm("" : "+r"(result));  // Keeps the compiler from spilling an address for each line.
      MINIDNN_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = typename Sums::Sum{};
        if (j * kLanes % kLineFloats == 0) __builtin_prefetch(result + j * kLanes, 1);
      }
    }

    const float *a = s.a.data + first * row_step, *b = s.b, *indexed_rows[kRows];
    const int32_t* index = s.a.depth;
    MINIDNN_UNROLL
    for (int i = 0; i < (kIndexed ? kRows : 0); ++i) indexed_rows[i] = s.a.data + s.a.rows[first + i];
    const auto step = [&]() __attribute__((always_inline)) {
      Vec right[kVectors];
      MINIDNN_UNROLL
      for (int j = 0; j < kVectors; ++j) right[j] = load(b + j * kLanes);
      MINIDNN_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const Vec left = splat(kIndexed ? indexed_rows[i][*index] : a[i * row_step]);
        MINIDNN_UNROLL
        for (int j = 0; j < kVectors; ++j) sums[i][j] = Sums::add_product(sums[i][j], left, right[j]);
      }
      a += depth_step;
      index += kIndexed;
      b += b_stride;
    };
    Wanted::Walk soon = lookahead.soon.take(turns, 2 * kLineBytes), later = lookahead.later.take(turns, later_step);
    for (int turn = turns; turn > 0; --turn, soon.at += soon.step, later.at += later.step) {
      MINIDNN_UNROLL
      for (int k = 0; k < kTurn; ++k) {
        if (k % (kTurn / 2) == 0) fetch_to_l2(soon.at + k / (kTurn / 2) * kLineBytes);
        step();
      }
      fetch_to_l2(later.at);
    }
#pragma GCC unroll 1
    for (int k = s.depth - turns * kTurn; k > 0; --k) step();

    Vec column_scales[kVectors];
    MINIDNN_UNROLL
    for (int j = 0; j < kVectors; ++j) column_scales[j] = Sums::kScaled ? load(s.b_scales + j * kLanes) : splat(1);
    MINIDNN_UNROLL
    for (int i = 0; i < kRows; ++i, c += c_stride, addend += addend_stride) {
      const float row_scale = Sums::kScaled ? s.a_scales[first + i] : 1;
      MINIDNN_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        // One scale after the other: their product could underflow where the result does not.
        const Vec sum = __builtin_convertvector(sums[i][j], Vec) * column_scales[j];
        store(c + j * kLanes, sum * row_scale + load(addend + j * kLanes));
      }
    }
  }
  strip.a = s.a.from(tiles * kRows, 0);
  if (s.a_scales) strip.a_scales += tiles * kRows;
  strip.addend = addend;
  strip.c = c;
}

// Counts down from the largest tile to the one asked for.
template <class Sums, Left::Layout kLayout, int kVectors = kMaxPanelVectors, int kRows = tile_rows(kVectors)>
Microkernel with_shape(int vectors, int rows) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return with_shape<Sums, kLayout, kVectors - 1>(vectors, rows);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return with_shape<Sums, kLayout, kVectors, kRows - 1>(vectors, rows);
  }
  return microkernel<Sums, kLayout, kVectors, kRows>;
}

}  // namespace

Microkernel microkernel_for(const Strip& strip, int rows) {
  const Left::Layout layout = strip.a.layout;
  if constexpr (kInt16Built) {
    if (strip.a_scales && layout == Left::kPlain) return with_shape<Int16Sums, Left::kPlain>(strip.vectors, rows);
    if (strip.a_scales) return with_shape<Int16Sums, Left::kTransposed>(strip.vectors, rows);
  }
  if (layout == Left::kPlain) return with_shape<Fp32Sums, Left::kPlain>(strip.vectors, rows);
  if (layout == Left::kTransposed) return with_shape<Fp32Sums, Left::kTransposed>(strip.vectors, rows);
  return with_shape<Fp32Sums, Left::kIndexed>(strip.vectors, rows);
}

}  // namespace minidnn::cpu
