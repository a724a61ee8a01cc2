// IEEE half precision, for values that are stored and not computed with. It keeps 11 bits, to bf16's 8.
#pragma once

#include "cpu/simd.h"

namespace minidnn::cpu {

MINIDNN_INLINE Vec load_half(const uint16_t* from) {
#if defined(__AVX512F__) && !defined(MINIDNN_LANES)
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
#elif defined(__F16C__) && !defined(MINIDNN_LANES)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
#else
  const IntVec bits = load(from), size = bits & 0x7fff;
  const Vec normal = Vec((size << 13) + (size >= 0x7c00 ? IntVec{} + (224 << 23) : IntVec{} + (112 << 23)));
  const Vec magnitude = size < 0x400 ? __builtin_convertvector(size, Vec) * 0x1p-24f : normal;
  return bits == size ? magnitude : -magnitude;
#endif
}

// Rounds to the nearest, ties to even, and returns what a load would now give.
MINIDNN_INLINE Vec store_half(uint16_t* to, Vec x) {
#if defined(__AVX512F__) && !defined(MINIDNN_LANES)
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__F16C__) && !defined(MINIDNN_LANES)
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  const Vec size = math::abs(x);
  const IntVec bits = IntVec(size), normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const IntVec denormal = IntVec(size + 0.5f) - IntVec(splat(0.5f));  // The sum's last bit is worth 2^-24.
  const IntVec beyond = size == size ? IntVec{} + 0x7c00 : IntVec{} + 0x7e00;
  store(to, (size < 0x1p-14f ? denormal : size < 65520.0f ? normal : beyond) | (IntVec(x) >> 16 & 0x8000));
#endif
  return load_half(to);
}

}  // namespace minidnn::cpu
