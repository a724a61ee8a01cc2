// What the emulator's own files share.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <vector>

// For tests to reach through ctypes.
#define EMULATOR_EXPORT extern "C" __attribute__((visibility("default")))

namespace emulator {

constexpr int kWarp = 32;
constexpr int kGarbage = 0xff;  // NaN in f32 and in bf16.

// threads.cpp

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  size_t group;
};

// The asynchronous copies that one thread has started, oldest first.
struct Copies {
  std::vector<Copy> waiting;
  size_t committed = 0;
};

// Throws std::runtime_error if a thread breaks a rule.
void run_kernel(const std::function<void()>& body, dim3 grid, unsigned threads, size_t shared_bytes);

// These are for a running thread.
using Collective = void (*)(void* const (&lanes)[kWarp]);
// Waits until the whole warp has reached this line, and runs `collective` on every lane's operands.
void meet_warp(Collective collective, void* operands, int line);
void require(bool holds, const char* otherwise);
bool is_shared(const void* pointer, size_t bytes);
Copies& own_copies();

// memory.cpp

bool is_device_memory(const void* pointer, size_t bytes);
bool is_pinned_memory(const void* pointer, size_t bytes);

// Device memory can be touched only while one of these exists.
struct DeviceAccess {
  DeviceAccess();
  ~DeviceAccess();
};

// card.cpp

struct Card {
  int driver = CUDART_VERSION, count = 2, capability = 90;
  int full = -1;  // The card that another job has filled.
};
extern Card card;
// For counting a large step: no kernel or memset runs, and the card has an H100's memory.
extern bool dry_runs;
int current_device();
size_t shared_memory_limit();

// Runs one call of the runtime under its lock. A std::runtime_error becomes the call's error.
cudaError_t call(const std::function<void()>& body);

inline void expect(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// streams.cpp

// The work runs only when something waits for it, after all earlier work of its stream.
void enqueue(cudaStream_t stream, std::function<void()> work);
// Marks the event as recorded by all the stream's work so far, and gives the piece of work that sets its time.
std::function<void()> record(cudaEvent_t event, cudaStream_t stream);

}  // namespace emulator
