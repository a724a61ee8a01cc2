// Device memory, and the typed NHWC views of it that ops read and write.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

namespace minidnn {

class Device;

enum class DType { u8, u16, i32, f32, bf16 };

constexpr size_t size_of(DType dtype) {
  return dtype == DType::u8 ? 1 : dtype == DType::u16 || dtype == DType::bf16 ? 2 : 4;
}

// Every buffer has this many readable bytes past its end, so a vector load may overhang a tensor.
constexpr size_t kBufferSlack = 64;

// One allocation. A back end derives from it and frees `data` in its destructor.
struct Buffer {
  virtual ~Buffer() = default;

  std::shared_ptr<Device> device;
  std::byte* data = nullptr;
  size_t bytes = 0;
  std::atomic<uint64_t> version{0};  // Rises whenever the host or a program has written to it.
};

// A contiguous [n, h, w, c] view into a buffer. An op's optional tensors are left empty.
struct Tensor {
  std::shared_ptr<Buffer> buffer;
  size_t offset = 0;  // In bytes.
  DType dtype = DType::f32;
  int n = 0, h = 0, w = 0, c = 0;

  explicit operator bool() const { return buffer != nullptr; }
  int64_t pixels() const { return int64_t{n} * h * w; }
  int64_t size() const { return pixels() * c; }
  size_t bytes() const { return size() * size_of(dtype); }

  // Null for an empty tensor.
  template <class T = float>
  T* data() const {
    return buffer ? reinterpret_cast<T*>(buffer->data + offset) : nullptr;
  }
};

// A tensor that its op writes. It overlaps no other tensor of that op.
struct Out : Tensor {};

// The only kind of tensor that may hold 2^31 elements or more.
struct DataSet : Tensor {};

}  // namespace minidnn
