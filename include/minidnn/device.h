// What a back end provides. Each is a shared library of its own, opened when first asked for: code for
// one instruction set can then never be linked into another's, and a CPU run never loads CUDA.
//
// Calls on one device take effect in order, and are never concurrent: runtime/ holds a lock around them.
// Errors are exceptions: OutOfMemory, std::invalid_argument for a bad request, std::runtime_error otherwise.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <string>
#include <vector>

#include "minidnn/ops.h"

namespace minidnn {

// Becomes Python's MemoryError.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::string message) : message_(std::move(message)) {}
  const char* what() const noexcept override { return message_.c_str(); }

 private:
  std::string message_;
};

// What the planner needs to know of a device.
struct Traits {
  std::string description;
  bool is_host = false;  // Its memory is the process's own.
  int threads = 1;       // Of the host, that run its kernels.
  bool bf16 = false;     // It multiplies in bf16 where that is faster.
  DType activation_type = DType::f32;
  int channel_multiple = 1;
  int input_channel_multiple = 1;  // For a tensor that only convolutions read, and that has no gradient.
};

// The two ceilings of the roofline, in the device's precision.
struct Peak {
  double flops = 0, bytes_per_second = 0;
};

struct OpProfile {
  std::string kernel;  // Which algorithm and tiles run the op.
  double seconds = 0;  // The median.
};

// A list of ops made ready to replay. It keeps copies of the ops, and so their buffers, alive.
class Executable {
 public:
  virtual ~Executable() = default;
  // Runs the list once. May return before the work is done.
  virtual void run() = 0;
  // Runs the list `repeats` times, timing each op.
  virtual std::vector<OpProfile> profile(int repeats) = 0;
};

class Device : public std::enable_shared_from_this<Device> {
 public:
  virtual ~Device() = default;

  // Zero-filled, aligned to 256 bytes, and followed by kBufferSlack.
  virtual std::shared_ptr<Buffer> allocate(size_t bytes) = 0;
  virtual size_t free_memory() = 0;
  // `from` may be reused on return, though the copy may still be overlapping earlier work.
  virtual void write(const Tensor& to, const void* from) = 0;
  // Waits for all earlier work, as synchronize does.
  virtual void read(const Tensor& from, void* to) = 0;
  virtual void synchronize() = 0;

  // Whether a convolution of an [n, h, w, in] tensor can take a 2x2 max pool in, forward and backward.
  virtual bool fuses_pool(const Window& /*window*/, int /*h*/, int /*w*/, int /*in*/, int /*out*/) { return false; }
  virtual std::unique_ptr<Executable> compile(const std::vector<Op>& ops) = 0;
  virtual Peak peak() = 0;

  Traits traits;
  std::mutex mutex;
};

// Every back end takes "bf16" (0 or 1; a device without it stays in fp32). The CPU takes "threads" and
// CUDA "index". Other keys force a kernel choice, for tests and tuning.
using Options = std::map<std::string, int>;

inline int option(const Options& options, const std::string& key, int fallback) {
  const auto found = options.find(key);
  return found == options.end() ? fallback : found->second;
}

}  // namespace minidnn

// The one symbol that a back end exports. Throws, saying why, if the device cannot be used.
extern "C" __attribute__((visibility("default"))) void minidnn_open(const minidnn::Options& options,
                                                                    std::shared_ptr<minidnn::Device>& device);
