// What is done element by element.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

inline void check_dropout(float drop, const Stream& stream) {
  MINIDNN_REQUIRE(drop == 0 || (drop > 0 && drop < 1 && is_clock(stream.clock)));
}

// y = epilogue(dropout(x * scale + shift)): dropout, batch normalisation with fixed statistics, and
// any sum or activation that no other op could absorb.
struct PointwiseForward {
  Tensor x;
  Tensor scale, shift;  // Optional, together.
  float drop = 0;       // Survivors are scaled by 1 / (1 - drop).
  Stream stream;
  Epilogue epilogue;
  Out y;
  MINIDNN_OP(PointwiseForward, x, scale, shift, drop, stream, epilogue, y)

  void check() const {
    MINIDNN_REQUIRE(is_activation(x) && like(y, x));
    MINIDNN_REQUIRE((!scale && !shift) || (is_vector(scale, x.c) && is_vector(shift, x.c)));
    check_dropout(drop, stream);
    epilogue.check(y);
  }
};

// dx = epilogue(dropout(dy) * scale), with the mask drawn again from the same stream.
struct PointwiseBackward {
  Tensor dy;
  Tensor scale;  // Optional.
  float drop = 0;
  Stream stream;
  GradEpilogue epilogue;
  Out dx;
  MINIDNN_OP(PointwiseBackward, dy, scale, drop, stream, epilogue, dx)

  void check() const {
    MINIDNN_REQUIRE(is_activation(dy) && like(dx, dy));
    MINIDNN_REQUIRE(!scale || is_vector(scale, dy.c));
    check_dropout(drop, stream);
    epilogue.check(dx);
  }
};

}  // namespace minidnn
