// The inline PTX of Hopper's own products: barriers in shared memory, the tensor copy engine and wgmma.
// tests/emulator has a host twin of this file. Only code for sm_90a may use it.
#pragma once

#include <cuda.h>

#include "cuda/ptx.h"

namespace minidnn::cuda::ptx {

// Counts arrivals, and bytes that are still to be copied. When both run out, a phase ends and the next begins.
struct Barrier {
  uint64_t state;
};

__device__ __forceinline__ void initialize(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Lets the copy engine see barriers that this thread has initialised.
__device__ __forceinline__ void publish_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// One arrival for a warp, once all of its lanes are here.
__device__ __forceinline__ void arrive_as_warp(Barrier* barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(barrier);
}

__device__ __forceinline__ void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. On a new barrier, that of parity 1 counts as ended.
__device__ __forceinline__ void wait(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
          shared_address(barrier)),
      "r"(parity)
      : "memory");
}

// __syncthreads for kThreads of a block's threads.
template <int kThreads>
__device__ __forceinline__ void meet() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// The thread's warp, as a number that the compiler knows to be the same in all lanes.
__device__ __forceinline__ int warp() { return __shfl_sync(0xffffffff, threadIdx.x / 32, 0); }

// True in one lane. The whole warp must call it.
__device__ __forceinline__ bool elect() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// A warpgroup gives up registers, or takes those that others gave up. It starts with kStart.
template <int kCount, int kStart>
__device__ __forceinline__ void set_registers() {
  if constexpr (kCount < kStart) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
  if constexpr (kCount > kStart) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Both copies start to fill shared memory with a box of a tensor, and count its bytes on the barrier.
__device__ __forceinline__ void copy_box(void* to, const CUtensorMap& map, Barrier* barrier, int column, int row,
                                         int matrix) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::
          "r"(shared_address(to)),
      "l"(&map), "r"(shared_address(barrier)), "r"(column), "r"(row), "r"(matrix)
      : "memory");
}

// The box has one tap of the windows whose corners follow each other from (image, y, x) on.
__device__ __forceinline__ void copy_tap(void* to, const CUtensorMap& map, Barrier* barrier, int channel, int x, int y,
                                         int image, int tap_x, int tap_y) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(barrier)), "r"(channel), "r"(x), "r"(y), "r"(image), "h"(uint16_t(tap_x)),
      "h"(uint16_t(tap_y))
      : "memory");
}

// Comes before products whose sums other instructions have touched.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all the warp's groups of products but the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of the sums across this point, since it cannot see products in flight.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#define MINIDNN_8_SUMS(i)                                                                                       \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), \
      "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define MINIDNN_32_SUMS(i) MINIDNN_8_SUMS(i), MINIDNN_8_SUMS(i + 8), MINIDNN_8_SUMS(i + 16), MINIDNN_8_SUMS(i + 24)
#define MINIDNN_TEN(t) \
  "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define MINIDNN_THIRTY MINIDNN_TEN() MINIDNN_TEN(1) MINIDNN_TEN(2)
#define MINIDNN_SIXTY MINIDNN_THIRTY MINIDNN_TEN(3) MINIDNN_TEN(4) MINIDNN_TEN(5)
#define MINIDNN_WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 {"

// A warpgroup starts to add the product of a 64x16 and a 16xN bf16 matrix to its sums, which lie as mma.sync's do: 16
// rows in each warp, in pieces of 8 columns. `a` and `b` are shared addresses in boxes of 64 lines of 128 swizzled
// bytes, which follow each other. In a deep operand, a line runs along the terms.
template <bool kDeepA, bool kDeepB, int kCount>
__device__ __forceinline__ void multiply_async(float (&sums)[kCount], uint32_t a, uint32_t b) {
  // The swizzle, the distance between groups of 8 lines, and that between boxes, in units of 16 bytes.
  constexpr uint64_t kLayout = uint64_t{1} << 62 | uint64_t{64} << 32 | 512 << 16;
  const uint64_t left = kLayout | a / 16, right = kLayout | b / 16;
  if constexpr (kCount == 32) {
    asm volatile(MINIDNN_WGMMA(64) MINIDNN_THIRTY "%30, %31}, %32, %33, 1, 1, 1, %34, %35;"
                 : MINIDNN_32_SUMS(0)
                 : "l"(left), "l"(right), "n"(int(!kDeepA)), "n"(int(!kDeepB)));
  } else if constexpr (kCount == 64) {
    asm volatile(MINIDNN_WGMMA(128) MINIDNN_SIXTY "%60, %61, %62, %63}, %64, %65, 1, 1, 1, %66, %67;"
                 : MINIDNN_32_SUMS(0), MINIDNN_32_SUMS(32)
                 : "l"(left), "l"(right), "n"(int(!kDeepA)), "n"(int(!kDeepB)));
  } else {
    static_assert(kCount == 96);
    asm volatile(MINIDNN_WGMMA(192) MINIDNN_SIXTY MINIDNN_TEN(6) MINIDNN_TEN(7)
                     MINIDNN_TEN(8) "%90, %91, %92, %93, %94, %95}, %96, %97, 1, 1, 1, %98, %99;"
                 : MINIDNN_32_SUMS(0), MINIDNN_32_SUMS(32), MINIDNN_32_SUMS(64)
                 : "l"(left), "l"(right), "n"(int(!kDeepA)), "n"(int(!kDeepB)));
  }
}

}  // namespace minidnn::cuda::ptx
