// The last step of every op that writes an activation or its gradient: Epilogue and GradEpilogue, and dropout.
#pragma once

#include "cuda/values.h"
#include "minidnn/random.h"

namespace minidnn::cuda {

// scale * arctan(x), to 3e-5 of itself. Rounding to bf16 errs a hundred times as much.
MINIDNN_DEVICE float coarse_arctan(float x, float scale) {
  const float size = fabsf(x), r = fminf(size, ptx::reciprocal(size));  // Both are NaN if x is.
  const float small = r * math::polynomial(r * r, 0.99997003f, -0.3317007f, 0.18521482f, -0.091924943f, 0.023862459f);
  return copysignf(size > 1 ? math::kHalfPi - small : small, x) * scale;
}

class Output {
 public:
  Output(const Epilogue& epilogue, const Tensor& y)
      : addend_(epilogue.addend), pre_(epilogue.pre), y_(y), activation_(epilogue.activation) {}

  // Returns what it stored.
  MINIDNN_DEVICE Group write(int at, Group v) const {
    if (addend_) v.merge(addend_.load(at));
    if (pre_) pre_.store(at, v);
    if (activation_.kind == Activation::kArctan && y_.is_bf16()) {
      const float scale = activations::Arctan(activation_.parameter).scale;
      v = each([&](int j) { return coarse_arctan(v[j], scale); });
    } else {
      activation_.visit([&](auto f) { v = each([&](int j) { return f.value(v[j]); }); });
    }
    return y_.store(at, v);
  }

 private:
  View addend_, pre_, y_;
  Activation activation_;
};

class GradOutput {
 public:
  GradOutput(const GradEpilogue& epilogue, const Tensor& dx)
      : addend_(epilogue.addend), at_(epilogue.at), dx_(dx), activation_(epilogue.activation) {}

  // For elements that will be written later. The forward pass's values have often left L2 by now.
  MINIDNN_DEVICE void prefetch(int at, int count) const { at_.prefetch(at, count); }

  // Returns what it stored.
  MINIDNN_DEVICE Group write(int at, Group v) const {
    const View::Bits addend = addend_.fetch(at), bits = at_.fetch(at);
    if (addend_) v.merge(addend_.unpack(addend));
    if (at_) {
      const Group point = at_.unpack(bits);
      activation_.visit([&](auto f) { v = each([&](int j) { return v[j] * f.slope(point[j]); }); });
    }
    return dx_.store(at, v);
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
