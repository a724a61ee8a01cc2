// The host twin of cuda/ptx.h, found first on the include path.
#pragma once

#include <cuda_runtime.h>

namespace emulator {
char* shared_memory();
void copy_async(void* to, const void* from, bool real);
void commit_copies();
void wait_copies(size_t pending);
void load_matrices(uint32_t (&to)[4], const void* row, bool transpose, int line);
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line = __builtin_LINE());
float shuffle_xor(float value, int mask, int line = __builtin_LINE());
uint32_t pack_bf16(float low, float high);
}  // namespace emulator

namespace minidnn::cuda::ptx {

constexpr bool kHasBf16 = true;

using emulator::commit_copies, emulator::mma, emulator::pack_bf16, emulator::shared_memory, emulator::shuffle_xor;

inline uint32_t kept(uint32_t number) { return number; }

inline char* kept(char* pointer) { return pointer; }

inline float exp2(float x) { return exp2f(x); }

inline float reciprocal(float x) { return 1 / x; }

template <bool kKeep>
void copy_async(void* to, const void* from, bool real, bool wanted = true) {
  if (wanted) emulator::copy_async(to, from, real);
}

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

// A real read, so that the address is checked.
inline void prefetch(const void* from) { static_cast<void>(*static_cast<const volatile char*>(from)); }

template <bool kTranspose>
void load_matrices(uint32_t (&to)[4], const void* row, int line = __builtin_LINE()) {
  emulator::load_matrices(to, row, kTranspose, line);
}

}  // namespace minidnn::cuda::ptx
