// How kernels read and write tensors: in groups of 8 channels, and several groups at a time.
//
// A thread that loads one group, waits for it and stores it leaves most of the card's bandwidth unused. So loading
// (`fetch`) is apart from converting (`unpack`), which is what waits.
#pragma once

#include "cuda/values.h"

namespace minidnn::cuda {

struct Bf16 {
  uint16_t bits;
};

// An element whose type is known only at run time, with room for the larger.
struct Either {
  float bits;
};

// A group of channels as it lies in memory.
template <class T>
struct alignas(16) Packed {
  uint32_t words[kGroup * sizeof(T) / sizeof(uint32_t)];

  MINIDNN_DEVICE Group unpack(bool bf16 = std::is_same_v<T, Bf16>) const {
    if constexpr (!std::is_same_v<T, Bf16>) {
      if (!bf16) return each([&](int j) { return __uint_as_float(words[j]); });
    }
    return each([&](int j) { return __uint_as_float(j % 2 ? words[j / 2] & 0xffff0000 : words[j / 2] << 16); });
  }
};

MINIDNN_DEVICE Packed<Bf16> pack(const Group& v) {
  return {
      {ptx::pack_bf16(v[0], v[1]), ptx::pack_bf16(v[2], v[3]), ptx::pack_bf16(v[4], v[5]), ptx::pack_bf16(v[6], v[7])}};
}

// Zeros unless `real`, and then nothing is read. An unsigned offset takes one instruction to add, and may wrap.
template <class T>
MINIDNN_DEVICE Packed<T> load_packed(const T* data, unsigned at, bool real = true) {
  Packed<T> packed{};
  if (real) packed = *reinterpret_cast<const Packed<T>*>(data + at);
  return packed;
}

// An array that can be returned, and stays in registers as long as every index is a constant.
template <class Item, int N>
struct Several {
  Item items[N];

  MINIDNN_DEVICE Item& operator[](int i) { return items[i]; }
  MINIDNN_DEVICE const Item& operator[](int i) const { return items[i]; }
};

// Calls use(i) for each i under N, unrolled.
template <int N, class Use>
MINIDNN_DEVICE void repeat(Use use) {
  MINIDNN_UNROLL
  for (int i = 0; i < N; ++i) use(i);
}

template <int N, class Make>
MINIDNN_DEVICE auto several(Make make) {
  Several<decltype(make(0)), N> result;
  repeat<N>([&](int i) { result[i] = make(i); });
  return result;
}

// The first element of each of N groups, or -1 for a group that is not there.
template <int N>
using Spots = Several<int, N>;

// An f32 or bf16 tensor, addressed by element. The type is a branch that all threads take alike, which halves the
// code. A kernel that knows the type names it to `fetch`, and saves registers.
class View {
 public:
  View(const Tensor& tensor) : data_(tensor.data<char>()), bf16_(tensor.dtype == DType::bf16) {}

  MINIDNN_DEVICE explicit operator bool() const { return data_ != nullptr; }
  MINIDNN_DEVICE bool is_bf16() const { return bf16_; }

  // What a missing group or an empty tensor gives means nothing.
  template <class T, int N>
  MINIDNN_DEVICE Several<Packed<T>, N> fetch(const Spots<N>& at) const {
    Several<Packed<T>, N> groups;
    if (data_) repeat<N>([&](int i) { groups[i] = fetch(max(at[i], 0), T{}); });
    return groups;
  }

  template <class T>
  MINIDNN_DEVICE Group unpack(const Packed<T>& group) const {
    return std::is_same_v<T, Either> ? group.unpack(bf16_) : group.unpack();
  }

  MINIDNN_DEVICE Group load(int at) const {
    if (!bf16_) return cuda::load(reinterpret_cast<const float*>(data_) + at);
    return load_packed(reinterpret_cast<const Bf16*>(data_), at).unpack();
  }

  // Does nothing for an empty tensor.
  MINIDNN_DEVICE void prefetch(int at, int count) const {
    const int bytes = data_ ? count * (bf16_ ? 2 : 4) : 0;
    MINIDNN_ROLLED
    for (int byte = 0; byte < bytes; byte += 32) ptx::prefetch(address(at) + byte);
  }

  // Leaves in `v` what loads would now give.
  template <int N>
  MINIDNN_DEVICE void store(const Spots<N>& at, Several<Group, N>& v) const {
    if (bf16_) {
      repeat<N>([&](int i) {
        const Packed<Bf16> group = pack(v[i]);
        if (at[i] >= 0) *reinterpret_cast<Packed<Bf16>*>(reinterpret_cast<Bf16*>(data_) + at[i]) = group;
        v[i] = group.unpack();
      });
    } else {
      repeat<N>([&](int i) {
        if (at[i] >= 0) cuda::store(reinterpret_cast<float*>(data_) + at[i], v[i]);
      });
    }
  }

  MINIDNN_DEVICE Group store(int at, const Group& v) const {
    Several<Group, 1> one{{v}};
    store(Spots<1>{{at}}, one);
    return one[0];
  }

 private:
  template <class T>
  MINIDNN_DEVICE Packed<T> fetch(unsigned at, T) const {
    return load_packed(reinterpret_cast<const T*>(data_), at);
  }

  MINIDNN_DEVICE Packed<Either> fetch(unsigned at, Either) const {
    const uint4* const from = reinterpret_cast<const uint4*>(address(at));
    const uint4 a = from[0], b = bf16_ ? uint4{} : from[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  MINIDNN_DEVICE const char* address(unsigned at) const { return data_ + uint64_t{at} * (bf16_ ? 2 : 4); }

  char* data_;
  bool bf16_;
};

// Calls use(T{}) on the host, with the element of an activation.
template <class Use>
auto visit_element(const Tensor& tensor, Use use) {
  return tensor.dtype == DType::bf16 ? use(Bf16{}) : use(float{});
}

}  // namespace minidnn::cuda
