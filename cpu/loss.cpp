// The losses, each with its gradient in the same pass. Threads share the batch's rows, and the rows' losses
// are added up in order afterwards.
#include <cmath>

#include "cpu/mix.h"

namespace minidnn::cpu {
namespace {

struct Score {
  float loss = 0, correct = 0;
};

// One row's targets, mixed as its image was.
class MixedTargets {
 public:
  template <class LossOp>
  MixedTargets(const LossOp& op, int64_t row, int rows) : mix_(mix_of(op.mixup, op.stream, row, rows)) {
    own_ = op.targets.data() + sample_in(op.batch, row, op.targets) * op.targets.c;
    partners_ = op.targets.data() + sample_in(op.batch, mix_.partner, op.targets) * op.targets.c;
  }

  float own(int c) const { return own_[c]; }
  float operator[](int c) const { return mix_.share > 0 ? own_[c] + (partners_[c] - own_[c]) * mix_.share : own_[c]; }

 private:
  Mix mix_;
  const float *own_, *partners_;
};

// Writes slope(c) for the first `outputs` channels of a row of the gradient, if there is one, and zeros after them.
template <class Slope>
void write_gradient(const Out& out, int64_t row, int outputs, const Slope& slope) {
  if (!out) return;
  float* gradient = out.data() + row * out.c;
  for (int c = 0; c < outputs; ++c) gradient[c] = slope(c);
  std::fill(gradient + outputs, gradient + out.c, 0.0f);
}

// `scratch` has room for a row of logits.
Score softmax_loss(const SoftmaxLoss& op, int64_t row, float* scratch) {
  const int classes = op.classes;
  const float* logits = op.logits.data() + row * op.logits.c;
  const float* top = std::max_element(logits, logits + classes);
  for (int c = 0; c < classes; c += kLanes) store(scratch + c, math::exp(load(logits + c) - *top));
  double total = 0, below_top = 0;
  for (int c = 0; c < classes; ++c) total += scratch[c];
  const float share = 1 / total;
  for (int c = 0; op.probabilities && c < classes; ++c) op.probabilities.data()[row * classes + c] = scratch[c] * share;
  if (!op.labels) return {};

  const Mix mix = mix_of(op.mixup, op.stream, row, op.logits.n);
  const auto label_of = [&](int64_t i) {
    return op.labels.data<uint32_t>()[sample_in(op.batch, i, op.labels)] % classes;
  };
  const auto weight_of = [&](int label) { return op.weights ? op.weights.data()[label] : 1; };
  const int label = label_of(row), other = label_of(mix.partner);
  const float own_weight = (1 - mix.share) * weight_of(label), other_weight = mix.share * weight_of(other);
  const float weight = own_weight + other_weight, on_label = 1 - op.smoothing, on_each = op.smoothing / classes;
  write_gradient(op.gradient, row, classes, [&](int c) {
    const float labelled = (c == label ? own_weight : 0) + (c == other ? other_weight : 0);
    return ((scratch[c] * share - on_each) * weight - on_label * labelled) * op.scale;
  });
  for (int c = 0; op.smoothing != 0 && c < classes; ++c) below_top += *top - logits[c];
  const auto loss_for = [&](int k) { return std::log(total) + on_label * (*top - logits[k]) + on_each * below_top; };
  const double loss = own_weight * loss_for(label) + (mix.share > 0 ? other_weight * loss_for(other) : 0);
  return {float(loss), float(top - logits == label)};
}

Score sigmoid_loss(const SigmoidLoss& op, int64_t row, float* scratch) {
  const int classes = op.classes;
  const float* logits = op.logits.data() + row * op.logits.c;
  for (int c = 0; c < classes; c += kLanes) store(scratch + c, math::sigmoid(load(logits + c)));
  if (op.probabilities) std::copy_n(scratch, classes, op.probabilities.data() + row * classes);
  if (!op.targets) return {};

  const MixedTargets targets(op, row, op.logits.n);
  double loss = 0, correct = 0;
  for (int c = 0; c < classes; ++c) {
    const float z = logits[c], p = scratch[c], target = targets[c] * (1 - op.smoothing) + op.smoothing / 2;
    const float present = target * (op.weights ? op.weights.data()[c] : 1), absent = 1 - target;
    // -log(p) and -log(1 - p) share a term. The one on the logit's wrong side adds |z|, unless it has no weight.
    const float wrong = z > 0 ? absent : present;
    loss += (present + absent) * std::log1p(std::exp(-std::abs(z))) + (wrong != 0 ? wrong * std::abs(z) : 0);
    correct += (z > 0) == (targets.own(c) > 0.5f);
    scratch[c] = absent * p - present * (1 - p);
  }
  write_gradient(op.gradient, row, classes, [&](int c) { return scratch[c] * (op.scale / classes); });
  return {float(loss / classes), float(correct / classes)};
}

Score squared_loss(const SquaredLoss& op, int64_t row, float*) {
  const int outputs = op.targets.c;
  const float* y = op.y.data() + row * op.y.c;
  const MixedTargets targets(op, row, op.y.n);
  double total = 0;
  for (int c = 0; c < outputs; ++c) total += double{y[c] - targets[c]} * (y[c] - targets[c]);
  write_gradient(op.gradient, row, outputs, [&](int c) { return (y[c] - targets[c]) * (2 * op.scale / outputs); });
  return {float(total / outputs)};
}

template <class LossOp, class Row>
Kernel by_rows(const char* name, const LossOp& op, const Tensor& in, Context& context, Row score_row) {
  context.shared.reserve(in.n * sizeof(Score));
  context.reserve(&Worker::tile, in.c);
  return {name, [&op, &in, &context, score_row] {
            Score* scores = context.shared.data<Score>();
            const int64_t tasks = context.tasks_for(in.n, 8 * in.c);
            context.for_each(tasks, [&](int64_t task, Worker& worker) {
              const Range rows = Range{0, in.n}.part(task, tasks);
              for (int64_t row = rows.begin; row < rows.end; ++row)
                scores[row] = score_row(op, row, worker.tile.data());
            });
            if (!op.log) return;
            double loss = 0, correct = 0;
            for (int row = 0; row < in.n; ++row) {
              loss += scores[row].loss;
              correct += scores[row].correct;
            }
            float* log = current_row<float>(op.log, op.batch.clock);
            log[kLossSum] = loss;
            log[kCorrect] = correct;
          }};
}

}  // namespace

Kernel prepare(const SoftmaxLoss& op, Context& context) {
  return by_rows("softmax", op, op.logits, context, softmax_loss);
}
Kernel prepare(const SigmoidLoss& op, Context& context) {
  return by_rows("sigmoid", op, op.logits, context, sigmoid_loss);
}
Kernel prepare(const SquaredLoss& op, Context& context) {
  return by_rows("squared error", op, op.y, context, squared_loss);
}

}  // namespace minidnn::cpu
