// The emulated machine: two cards with an H100's limits, unless a test asks for others.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "tests/emulator/emulator.h"

namespace emulator {
namespace {

int calls = 0;
cudaError_t load_failure = cudaSuccess;
thread_local int device = 0;
thread_local std::string last_error;

void expect_device(int index) { expect(index >= 0 && index < card.count, "invalid device ordinal"); }

size_t shared_capacity() {
  if (card.capability < 80) return 64 << 10;
  if (card.capability == 80) return 164 << 10;
  return card.capability == 90 ? 228 << 10 : 100 << 10;
}

size_t shared_reserved() { return card.capability < 80 ? 0 : 1 << 10; }

}  // namespace

Card card;
bool dry_runs = false;

int current_device() { return device; }

size_t shared_memory_limit() { return shared_capacity() - shared_reserved(); }

cudaError_t call(const std::function<void()>& body) {
  static const pid_t starter = getpid();
  if (getpid() != starter) {
    std::fputs("a forked child made a CUDA call\n", stderr);
    std::abort();
  }
  static auto& mutex = *new std::mutex;  // Never destroyed: a buffer may be freed during shutdown.
  const std::lock_guard guard(mutex);
  ++calls;
  try {
    body();
    return cudaSuccess;
  } catch (const std::runtime_error& error) {
    last_error = error.what();
    return cudaErrorUnknown;
  }
}

}  // namespace emulator

using namespace emulator;

EMULATOR_EXPORT int emulator_calls() { return calls; }

EMULATOR_EXPORT void emulate_machine(int driver, int count, int capability, int full) {
  card = {driver, count, capability, full};
}

EMULATOR_EXPORT void emulate_load_failure(int status) { load_failure = cudaError_t(status); }

EMULATOR_EXPORT void emulate_dry_runs(int on) { dry_runs = on; }

const char* cudaGetErrorString(cudaError_t status) {
  if (status == cudaErrorNoKernelImageForDevice) return "no kernel image is available for execution on the device";
  return status == cudaErrorMemoryAllocation ? "out of memory" : last_error.c_str();
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = card.driver;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  if (card.driver < CUDART_VERSION) return cudaErrorInsufficientDriver;
  if (card.count == 0) return cudaErrorNoDevice;
  return call([&] { *count = card.count; });
}

cudaError_t cudaSetDevice(int index) {
  if (index == card.full) return cudaErrorMemoryAllocation;
  return call([&] { expect_device(index), device = index; });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int index) {
  return call([&] {
    expect_device(index);
    *properties = {"CUDA emulator",   card.capability / 10, card.capability % 10, 132,
                   shared_capacity(), shared_reserved()};
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int index) {
  constexpr int kValues[] = {1'980'000, 2'619'000, 5120};
  return call([&] { expect_device(index), *value = kValues[attribute]; });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*)()) {
  if (load_failure != cudaSuccess) return load_failure;
  if (card.capability < 75) return cudaErrorNoKernelImageForDevice;
  return call([&] { attributes->ptxVersion = std::min(card.capability, 80); });
}
