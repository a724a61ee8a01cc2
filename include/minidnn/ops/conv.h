// Convolution, and dense layers with it.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

// Device::fuses_pool, asked of x's device.
bool can_fuse_pool(const Tensor& x, const Window& window, int filters);

inline void check_convolution(const Tensor& x, const Tensor& w, const Tensor& y, const Window& window, bool pool) {
  window.check();
  MINIDNN_REQUIRE(is_input(x) && y.n == x.n);
  MINIDNN_REQUIRE(has_shape(w, x.dtype, window.h, window.w, x.c, y.c));
  MINIDNN_REQUIRE(!pool || can_fuse_pool(x, window, y.c));
  const int64_t step = int64_t{window.stride} * (pool ? 2 : 1);
  MINIDNN_REQUIRE(y.h * step <= kMaxElements / 2 && y.w * step <= kMaxElements / 2);
  MINIDNN_REQUIRE(!pool || y.size() <= kMaxElements / 4);
}

// y = epilogue(conv(x, w) + bias). With `pool`, a 2x2 max pool of stride 2 comes before the
// epilogue; only where Device::fuses_pool says so.
struct ConvForward {
  Tensor x;  // x.c is a multiple of Traits::input_channel_multiple.
  Tensor w;
  Tensor bias;  // Optional.
  Window window;
  bool pool = false;
  Out argmax;                   // Optional, with `pool`: as PoolForward's.
  bool steady_weights = false;  // A hint: w is worth keeping transformed until its buffer's version changes.
  Epilogue epilogue;
  Out y;  // May be f32 on a bf16 device (logits are), if the epilogue has no tensors.
  MINIDNN_OP(ConvForward, x, w, bias, window, pool, argmax, steady_weights, epilogue, y)

  void check() const {
    const bool plain = !epilogue.addend && !epilogue.pre;
    MINIDNN_REQUIRE(is_activation(y) || (plain && is_logits(y)));
    check_convolution(x, w, y, window, pool);
    MINIDNN_REQUIRE(!bias || is_vector(bias, y.c));
    MINIDNN_REQUIRE(!argmax || (pool && shaped_as(argmax, DType::u16, y)));
    epilogue.check(y);
  }
};

// All of a convolution's gradients, in one op because they share work. Each output is optional, and
// is overwritten, not added to.
struct ConvBackward {
  Tensor x, w, dy;
  Window window;
  Tensor argmax;  // Present if the forward op pooled; dy then has the pooled shape.
  GradEpilogue epilogue;
  Out dx;         // Needs x.c to be a multiple of Traits::channel_multiple.
  Out dw, dbias;  // f32; dbias only with dw.
  MINIDNN_OP(ConvBackward, x, w, dy, window, argmax, epilogue, dx, dw, dbias)

  void check() const {
    MINIDNN_REQUIRE(is_activation(dy));
    check_convolution(x, w, dy, window, bool(argmax));
    MINIDNN_REQUIRE(!argmax || shaped_as(argmax, DType::u16, dy));
    MINIDNN_REQUIRE(!dx || (is_activation(x) && like(dx, x)));
    MINIDNN_REQUIRE(!dw || shaped_as(dw, DType::f32, w));
    MINIDNN_REQUIRE(!dbias || (dw && is_vector(dbias, dy.c)));
    epilogue.check(x);
  }
};

}  // namespace minidnn
