// The sums are taken in fp32 over short runs of pixels, and in fp64 across them.
#include "cpu/batch_norm.h"

#include <cmath>

#include "cpu/epilogue.h"

namespace minidnn::cpu {
namespace {

constexpr int kRunPixels = 32;
constexpr int kRunFloats = 2048;  // What is finished at a time, from L1.

using Doubles = VectorOf<double>::Unaligned;

MINIDNN_INLINE Doubles widened(Vec x) { return __builtin_convertvector(x, Doubles); }
MINIDNN_INLINE void add_to(double* totals, Doubles x) { *reinterpret_cast<Doubles*>(totals) += x; }

template <class Visit>
MINIDNN_INLINE void for_each_run(Range pixels, int64_t length, const Visit& visit) {
  for (int64_t begin = pixels.begin; begin < pixels.end; begin += length) visit(pixels.within({begin, begin + length}));
}

// One value a channel, for each of kRows coefficients.
template <int kRows>
class Coefficients {
 public:
  explicit Coefficients(int64_t channels) : vectors_(channels / kLanes), values_(kRows * vectors_) {}
  float* operator[](int row) { return reinterpret_cast<float*>(&values_[row * vectors_]); }
  const float* operator[](int row) const { return reinterpret_cast<const float*>(&values_[row * vectors_]); }

 private:
  struct alignas(sizeof(Vec)) Lanes {
    float values[kLanes];
  };
  int64_t vectors_;
  std::vector<Lanes> values_;
};

class NormForward : public BatchNorm {
 public:
  NormForward(const BatchNormForward& op, Context& context)
      : BatchNorm(op.x, context), op_(op), finisher_(op.epilogue, op.y), scale_(channels_) {
    applied = {&op.x, &op.epilogue.addend, &op.epilogue.pre};
  }

  // Each run is measured from its own first pixel, so that a large mean does not swallow the variance.
  void add_to_sums(Range pixels, int64_t task) const override {
    const int64_t channels = channels_;
    const float* x = op_.x.data();
    double *values = sums_of(task), *squares = values + channels;
    for_each_run(pixels, kRunPixels, [=](Range run) {
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vec origin = load(x + run.begin * channels + c);
        Vec first{}, second{};
        for (int64_t i = run.begin + 1; i < run.end; ++i) {
          const Vec d = load(x + i * channels + c) - origin;
          first += d;
          second += d * d;
        }
        const Doubles total = widened(first) + widened(origin) * double(run.size());
        add_to(values + c, total);
        add_to(squares + c, widened(second) + widened(origin) * (widened(first) + total));
      }
    });
  }

  void apply(Range pixels) const override {
    const int64_t channels = channels_;
    const float *x = op_.x.data(), *mean = op_.mean.data(), *scale = scale_[0], *beta = op_.beta.data();
    float* y = op_.y.data();
    for_each_run(pixels, ceil_div(kRunFloats, channels), [=](Range run) {
      for (int64_t i = run.begin * channels; i < run.end * channels; i += channels) {
        for (int64_t c = 0; c < channels; c += kLanes) {
          store(y + i + c, (load(x + i + c) - load(mean + c)) * load(scale + c) + load(beta + c));
        }
      }
      finisher_(Patch(op_.y, run));
    });
  }

 private:
  void conclude(const double* totals) override {
    const double count = pixels_;
    for (int64_t c = 0; c < channels_; ++c) {
      const double average = totals[c] / count;
      const double variance = std::max(totals[channels_ + c] / count - average * average, 0.0);
      op_.mean.data()[c] = average;
      op_.inverse_std.data()[c] = 1 / std::sqrt(variance + op_.epsilon);
      scale_[0][c] = op_.inverse_std.data()[c] * op_.gamma.data()[c];
      if (!op_.running_mean) continue;
      float &running_mean = op_.running_mean.data()[c], &running_var = op_.running_var.data()[c];
      running_mean += op_.momentum * (average - running_mean);
      running_var += op_.momentum * (variance * count / std::max(count - 1, 1.0) - running_var);
    }
  }

  const BatchNormForward& op_;
  const Finisher finisher_;
  Coefficients<1> scale_;
};

class NormBackward : public BatchNorm {
 public:
  NormBackward(const BatchNormBackward& op, Context& context)
      : BatchNorm(op.x, context), op_(op), finisher_(op.epilogue, op.dx), terms_(channels_) {
    summed = {&op.x};
    applied = {&op.x, &op.dy, &op.epilogue.addend, &op.epilogue.at};
  }

  void add_to_sums(Range pixels, int64_t task) const override {
    with_gradient([&](const auto& gradient) { add_to_sums(pixels, task, gradient); });
  }

  void apply(Range pixels) const override {
    if (op_.dx) with_gradient([&](const auto& gradient) { apply(pixels, gradient); });
  }

 private:
  enum Term { kScale, kOffset, kSlope, kTerms };  // dx = scale * (gradient - offset - slope * (x - mean))

  // Calls use(gradient), where gradient(dy, x - mean, c) is that of the normalisation's own result.
  template <class Use>
  void with_gradient(const Use& use) const {
    if (!op_.beta) return use([](Vec dy, Vec, int64_t) { return dy; });
    const float *inverse_std = op_.inverse_std.data(), *gamma = op_.gamma.data(), *beta = op_.beta.data();
    op_.activation.visit([&](const auto f) {
      if constexpr (!decltype(f)::kSlopeFromOutput) {
        use([=](Vec dy, Vec centred, int64_t c) {
          return dy * f.slope(centred * (load(inverse_std + c) * load(gamma + c)) + load(beta + c));
        });
      }
    });
  }

  template <class Gradient>
  void add_to_sums(Range pixels, int64_t task, const Gradient gradient) const {
    const int64_t channels = channels_;
    const float *x = op_.x.data(), *dy = op_.dy.data(), *mean = op_.mean.data();
    double *gradients = sums_of(task), *products = gradients + channels;
    for_each_run(pixels, kRunPixels, [=](Range run) {
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vec centre = load(mean + c);
        Vec first{}, second{};
        for (int64_t i = run.begin; i < run.end; ++i) {
          const Vec centred = load(x + i * channels + c) - centre;
          const Vec g = gradient(load(dy + i * channels + c), centred, c);
          first += g;
          second += g * centred;
        }
        add_to(gradients + c, widened(first));
        add_to(products + c, widened(second));
      }
    });
  }

  template <class Gradient>
  void apply(Range pixels, const Gradient gradient) const {
    const int64_t channels = channels_;
    const float *x = op_.x.data(), *dy = op_.dy.data(), *mean = op_.mean.data();
    const float *scale = terms_[kScale], *offset = terms_[kOffset], *slope = terms_[kSlope];
    float* dx = op_.dx.data();
    for_each_run(pixels, ceil_div(kRunFloats, channels), [=](Range run) {
      for (int64_t i = run.begin * channels; i < run.end * channels; i += channels) {
        for (int64_t c = 0; c < channels; c += kLanes) {
          const Vec centred = load(x + i + c) - load(mean + c), g = gradient(load(dy + i + c), centred, c);
          store(dx + i + c, load(scale + c) * (g - load(offset + c) - load(slope + c) * centred));
        }
      }
      finisher_(Patch(op_.dx, run));
    });
  }

  void conclude(const double* totals) override {
    for (int64_t c = 0; c < channels_; ++c) {
      const double inverse_std = op_.inverse_std.data()[c];
      op_.dbeta.data()[c] = totals[c];
      op_.dgamma.data()[c] = totals[channels_ + c] * inverse_std;
      terms_[kScale][c] = op_.gamma.data()[c] * inverse_std;
      terms_[kOffset][c] = totals[c] / pixels_;
      terms_[kSlope][c] = totals[channels_ + c] * inverse_std * inverse_std / pixels_;
    }
  }

  const BatchNormBackward& op_;
  const Finisher finisher_;
  Coefficients<kTerms> terms_;
};

}  // namespace

std::shared_ptr<BatchNorm> BatchNorm::of(const BatchNormForward& op, Context& context) {
  return std::make_shared<NormForward>(op, context);
}

std::shared_ptr<BatchNorm> BatchNorm::of(const BatchNormBackward& op, Context& context) {
  return std::make_shared<NormBackward>(op, context);
}

BatchNorm::BatchNorm(const Tensor& x, Context& context)
    : pixels_(x.pixels()), channels_(x.c), context_(context), tasks_(context.tasks_for(pixels_, x.c)) {
  context.norm_sums.reserve(tasks_ * 2 * channels_ * sizeof(double));
}

void BatchNorm::leave_sums(int64_t tasks) {
  sums_ = false;
  tasks_ = tasks;
  context_.norm_sums.reserve(tasks_ * 2 * channels_ * sizeof(double));
}

void BatchNorm::clear_sums(int64_t task) const { std::fill_n(sums_of(task), 2 * channels_, 0.0); }

void BatchNorm::run() {
  if (sums_) {
    context_.for_each(tasks_, [&](int64_t task, Worker&) {
      clear_sums(task);
      add_to_sums(Range{0, pixels_}.part(task, tasks_), task);
    });
  }
  double* totals = sums_of(0);
  for (int64_t task = 1; task < tasks_; ++task) {
    for (int64_t i = 0; i < 2 * channels_; ++i) totals[i] += sums_of(task)[i];
  }
  conclude(totals);
  if (applies_) context_.for_ranges(pixels_, channels_, [&](Range pixels) { apply(pixels); });
}

std::string BatchNorm::name() const {
  return std::string("batch norm") + (sums_ ? "" : ", summed early") + (applies_ ? "" : ", applied late");
}

}  // namespace minidnn::cpu
