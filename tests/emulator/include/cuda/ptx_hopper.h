// The host twin of cuda/ptx_hopper.h, found first on the include path.
#pragma once

#include <cuda.h>

#include "cuda/ptx.h"

namespace emulator {

struct Barrier {
  uint8_t parity, arrivals;
  int16_t missing;
  int32_t bytes;
};

void initialize(Barrier* barrier, int arrivals);
void arrive_expecting(Barrier* barrier, int bytes);
void arrive_as_warp(Barrier* barrier, int line = __builtin_LINE());
void wait(Barrier* barrier, int parity);
void meet(int threads);
void copy_box(void* to, const CUtensorMap& map, Barrier* barrier, int column, int row, int matrix);
void copy_tap(void* to, const CUtensorMap& map, Barrier* barrier, int channel, int x, int y, int image, int tap_x,
              int tap_y);
void multiply_async(float* sums, int columns, uint32_t a, uint32_t b, bool deep_a, bool deep_b);
void commit_products();
void wait_products(size_t pending, int line);

}  // namespace emulator

namespace minidnn::cuda::ptx {

using emulator::arrive_as_warp, emulator::arrive_expecting, emulator::Barrier, emulator::commit_products,
    emulator::copy_box, emulator::copy_tap, emulator::initialize, emulator::wait;

inline uint32_t shared_address(const void* pointer) { return static_cast<const char*>(pointer) - shared_memory(); }
inline int warp() { return threadIdx.x / 32; }
inline bool elect() { return threadIdx.x % 32 == 0; }

// What these order, the emulator does not reorder.
inline void publish_barriers() {}
inline void begin_products() {}
inline void prefetch(const CUtensorMap&) {}
template <int kCount>
void pin(float (&)[kCount]) {}
template <int kCount, int kStart>
void set_registers() {}

template <int kThreads>
void meet() {
  emulator::meet(kThreads);
}

template <int kPending>
void wait_products(int line = __builtin_LINE()) {
  emulator::wait_products(kPending, line);
}

template <bool kDeepA, bool kDeepB, int kCount>
void multiply_async(float (&sums)[kCount], uint32_t a, uint32_t b) {
  emulator::multiply_async(sums, 2 * kCount, a, b, kDeepA, kDeepB);
}

}  // namespace minidnn::cuda::ptx
