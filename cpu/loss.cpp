// The losses, each with its gradient in the same pass. Threads share the batch's rows, and the rows' losses
// are added up in order afterwards.
#include <cmath>

#include "cpu/kernel.h"

namespace minidnn::cpu {
namespace {

struct Score {
  float loss = 0;
  bool correct = false;
};

// `scratch` has room for a row of logits.
Score softmax_loss(const SoftmaxLoss& op, int64_t row, float* scratch) {
  const int classes = op.classes, channels = op.logits.c;
  const float* logits = op.logits.data() + row * channels;
  const float* top = std::max_element(logits, logits + classes);
  for (int c = 0; c < classes; c += kLanes) store(scratch + c, math::exp(load(logits + c) - *top));
  double total = 0, below_top = 0;
  for (int c = 0; c < classes; ++c) total += scratch[c];
  const float share = 1 / total;
  for (int c = 0; op.probabilities && c < classes; ++c) op.probabilities.data()[row * classes + c] = scratch[c] * share;
  if (!op.labels) return {};

  const int label = op.labels.data<uint32_t>()[sample_in(op.batch, row, op.labels)] % classes;
  const float weight = op.weights ? op.weights.data()[label] : 1;
  const float on_label = 1 - op.smoothing, on_each = op.smoothing / classes;
  if (op.gradient) {
    float* gradient = op.gradient.data() + row * channels;
    for (int c = 0; c < classes; ++c) {
      gradient[c] = (scratch[c] * share - on_each - (c == label ? on_label : 0)) * weight * op.scale;
    }
    std::fill(gradient + classes, gradient + channels, 0.0f);
  }
  for (int c = 0; op.smoothing != 0 && c < classes; ++c) below_top += *top - logits[c];
  const double loss = std::log(total) + on_label * (*top - logits[label]) + on_each * below_top;
  return {float(weight * loss), top - logits == label};
}

Score squared_loss(const SquaredLoss& op, int64_t row, float*) {
  const int outputs = op.targets.c, channels = op.y.c;
  const float* y = op.y.data() + row * channels;
  const float* target = op.targets.data() + sample_in(op.batch, row, op.targets) * outputs;
  double total = 0;
  for (int c = 0; c < outputs; ++c) total += double{y[c] - target[c]} * (y[c] - target[c]);
  if (op.gradient) {
    float* gradient = op.gradient.data() + row * channels;
    for (int c = 0; c < outputs; ++c) gradient[c] = (y[c] - target[c]) * (2 * op.scale / outputs);
    std::fill(gradient + outputs, gradient + channels, 0.0f);
  }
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
Kernel prepare(const SquaredLoss& op, Context& context) {
  return by_rows("squared error", op, op.y, context, squared_loss);
}

}  // namespace minidnn::cpu
