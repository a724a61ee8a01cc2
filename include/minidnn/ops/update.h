// The optimiser's step, with what it needs before and after: the gradient's norm and the clock.
#pragma once

#include "minidnn/op_parts.h"
#include "minidnn/update.h"

namespace minidnn {

// sum[0] = the sum of x's squares, for clipping.
struct SumOfSquares {
  Tensor x;  // f32, a multiple of Traits::channel_multiple long.
  Out sum;
  MINIDNN_OP(SumOfSquares, x, sum)

  void check() const { MINIDNN_REQUIRE(is_flat(x) && is_vector(sum, 1)); }
};

// One optimiser step on a stretch of the flat buffers: see minidnn/update.h for the rules. The tensors are
// f32 and equally long; that length and `decayed` are multiples of Traits::channel_multiple.
struct Update {
  Tensor gradient;  // A part that the same program computes for this op alone may never be stored.
  Tensor clock;
  Tensor rates;           // f32 [steps, 1, 1, kRateColumns]
  float rate_factor = 1;  // Multiplies the table's learning rate.
  float momentum = 0;
  bool nesterov = false;
  float beta2 = 0, epsilon = 0;
  float decay = 0;
  int decayed = 0;        // Weight decay applies to this many leading elements.
  Tensor sum_of_squares;  // Optional: the gradient is scaled down to a norm of at most max_norm.
  float max_norm = 0;
  Out parameters, velocity;
  Out second_moment;  // Present for AdamW, empty for SGD.
  Out average;        // Optional running average of the parameters.
  Out mirror;         // Optional bf16 copy of the new parameters, for a bf16 device's convolutions.
  MINIDNN_OP(Update, gradient, clock, rates, rate_factor, momentum, nesterov, beta2, epsilon, decay, decayed,
             sum_of_squares, max_norm, parameters, velocity, second_moment, average, mirror)

  void check() const {
    MINIDNN_REQUIRE(is_flat(parameters) && like(gradient, parameters) && like(velocity, parameters));
    MINIDNN_REQUIRE(!second_moment || like(second_moment, parameters));
    MINIDNN_REQUIRE(!average || like(average, parameters));
    MINIDNN_REQUIRE(!mirror || (has_activation_type(mirror) && shaped_as(mirror, DType::bf16, parameters)));
    MINIDNN_REQUIRE(decayed >= 0 && decayed <= parameters.size() && is_whole_vectors(parameters, decayed));
    MINIDNN_REQUIRE(is_clock(clock) && is_table(rates, DType::f32, kRateColumns));
    MINIDNN_REQUIRE(!sum_of_squares || is_vector(sum_of_squares, 1));
  }
};

// Adds one to each slot of the clock.
struct Advance {
  Out clock;
  MINIDNN_OP(Advance, clock)

  void check() const { MINIDNN_REQUIRE(is_clock(clock)); }
};

}  // namespace minidnn
