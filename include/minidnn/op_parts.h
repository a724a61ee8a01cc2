// What the headers in ops/ are made of: the macros that declare an op, and the fields that several ops share.
//
// Layouts. Activations are [n, h, w, c] in the device's activation type. Filters are
// [kh, kw, in, out] in the same type, and per-channel vectors are fp32 [1, 1, 1, c]. The planner pads
// every channel count with zeros to Traits::channel_multiple, so kernels have no channel tails. A
// dense layer is a convolution whose filter covers its whole input. Tensors start on a multiple of 16
// bytes and, data sets apart, hold fewer than 2^31 elements.
//
// Gradients. The gradient kept for a tensor is that of its pre-activation: whichever op computes it
// also applies the derivative of the activation that produced the tensor.
#pragma once

#include <cstdint>
#include <tuple>

#include "minidnn/activations.h"
#include "minidnn/checks.h"
#include "minidnn/tensor.h"

// Lists a struct's members, for the bindings and for_each_tensor.
#define MINIDNN_FIELDS(Type, ...)                          \
  static constexpr const char* kName = #Type;              \
  static constexpr const char* kFieldNames = #__VA_ARGS__; \
  auto fields() { return std::tie(__VA_ARGS__); }          \
  auto fields() const { return std::tie(__VA_ARGS__); }

// The same for an op. cmake/Ops.cmake finds the ops by this name.
#define MINIDNN_OP(Type, ...) MINIDNN_FIELDS(Type, __VA_ARGS__)

namespace minidnn {

// Output pixel (i, j) reads input rows from i * stride - top and columns from j * stride - left.
// The output tensor's shape gives the padding at the other two edges.
struct Window {
  int h = 1, w = 1, stride = 1, top = 0, left = 0;
  MINIDNN_FIELDS(Window, h, w, stride, top, left)

  void check() const {
    MINIDNN_REQUIRE(h >= 1 && w >= 1 && stride >= 1 && top >= 0 && left >= 0);
    MINIDNN_REQUIRE(h <= kMaxExtent && w <= kMaxExtent && stride <= kMaxExtent);
    MINIDNN_REQUIRE(top <= kMaxExtent && left <= kMaxExtent);
  }
};

// Whether `table` is there for activations::Table, and for nothing else.
inline bool is_table_of(const Activation& activation, const Tensor& table) {
  using activations::Table;
  if (activation.kind != Activation::kTable) return !table;
  return has_shape(table, DType::f32, Table::kRows, 1, 1, Table::kPieces) && activation.table == table.data();
}

// How a forward op turns its result v into its output: y = activation(v + addend).
struct Epilogue {
  Tensor addend;  // Optional.
  Activation activation;
  Out pre;  // Optional: receives v + addend, for derivatives that do not follow from y.
  Tensor table;
  MINIDNN_FIELDS(Epilogue, addend, activation, pre, table)

  void check(const Tensor& y) const {
    MINIDNN_REQUIRE((!addend || like(addend, y)) && (!pre || like(pre, y)) && is_table_of(activation, table));
  }
};

// How a backward op turns its result v into its output: dx = (v + addend) * activation'(at).
struct GradEpilogue {
  Tensor addend;  // Optional.
  Activation activation;
  Tensor at;  // The activation's output if kSlopeFromOutput, else its input. Empty for the identity.
  Tensor table;
  MINIDNN_FIELDS(GradEpilogue, addend, activation, at, table)

  void check(const Tensor& dx) const {
    MINIDNN_REQUIRE((!addend || like(addend, dx)) && is_table_of(activation, table));
    MINIDNN_REQUIRE(activation.kind == Activation::kIdentity ? !at : like(at, dx));
  }
};

// The clock is an i32 tensor on the device, so that a step needs nothing from the host. kStep counts
// all training steps and keys randomness; kCursor is the row of the per-step tables in use. Kernels
// take it as unsigned, modulo the table's length, so that no clock can send them out of bounds.
enum ClockSlot { kStep, kCursor, kClockSlots };

inline bool is_clock(const Tensor& t) { return has_shape(t, DType::i32, 1, 1, 1, kClockSlots); }

// Which samples a step works on: row i of the batch is sample order[cursor][i] of the data set,
// taken as unsigned modulo the data set's length.
struct Batch {
  Tensor clock;
  Tensor order;  // i32 [steps, 1, 1, at least n]
  MINIDNN_FIELDS(Batch, clock, order)

  void check(int rows) const {
    MINIDNN_REQUIRE(is_clock(clock) && is_table(order, DType::i32, order.c) && order.c >= rows);
  }
};

// The random stream of one layer: see random.h.
struct Stream {
  Tensor clock;  // Empty when the op draws nothing.
  uint64_t key = 0;
  int first = 0;  // The place of row 0 in the global batch, which several ranks may share.
  MINIDNN_FIELDS(Stream, clock, key, first)
};

}  // namespace minidnn
