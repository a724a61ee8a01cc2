// Batch normalisation in training. With fixed statistics it is a PointwiseForward, or part of a convolution's weights.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

// On a host device, (x - mean) * inverse_std can stand in for x, as IEEE half precision in a u16 tensor.
inline bool is_input_of_norm(const Tensor& x, const Tensor& like_it, bool may_be_standardized) {
  const bool is_standardized = may_be_standardized && is_on_host(x) && shaped_as(x, DType::u16, like_it);
  return is_activation(like_it) && (like(x, like_it) || is_standardized);
}

// y = epilogue((x - mean) * inverse_std * gamma + beta), with the batch's own statistics per channel
// and inverse_std = 1 / sqrt(population variance + epsilon).
struct BatchNormForward {
  Tensor x, gamma, beta;
  float epsilon = 0;
  float momentum = 0;             // running += momentum * (batch - running)
  Out running_mean, running_var;  // Optional, together. The variance is the sample one, or 0 for one value.
  Out mean, inverse_std;
  Epilogue epilogue;
  Out y;
  // Both only on a host device.
  Out standardized;    // Optional. y is then computed from these rounded values.
  bool again = false;  // mean and inverse_std hold an earlier op's results, and are only read. x may be standardised.
  MINIDNN_OP(BatchNormForward, x, gamma, beta, epsilon, momentum, running_mean, running_var, mean, inverse_std,
             epilogue, y, standardized, again)

  void check() const {
    MINIDNN_REQUIRE(is_input_of_norm(x, y, again));
    MINIDNN_REQUIRE(!standardized || (is_on_host(standardized) && shaped_as(standardized, DType::u16, y)));
    MINIDNN_REQUIRE(!again || (is_on_host(x) && !standardized && !running_mean));
    MINIDNN_REQUIRE(is_vector(gamma, x.c) && is_vector(beta, x.c));
    MINIDNN_REQUIRE(is_vector(mean, x.c) && is_vector(inverse_std, x.c));
    MINIDNN_REQUIRE((!running_mean && !running_var) || (is_vector(running_mean, x.c) && is_vector(running_var, x.c)));
    MINIDNN_REQUIRE(epsilon > 0);
    epilogue.check(y);
  }
};

// With `beta`, dy is the gradient at the output of the forward op's activation. The op then applies that derivative
// itself, working the activation's input out again from x, so that the forward op need not store it.
struct BatchNormBackward {
  Tensor x, dy, gamma, mean, inverse_std;  // x may be standardised.
  Tensor beta;             // Optional, and only on a host device: a GPU takes the sums in the kernel that writes dy.
  Activation activation;   // With beta: one whose slope follows from its input, and not a table.
  bool spends_dy = false;  // A hint, with beta: nothing will read dy again, so the op may overwrite it.
  GradEpilogue epilogue;
  Out dx;  // Optional.
  Out dgamma, dbeta;
  MINIDNN_OP(BatchNormBackward, x, dy, gamma, mean, inverse_std, beta, activation, spends_dy, epilogue, dx, dgamma,
             dbeta)

  void check() const {
    MINIDNN_REQUIRE(is_input_of_norm(x, dy, true) && (!dx || like(dx, dy)));
    MINIDNN_REQUIRE(is_vector(gamma, x.c) && is_vector(mean, x.c) && is_vector(inverse_std, x.c));
    MINIDNN_REQUIRE(activation.kind != Activation::kTable);
    bool from_input = false;
    activation.visit([&](auto f) { from_input = !f.kSlopeFromOutput; });
    MINIDNN_REQUIRE(beta ? is_on_host(beta) && is_vector(beta, x.c) && from_input
                         : activation.kind == Activation::kIdentity);
    MINIDNN_REQUIRE(is_vector(dgamma, x.c) && is_vector(dbeta, x.c));
    epilogue.check(dy);
  }
};

}  // namespace minidnn
