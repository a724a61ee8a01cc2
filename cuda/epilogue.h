// The last step of every op that writes an activation or its gradient: Epilogue and GradEpilogue, and dropout.
#pragma once

#include "cuda/view.h"
#include "minidnn/random.h"

namespace minidnn::cuda {

// scale * arctan(x), to 3e-5 of itself. Rounding to bf16 errs a hundred times as much.
MINIDNN_DEVICE float coarse_arctan(float x, float scale) {
  const float size = fabsf(x), r = fminf(size, ptx::reciprocal(size));  // Both are NaN if x is.
  const float small = r * math::polynomial(r * r, 0.99997003f, -0.3317007f, 0.18521482f, -0.091924943f, 0.023862459f);
  return copysignf(size > 1 ? math::kHalfPi - small : small, x) * scale;
}

// Output and GradOutput take N groups at once, so that a thread waits for memory and picks the activation once for
// all of them. `write` needs what `fetch` gave for the same spots, and leaves in `v` what it stored.
class Output {
 public:
  Output(const Epilogue& epilogue, const Tensor& y)
      : addend_(epilogue.addend), pre_(epilogue.pre), y_(y), activation_(epilogue.activation) {}

  template <class T, int N>
  MINIDNN_DEVICE Several<Packed<T>, N> fetch(const Spots<N>& at) const {
    return addend_.fetch<T>(at);
  }

  template <class T, int N>
  MINIDNN_DEVICE void write(const Spots<N>& at, Several<Group, N>& v, const Several<Packed<T>, N>& addend) const {
    if (addend_) repeat<N>([&](int i) { v[i].merge(addend_.unpack(addend[i])); });
    if (pre_) {
      Several<Group, N> copy = v;
      pre_.store(at, copy);
    }
    const auto apply = [&](auto f) { repeat<N>([&](int i) { v[i] = each([&](int j) { return f(v[i][j]); }); }); };
    activation_.visit([&](auto f) {
      if constexpr (std::is_same_v<decltype(f), activations::Arctan>) {
        if (std::is_same_v<T, Bf16> || y_.is_bf16()) return apply([&](float x) { return coarse_arctan(x, f.scale); });
      }
      apply([&](float x) { return f.value(x); });
    });
    y_.store(at, v);
  }

  MINIDNN_DEVICE Group write(int at, const Group& v) const {
    Several<Group, 1> one{{v}};
    write(Spots<1>{{at}}, one, fetch<Either>(Spots<1>{{at}}));
    return one[0];
  }

 private:
  View addend_, pre_, y_;
  Activation activation_;
};

class GradOutput {
 public:
  template <class T, int N>
  struct Inputs {
    Several<Packed<T>, N> addend, at;
  };

  GradOutput(const GradEpilogue& epilogue, const Tensor& dx)
      : addend_(epilogue.addend), at_(epilogue.at), dx_(dx), activation_(epilogue.activation) {}

  MINIDNN_DEVICE const View& tensor() const { return dx_; }

  // For elements that will be written later. The forward pass's values have often left L2 by now.
  MINIDNN_DEVICE void prefetch(int at, int count) const {
    at_.prefetch(at, count);
    addend_.prefetch(at, count);
  }

  template <class T, int N>
  MINIDNN_DEVICE Inputs<T, N> fetch(const Spots<N>& at) const {
    return {addend_.fetch<T>(at), at_.fetch<T>(at)};
  }

  template <class T, int N>
  MINIDNN_DEVICE void write(const Spots<N>& at, Several<Group, N>& v, const Inputs<T, N>& inputs) const {
    if (addend_) repeat<N>([&](int i) { v[i].merge(addend_.unpack(inputs.addend[i])); });
    if (at_) {
      activation_.visit([&](auto f) {
        repeat<N>([&](int i) {
          const Group point = at_.unpack(inputs.at[i]);
          v[i] = each([&](int j) { return v[i][j] * f.slope(point[j]); });
        });
      });
    }
    dx_.store(at, v);
  }

  MINIDNN_DEVICE Group write(int at, const Group& v) const {
    Several<Group, 1> one{{v}};
    write(Spots<1>{{at}}, one, fetch<Either>(Spots<1>{{at}}));
    return one[0];
  }

 private:
  View addend_, at_, dx_;
  Activation activation_;
};

// The mask of a pointwise op on a tensor shaped as x. One Philox call serves a group.
class Dropout {
  static_assert(kDropoutGroup == kGroup);

 public:
  Dropout(float drop, const Stream& stream, const Tensor& x)
      : clock_(drop > 0 ? stream.clock.data<uint32_t>() : nullptr),
        key_(stream.key),
        first_(stream.first),
        threshold_(dropout_threshold(drop)),
        gain_(1 / (1 - drop)),
        groups_{x ? x.h * x.w : 1, x ? x.c / kGroup : 1} {}

  MINIDNN_DEVICE Group operator()(int at, const Group& v) const {
    if (!clock_) return v;
    const auto [image, pixel, group] = groups_(unsigned(at) / kGroup);
    const Random128 draws = dropout_draws(key_, clock_[kStep], first_ + image, pixel, group);
    return each([&](int j) { return half_word(draws.word, j) >= threshold_ ? v[j] * gain_ : 0.0f; });
  }

  template <int N>
  MINIDNN_DEVICE void apply(const Spots<N>& at, Several<Group, N>& v) const {
    repeat<N>([&](int i) { v[i] = (*this)(max(at[i], 0), v[i]); });
  }

 private:
  const uint32_t* clock_;
  uint64_t key_;
  uint32_t first_, threshold_;
  float gain_;
  Raster groups_;
};

// The running maximum of a pooling window, and the cell that it came from.
class Maximum {
 public:
  MINIDNN_DEVICE explicit Maximum(int first_cell) {
    MINIDNN_UNROLL
    for (int j = 0; j < kGroup; ++j) best.value[j] = -INFINITY, cell_[j] = first_cell;
  }

  MINIDNN_DEVICE void offer(const Group& v, int cell) {
    MINIDNN_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      // A NaN wins, unless one already has.
      if (best[j] == best[j] && !(v[j] <= best[j])) best.value[j] = v[j], cell_[j] = cell;
    }
  }

  MINIDNN_DEVICE void store_cells(uint16_t* to) const {
    *reinterpret_cast<uint4*>(to) = {cell_[0] | cell_[1] << 16, cell_[2] | cell_[3] << 16, cell_[4] | cell_[5] << 16,
                                     cell_[6] | cell_[7] << 16};
  }

  Group best;

 private:
  uint32_t cell_[kGroup];
};

// The part of a pooled gradient that goes to one cell of its window: that of the channels which the cell won.
MINIDNN_DEVICE Group won_by(uint32_t cell, const uint4& argmax, const Group& dy) {
  const uint32_t winners[] = {argmax.x, argmax.y, argmax.z, argmax.w};
  return each([&](int j) { return half_word(winners, j) == cell ? dy[j] : 0.0f; });
}

}  // namespace minidnn::cuda
