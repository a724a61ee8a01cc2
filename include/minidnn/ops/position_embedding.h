// A transformer's learnt positions. The pixels of x, in row-major order, become tokens [n, 1, tokens, c], after a
// learnt class token if there is one. (Taking that token out again is a PoolForward with a window of one pixel.)
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

inline bool are_tokens_of(const Tensor& tokens, const Tensor& x, bool class_token) {
  return is_activation(x) && tokens.w - int{class_token} == int64_t{x.h} * x.w &&
         has_shape(tokens, x.dtype, x.n, 1, tokens.w, x.c);
}

// y = epilogue([token, x's pixels] + positions)
struct PositionForward {
  Tensor x;
  Tensor token;      // Optional.
  Tensor positions;  // f32 [1, 1, tokens, c]
  Epilogue epilogue;
  Out y;
  MINIDNN_OP(PositionForward, x, token, positions, epilogue, y)

  void check() const {
    MINIDNN_REQUIRE(are_tokens_of(y, x, bool(token)));
    MINIDNN_REQUIRE(!token || is_vector(token, x.c));
    MINIDNN_REQUIRE(has_shape(positions, DType::f32, 1, 1, y.w, y.c));
    epilogue.check(y);
  }
};

// dx = epilogue(dy without the class token), dpositions = dy summed over the samples, and dtoken is its first row.
struct PositionBackward {
  Tensor dy;
  bool class_token = false;
  GradEpilogue epilogue;
  Out dx;                  // Optional.
  Out dpositions, dtoken;  // Optional, f32; dtoken only with dpositions and a class token.
  MINIDNN_OP(PositionBackward, dy, class_token, epilogue, dx, dpositions, dtoken)

  void check() const {
    MINIDNN_REQUIRE(is_activation(dy) && dy.h == 1 && (!dx || are_tokens_of(dy, dx, class_token)));
    MINIDNN_REQUIRE(!dpositions || has_shape(dpositions, DType::f32, 1, 1, dy.w, dy.c));
    MINIDNN_REQUIRE(!dtoken || (class_token && dpositions && is_vector(dtoken, dy.c)));
    if (dx) epilogue.check(dx);
  }
};

}  // namespace minidnn
