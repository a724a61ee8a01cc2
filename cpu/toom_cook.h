// The linear maps of Winograd's algorithm, derived at compile time.
//
// Correlating r taps with kSide = m + r - 1 inputs is the transpose of multiplying two polynomials, which
// Toom and Cook do by evaluating both at kSide points, multiplying the values and interpolating:
//
//   outputs = Evaluate<m>^T [ Weigh(Evaluate<r> filter) * Interpolate^T inputs ]
//
// The points are 0, then pairs +-a, and infinity. The two of a pair share their even and odd terms, which halves the
// work.
#pragma once

#include "cpu/simd.h"

namespace minidnn::cpu::toom_cook {

// On tiles of 6, the usual 1 and 2 would more than double the rounding error.
template <int kSide>
constexpr float kPairs[] = {kSide == 6 ? 2 / 3.0f : 1, kSide == 6 ? 1.5f : 2, 0.5f};

template <int kSide>
struct Tables {
  static constexpr int kCount = kSide / 2 - 1;

  float power[kCount][kSide] = {};             // power[p][i] is the pair's positive point to the i.
  float product[kCount + 1][kCount + 1] = {};  // In x^2: the product of x^2 - a^2 over all pairs but p.
  float weight[kSide] = {};                    // 1 / the product of a point's distances to the other finite ones.

  constexpr Tables() {
    for (int p = 0; p <= kCount; ++p) {
      float* coefficients = product[p];
      coefficients[0] = 1;
      const double own = p < kCount ? kPairs<kSide>[p] * kPairs<kSide>[p] : 0;
      double distances = p < kCount ? 2 * own : 1;
      for (int q = 0; q < kCount; ++q) {
        if (q == p) continue;
        const float square = kPairs<kSide>[q] * kPairs<kSide>[q];
        for (int j = kCount; j >= 0; --j) coefficients[j] = (j ? coefficients[j - 1] : 0) - square * coefficients[j];
        distances *= own - square;
      }
      if (p == kCount) {
        weight[0] = 1 / distances;
      } else {
        weight[2 * p + 1] = weight[2 * p + 2] = 1 / distances;
        for (int i = 0; i < kSide; ++i) power[p][i] = i ? power[p][i - 1] * kPairs<kSide>[p] : 1;
      }
    }
    weight[kSide - 1] = 1;
  }
};

template <int kSide>
constexpr Tables<kSide> kTables;

// Where sums start. Unlike +0, the compiler may drop it.
MINIDNN_INLINE Vec nothing() { return splat(-0.0f); }

// Each map has apply(), from kSize values to kSide points, and its transpose apply_back().

// The values of a polynomial with kTerms coefficients; with kWeighted, times the points' weights.
template <int kSideOfTile, int kTerms, bool kWeighted = false>
struct Evaluate {
  static constexpr int kSide = kSideOfTile, kSize = kTerms, kCount = Tables<kSide>::kCount;

  static constexpr float factor(int p, int i) {
    return kTables<kSide>.power[p][i] * (kWeighted ? kTables<kSide>.weight[2 * p + 1] : 1);
  }
  static constexpr float kAtZero = kWeighted ? kTables<kSide>.weight[0] : 1;

  MINIDNN_INLINE static void apply(const Vec* terms, Vec* points) {
    points[0] = terms[0] * kAtZero;
    MINIDNN_UNROLL
    for (int p = 0; p < kCount; ++p) {
      Vec parts[2] = {nothing(), nothing()};
      MINIDNN_UNROLL
      for (int i = 0; i < kSize; ++i) parts[i % 2] += factor(p, i) * terms[i];
      points[2 * p + 1] = parts[0] + parts[1];
      points[2 * p + 2] = parts[0] - parts[1];
    }
    points[kSide - 1] = terms[kSize - 1];
  }

  MINIDNN_INLINE static void apply_back(const Vec* points, Vec* terms) {
    MINIDNN_UNROLL
    for (int i = 0; i < kSize; ++i)
      terms[i] = i == 0 ? points[0] * kAtZero : i == kSize - 1 ? points[kSide - 1] : nothing();
    MINIDNN_UNROLL
    for (int p = 0; p < kCount; ++p) {
      const Vec parts[2] = {points[2 * p + 1] + points[2 * p + 2], points[2 * p + 1] - points[2 * p + 2]};
      MINIDNN_UNROLL
      for (int i = 0; i < kSize; ++i) terms[i] += factor(p, i) * parts[i % 2];
    }
  }
};

// Interpolation's transpose: a point's value is the inputs' dot product with the polynomial that is zero at
// all the other finite points.
template <int kSideOfTile>
struct Spread {
  static constexpr int kSide = kSideOfTile, kSize = kSide, kCount = Tables<kSide>::kCount;

  MINIDNN_INLINE static void apply(const Vec* inputs, Vec* points) {
    points[0] = dot<kCount + 1>(kCount, inputs);
    MINIDNN_UNROLL
    for (int p = 0; p < kCount; ++p) {
      const Vec even = dot<kCount>(p, inputs + 2), odd = dot<kCount>(p, inputs + 1);
      points[2 * p + 1] = even + kPairs<kSide>[p] * odd;
      points[2 * p + 2] = even - kPairs<kSide>[p] * odd;
    }
    points[kSide - 1] = dot<kCount + 1>(kCount, inputs + 1);
  }

  MINIDNN_INLINE static void apply_back(const Vec* points, Vec* inputs) {
    constexpr auto& product = kTables<kSide>.product;
    MINIDNN_UNROLL
    for (int i = 0; i < kSide; ++i) inputs[i] = product[kCount][i / 2] * points[i % 2 ? kSide - 1 : 0];
    MINIDNN_UNROLL
    for (int p = 0; p < kCount; ++p) {
      const Vec even = points[2 * p + 1] + points[2 * p + 2], odd = points[2 * p + 1] - points[2 * p + 2];
      MINIDNN_UNROLL
      for (int j = 0; j < kCount; ++j) {
        inputs[2 * j + 2] += product[p][j] * even;
        inputs[2 * j + 1] += (product[p][j] * kPairs<kSide>[p]) * odd;
      }
    }
  }

 private:
  // With every other value. It starts from the leading coefficient, which is 1.
  template <int kLength>
  MINIDNN_INLINE static Vec dot(int p, const Vec* values) {
    Vec total = values[2 * (kLength - 1)];
    MINIDNN_UNROLL
    for (int j = 0; j < kLength - 1; ++j) total += kTables<kSide>.product[p][j] * values[2 * j];
    return total;
  }
};

// Applies a map down and across a square of cells, for `count` floats of each. The cells are given by address,
// so that those outside an image can point at zeros. Point (i, j) goes to plane i * kSide + j. The cells and planes are
// more streams than the processor follows by itself, so each is fetched a line ahead.
template <class Map>
void to_planes(const float* const* cells, int64_t count, float* planes, ptrdiff_t plane_stride) {
  constexpr int kSize = Map::kSize, kSide = Map::kSide;
  for (int64_t c = 0; c < count; c += kLanes) {
    Vec half[kSide][kSize], in[kSize], out[kSide];
    for (int j = 0; j < kSize; ++j) {
      MINIDNN_UNROLL
      for (int i = 0; i < kSize; ++i) {
        const float* from = cells[i * kSize + j] + c;
        __builtin_prefetch(from + kLineFloats);
        in[i] = load(from);
      }
      Map::apply(in, out);
      MINIDNN_UNROLL
      for (int i = 0; i < kSide; ++i) half[i][j] = out[i];
    }
    float* to = planes + c;
    for (int i = 0; i < kSide; ++i) {
      Map::apply(half[i], out);
      MINIDNN_UNROLL
      for (int j = 0; j < kSide; ++j, to += plane_stride) {
        __builtin_prefetch(to + kLineFloats, 1);
        store(to, out[j]);
      }
    }
  }
}

// The transpose of to_planes. It adds to the cells, or else to the bias, which may be null.
template <class Map, bool kAccumulate>
void from_planes(const float* planes, ptrdiff_t plane_stride, int64_t count, const float* bias, float* const* cells) {
  constexpr int kSize = Map::kSize, kSide = Map::kSide;
  for (int64_t c = 0; c < count; c += kLanes) {
    const Vec start = bias ? load(bias + c) : Vec{};
    Vec half[kSize][kSide], in[kSide], out[kSize];
    const float* from = planes + c;
    for (int i = 0; i < kSide; ++i) {
      MINIDNN_UNROLL
      for (int j = 0; j < kSide; ++j, from += plane_stride) {
        __builtin_prefetch(from + kLineFloats);
        in[j] = load(from);
      }
      Map::apply_back(in, out);
      MINIDNN_UNROLL
      for (int j = 0; j < kSize; ++j) half[j][i] = out[j];
    }
    for (int j = 0; j < kSize; ++j) {
      Map::apply_back(half[j], out);
      MINIDNN_UNROLL
      for (int i = 0; i < kSize; ++i) {
        float* to = cells[i * kSize + j] + c;
        __builtin_prefetch(to + kLineFloats, 1);
        store(to, (kAccumulate ? load(to) : start) + out[i]);
      }
    }
  }
}

}  // namespace minidnn::cpu::toom_cook
