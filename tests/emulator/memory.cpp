// Device memory is one mapping that faults unless the emulated card is at work. It starts as garbage, and
// AddressSanitizer is told of every byte that is not allocated.
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <map>

#include "tests/emulator/emulator.h"

namespace emulator {
namespace {

constexpr size_t kReserved = size_t{80} << 30;
constexpr size_t kLarge = 128 << 20;   // Past this, pages that nothing touches must cost no memory.
constexpr size_t kGranule = 64 << 10;  // A whole number of pages, and the gap on each side of an allocation.

using Ranges = std::map<const char*, size_t>;
Ranges &device_ranges = *new Ranges, &pinned_ranges = *new Ranges;

char* reserve() {
  void* start = mmap(nullptr, kReserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  madvise(start, kReserved, MADV_HUGEPAGE);  // Fewer pages to protect. A refusal only costs time.
  return static_cast<char*>(start);
}

char* const base = reserve();

size_t capacity() { return dry_runs ? kReserved : size_t{8} << 30; }

size_t footprint(size_t bytes) { return (bytes + kGranule - 1) / kGranule * kGranule + kGranule; }

void protect(int protection) { expect(mprotect(base, kReserved, protection) == 0, "cannot map the card's memory"); }

bool contains(const Ranges& ranges, const void* pointer, size_t bytes) {
  const auto after = ranges.upper_bound(static_cast<const char*>(pointer));
  if (after == ranges.begin()) return false;
  const auto& [start, size] = *std::prev(after);
  return static_cast<const char*>(pointer) + bytes <= start + size;
}

// The first gap that is large enough, or null.
char* find_room(size_t bytes) {
  size_t offset = kGranule;
  for (const auto& [start, size] : device_ranges) {
    if (offset + footprint(bytes) <= size_t(start - base)) break;
    offset = start - base + footprint(size);
  }
  return offset + footprint(bytes) <= capacity() ? base + offset : nullptr;
}

}  // namespace

bool is_device_memory(const void* pointer, size_t bytes) { return contains(device_ranges, pointer, bytes); }

bool is_pinned_memory(const void* pointer, size_t bytes) { return contains(pinned_ranges, pointer, bytes); }

DeviceAccess::DeviceAccess() { protect(PROT_READ | PROT_WRITE); }
DeviceAccess::~DeviceAccess() { protect(PROT_NONE); }

}  // namespace emulator

using namespace emulator;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  char* start = nullptr;
  const cudaError_t status = call([&] {
    if (!(start = find_room(bytes))) return;
    device_ranges[start] = bytes;
    ASAN_POISON_MEMORY_REGION(start - kGranule, kGranule + footprint(bytes));
    ASAN_UNPOISON_MEMORY_REGION(start, bytes);
    const DeviceAccess access;
    if (!dry_runs) std::memset(start, kGarbage, std::min(bytes, kLarge));
    *pointer = start;
  });
  return status == cudaSuccess && !start ? cudaErrorMemoryAllocation : status;
}

cudaError_t cudaFree(void* pointer) {
  return call([&] {
    const auto range = device_ranges.find(static_cast<char*>(pointer));
    expect(range != device_ranges.end(), "freeing what is not device memory");
    ASAN_POISON_MEMORY_REGION(pointer, range->second);
    if (range->second > kLarge) madvise(pointer, footprint(range->second), MADV_DONTNEED);
    device_ranges.erase(range);
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return call([&] {
    expect(is_device_memory(to, bytes), "cudaMemsetAsync leaves its allocation");
    if (dry_runs) return;
    enqueue(stream, [=] {
      const size_t pages = bytes / kGranule * kGranule;
      const size_t dropped = value == 0 && bytes > kLarge && madvise(to, pages, MADV_DONTNEED) == 0 ? pages : 0;
      std::memset(static_cast<char*>(to) + dropped, value, bytes - dropped);
    });
  });
}

cudaError_t cudaMallocHost(void** pointer, size_t bytes) {
  return call([&] {
    *pointer = new char[bytes];
    pinned_ranges[static_cast<char*>(*pointer)] = bytes;
  });
}

cudaError_t cudaFreeHost(void* pointer) {
  return call([&] {
    expect(pinned_ranges.erase(static_cast<char*>(pointer)), "freeing what is not pinned memory");
    delete[] static_cast<char*>(pointer);
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *free = *total = capacity();
    for (const auto& range : device_ranges) *free -= std::min(*free, footprint(range.second));
  });
}
