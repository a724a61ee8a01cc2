// Multiplying 16-bit integers, two to a 32-bit lane, where the processor does that faster than fp32.
#pragma once

#include "cpu/simd.h"

namespace minidnn::cpu {

// Whether this build has the kernels, whether this processor can run them, and whether they pay on it.
#if defined(MINIDNN_LANES)  // The software twin.
constexpr bool kInt16Built = true;
inline bool int16_runs() { return true; }
inline bool int16_is_faster() { return true; }
#elif defined(__AVX512F__)
constexpr bool kInt16Built = true;
inline bool int16_runs() { return __builtin_cpu_supports("avx512vnni"); }
inline bool int16_is_faster() { return int16_runs(); }
#elif defined(__AVX2__)
constexpr bool kInt16Built = true;
inline bool int16_runs() { return true; }
// It takes two multipliers, and other pipes for the additions: AMD's cores have them from Zen 3, as they do VPCLMULQDQ.
inline bool int16_is_faster() { return __builtin_cpu_is("amd") && __builtin_cpu_supports("vpclmulqdq"); }
#else
constexpr bool kInt16Built = false;
inline bool int16_runs() { return false; }
inline bool int16_is_faster() { return false; }
#endif

// Pairs are kept in arrays of floats, so that one kind of scratch space serves every product.
using WordVec = VectorOf<uint32_t>::Type;

// Rounds both to the nearest int16, which they must fit. Pairing the same lane of two vectors needs no shuffle.
MINIDNN_INLINE Vec pair(Vec low, Vec high) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the integer in the lowest bits.
  return Vec((WordVec(low + kRounder) & 0xffff) | (WordVec(high + kRounder) << 16));
}

// sum + a.low * b.low + a.high * b.high
MINIDNN_INLINE IntVec dot_pairs(IntVec sum, IntVec a, IntVec b) {
#if defined(__AVX512F__) && !defined(MINIDNN_LANES)
  // Not the intrinsic: that would let the compiler use the extension where int16_runs has not been asked.
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#elif defined(__AVX2__) && !defined(MINIDNN_LANES)
  // As one statement, or the compiler would reorder the sums and run out of registers.
  IntVec products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
#else
  const auto low = [](IntVec x) { return IntVec(WordVec(x) << 16) >> 16; };
  return IntVec(WordVec(sum) + WordVec(low(a) * low(b)) + WordVec((a >> 16) * (b >> 16)));
#endif
}

}  // namespace minidnn::cpu
