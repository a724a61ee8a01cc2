#include "cpu/quantize.h"

#include "cpu/int16.h"

namespace minidnn::cpu {
namespace {

constexpr float kNorm = 32767 - 9;  // Rounding lengthens a row by up to sqrt(kScaledDepth) / 2.

// Squares outside this range may have underflowed or overflowed, so their values are measured again, times a boost.
constexpr float kLeastSquares = 1e-30f, kMostSquares = 1e36f;

MINIDNN_INLINE bool are_trusted(Vec squares) { return all((squares > kLeastSquares) & (squares < kMostSquares)); }

MINIDNN_INLINE Vec boost_for(Vec squares) {
  return squares <= kLeastSquares ? splat(0x1p80f) : squares < kMostSquares ? splat(1) : splat(0x1p-80f);
}

// What one unit of the integers stands for.
MINIDNN_INLINE Vec scale_for(Vec squares, Vec boost) {
  const Vec nan_unless_finite = squares - squares;
  return math::at_least(sqrt(squares) * (1 / kNorm) / boost, splat(1e-37f)) + nan_unless_finite;
}

// Lane i of the result is the sum of rows[i], taken in the same order for every i.
template <int kBlock = kLanes / 2>
MINIDNN_INLINE Vec sum_each(Vec (&rows)[kLanes]) {
  MINIDNN_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    const Vec a = rows[i], b = rows[i + kBlock];
    rows[i] = shuffle<ExchangeBlocks<kBlock, false>>(a, b, std::make_index_sequence<kLanes>()) +
              shuffle<ExchangeBlocks<kBlock, true>>(a, b, std::make_index_sequence<kLanes>());
  }
  if constexpr (kBlock > 1) return sum_each<kBlock / 2>(rows);
  return rows[0];
}

// For up to kLanes rows; the last one stands in for any that are missing.
template <bool kBoosted>
MINIDNN_INLINE Vec row_squares(const float* from, ptrdiff_t stride, int rows, int depth, Vec boost) {
  Vec squares[kLanes] = {};
  const auto add_vectors = [&](int k, auto only_inside) __attribute__((always_inline)) {
    const float* row = from + k;
    MINIDNN_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      const Vec x = only_inside(kBoosted ? load(row) * boost[i] : load(row));
      squares[i] += x * x;
      row += i + 1 < rows ? stride : 0;
    }
  };
  int k = 0;
  for (; k + kLanes <= depth; k += kLanes) add_vectors(k, [](Vec x) { return x; });
  if (k < depth) add_vectors(k, [inside = lane_numbers() < depth - k](Vec x) { return inside ? x : Vec{}; });
  return sum_each(squares);
}

// Adds up a few rows at a time, which is their order in memory.
void column_squares(const float* from, ptrdiff_t stride, int depth, int columns, float* squares) {
  constexpr int kRun = 8;
  clear(squares, columns);
  int k = 0;
  for (; k + kRun <= depth; k += kRun) {
    for (int j = 0; j < columns; j += kLanes) {
      Vec total = load(squares + j);
      MINIDNN_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const Vec x = load(from + (k + i) * stride + j);
        total += x * x;
      }
      store(squares + j, total);
    }
  }
  for (; k < depth; ++k) {
    for (int j = 0; j < columns; j += kLanes) {
      const Vec x = load(from + k * stride + j);
      store(squares + j, load(squares + j) + x * x);
    }
  }
}

constexpr int kBandColumns = 256;  // Read twice, so they should stay in L2.

void quantize_band(const float* from, ptrdiff_t stride, int depth, int columns, Quantized to) {
  alignas(Vec) float factors[kBandColumns];
  column_squares(from, stride, depth, columns, factors);
  for (int j = 0; j < columns; j += kLanes) {
    Vec squares = load(factors + j), boost = splat(1);
    if (!are_trusted(squares)) {
      boost = boost_for(std::exchange(squares, Vec{}));
      for (int k = 0; k < depth; ++k) {
        const Vec x = load(from + k * stride + j) * boost;
        squares += x * x;
      }
    }
    const Vec scale = scale_for(squares, boost);
    store(to.scales + j, scale);
    store(factors + j, 1 / scale);
  }
  const int pairs = pairs_in(depth);
  for (int k = 0; k < pairs; ++k, from += stride, to.pairs += to.stride) {
    const bool alone = k + pairs == depth;
    for (int j = 0; j < columns; j += kLanes) {
      const Vec factor = load(factors + j), partner = alone ? Vec{} : load(from + pairs * stride + j);
      store(to.pairs + j, pair(load(from + j) * factor, partner * factor));
    }
  }
}

}  // namespace

void quantize_rows(const float* from, ptrdiff_t stride, int rows, int depth, Quantized to) {
  const int pairs = pairs_in(depth);
  for (int first = 0; first < rows; first += kLanes) {
    const int count = std::min(rows - first, kLanes);
    Vec boost = splat(1), squares = row_squares<false>(from, stride, count, depth, boost);
    if (!are_trusted(squares)) {
      boost = boost_for(squares);
      squares = row_squares<true>(from, stride, count, depth, boost);
    }
    const Vec scales = scale_for(squares, boost), factors = 1 / scales;
    store(to.scales + first, scales);
    for (int i = 0; i < count; ++i, from += stride, to.pairs += to.stride) {
      const Vec factor = splat(factors[i]);
      for (int k = 0; k < pairs; k += kLanes) {
        store(to.pairs + k, pair(load(from + k) * factor, load(from + pairs + k) * factor));
      }
    }
  }
}

void quantize_columns(const float* from, ptrdiff_t stride, int depth, int columns, Quantized to) {
  for (int j = 0; j < columns; j += kBandColumns) {
    quantize_band(from + j, stride, depth, std::min(columns - j, kBandColumns), to.from_column(j));
  }
}

}  // namespace minidnn::cpu
