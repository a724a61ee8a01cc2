#include "runtime/runtime.h"

#include <dlfcn.h>
#include <pthread.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <stdexcept>

namespace minidnn {
namespace {

// The open devices. A fork waits for calls in other threads to end, or the child would inherit a lock
// that nobody will release.
class Registry {
 public:
  static Registry& instance() {
    static auto* registry = new Registry;  // Never destroyed: a fork may come during shutdown.
    return *registry;
  }

  void add(const std::shared_ptr<Device>& device) {
    const std::lock_guard guard(mutex_);
    const auto gone = [](const auto& entry) { return entry.expired(); };
    devices_.erase(std::remove_if(devices_.begin(), devices_.end(), gone), devices_.end());
    devices_.push_back(device);
  }

 private:
  Registry() {
    const auto release = [] { instance().release(); };
    pthread_atfork([] { instance().hold(); }, release, release);
  }

  void hold() {
    mutex_.lock();
    for (const auto& entry : devices_) {
      if (auto device = entry.lock()) held_.emplace_back(std::move(device))->mutex.lock();
    }
  }

  void release() {
    for (const auto& device : held_) device->mutex.unlock();
    held_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<Device>> devices_;
  std::vector<std::shared_ptr<Device>> held_;
};

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
  unsigned unused, features = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C)) names.push_back("avx2");
#endif
  names.push_back("baseline");
  return names;
}

std::shared_ptr<Device> open_device(const std::string& library, const Options& options) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);  // Stays open: its objects may outlive any owner.
  void* entry = handle ? dlsym(handle, "minidnn_open") : nullptr;
  if (!entry) {
    const char* reason = dlerror();
    throw std::runtime_error(std::string("cannot load the back end: ") + (reason ? reason : library));
  }
  std::shared_ptr<Device> device;
  reinterpret_cast<decltype(&minidnn_open)>(entry)(options, device);
  Registry::instance().add(device);
  return device;
}

std::unique_lock<std::mutex> lock(Device& device) { return std::unique_lock(device.mutex); }

std::shared_ptr<Buffer> allocate(Device& device, size_t bytes) {
  if (bytes >> 48) throw OutOfMemory("cannot allocate " + std::to_string(bytes) + " bytes");
  const auto guard = lock(device);
  auto buffer = device.allocate(bytes);
  buffer->device = device.shared_from_this();
  buffer->bytes = bytes;
  return buffer;
}

Tensor view(const std::shared_ptr<Buffer>& buffer, size_t offset, DType dtype, const std::array<int, 4>& shape) {
  size_t bytes = size_of(dtype);
  for (int extent : shape) {
    if (extent < 1 || __builtin_mul_overflow(bytes, size_t(extent), &bytes)) {
      throw std::invalid_argument("a tensor cannot have an extent of " + std::to_string(extent));
    }
  }
  if (offset % 16) throw std::invalid_argument("a tensor must start on a multiple of 16 bytes");
  if (offset > buffer->bytes || bytes > buffer->bytes - offset) {
    throw std::invalid_argument("the tensor does not fit in its buffer");
  }
  return {buffer, offset, dtype, shape[0], shape[1], shape[2], shape[3]};
}

void write(const Tensor& to, const void* from) {
  const auto guard = lock(*to.buffer->device);
  to.buffer->device->write(to, from);
  ++to.buffer->version;
}

void read(const Tensor& from, void* to) {
  const auto guard = lock(*from.buffer->device);
  from.buffer->device->read(from, to);
}

Program::Program(std::shared_ptr<Device> device, const std::vector<Op>& ops) : device_(std::move(device)) {
  const auto guard = lock(*device_);
  for (const Op& op : ops) {
    check(op, *device_);
    for_each_tensor(op, [&](const Tensor& tensor, bool is_written) {
      if (is_written && std::find(written_.begin(), written_.end(), tensor.buffer) == written_.end()) {
        written_.push_back(tensor.buffer);
      }
    });
  }
  executable_ = device_->compile(ops);
}

void Program::run(int times) {
  const auto guard = lock(*device_);
  for (int i = 0; i < times; ++i) {
    executable_->run();
    mark_written();
  }
}

std::vector<OpProfile> Program::profile(int repeats) {
  if (repeats < 1) throw std::invalid_argument("a profile needs at least one repeat");
  const auto guard = lock(*device_);
  auto result = executable_->profile(repeats);
  mark_written();
  return result;
}

void Program::mark_written() {
  for (const auto& buffer : written_) ++buffer->version;
}

}  // namespace minidnn
