// Runs a kernel one block at a time, with a fiber for each CUDA thread.
//
// The order is as unkind as a card's may be. A warp runs alone until its next barrier, so a missing barrier shows
// as a wrong result; and blocks and warps go first to last or last to first by turns.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <memory>
#include <utility>

#include "tests/emulator/emulator.h"

#define UNSANITIZED __attribute__((noinline, no_sanitize("address", "undefined")))

dim3 threadIdx, blockIdx, gridDim;

namespace emulator {
namespace {

constexpr size_t kStackBytes = 128 << 10;

struct Fiber {
  void* registers[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  bool started = false;

  // Where the thread has stopped. A barrier has a line but no collective, and the kernel's end has neither.
  Collective collective;
  int line;
  void* operands;
  Copies copies;
};

Fiber scheduler, fibers[1024], *running = &scheduler;
const std::function<void()>* kernel;
const char* failure;
char* shared;
size_t shared_size;

void thread_main();

void announce_arrival() {
#ifdef __SANITIZE_ADDRESS__
  const bool left_scheduler = running != &scheduler;
  __sanitizer_finish_switch_fiber(nullptr, left_scheduler ? &scheduler.stack : nullptr,
                                  left_scheduler ? &scheduler.stack_bytes : nullptr);
#endif
}

// swapcontext makes a system call each time, so contexts serve only to start a fiber.
UNSANITIZED void jump(Fiber& to) {
  if (to.started) __builtin_longjmp(to.registers, 1);
  static ucontext_t context;
  to.started = true;
  getcontext(&context);
  context.uc_stack = {const_cast<void*>(to.stack), 0, to.stack_bytes};
  makecontext(&context, thread_main, 0);
  setcontext(&context);
}

UNSANITIZED void switch_to(Fiber& to) {
  Fiber& from = *std::exchange(running, &to);
#ifdef __SANITIZE_ADDRESS__
  static void* fake_stack;  // Unused, but without it the fiber would count as ended.
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
  if (__builtin_setjmp(from.registers) == 0) jump(to);
  announce_arrival();
}

void stop(Collective collective, void* operands, int line) {
  running->collective = collective, running->operands = operands, running->line = line;
  switch_to(scheduler);
}

void thread_main() {
  announce_arrival();
  while (true) {
    (*kernel)();
    stop(nullptr, nullptr, 0);
  }
}

// Runs a warp to its next barrier or its end.
void run_warp(unsigned first, unsigned lanes) {
  while (true) {
    void* operands[kWarp];
    const Fiber& leader = fibers[first];
    for (unsigned lane = 0; lane < lanes; ++lane) {
      Fiber& fiber = fibers[first + lane];
      threadIdx = {first + lane, 0, 0};
      switch_to(fiber);
      expect(!failure, failure);
      expect(fiber.collective == leader.collective && (!leader.collective || fiber.line == leader.line),
             "a warp diverged at a collective instruction");
      operands[lane] = fiber.operands;
    }
    if (!leader.collective) return;
    expect(lanes == kWarp, "a collective instruction needs a whole warp");
    leader.collective(operands);
  }
}

void run_block(unsigned threads, bool backwards) {
  std::memset(shared, kGarbage, shared_size);
  for (unsigned i = 0; i < threads; ++i) fibers[i].copies.waiting.clear();
  const unsigned warps = (threads + kWarp - 1) / kWarp;
  do {
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned first = (backwards ? warps - 1 - i : i) * kWarp;
      run_warp(first, std::min<unsigned>(kWarp, threads - first));
    }
    for (unsigned i = 0; i < threads; ++i) expect(fibers[i].line == fibers[0].line, "a block diverged at a barrier");
    // A copy that nobody has waited for may land at any time, and so on whatever has been stored there since.
    for (unsigned i = 0; i < threads; ++i) {
      for (const Copy& copy : fibers[i].copies.waiting) std::memset(copy.to, kGarbage, 16);
    }
  } while (fibers[0].line != 0);
}

void prepare_stacks(unsigned threads) {
  for (unsigned i = 0; i < threads; ++i) {
    Fiber& fiber = fibers[i];
    if (!fiber.stack) {
      fiber.stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      expect(fiber.stack != MAP_FAILED, "no memory for a fiber's stack");
      fiber.stack_bytes = kStackBytes - i % 64 * 320;  // Equal tops would all fall in the same cache sets.
    }
    if (!fiber.started) ASAN_UNPOISON_MEMORY_REGION(fiber.stack, kStackBytes);
  }
}

}  // namespace

void run_kernel(const std::function<void()>& body, dim3 grid, unsigned threads, size_t shared_bytes) {
  static unsigned launches = 0;
  ++launches;
  // On the heap and of the exact size, so that AddressSanitizer guards both ends.
  const std::unique_ptr<char[]> memory(new char[shared_bytes]);
  kernel = &body, gridDim = grid, shared = memory.get(), shared_size = shared_bytes;
  scheduler.started = true, failure = nullptr;
  prepare_stacks(threads);
  const uint64_t blocks = uint64_t{grid.x} * grid.y * grid.z;
  try {
    for (uint64_t i = 0; i < blocks; ++i) {
      const uint64_t block = launches % 2 ? blocks - 1 - i : i;
      blockIdx = dim3(block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y);
      run_block(threads, (i + launches) % 2);
    }
  } catch (...) {
    for (Fiber& fiber : fibers) fiber.started = false;
    throw;
  }
}

void meet_warp(Collective collective, void* operands, int line) { stop(collective, operands, line); }

void require(bool holds, const char* otherwise) {
  if (holds) return;
  failure = otherwise;
  switch_to(scheduler);
}

char* shared_memory() { return shared; }

bool is_shared(const void* pointer, size_t bytes) {
  const uintptr_t offset = uintptr_t(pointer) - uintptr_t(shared);
  return offset < shared_size && bytes <= shared_size - offset;
}

Copies& own_copies() { return running->copies; }

}  // namespace emulator

void __syncthreads(int line) { emulator::stop(nullptr, nullptr, line); }

void __trap() { emulator::require(false, "a kernel trapped"); }
