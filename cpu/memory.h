// Host memory for tensors and scratch space.
#pragma once

#include <cstddef>

#include "minidnn/tensor.h"

namespace minidnn::cpu {

// Zeroed pages of their own, which take up memory only once touched and return to the system when freed.
class Pages {
 public:
  Pages() = default;
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages();

  // Makes room for at least `bytes` and kBufferSlack. Growing discards the contents.
  void reserve(size_t bytes);
  void reserve_floats(size_t count) { reserve(count * sizeof(float)); }

  template <class T = float>
  T* data() const {
    return static_cast<T*>(data_);
  }

 private:
  void *mapping_ = nullptr, *data_ = nullptr;
  size_t mapped_ = 0, capacity_ = 0;
};

std::shared_ptr<Buffer> host_buffer(size_t bytes);

// What the system, the container and `ulimit` could still give this process.
size_t available_memory();

}  // namespace minidnn::cpu
