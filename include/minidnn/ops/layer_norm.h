// Layer normalisation, over the first `channels` channels of each pixel. The padding after them counts for nothing,
// and is zero in what both ops hand to their epilogues.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

inline bool is_per_pixel(const Tensor& t, const Tensor& x) { return has_shape(t, DType::f32, x.n, x.h, x.w, 1); }

// y = epilogue((x - mean) * inverse_std * gamma + beta), with inverse_std = 1 / sqrt(population variance + epsilon).
struct LayerNormForward {
  Tensor x;
  int channels = 0;
  Tensor gamma, beta;
  float epsilon = 0;
  Out mean, inverse_std;  // Optional, together; f32 [n, h, w, 1].
  Epilogue epilogue;
  Out y;
  MINIDNN_OP(LayerNormForward, x, channels, gamma, beta, epsilon, mean, inverse_std, epilogue, y)

  void check() const {
    MINIDNN_REQUIRE(is_activation(x) && like(y, x) && channels >= 1 && channels <= x.c);
    MINIDNN_REQUIRE(is_vector(gamma, x.c) && is_vector(beta, x.c));
    MINIDNN_REQUIRE((!mean && !inverse_std) || (is_per_pixel(mean, x) && is_per_pixel(inverse_std, x)));
    MINIDNN_REQUIRE(epsilon > 0);
    epilogue.check(y);
  }
};

struct LayerNormBackward {
  Tensor x, dy;
  int channels = 0;
  Tensor gamma, mean, inverse_std;
  GradEpilogue epilogue;
  Out dx;             // Optional.
  Out dgamma, dbeta;  // Optional, together; zero past `channels`.
  MINIDNN_OP(LayerNormBackward, x, dy, channels, gamma, mean, inverse_std, epilogue, dx, dgamma, dbeta)

  void check() const {
    MINIDNN_REQUIRE(is_activation(x) && like(dy, x) && (!dx || like(dx, x)) && channels >= 1 && channels <= x.c);
    MINIDNN_REQUIRE(is_vector(gamma, x.c) && is_per_pixel(mean, x) && is_per_pixel(inverse_std, x));
    MINIDNN_REQUIRE((!dgamma && !dbeta) || (is_vector(dgamma, x.c) && is_vector(dbeta, x.c)));
    epilogue.check(x);
  }
};

}  // namespace minidnn
