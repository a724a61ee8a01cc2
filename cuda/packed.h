// Helpers for kernels that hold several groups in registers, and work out their own addresses.
#pragma once

#include "cuda/view.h"

namespace minidnn::cuda {

// Two tensors of the activation type, or one.
class Operands {
 public:
  Operands(const Tensor& first, const Tensor& second = {})
      : first_(first.data<void>()), second_(second.data<void>()), bf16_(first.dtype == DType::bf16) {}

  // Calls use(first, second) with typed pointers. Put the loads inside it, and the epilogue, which is long, after it.
  template <class Use>
  MINIDNN_DEVICE void visit(Use use) const {
    if (ptx::kHasBf16 && bf16_) {
      use(static_cast<const Bf16*>(first_), static_cast<const Bf16*>(second_));
    } else {
      use(static_cast<const float*>(first_), static_cast<const float*>(second_));
    }
  }

  // The same group of both.
  MINIDNN_DEVICE void load(int at, Group& first, Group& second) const {
    visit([&](auto* a, auto* b) {
      const auto packed_a = load_packed(a, at), packed_b = load_packed(b, at);
      first = packed_a.unpack();
      second = packed_b.unpack();
    });
  }

 private:
  const void *first_, *second_;
  bool bf16_;
};

// Gives the first group and moves the others up. A rolled loop can so take groups that stay in registers, which an
// index that is known only at run time would move to local memory.
template <int kCount>
MINIDNN_DEVICE Group take_first(Group (&groups)[kCount]) {
  const Group first = groups[0];
  MINIDNN_UNROLL
  for (int i = 1; i < kCount; ++i) groups[i - 1] = groups[i];
  return first;
}

MINIDNN_DEVICE void add_product(Group& sum, const Group& a, const Group& b) {
  sum = each([&](int j) { return a[j] * b[j] + sum[j]; });
}

}  // namespace minidnn::cuda
