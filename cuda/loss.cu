// Losses and their gradients, in one kernel. A column of threads shares a sample, each taking 8 channels at a time;
// with few classes that is one thread. If the batch needs several blocks, a second kernel adds up their scores.
#include "cuda/view.h"
#include "minidnn/augment.h"

namespace minidnn::cuda {
namespace {

// A row of the log.
struct Score {
  float loss, correct;

  MINIDNN_DEVICE void merge(const Score& other) { loss += other.loss, correct += other.correct; }
};

// How a batch of outputs is shared out, and where its score goes.
struct Rows {
  Columns columns;
  int n, c, blocks;
  StepTable<float> log;
  Score* block_scores;  // Null if there is one block.

  Rows(Recorder& recorder, const Tensor& y, const Batch& batch, const Tensor& log)
      : columns(Columns::with_depth(ceil_div(y.c / kGroup, 2))),
        n(y.n),
        c(y.c),
        blocks(ceil_div(n, columns.width())),
        log(log, batch.clock),
        block_scores(log && blocks > 1 ? recorder.scratch(DType::u8, blocks, 1, 1, sizeof(Score)).data<Score>()
                                       : nullptr) {}

  // Calls use(offset, channel) for each group that this thread takes of its sample, in rising order.
  template <class Use>
  MINIDNN_DEVICE void for_each_group(Use use) const {
    if (columns.column() >= n) return;
    MINIDNN_ROLLED
    for (int group = columns.rank(); group < c / kGroup; group += columns.depth()) {
      use(columns.column() * c + group * kGroup, group * kGroup);
    }
  }

  // The whole block must call it, each thread with its own part of the score.
  MINIDNN_DEVICE void report(Score score, bool is_total) const {
    score = reduce(score);
    if (threadIdx.x != 0) return;
    if (is_total) {
      log.row()[kLossSum] = score.loss;
      log.row()[kCorrect] = score.correct;
    } else {
      block_scores[blockIdx.x] = score;
    }
  }
};

__global__ void __launch_bounds__(kBlock) add_scores(const Rows rows) {
  Score score{};
  for (int block = threadIdx.x; block < rows.blocks; block += kBlock) score.merge(rows.block_scores[block]);
  rows.report(score, true);
}

// The two samples whose targets a row of the batch mixes. Without mixup they are the same.
struct Blend {
  int64_t own, other;
  float share;  // The other's.

  MINIDNN_DEVICE float operator()(const float* targets, int count, int k) const {
    const float mine = targets[own * count + k];
    return share == 0 ? mine : (1 - share) * mine + share * targets[other * count + k];
  }
};

// Draws each row's mix again, as gather.cu drew it.
class Blends {
 public:
  template <class LossOp>
  Blends(const LossOp& op, const Tensor& targets)
      : samples_(op.batch, targets),
        clock_(op.mixup > 0 ? op.stream.clock.template data<uint32_t>() : nullptr),
        key_(op.stream.key),
        first_(op.stream.first),
        alpha_(op.mixup) {}

  // For the thread's own row. A thread that has none gets the last.
  MINIDNN_DEVICE Blend of(const Rows& rows) const {
    const int row = min(rows.columns.column(), rows.n - 1);
    const Mix mix = clock_ ? Mix(alpha_, key_, clock_[kStep], first_, row, rows.n) : Mix(row);
    return {samples_[row], samples_[mix.partner], mix.share};
  }

 private:
  Samples samples_;
  const uint32_t* clock_;
  uint64_t key_;
  uint32_t first_;
  float alpha_;
};

// The first largest logit.
struct Largest {
  float value;
  int index;

  MINIDNN_DEVICE void merge(const Largest& other) {
    if (other.value > value || (other.value == value && other.index < index)) *this = other;
  }
};

// Over the logits less the largest: the sum of their exponentials, and of their products with the target.
struct Sums {
  float exponentials, expected;

  MINIDNN_DEVICE void merge(const Sums& other) { exponentials += other.exponentials, expected += other.expected; }
};

struct SoftmaxArgs {
  Rows rows;
  View logits, gradient;
  int classes;
  float* probabilities;
  const uint32_t* labels;
  Blends blends;
  const float* weights;
  float smoothing, scale;
};

__global__ void __launch_bounds__(kBlock) softmax_loss(const SoftmaxArgs a) {
  const Columns& columns = a.rows.columns;
  const int row = columns.column();
  const bool labelled = a.labels && row < a.rows.n;
  const Blend blend = a.labels ? a.blends.of(a.rows) : Blend{};
  const int label = a.labels ? a.labels[blend.own] % uint32_t(a.classes) : 0;
  const int other_label = a.labels ? a.labels[blend.other] % uint32_t(a.classes) : 0;
  const float own_weight = (1 - blend.share) * (a.weights ? a.weights[label] : 1);
  const float other_weight = blend.share * (a.weights ? a.weights[other_label] : 1);
  const float weight = own_weight + other_weight;
  // Weighted, so that a row's targets add up to `weight`.
  const auto target = [&](int k) {
    const float hit = (k == label ? own_weight : 0) + (k == other_label ? other_weight : 0);
    return weight * (a.smoothing / a.classes) + hit * (1 - a.smoothing);
  };

  Largest largest{-INFINITY, a.classes};
  a.rows.for_each_group([&](int at, int channel) {
    const Group z = a.logits.load(at);
    MINIDNN_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      if (channel + j < a.classes) largest.merge({z[j], channel + j});
    }
  });
  largest = reduce(largest, columns.width());

  Sums sums{};
  a.rows.for_each_group([&](int at, int channel) {
    const Group z = a.logits.load(at);
    MINIDNN_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      // A logit of minus infinity costs nothing where the target is 0.
      const float shifted = z[j] - largest.value, t = target(channel + j);
      if (channel + j < a.classes) sums.merge({expf(shifted), t != 0 ? t * shifted : 0});
    }
  });
  sums = reduce(sums, columns.width());

  a.rows.for_each_group([&](int at, int channel) {
    const Group z = a.logits.load(at);
    const Group p = each([&](int j) { return expf(z[j] - largest.value) / sums.exponentials; });
    MINIDNN_UNROLL
    for (int j = 0; j < kGroup; ++j) {
      if (a.probabilities && channel + j < a.classes) a.probabilities[row * a.classes + channel + j] = p[j];
    }
    const auto slope = [&](int j) {
      return channel + j < a.classes ? (p[j] * weight - target(channel + j)) * a.scale : 0;
    };
    if (a.gradient) a.gradient.store(at, each(slope));
  });

  if (!a.labels) return;
  const Score score{weight * logf(sums.exponentials) - sums.expected, float(largest.index == label)};
  a.rows.report(labelled && columns.rank() == 0 ? score : Score{}, a.rows.blocks == 1);
}

struct SigmoidArgs {
  Rows rows;
  View logits, gradient;
  int classes;
  float* probabilities;
  const float* targets;
  Blends blends;
  const float* weights;
  float smoothing, scale;
};

__global__ void __launch_bounds__(kBlock) sigmoid_loss(const SigmoidArgs a) {
  const Blend blend = a.targets ? a.blends.of(a.rows) : Blend{};
  Score score{};
  a.rows.for_each_group([&](int at, int channel) {
    const Group logits = a.logits.load(at);
    const auto slope = [&](int j) {
      const int k = channel + j;
      if (k >= a.classes) return 0.0f;
      // Both p and 1 - p come from the smaller exponential, which cannot overflow, and neither by a subtraction.
      const float z = logits[j], tail = expf(-fabsf(z)), larger = 1 / (1 + tail), smaller = tail * larger;
      const float p = z > 0 ? larger : smaller, q = z > 0 ? smaller : larger;
      if (a.probabilities) a.probabilities[a.rows.columns.column() * a.classes + k] = p;
      if (!a.targets) return 0.0f;

      const float t = blend(a.targets, a.classes, k) * (1 - a.smoothing) + a.smoothing / 2;
      const float yes = (a.weights ? a.weights[k] : 1) * t, no = 1 - t, wrong = z > 0 ? no : yes;
      // An infinite logit costs nothing where it is right.
      const float loss = (yes + no) * log1pf(tail) + (wrong != 0 ? wrong * fabsf(z) : 0);
      score.merge({loss, float((z > 0) == (a.targets[blend.own * a.classes + k] > 0.5f))});
      return (no * p - yes * q) * (a.scale / a.classes);
    };
    const Group slopes = each(slope);
    if (a.gradient) a.gradient.store(at, slopes);
  });
  if (a.targets) a.rows.report({score.loss / a.classes, score.correct / a.classes}, a.rows.blocks == 1);
}

struct SquaredArgs {
  Rows rows;
  View y, gradient;
  const float* targets;
  int outputs;
  Blends blends;
  float scale;
};

__global__ void __launch_bounds__(kBlock) squared_loss(const SquaredArgs a) {
  const Blend blend = a.blends.of(a.rows);
  float squares = 0;
  a.rows.for_each_group([&](int at, int channel) {
    const Group y = a.y.load(at);
    const Group error =
        each([&](int j) { return channel + j < a.outputs ? y[j] - blend(a.targets, a.outputs, channel + j) : 0; });
    MINIDNN_UNROLL
    for (int j = 0; j < kGroup; ++j) squares += error[j] * error[j];
    if (a.gradient) a.gradient.store(at, each([&](int j) { return error[j] * (2 * a.scale / a.outputs); }));
  });
  a.rows.report({squares / a.outputs, 0}, a.rows.blocks == 1);
}

template <class Args>
void record_loss(Recorder& recorder, const char* name, void (*kernel)(Args), const Tensor& y, const Tensor& gradient,
                 const Args& args) {
  constexpr size_t kSharedBytes = kBlock * std::max({sizeof(Score), sizeof(Largest), sizeof(Sums)});
  recorder.launch(name, kernel, {dim3(args.rows.blocks), kBlock, kSharedBytes}, args);
  if (!args.rows.block_scores) return;
  recorder.done_with(y);
  recorder.done_with(gradient);  // The backward pass need not wait for the score.
  recorder.launch("sum", add_scores, {dim3(1), kBlock, kSharedBytes}, args.rows);
}

}  // namespace

void record(Recorder& recorder, const SoftmaxLoss& op) {
  record_loss(recorder, "softmax", softmax_loss, op.logits, op.gradient,
              {Rows(recorder, op.logits, op.batch, op.log), op.logits, op.gradient, op.classes, op.probabilities.data(),
               op.labels.data<uint32_t>(), Blends(op, op.labels), op.weights.data(), op.smoothing, op.scale});
}

void record(Recorder& recorder, const SigmoidLoss& op) {
  record_loss(recorder, "sigmoid", sigmoid_loss, op.logits, op.gradient,
              {Rows(recorder, op.logits, op.batch, op.log), op.logits, op.gradient, op.classes, op.probabilities.data(),
               op.targets.data(), Blends(op, op.targets), op.weights.data(), op.smoothing, op.scale});
}

void record(Recorder& recorder, const SquaredLoss& op) {
  record_loss(recorder, "squared error", squared_loss, op.y, op.gradient,
              {Rows(recorder, op.y, op.batch, op.log), op.y, op.gradient, op.targets.data(), op.targets.c,
               Blends(op, op.targets), op.scale});
}

}  // namespace minidnn::cuda
