// The losses, each with its gradient.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

// The columns of a loss op's log, an f32 [steps, 1, 1, kLogColumns] table with a row a step: the sum
// of the batch's losses, and how many samples had their label as the first largest logit.
enum LogColumn { kLossSum, kCorrect, kLogColumns };

inline void check_loss(const Tensor& y, const Batch& batch, const Tensor& gradient, const Tensor& log) {
  batch.check(y.n);
  MINIDNN_REQUIRE(!gradient || (has_activation_type(gradient) && shaped_as(gradient, gradient.dtype, y)));
  MINIDNN_REQUIRE(is_table(log, DType::f32, kLogColumns));
}

// Softmax over the first `classes` channels, with cross-entropy and its gradient if there are labels.
// A sample's target is (1 - smoothing) on its label plus smoothing / classes everywhere, and its loss
// is multiplied by its label's weight.
struct SoftmaxLoss {
  Tensor logits;  // [n, 1, 1, c], f32 or the activation type.
  int classes = 0;
  Out probabilities;  // Optional; f32 [n, 1, 1, classes].
  Tensor labels;      // Optional; i32 [samples, 1, 1, 1], taken as unsigned modulo classes.
  Batch batch;        // With labels, as is the log.
  Tensor weights;     // Optional; f32 [1, 1, 1, classes].
  float smoothing = 0;
  float scale = 1;  // Multiplies the gradient: 1 / the global batch's size.
  Out gradient;     // Optional; shaped as the logits, in the activation type, zero past `classes`.
  Out log;
  MINIDNN_OP(SoftmaxLoss, logits, classes, probabilities, labels, batch, weights, smoothing, scale, gradient, log)

  void check() const {
    MINIDNN_REQUIRE(classes >= 1 && classes <= logits.c);
    MINIDNN_REQUIRE(is_logits(logits) && logits.h == 1 && logits.w == 1);
    MINIDNN_REQUIRE(!probabilities || has_shape(probabilities, DType::f32, logits.n, 1, 1, classes));
    MINIDNN_REQUIRE(!weights || is_vector(weights, classes));
    if (labels) {
      MINIDNN_REQUIRE(is_table(labels, DType::i32, 1));
      check_loss(logits, batch, gradient, log);
    } else {
      MINIDNN_REQUIRE(!gradient && !log);
    }
  }
};

// A sample's loss is the mean over the targets' channels of (y - target)^2. kCorrect is logged as 0.
struct SquaredLoss {
  Tensor y;        // [n, 1, 1, c], f32 or the activation type.
  Tensor targets;  // f32 [samples, 1, 1, outputs <= c]
  Batch batch;
  float scale = 1;
  Out gradient;  // Optional; as SoftmaxLoss's.
  Out log;
  MINIDNN_OP(SquaredLoss, y, targets, batch, scale, gradient, log)

  void check() const {
    MINIDNN_REQUIRE(is_logits(y) && y.h == 1 && y.w == 1);
    MINIDNN_REQUIRE(is_table(targets, DType::f32, targets.c) && targets.c <= y.c);
    check_loss(y, batch, gradient, log);
  }
};

}  // namespace minidnn
