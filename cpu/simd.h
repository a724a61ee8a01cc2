// The vector that every CPU kernel is written on. The compiler's flags decide how wide it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#ifdef __SSE2__
#include <immintrin.h>
#endif

#include "minidnn/math.h"

#define MINIDNN_UNROLL _Pragma("GCC unroll 16")

namespace minidnn::cpu {

#if defined(MINIDNN_LANES)  // Lets the tests run a wider processor's code paths on any machine.
constexpr int kLanes = MINIDNN_LANES;
#elif defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(MINIDNN_LANES) || defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr int kLineFloats = 16;  // In a cache line.

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kLanes * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(kLanes * sizeof(T)), aligned(sizeof(T))));
};
using Vec = VectorOf<float>::Type;
using IntVec = VectorOf<int32_t>::Type;

MINIDNN_INLINE Vec splat(float value) { return math::splat<Vec>(value); }

MINIDNN_INLINE Vec load(const float* from) { return *reinterpret_cast<const VectorOf<float>::Unaligned*>(from); }
MINIDNN_INLINE void store(float* to, Vec value) { *reinterpret_cast<VectorOf<float>::Unaligned*>(to) = value; }

MINIDNN_INLINE Vec load(const uint8_t* from) {
#if defined(__AVX512F__) && !defined(MINIDNN_LANES)  // GCC widens bytes one at a time.
  const IntVec values =
      IntVec(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#elif defined(__AVX2__) && !defined(MINIDNN_LANES)
  const IntVec values = IntVec(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  const IntVec values = __builtin_convertvector(*reinterpret_cast<const VectorOf<uint8_t>::Unaligned*>(from), IntVec);
#endif
  return __builtin_convertvector(values, Vec);
}

// 16-bit integers in memory are 32 bits wide in registers, lane for lane with floats.
MINIDNN_INLINE IntVec load(const uint16_t* from) {
#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(MINIDNN_LANES)  // GCC widens in two halves.
  return IntVec(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
#else
  return __builtin_convertvector(*reinterpret_cast<const VectorOf<uint16_t>::Unaligned*>(from), IntVec);
#endif
}
MINIDNN_INLINE void store(uint16_t* to, IntVec value) {
  *reinterpret_cast<VectorOf<uint16_t>::Unaligned*>(to) = __builtin_convertvector(value, VectorOf<uint16_t>::Type);
}

// Both write whole vectors, so they overhang a count that is not a multiple of kLanes.
MINIDNN_INLINE void copy(const float* from, ptrdiff_t count, float* to) {
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    store(to + i, load(from + i));
    asm("");  // Keeps the compiler from calling memcpy for what is mostly a few vectors.
  }
}
MINIDNN_INLINE void clear(float* to, ptrdiff_t count) {
  for (ptrdiff_t i = 0; i < count; i += kLanes) {
    store(to + i, Vec{});
    asm("");
  }
}

MINIDNN_INLINE void add(const float* from, ptrdiff_t count, float* to) {
  for (ptrdiff_t i = 0; i < count; i += kLanes) store(to + i, load(to + i) + load(from + i));
}

MINIDNN_INLINE Vec sqrt(Vec x) {
  for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);  // Compiles to one instruction.
  return x;
}

// Whether a comparison held in every lane.
MINIDNN_INLINE bool all(IntVec truths) {
#if defined(__AVX512F__) && !defined(MINIDNN_LANES)
  return _mm512_movepi32_mask(__m512i(truths)) == 0xffff;
#elif defined(__AVX2__) && !defined(MINIDNN_LANES)
  return _mm256_movemask_ps(__m256(truths)) == 0xff;
#else
  int result = -1;
  for (int i = 0; i < kLanes; ++i) result &= truths[i];
  return result;
#endif
}

MINIDNN_INLINE IntVec lane_numbers() {
  IntVec numbers{};
  MINIDNN_UNROLL
  for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

MINIDNN_INLINE float sum(Vec x) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += x[i];
  return total;
}

// Lane i of the result is lane Pick::lane(i) of a followed by b.
template <class Pick, size_t... kLane>
MINIDNN_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::lane(kLane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pick::lane(kLane)...});
#endif
}

// Half of the exchange of off-diagonal blocks of kBlock lanes between two rows.
template <int kBlock, bool kSecondRow>
struct ExchangeBlocks {
  static constexpr int lane(int i) { return (i & kBlock ? kLanes + i - kBlock : i) + (kSecondRow ? kBlock : 0); }
};

template <int kBlock = kLanes / 2>
MINIDNN_INLINE void transpose(Vec (&rows)[kLanes]) {
  MINIDNN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kBlock) continue;
    const Vec a = rows[i], b = rows[i | kBlock];
    rows[i] = shuffle<ExchangeBlocks<kBlock, false>>(a, b, std::make_index_sequence<kLanes>());
    rows[i | kBlock] = shuffle<ExchangeBlocks<kBlock, true>>(a, b, std::make_index_sequence<kLanes>());
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

}  // namespace minidnn::cpu
