// The losses, each with its gradient.
//
// For a batch that Gather mixed, give a loss Gather's `augment.mixup` and `stream`. A row's targets are then mixed as
// its image was (see augment.h), and kCorrect goes by the row's own sample, which has the larger share.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

// The columns of a loss op's log, an f32 [steps, 1, 1, kLogColumns] table with a row a step: the sum
// of the batch's losses, and how many samples had their label as the first largest logit.
enum LogColumn { kLossSum, kCorrect, kLogColumns };

template <class LossOp>
void check_loss(const Tensor& y, const LossOp& op) {
  const Tensor &gradient = op.gradient, &log = op.log;
  op.batch.check(y.n);
  MINIDNN_REQUIRE(op.mixup == 0 || (op.mixup > 0 && is_clock(op.stream.clock)));
  MINIDNN_REQUIRE(!gradient || (has_activation_type(gradient) && shaped_as(gradient, gradient.dtype, y)));
  MINIDNN_REQUIRE(is_table(log, DType::f32, kLogColumns));
}

template <class LossOp>
void check_classifier(const LossOp& op, const Tensor& targets) {
  MINIDNN_REQUIRE(op.classes >= 1 && op.classes <= op.logits.c);
  MINIDNN_REQUIRE(is_logits(op.logits) && op.logits.h == 1 && op.logits.w == 1);
  MINIDNN_REQUIRE(!op.probabilities || has_shape(op.probabilities, DType::f32, op.logits.n, 1, 1, op.classes));
  MINIDNN_REQUIRE(!op.weights || is_vector(op.weights, op.classes));
  if (targets) {
    check_loss(op.logits, op);
  } else {
    MINIDNN_REQUIRE(!op.gradient && !op.log);
  }
}

// Softmax over the first `classes` channels, with cross-entropy and its gradient if there are labels.
// A sample's target is (1 - smoothing) on its label plus smoothing / classes everywhere, and its loss
// is multiplied by its label's weight. A mixed row's loss is the mix of those for its two labels.
struct SoftmaxLoss {
  Tensor logits;  // [n, 1, 1, c], f32 or the activation type.
  int classes = 0;
  Out probabilities;  // Optional; f32 [n, 1, 1, classes].
  Tensor labels;      // Optional; i32 [samples, 1, 1, 1], taken as unsigned modulo classes.
  Batch batch;        // With labels, as is the log.
  Tensor weights;     // Optional; f32 [1, 1, 1, classes].
  float smoothing = 0;
  float mixup = 0;
  Stream stream;
  float scale = 1;  // Multiplies the gradient: 1 / the global batch's size.
  Out gradient;     // Optional; shaped as the logits, in the activation type, zero past `classes`.
  Out log;
  MINIDNN_OP(SoftmaxLoss, logits, classes, probabilities, labels, batch, weights, smoothing, mixup, stream, scale,
             gradient, log)

  void check() const {
    check_classifier(*this, labels);
    MINIDNN_REQUIRE(!labels || is_table(labels, DType::i32, 1));
  }
};

// A sigmoid on each of the first `classes` channels, with binary cross-entropy and its gradient if there are targets.
// With t = target * (1 - smoothing) + smoothing / 2, a sample's loss is the mean over the classes of
// -weight * t * log(p) - (1 - t) * log(1 - p). It adds to kCorrect the share of its classes for which (logit > 0) is
// (target > 0.5).
struct SigmoidLoss {
  Tensor logits;  // [n, 1, 1, c], f32 or the activation type.
  int classes = 0;
  Out probabilities;  // Optional; f32 [n, 1, 1, classes].
  Tensor targets;     // Optional; f32 [samples, 1, 1, classes], from 0 to 1.
  Batch batch;        // With targets, as is the log.
  Tensor weights;     // Optional; f32 [1, 1, 1, classes].
  float smoothing = 0;
  float mixup = 0;
  Stream stream;
  float scale = 1;
  Out gradient;  // Optional; as SoftmaxLoss's.
  Out log;
  MINIDNN_OP(SigmoidLoss, logits, classes, probabilities, targets, batch, weights, smoothing, mixup, stream, scale,
             gradient, log)

  void check() const {
    check_classifier(*this, targets);
    MINIDNN_REQUIRE(!targets || is_table(targets, DType::f32, classes));
  }
};

// A sample's loss is the mean over the targets' channels of (y - target)^2. kCorrect is logged as 0.
struct SquaredLoss {
  Tensor y;        // [n, 1, 1, c], f32 or the activation type.
  Tensor targets;  // f32 [samples, 1, 1, outputs <= c]
  Batch batch;
  float mixup = 0;
  Stream stream;
  float scale = 1;
  Out gradient;  // Optional; as SoftmaxLoss's.
  Out log;
  MINIDNN_OP(SquaredLoss, y, targets, batch, mixup, stream, scale, gradient, log)

  void check() const {
    MINIDNN_REQUIRE(is_logits(y) && y.h == 1 && y.w == 1);
    MINIDNN_REQUIRE(is_table(targets, DType::f32, targets.c) && targets.c <= y.c);
    check_loss(y, *this);
  }
};

}  // namespace minidnn
