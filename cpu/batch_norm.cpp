// The sums are taken in fp32 over short runs of pixels, and in fp64 across them.
#include "cpu/batch_norm.h"

#include <cmath>

#include "cpu/epilogue.h"
#include "cpu/half.h"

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

// Calls visit(c, count) for all channels: a pair of vectors at a time, whose sums then overlap, and any that is left.
template <class Visit>
MINIDNN_INLINE void for_each_column(int64_t channels, const Visit& visit) {
  int64_t c = 0;
  for (; c + kLanes < channels; c += 2 * kLanes) visit(c, std::integral_constant<int, 2>());
  if (c < channels) visit(c, std::integral_constant<int, 1>());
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

// Calls use(centred), where centred(i, c) is x - mean at element i, of channel c; or that times inverse_std, if x is
// standardised already.
template <class Use>
MINIDNN_INLINE void with_centred(const Tensor& x, const Tensor& mean, const Use& use) {
  if (x.dtype == DType::u16) return use([z = x.data<uint16_t>()](int64_t i, int64_t) { return load_half(z + i); });
  use([x = x.data(), mean = mean.data()](int64_t i, int64_t c) { return load(x + i) - load(mean + c); });
}

// What takes those values to the normalisation's result, before beta.
MINIDNN_INLINE Vec gain_of(bool is_standardized, const float* gamma, const float* inverse_std) {
  return is_standardized ? load(gamma) : load(gamma) * load(inverse_std);
}

class NormForward : public BatchNorm {
 public:
  NormForward(const BatchNormForward& op, Context& context)
      : BatchNorm(op.x, context), op_(op), finisher_(op.epilogue, op.y), gain_(channels_) {
    applied = {&op.x, &op.epilogue.addend, &op.epilogue.pre, &op.standardized};
    if (op.again) leave_sums(0);
  }

  // Each run is measured from its own first pixel, so that a large mean does not swallow the variance.
  void add_to_sums(Range pixels, int64_t task) const override {
    const int64_t channels = channels_;
    const float* x = op_.x.data();
    double *values = sums_of(task), *squares = values + channels;
    for_each_run(pixels, kRunPixels, [=](Range run) {
      for_each_column(channels, [=](int64_t c, auto count) {
        constexpr int kCount = decltype(count)::value;
        Vec origin[kCount], first[kCount] = {}, second[kCount] = {};
        MINIDNN_UNROLL
        for (int j = 0; j < kCount; ++j) origin[j] = load(x + run.begin * channels + c + j * kLanes);
        for (int64_t i = run.begin + 1; i < run.end; ++i) {
          MINIDNN_UNROLL
          for (int j = 0; j < kCount; ++j) {
            const Vec d = load(x + i * channels + c + j * kLanes) - origin[j];
            first[j] += d;
            second[j] += d * d;
          }
        }
        MINIDNN_UNROLL
        for (int j = 0; j < kCount; ++j) {
          const Doubles total = widened(first[j]) + widened(origin[j]) * double(run.size());
          add_to(values + c + j * kLanes, total);
          add_to(squares + c + j * kLanes, widened(second[j]) + widened(origin[j]) * (widened(first[j]) + total));
        }
      });
    });
  }

  void apply(Range pixels) const override {
    with_centred(op_.x, op_.mean, [&](const auto centred) {
      if (!op_.standardized) return apply(pixels, centred);
      apply(pixels, [centred, z = op_.standardized.data<uint16_t>(), inverse_std = op_.inverse_std.data()](
                        int64_t i, int64_t c) { return store_half(z + i, centred(i, c) * load(inverse_std + c)); });
    });
  }

 private:
  template <class Input>
  void apply(Range pixels, const Input input) const {
    const int64_t channels = channels_;
    const float *gain = gain_[0], *beta = op_.beta.data();
    float* y = op_.y.data();
    for_each_run(pixels, ceil_div(kRunFloats, channels), [=](Range run) {
      for (int64_t i = run.begin * channels; i < run.end * channels; i += channels) {
        for (int64_t c = 0; c < channels; c += kLanes)
          store(y + i + c, input(i + c, c) * load(gain + c) + load(beta + c));
      }
      finisher_(Patch(op_.y, run));
    });
  }

  void conclude(const double* totals) override {
    if (!op_.again) find_statistics(totals);
    const bool is_standardized = op_.standardized || op_.x.dtype == DType::u16;
    for (int64_t c = 0; c < channels_; c += kLanes) {
      store(gain_[0] + c, gain_of(is_standardized, op_.gamma.data() + c, op_.inverse_std.data() + c));
    }
  }

  void find_statistics(const double* totals) const {
    const double count = pixels_;
    for (int64_t c = 0; c < channels_; ++c) {
      const double average = totals[c] / count;
      const double variance = std::max(totals[channels_ + c] / count - average * average, 0.0);
      op_.mean.data()[c] = average;
      op_.inverse_std.data()[c] = 1 / std::sqrt(variance + op_.epsilon);
      if (!op_.running_mean) continue;
      float &running_mean = op_.running_mean.data()[c], &running_var = op_.running_var.data()[c];
      running_mean += op_.momentum * (average - running_mean);
      running_var += op_.momentum * (variance * count / std::max(count - 1, 1.0) - running_var);
    }
  }

  const BatchNormForward& op_;
  const Finisher finisher_;
  Coefficients<1> gain_;
};

class NormBackward : public BatchNorm {
 public:
  NormBackward(const BatchNormBackward& op, Context& context)
      : BatchNorm(op.x, context), op_(op), finisher_(op.epilogue, op.dx), terms_(channels_) {
    summed = {&op.x};
    applied = {&op.x, &op.dy, &op.epilogue.addend, &op.epilogue.at};
  }

  void add_to_sums(Range pixels, int64_t task) const override {
    with_terms(bool(op_.beta), [&](auto centred, auto gradient) { add_to_sums(pixels, task, centred, gradient); });
  }

  void apply(Range pixels) const override {
    const bool has_slope = op_.beta && !op_.spends_dy;
    if (op_.dx) with_terms(has_slope, [&](auto centred, auto gradient) { apply(pixels, centred, gradient); });
  }

 private:
  enum Term { kScale, kOffset, kSlope, kTerms };  // dx = scale * (gradient - offset - slope * centred)

  // Calls use(centred, gradient), where gradient(dy, centred, c) is that of the normalisation's own result.
  template <class Use>
  void with_terms(bool has_slope, const Use& use) const {
    with_centred(op_.x, op_.mean, [&](const auto centred) {
      if (!has_slope) return use(centred, [](float* dy, Vec, int64_t) { return load(dy); });
      const float *inverse_std = op_.inverse_std.data(), *gamma = op_.gamma.data(), *beta = op_.beta.data();
      const bool is_standardized = op_.x.dtype == DType::u16, spends_dy = op_.spends_dy;
      op_.activation.visit([&](const auto f) {
        if constexpr (!decltype(f)::kSlopeFromOutput) {
          use(centred, [=](float* dy, Vec x, int64_t c) {
            const Vec g = load(dy) * f.slope(x * gain_of(is_standardized, gamma + c, inverse_std + c) + load(beta + c));
            if (spends_dy) store(dy, g);
            return g;
          });
        }
      });
    });
  }

  template <class Centred, class Gradient>
  void add_to_sums(Range pixels, int64_t task, const Centred centred, const Gradient gradient) const {
    const int64_t channels = channels_;
    float* dy = op_.dy.data();
    double *gradients = sums_of(task), *products = gradients + channels;
    for_each_run(pixels, kRunPixels, [=](Range run) {
      for_each_column(channels, [=](int64_t c, auto count) {
        constexpr int kCount = decltype(count)::value;
        Vec first[kCount] = {}, second[kCount] = {};
        for (int64_t i = run.begin * channels + c; i < run.end * channels; i += channels) {
          MINIDNN_UNROLL
          for (int j = 0; j < kCount; ++j) {
            const Vec x = centred(i + j * kLanes, c + j * kLanes), g = gradient(dy + i + j * kLanes, x, c + j * kLanes);
            first[j] += g;
            second[j] += g * x;
          }
        }
        MINIDNN_UNROLL
        for (int j = 0; j < kCount; ++j) {
          add_to(gradients + c + j * kLanes, widened(first[j]));
          add_to(products + c + j * kLanes, widened(second[j]));
        }
      });
    });
  }

  template <class Centred, class Gradient>
  void apply(Range pixels, const Centred centred, const Gradient gradient) const {
    const int64_t channels = channels_;
    const float *scale = terms_[kScale], *offset = terms_[kOffset], *slope = terms_[kSlope];
    float *dy = op_.dy.data(), *dx = op_.dx.data();
    for_each_run(pixels, ceil_div(kRunFloats, channels), [=](Range run) {
      for (int64_t i = run.begin * channels; i < run.end * channels; i += channels) {
        for (int64_t c = 0; c < channels; c += kLanes) {
          const Vec x = centred(i + c, c), g = gradient(dy + i + c, x, c);
          store(dx + i + c, load(scale + c) * (g - load(offset + c) - load(slope + c) * x));
        }
      }
      finisher_(Patch(op_.dx, run));
    });
  }

  void conclude(const double* totals) override {
    for (int64_t c = 0; c < channels_; ++c) {
      const double inverse_std = op_.inverse_std.data()[c], unit = op_.x.dtype == DType::u16 ? 1 : inverse_std;
      op_.dbeta.data()[c] = totals[c];
      op_.dgamma.data()[c] = totals[channels_ + c] * unit;
      terms_[kScale][c] = op_.gamma.data()[c] * inverse_std;
      terms_[kOffset][c] = totals[c] / pixels_;
      terms_[kSlope][c] = totals[channels_ + c] * unit * unit / pixels_;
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
  return std::string("batch norm") +
         (sums_    ? ""
          : tasks_ ? ", summed early"
                   : " again") +
         (applies_ ? "" : ", applied late");
}

}  // namespace minidnn::cpu
