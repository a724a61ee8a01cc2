#include "cpu/sliding.h"

namespace minidnn::cpu::sliding {
namespace {

// Gives the last run `count` taps, from the filter's column `first` on. Their input 0 is the input's column `origin`.
void add_taps(Sweep& sweep, int64_t first, int64_t count, int64_t origin, const Tensor& input) {
  Run& run = sweep.runs.back();
  const int64_t column_step = sweep.input_step / input.c;
  for (int64_t done = 0; done < count; done += kMostTaps) {
    const int64_t column = origin + done * column_step;
    Taps taps;
    taps.count = std::min<int64_t>(count - done, kMostTaps);
    taps.weight = first * input.c + done * sweep.tap_step;
    taps.input = column * input.c;
    taps.inside = 0;
    for (int j = 0; j < run.outputs + taps.count - 1; ++j) {
      const int64_t at = column + j * column_step;
      taps.inside |= uint32_t{at >= 0 && at < input.w} << j;
    }
    if (taps.inside) run.taps.push_back(taps);
  }
}

// Calls use(count), with the count as a constant.
template <int kCount = kMostTaps, class Use>
MINIDNN_INLINE void with_constant(int count, const Use& use) {
  if (count == kCount) return use(std::integral_constant<int, kCount>());
  if constexpr (kCount > 1) with_constant<kCount - 1>(count, use);
}

// Calls meet(r, t, input) for each output and tap whose input is inside. Away from a row's ends, it checks none.
template <int kTaps, bool kChecks = true, class Meet>
MINIDNN_INLINE void slide(const float* input, ptrdiff_t step, uint32_t inside, const Meet& meet) {
  if constexpr (kChecks) {
    if (inside == (1u << (kRunOutputs + kTaps - 1)) - 1) return slide<kTaps, false>(input, step, inside, meet);
  }
  asm("" : "+r"(inside));  // Keeps the compiler from hoisting each test, and then spilling it.
#pragma GCC unroll 32
  for (int j = 0; j < kRunOutputs + kTaps - 1; ++j, input += step) {
    asm("" : "+r"(input));  // The same for each address.
    if (kChecks && __builtin_expect(!(inside >> j & 1), false)) continue;
    const Vec value = load(input);
    MINIDNN_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (j - t >= 0 && j - t < kRunOutputs) meet(j - t, t, value);
    }
  }
}

}  // namespace

Sweep forward_sweep(const Window& window, const Tensor& x, const Tensor& y) {
  const int64_t c = x.c, stride = window.stride;
  Sweep sweep;
  sweep.output_step = c;
  sweep.input_step = sweep.tap_step = stride * c;
  sweep.input_row_step = x.w * c;
  sweep.weight_row_step = window.w * c;
  for (int64_t column = 0; column < y.w; column += kRunOutputs) {
    sweep.runs.push_back({column, int(std::min<int64_t>(y.w - column, kRunOutputs)), {}});
    for (int phase = 0; phase < std::min(window.stride, window.w); ++phase) {
      add_taps(sweep, phase, ceil_div(window.w - phase, stride), column * stride - window.left + phase, x);
    }
  }
  return sweep;
}

Sweep backward_sweep(const Window& window, const Tensor& dy, const Tensor& dx) {
  const int64_t c = dx.c, stride = window.stride;
  Sweep sweep;
  sweep.output_step = stride * c;
  sweep.input_step = c;
  sweep.tap_step = -stride * c;
  sweep.input_row_step = -dy.w * c;
  sweep.weight_row_step = stride * window.w * c;
  for (int64_t begin = 0; begin < dx.w; begin += kRunOutputs * stride) {
    for (int64_t column = begin; column < std::min<int64_t>(begin + stride, dx.w); ++column) {
      sweep.runs.push_back({column, int(std::min<int64_t>(ceil_div(dx.w - column, stride), kRunOutputs)), {}});
      const int64_t phase = (column + window.left) % stride, count = ceil_div(window.w - phase, stride);
      add_taps(sweep, phase + (count - 1) * stride, count, (column + window.left) / stride - (count - 1), dy);
    }
  }
  return sweep;
}

FilterRows forward_rows(const Window& window, const Tensor& x, const Tensor& y, int64_t row) {
  const int64_t top = row % y.h * window.stride - window.top;
  const Range inside = Range{top, top + window.h}.within({0, x.h});
  return {inside.size(), (inside.begin - top) * window.w * x.c, (row / y.h * x.h + inside.begin) * x.w * x.c};
}

FilterRows backward_rows(const Window& window, const Tensor& dy, const Tensor& dx, int64_t row) {
  const int64_t padded = row % dx.h + window.top;
  const int64_t first = ceil_div(std::max<int64_t>(padded - window.h + 1, 0), window.stride);
  const int64_t last = std::min<int64_t>(padded / window.stride, dy.h - 1);
  return {last - first + 1, (padded - last * window.stride) * window.w * dx.c,
          (row / dx.h * dy.h + last) * dy.w * dy.c};
}

#define MINIDNN_INLINED __attribute__((always_inline))

void correlate(const Sweep& sweep, const Run& run, const FilterRows rows, int channels, const float* in, const float* w,
               const float* bias, float* out, RowFetcher& fetcher) {
  const ptrdiff_t input_step = sweep.input_step, tap_step = sweep.tap_step, output_step = sweep.output_step;
  const int outputs = run.outputs;
  for (int c = 0; c < channels; c += kLanes) {
    fetcher.step();
    Vec sums[kRunOutputs];
    MINIDNN_UNROLL
    for (Vec& sum : sums) sum = bias ? load(bias + c) : Vec{};
    for (const Taps& taps : run.taps) {
      with_constant(taps.count, [&](auto constant) MINIDNN_INLINED {
        constexpr int kTaps = decltype(constant)::value;
        const float *input = in + rows.input + taps.input + c, *weight = w + rows.weight + taps.weight + c;
        for (int64_t i = 0; i < rows.count; ++i, input += sweep.input_row_step, weight += sweep.weight_row_step) {
          Vec weights[kTaps];
          MINIDNN_UNROLL
          for (int t = 0; t < kTaps; ++t) weights[t] = load(weight + t * tap_step);
          slide<kTaps>(input, input_step, taps.inside,
                       [&](int r, int t, Vec value) MINIDNN_INLINED { sums[r] += value * weights[t]; });
        }
      });
    }
    float* to = out + run.column * channels + c;
    MINIDNN_UNROLL
    for (int r = 0; r < kRunOutputs; ++r, to += output_step) {
      asm("" : "+r"(to));
      if (r < outputs) store(to, sums[r]);
    }
  }
}

void add_weight_gradient(const Sweep& sweep, const Run& run, const FilterRows rows, int channels, const float* x,
                         const float* dy, float* dw, float* dbias, RowFetcher& fetcher) {
  const ptrdiff_t input_step = sweep.input_step, tap_step = sweep.tap_step;
  const int outputs = run.outputs;
  for (int c = 0; c < channels; c += kLanes) {
    fetcher.step();
    Vec gradients[kRunOutputs], total{};
    const float* from = dy + run.column * channels + c;
    MINIDNN_UNROLL
    for (int r = 0; r < kRunOutputs; ++r, from += channels) {
      asm("" : "+r"(from));
      gradients[r] = r < outputs ? load(from) : Vec{};
      total += gradients[r];
    }
    store(dbias + c, load(dbias + c) + total);
    for (const Taps& taps : run.taps) {
      with_constant(taps.count, [&](auto constant) MINIDNN_INLINED {
        constexpr int kTaps = decltype(constant)::value;
        const float* input = x + rows.input + taps.input + c;
        float* weight = dw + rows.weight + taps.weight + c;
        for (int64_t i = 0; i < rows.count; ++i, input += sweep.input_row_step, weight += sweep.weight_row_step) {
          Vec sums[kTaps] = {};
          slide<kTaps>(input, input_step, taps.inside,
                       [&](int r, int t, Vec value) MINIDNN_INLINED { sums[t] += value * gradients[r]; });
          MINIDNN_UNROLL
          for (int t = 0; t < kTaps; ++t) store(weight + t * tap_step, load(weight + t * tap_step) + sums[t]);
        }
      });
    }
  }
}

#undef MINIDNN_INLINED

}  // namespace minidnn::cpu::sliding
