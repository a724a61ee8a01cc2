#include "cpu/quantize.h"

#include "cpu/int16.h"

namespace minidnn::cpu {
namespace {

constexpr float kNorm = 32767 - 9;  // Rounding lengthens a row by up to sqrt(kScaledDepth) / 2.

// Squares outside this range may have underflowed or overflowed, so their values are measured again, times a boost.
constexpr float kLeastSquares = 1e-30f, kMostSquares = 1e36f;

// What one unit of the integers stands for. `measure(boost)` gives the sums of squares again, of boosted values.
template <class Measure>
MINIDNN_INLINE Vec scale_for(Vec squares, const Measure& measure) {
  if (__builtin_expect(all((squares > kLeastSquares) & (squares < kMostSquares)), 1))
    return sqrt(squares) * (1 / kNorm);
  const Vec boost = squares <= kLeastSquares ? splat(0x1p80f) : squares < kMostSquares ? splat(1) : splat(0x1p-80f);
  squares = measure(boost);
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

// Left to itself, GCC fuses the two for some rows and not for others, and a row's scale would depend on its place.
MINIDNN_INLINE Vec plus_square(Vec sum, Vec x) {
#if defined(__AVX512F__) && !defined(MINIDNN_LANES)
  return _mm512_fmadd_ps(x, x, sum);
#elif defined(__AVX2__) && !defined(MINIDNN_LANES)
  return _mm256_fmadd_ps(x, x, sum);
#else
  return sum + x * x;
#endif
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
      squares[i] = plus_square(squares[i], x);
      row += i + 1 < rows ? stride : 0;
    }
  };
  int k = 0;
  for (; k + kLanes <= depth; k += kLanes) add_vectors(k, [](Vec x) { return x; });
  if (k < depth) add_vectors(k, [inside = lane_numbers() < depth - k](Vec x) { return inside ? x : Vec{}; });
  return sum_each(squares);
}

// Reads them twice, the second time from L1 if their stride lets it hold them.
template <int kVectors>
void quantize_vectors(const float* from, ptrdiff_t stride, int depth, Quantized to) {
  const int pairs = pairs_in(depth), whole_pairs = depth / 2;
  const ptrdiff_t partner = pairs * stride;
  Vec low[kVectors] = {}, high[kVectors] = {}, factors[kVectors];
  const float* row = from;
  for (int k = 0; k < whole_pairs; ++k, row += stride) {
    MINIDNN_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec a = load(row + j * kLanes), b = load(row + partner + j * kLanes);
      low[j] += a * a;
      high[j] += b * b;
    }
  }
  MINIDNN_UNROLL
  for (int j = 0; j < kVectors; ++j) {
    const Vec alone = depth % 2 ? load(row + j * kLanes) : Vec{}, squares = low[j] + high[j] + alone * alone;
    const Vec scale = scale_for(squares, [&](Vec boost) {
      Vec total{};
      for (int k = 0; k < depth; ++k) {
        const Vec x = load(from + k * stride + j * kLanes) * boost;
        total += x * x;
      }
      return boost == 1 ? squares : total;
    });
    store(to.scales + j * kLanes, scale);
    factors[j] = 1 / scale;
    if (depth % 2) store(to.pairs + whole_pairs * to.stride + j * kLanes, pair(alone * factors[j], Vec{}));
  }
  for (int k = 0; k < whole_pairs; ++k, from += stride, to.pairs += to.stride) {
    MINIDNN_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec a = load(from + j * kLanes), b = load(from + partner + j * kLanes);
      store(to.pairs + j * kLanes, pair(a * factors[j], b * factors[j]));
    }
  }
}

}  // namespace

void quantize_rows(const float* from, ptrdiff_t stride, int rows, int depth, Quantized to) {
  // A scale comes at the end of a long chain, so several groups' are under way at once: as many as L1 holds.
  constexpr int kMostRows = 4 * kLanes;
  const int pairs = pairs_in(depth), at_once = depth <= 64 ? kMostRows : depth <= 128 ? kMostRows / 2 : kLanes;
  for (int first = 0; first < rows; first += at_once) {
    const int count = std::min(rows - first, at_once);
    alignas(Vec) float factors[kMostRows];
    for (int i = 0; i < count; i += kLanes) {
      const float* group = from + i * stride;
      const Vec scales = scale_for(row_squares<false>(group, stride, count - i, depth, Vec{}), [&](Vec boost) {
        return row_squares<true>(group, stride, count - i, depth, boost);
      });
      store(to.scales + first + i, scales);
      store(factors + i, 1 / scales);
    }
    for (int i = 0; i < count; ++i, from += stride, to.pairs += to.stride) {
      const Vec factor = splat(factors[i]);
      for (int k = 0; k < pairs; k += kLanes) {
        store(to.pairs + k, pair(load(from + k) * factor, load(from + pairs + k) * factor));
      }
    }
  }
}

void quantize_columns(const float* from, ptrdiff_t stride, int depth, int columns, Quantized to) {
  int j = 0;
  for (; j + 3 * kLanes < columns; j += 4 * kLanes) quantize_vectors<4>(from + j, stride, depth, to.from_column(j));
  for (; j + kLanes < columns; j += 2 * kLanes) quantize_vectors<2>(from + j, stride, depth, to.from_column(j));
  if (j < columns) quantize_vectors<1>(from + j, stride, depth, to.from_column(j));
}

}  // namespace minidnn::cpu
