// Elementary functions, written once for a float (CUDA, and scalar code) and for a vector of floats
// (the CPU kernels). They have no branches and, unless they say otherwise, an error of a few units in the last place.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__SSE2__) && !defined(__CUDACC__)
#include <immintrin.h>
#endif

#ifdef __CUDACC__
#define MINIDNN_INLINE __host__ __device__ __forceinline__
#else
#define MINIDNN_INLINE inline __attribute__((always_inline))
#endif

namespace minidnn::math {

constexpr float kHalfPi = 1.57079632679489662f;

// The 32-bit integer type with as many lanes as T.
template <class T>
using Bits = std::conditional_t<std::is_same_v<T, float>, int32_t, decltype(T{} < T{})>;

template <class To, class From>
MINIDNN_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
MINIDNN_INLINE T splat(float value) {
  return value - T{};  // Unlike adding zero, this is exact for -0 and so costs nothing.
}

template <class T>
MINIDNN_INLINE T abs(T x) {
  return bit_cast<T>(bit_cast<Bits<T>>(x) & INT32_MAX);
}

// `magnitude` must not be negative.
template <class T>
MINIDNN_INLINE T with_sign_of(T magnitude, T x) {
  return bit_cast<T>(bit_cast<Bits<T>>(magnitude) | (bit_cast<Bits<T>>(x) & INT32_MIN));
}

// Both give x when it is NaN.
template <class T>
MINIDNN_INLINE T at_most(T x, T limit) {
  return limit < x ? limit : x;
}
template <class T>
MINIDNN_INLINE T at_least(T x, T limit) {
  return limit > x ? limit : x;
}

// For a constant limit, GCC would compare and blend instead.
#if defined(__AVX512F__) && !defined(__CUDACC__)
using Floats16 = float __attribute__((vector_size(64)));
MINIDNN_INLINE Floats16 at_most(Floats16 x, Floats16 limit) { return _mm512_maskz_min_ps(0xffff, limit, x); }
MINIDNN_INLINE Floats16 at_least(Floats16 x, Floats16 limit) { return _mm512_maskz_max_ps(0xffff, limit, x); }
#endif
#if defined(__AVX__) && !defined(__CUDACC__)
using Floats8 = float __attribute__((vector_size(32)));
MINIDNN_INLINE Floats8 at_most(Floats8 x, Floats8 limit) { return _mm256_min_ps(limit, x); }
MINIDNN_INLINE Floats8 at_least(Floats8 x, Floats8 limit) { return _mm256_max_ps(limit, x); }
#endif

// values[index] in each lane, of 32 values.
template <class T>
MINIDNN_INLINE T pick_of_32(const float* values, Bits<T> index) {
  if constexpr (std::is_same_v<T, float>) {
    return values[index];
#if defined(__AVX512F__) && !defined(__CUDACC__)
  } else if constexpr (sizeof(T) == 64) {
    return _mm512_permutex2var_ps(_mm512_loadu_ps(values), __m512i(index), _mm512_loadu_ps(values + 16));
#endif
#if defined(__AVX2__) && !defined(__CUDACC__)
  } else if constexpr (sizeof(T) == 32) {  // Faster than a gather.
    const auto eighth = [&](int i) { return _mm256_permutevar8x32_ps(_mm256_loadu_ps(values + i), __m256i(index)); };
    const auto half = [&](int i) { return _mm256_blendv_ps(eighth(i), eighth(i + 8), __m256(index << 28)); };
    return _mm256_blendv_ps(half(0), half(16), __m256(index << 27));
#endif
  } else {
    T picked{};
    for (unsigned lane = 0; lane < sizeof(T) / sizeof(float); ++lane) picked[lane] = values[index[lane]];
    return picked;
  }
}

// c0 + c1 x + c2 x^2 + ...
template <class T, class... Rest>
MINIDNN_INLINE T polynomial(T x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat<T>(c0);
  } else {
    return polynomial(x, rest...) * x + c0;
  }
}

template <class T>
MINIDNN_INLINE T atan(T x) {
  const T a = abs(x);
  const T r = at_most(a, 1.0f / a);
  const T small = r * polynomial(r * r, 0.999999911f, -0.333320934f, 0.199713741f, -0.140294131f, 0.099427397f,
                                 -0.0599044274f, 0.0245569126f, -0.00478039427f);
  return with_sign_of(a > 1.0f ? kHalfPi - small : small, x);
}

// For |x| <= pi / 2.
template <class T>
MINIDNN_INLINE T cos(T x) {
  return polynomial(x * x, 0.999999953f, -0.499999053f, 0.0416635847f, -0.00138537043f, 2.31539312e-05f);
}

constexpr float kLog2E = 1.44269504f;
constexpr float kExponentRounder = 12582912.0f + 127;  // Adding it leaves the biased nearest integer in the low bits.

// The power of two for the integer that kExponentRounder has found: 0 for -127, and infinity for 128.
template <class T>
MINIDNN_INLINE T power_of_two(T rounded) {
  return bit_cast<T>((bit_cast<Bits<T>>(rounded) & 0xff) << 23);
}

// For |r| <= 1 / 2.
template <class T>
MINIDNN_INLINE T exp2_near_zero(T r) {
  return polynomial(r, 1.0f, 0.693146978f, 0.24022242f, 0.0555073376f, 0.009671518f, 0.00132647425f);
}

template <class T>
MINIDNN_INLINE T exp2(T x) {
#ifdef __CUDA_ARCH__
  return exp2f(x);
#else
  x = at_least(at_most(x, splat<T>(128)), splat<T>(-127));
  const T rounded = x + kExponentRounder;
  return power_of_two(rounded) * exp2_near_zero(x - (rounded - kExponentRounder));
#endif
}

#if defined(__AVX512DQ__) && !defined(__CUDACC__)
// These two instructions split x at its floor, and need no limits. The polynomial is for 0 <= r < 1.
MINIDNN_INLINE Floats16 exp2(Floats16 x) {
  const Floats16 r = _mm512_maskz_reduce_ps(0xffff, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(
      0xffff, polynomial(r, 1.0f, 0.693151312f, 0.240164443f, 0.0557999373f, 0.00901699651f, 0.00186714602f), x);
}
#endif

// The relative error is about |x| units in the last place.
template <class T>
MINIDNN_INLINE T exp(T x) {
  return exp2(x * kLog2E);
}

// By way of exp(2|x|) - 1, taken so that a small x keeps its digits.
template <class T>
MINIDNN_INLINE T tanh(T x) {
  const T twice = at_most(2.0f * abs(x), splat<T>(20));
  const T rounded = twice * kLog2E + kExponentRounder, n = rounded - kExponentRounder;
  const T r = twice - n * 0.693359375f + n * 2.12194440e-4f;
  const T fraction =
      r + r * r * polynomial(r, 0.500000003f, 0.16666577f, 0.0416663752f, 0.00836317981f, 0.00139411175f);
  const T power = power_of_two(rounded), expm1 = power * fraction + (power - 1.0f);
  return with_sign_of(expm1 / (expm1 + 2.0f), x);
}

// 1 / sigmoid(x)
template <class T>
MINIDNN_INLINE T sigmoid_divisor(T x) {
  return 1.0f + exp2(x * -kLog2E);
}

template <class T>
MINIDNN_INLINE T sigmoid(T x) {
  return 1.0f / sigmoid_divisor(x);
}

// 1 / the standard normal distribution function at x. The polynomial is a minimax fit to the logarithm of the odds,
// which leaves that function, and x times it, within 1e-7.
template <class T>
MINIDNN_INLINE T normal_divisor(T x) {
  return 1.0f + exp2(x * polynomial(x * x, -2.302208f, -0.104837507f, 9.50872975e-05f, 0.000159498437f,
                                    -1.14639832e-05f, 3.85623455e-07f, -5.22072133e-09f));
}

template <class T>
MINIDNN_INLINE T normal_density(T x) {
  return 0.398942280f * exp2(x * x * (-0.5f * kLog2E));
}

}  // namespace minidnn::math
