// A factor for each channel, with a gradient of its own: either learnt, or computed for each sample as the gate of
// squeeze-and-excitation is.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

inline void check_scale(const Tensor& x, const Tensor& scale) {
  MINIDNN_REQUIRE(is_activation(x));
  MINIDNN_REQUIRE(is_vector(scale, x.c) || has_shape(scale, x.dtype, x.n, 1, 1, x.c));
}

// y = epilogue(x * scale)
struct ScaleForward {
  Tensor x;
  Tensor scale;  // f32 [1, 1, 1, c] for all samples, or [n, 1, 1, c] in the activation type.
  Epilogue epilogue;
  Out y;
  MINIDNN_OP(ScaleForward, x, scale, epilogue, y)

  void check() const {
    check_scale(x, scale);
    MINIDNN_REQUIRE(like(y, x));
    epilogue.check(y);
  }
};

// dx = epilogue(dy * scale), and dscale = scale_epilogue(the sum of dy * x over the pixels that share a factor).
struct ScaleBackward {
  Tensor x, scale, dy;
  GradEpilogue epilogue, scale_epilogue;
  Out dx, dscale;  // Each is optional.
  MINIDNN_OP(ScaleBackward, x, scale, dy, epilogue, scale_epilogue, dx, dscale)

  void check() const {
    check_scale(x, scale);
    MINIDNN_REQUIRE(like(dy, x) && (!dx || like(dx, x)) && (!dscale || like(dscale, scale)));
    epilogue.check(x);
    scale_epilogue.check(scale);
  }
};

}  // namespace minidnn
