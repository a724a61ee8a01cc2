// Loads for kernels that keep several in flight. A View converts each group as it loads it, and so waits for it.
#pragma once

#include "cuda/tiles.h"

namespace minidnn::cuda {

// A group of channels as it lies in memory.
template <class T>
struct alignas(16) Packed {
  uint32_t words[kGroup * sizeof(T) / sizeof(uint32_t)];

  MINIDNN_DEVICE Group unpack() const {
    if constexpr (std::is_same_v<T, Bf16>) {
      return each([&](int j) { return __uint_as_float(j % 2 ? words[j / 2] & 0xffff0000 : words[j / 2] << 16); });
    } else {
      return each([&](int j) { return __uint_as_float(words[j]); });
    }
  }
};

// Zeros unless `real`, and then nothing is read. An unsigned offset takes one instruction to add, and may wrap.
template <class T>
MINIDNN_DEVICE Packed<T> load_packed(const T* data, unsigned at, bool real = true) {
  Packed<T> packed{};
  if (real) packed = *reinterpret_cast<const Packed<T>*>(data + at);
  return packed;
}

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
