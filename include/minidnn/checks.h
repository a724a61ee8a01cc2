// What an op's check() is written with. The runtime calls it before any back end sees the op, once it knows that all
// the op's tensors are on one device; kernels rely on what it requires.
#pragma once

#include <cstdint>
#include <stdexcept>

#include "minidnn/tensor.h"

#define MINIDNN_REQUIRE(condition) ::minidnn::require(bool(condition), #condition)

namespace minidnn {

constexpr int64_t kMaxElements = INT32_MAX;
constexpr int kMaxExtent = 1 << 15;  // Of a window, its stride and an augmentation; keeps their arithmetic in 32 bits.

// The message completes "<the op's name> needs ...".
inline void require(bool holds, const char* condition) {
  if (!holds) throw std::invalid_argument(condition);
}

// Each of these is false for an empty tensor.
inline bool has_shape(const Tensor& t, DType dtype, int n, int h, int w, int c) {
  return t && t.dtype == dtype && t.n == n && t.h == h && t.w == w && t.c == c;
}
inline bool shaped_as(const Tensor& t, DType dtype, const Tensor& other) {
  return has_shape(t, dtype, other.n, other.h, other.w, other.c);
}
inline bool like(const Tensor& t, const Tensor& other) { return shaped_as(t, other.dtype, other); }
inline bool is_vector(const Tensor& t, int length) { return has_shape(t, DType::f32, 1, 1, 1, length); }
inline bool is_table(const Tensor& t, DType dtype, int columns) { return has_shape(t, dtype, t.n, 1, 1, columns); }

// These ask the tensor's device, so runtime/check.cpp defines them.
bool is_on_host(const Tensor& t);
bool has_activation_type(const Tensor& t);
bool is_input(const Tensor& t);       // In the activation type, with channels that a convolution can read.
bool is_activation(const Tensor& t);  // In the activation type, with channels padded in full.
bool is_logits(const Tensor& t);      // The same, or in f32.
bool is_flat(const Tensor& t);        // f32, in whole vectors.
bool is_whole_vectors(const Tensor& t, int64_t elements);  // A multiple of Traits::channel_multiple.

}  // namespace minidnn
