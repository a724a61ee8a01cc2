// The optimiser's step: clipping, decay, momentum, the update and the running average, in one pass.
#include "cpu/update.h"

#include <numeric>

#include "minidnn/update.h"

namespace minidnn::cpu {
namespace {

double add_squares(const float* x, Range vectors) {
  constexpr int kRun = 64;  // Vectors summed in fp32 before the sum moves to fp64.
  double total = 0;
  for (int64_t begin = vectors.begin; begin < vectors.end; begin += kRun) {
    Vec squares{};
    for (int64_t i = begin; i < std::min(begin + kRun, vectors.end); ++i)
      squares += load(x + i * kLanes) * load(x + i * kLanes);
    total += sum(squares);
  }
  return total;
}

void advance(uint32_t* clock) {
  for (int slot = 0; slot < kClockSlots; ++slot) ++clock[slot];
}

}  // namespace

void update(const Update& op, Range elements, const float* gradient) {
  UpdateRule rule{{}, op.momentum, op.beta2, op.epsilon, op.nesterov};
  memcpy(&rule.rates, current_row<float>(op.rates, op.clock), sizeof rule.rates);
  rule.rates.learning_rate *= op.rate_factor;
  const float clip = op.sum_of_squares ? clip_factor(*op.sum_of_squares.data(), op.max_norm) : 1;
  float *parameters = op.parameters.data(), *velocity = op.velocity.data();
  float *second_moment = op.second_moment.data(), *average = op.average.data();
  const int64_t decayed = op.decayed;
  const float full_decay = op.decay;
  for (int64_t i = elements.begin; i < elements.end; i += kLanes, gradient += kLanes) {
    const Vec g = load(gradient) * clip;
    const float decay = i < decayed ? full_decay : 0;
    Vec w = load(parameters + i), v = load(velocity + i);
    if (second_moment) {
      Vec s = load(second_moment + i);
      rule.adamw(g, decay, w, v, s, [](Vec x) { return sqrt(x); });
      store(second_moment + i, s);
    } else {
      rule.sgd(g, decay, w, v);
    }
    store(parameters + i, w);
    store(velocity + i, v);
    if (average) {
      Vec a = load(average + i);
      rule.average(w, a);
      store(average + i, a);
    }
  }
}

Kernel prepare(const Update& op, Context& context, std::vector<Range> done) {
  std::sort(done.begin(), done.end(), [](Range a, Range b) { return a.begin < b.begin; });
  done.push_back({op.parameters.size(), op.parameters.size()});
  return {op.second_moment ? "adamw" : "sgd", [&op, &context, done] {
            int64_t begin = 0;
            for (Range skipped : done) {
              context.for_ranges((skipped.begin - begin) / kLanes, kLanes, [&](Range vectors) {
                const Range elements{begin + vectors.begin * kLanes, begin + vectors.end * kLanes};
                update(op, elements, op.gradient.data() + elements.begin);
              });
              begin = skipped.end;
            }
          }};
}

Kernel prepare(const SumOfSquares& op, Context& context) {
  const Range vectors{0, op.x.size() / kLanes};
  const int64_t tasks = context.tasks_for(vectors.size(), kLanes);
  context.shared.reserve(tasks * sizeof(double));
  return {"sum of squares", [&op, &context, vectors, tasks] {
            double* parts = context.shared.data<double>();
            context.for_each(tasks,
                             [&](int64_t i, Worker&) { parts[i] = add_squares(op.x.data(), vectors.part(i, tasks)); });
            *op.sum.data() = std::accumulate(parts, parts + tasks, 0.0);
          }};
}

Kernel prepare(const Advance& op, Context&) {
  return {"advance", [&op] { advance(op.clock.data<uint32_t>()); }};
}

}  // namespace minidnn::cpu
