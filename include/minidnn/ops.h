// Every op. Each is declared once, with its checks, by a header in ops/; op_parts.h has the layouts that they share.
#pragma once

#include <type_traits>
#include <variant>

#include "minidnn/op_list.h"  // Written by cmake/Ops.cmake.

namespace minidnn {

using Op = std::variant<MINIDNN_OP_TYPES>;

template <class T, class = void>
constexpr bool kHasFields = false;
template <class T>
constexpr bool kHasFields<T, std::void_t<decltype(T::kFieldNames)>> = true;

// Calls visit(tensor, is_written) for each tensor that an op has.
template <class T, class Visit>
void for_each_tensor(const T& value, Visit&& visit) {
  if constexpr (std::is_same_v<T, Op>) {
    std::visit([&](const auto& op) { for_each_tensor(op, visit); }, value);
  } else if constexpr (std::is_base_of_v<Tensor, T>) {
    if (value) visit(value, std::is_same_v<T, Out>);
  } else if constexpr (kHasFields<T>) {
    std::apply([&](const auto&... field) { (for_each_tensor(field, visit), ...); }, value.fields());
  }
}

// Whether two tensors share any memory.
inline bool overlap(const Tensor& a, const Tensor& b) {
  return a.buffer == b.buffer && a.offset < b.offset + b.bytes() && b.offset < a.offset + a.bytes();
}

}  // namespace minidnn
