#include "cpu/memory.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <string>

#include "cpu/range.h"
#include "minidnn/device.h"

namespace minidnn::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20;

// The number after `key` in a file, or at its start if there is no key.
size_t read_number(const char* path, const std::string& key, size_t fallback) {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  size_t value;
  return file >> value ? value : fallback;
}

// What is left of one of the process's own limits, whose use /proc gives under this key.
size_t left_under_limit(int resource, const char* key) {
  rlimit limit;
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return SIZE_MAX;
  return limit.rlim_cur - std::min<size_t>(read_number("/proc/self/status", key, 0) << 10, limit.rlim_cur);
}

}  // namespace

Pages::~Pages() {
  if (mapping_) munmap(mapping_, mapped_);
}

void Pages::reserve(size_t bytes) {
  if (mapping_ && bytes <= capacity_) return;
  // Huge pages spare the TLB, which the many streams of a transform would otherwise exhaust.
  const bool huge = bytes >= kHugePage / 2;
  const size_t usable = round_up(bytes + kBufferSlack, huge ? kHugePage : 1);
  const size_t mapped = usable + (huge ? kHugePage : 0);
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw OutOfMemory("cannot allocate " + std::to_string(bytes) + " bytes of host memory");
  if (mapping_) munmap(mapping_, mapped_);
  mapping_ = mapping;
  mapped_ = mapped;
  capacity_ = bytes;
  data_ = reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(mapping), huge ? kHugePage : 1));
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data_, usable, MADV_HUGEPAGE);
#endif
}

std::shared_ptr<Buffer> host_buffer(size_t bytes) {
  struct HostBuffer : Buffer {
    Pages pages;
  };
  auto buffer = std::make_shared<HostBuffer>();
  buffer->pages.reserve(bytes);
  buffer->data = buffer->pages.data<std::byte>();
  return buffer;
}

size_t available_memory() {
  const size_t physical = size_t(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  const size_t system = read_number("/proc/meminfo", "MemAvailable:", physical >> 10) << 10;
  const size_t limit = read_number("/sys/fs/cgroup/memory.max", "", SIZE_MAX);
  const size_t used = read_number("/sys/fs/cgroup/memory.stat", "anon", 0);
  return std::min({system, limit - std::min(used, limit), left_under_limit(RLIMIT_AS, "VmSize:"),
                   left_under_limit(RLIMIT_DATA, "VmData:")});
}

}  // namespace minidnn::cpu
