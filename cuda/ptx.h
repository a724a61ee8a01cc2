// All inline PTX, and shared memory itself. tests/emulator has a host twin of this file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define MINIDNN_SM80 1
#else
#define MINIDNN_SM80 0
#endif

namespace minidnn::cuda::ptx {

// Code built for earlier cards traps on bf16, and the device never asks it for any.
constexpr bool kHasBf16 = MINIDNN_SM80;

// The block's shared memory. Kernels declare none of their own.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The same number, which the compiler then keeps in a register. It would otherwise take the sum apart and compute it
// again in each round of a loop.
__device__ __forceinline__ uint32_t kept(uint32_t number) {
  asm volatile("" : "+r"(number));
  return number;
}

// The same for a pointer to shared memory.
__device__ __forceinline__ char* kept(char* pointer) {
  return static_cast<char*>(__cvta_shared_to_generic(kept(shared_address(pointer))));
}

#define MINIDNN_COPY_ASYNC(cache)                                                                     \
  asm volatile(                                                                                       \
      "{ .reg .pred ignore, wanted; setp.eq.u32 ignore, %2, 0; setp.ne.u32 wanted, %3, 0; "           \
      "@wanted cp.async." cache ".shared.global [%0], [%1], 16, ignore; }" ::"r"(shared_address(to)), \
      "l"(__cvta_generic_to_global(from)), "r"(uint32_t(real)), "r"(uint32_t(wanted))                 \
      : "memory")

// If `wanted`, starts a copy of 16 bytes from global to shared memory. Unless `real` it writes zeros and ignores
// `from`, which may then point anywhere. With kKeep the source stays in L1. Before sm_80 the copy is an ordinary one,
// which the same barriers make safe.
template <bool kKeep>
__device__ __forceinline__ void copy_async(void* to, const void* from, bool real, bool wanted = true) {
#if MINIDNN_SM80
  if constexpr (kKeep) {
    MINIDNN_COPY_ASYNC("ca");
  } else {
    MINIDNN_COPY_ASYNC("cg");
  }
#else
  if (wanted) *static_cast<uint4*>(to) = real ? __ldg(static_cast<const uint4*>(from)) : uint4{};
#endif
}

// Closes the thread's current group of copies, which may be empty.
__device__ __forceinline__ void commit_copies() {
#if MINIDNN_SM80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all the thread's groups but the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
#if MINIDNN_SM80
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Asks for the 32 bytes around a global address to be brought into L2. Nothing waits for them.
__device__ __forceinline__ void prefetch(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

// A warp loads four 8x8 matrices of 16-bit values. Lane l points at row l % 8 of matrix l / 8, and receives of
// each matrix row l / 4, columns 2 * (l % 4) and the next; with kTranspose, rows and columns change places.
template <bool kTranspose>
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], const void* row) {
#if MINIDNN_SM80
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
#else
  __trap();
#endif
}

// A warp adds the product of a 16x16 and a 16x8 bf16 matrix to 16x8 sums.
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if MINIDNN_SM80
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// The value of the lane whose number is this one's xor `mask`. The whole warp must call it.
__device__ __forceinline__ float shuffle_xor(float value, int mask) { return __shfl_xor_sync(0xffffffff, value, mask); }

// 2^x, to 2 units in the last place. Denormal results become 0.
__device__ __forceinline__ float exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// 1 / x, to 1 unit in the last place. Denormals count as 0, going in and coming out.
__device__ __forceinline__ float reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

// Rounds two floats to the nearest bf16, ties to even.
__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair = 0;
#if MINIDNN_SM80
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
  __trap();
#endif
  return pair;
}

}  // namespace minidnn::cuda::ptx
