// Depthwise convolution: each channel has one filter, which reads that channel alone.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

inline void check_depthwise(const Tensor& x, const Tensor& w, const Tensor& y, const Window& window) {
  window.check();
  MINIDNN_REQUIRE(is_activation(x) && is_activation(y) && y.n == x.n && y.c == x.c);
  MINIDNN_REQUIRE(has_shape(w, x.dtype, window.h, window.w, 1, x.c));
  MINIDNN_REQUIRE(int64_t{y.h} * window.stride <= kMaxElements / 2 && int64_t{y.w} * window.stride <= kMaxElements / 2);
}

// y = epilogue(conv(x, w) + bias). What a window covers outside x counts as zero.
struct DepthwiseForward {
  Tensor x;
  Tensor w;     // [window.h, window.w, 1, c], in the activation type.
  Tensor bias;  // Optional.
  Window window;
  Epilogue epilogue;
  Out y;
  MINIDNN_OP(DepthwiseForward, x, w, bias, window, epilogue, y)

  void check() const {
    check_depthwise(x, w, y, window);
    MINIDNN_REQUIRE(!bias || is_vector(bias, y.c));
    epilogue.check(y);
  }
};

// Each output is optional, and is overwritten, not added to.
struct DepthwiseBackward {
  Tensor x, w, dy;
  Window window;
  GradEpilogue epilogue;
  Out dx;
  Out dw, dbias;  // f32; dbias only with dw.
  MINIDNN_OP(DepthwiseBackward, x, w, dy, window, epilogue, dx, dw, dbias)

  void check() const {
    check_depthwise(x, w, dy, window);
    MINIDNN_REQUIRE(!dx || like(dx, x));
    MINIDNN_REQUIRE(!dw || shaped_as(dw, DType::f32, w));
    MINIDNN_REQUIRE(!dbias || (dw && is_vector(dbias, dy.c)));
    epilogue.check(x);
  }
};

}  // namespace minidnn
