// Depthwise convolution and both its gradients, a vector of channels at a time.
//
// All three are made of one loop, which holds a run of one row's outputs in registers and slides a few taps along
// the input, loading each input once and skipping those that lie in the padding. A stride of s splits the taps, and
// backward the outputs, into s phases, each of which slides by one. Threads share the rows; backward, a row of dy
// gives its share of dw and the rows of dx beside it while it is in cache.
#include "cpu/epilogue.h"
#include "cpu/sums.h"

namespace minidnn::cpu {
namespace {

constexpr int kRunOutputs = kLanes == 16 ? 14 : 7;  // With kMostTaps weights and one input, these fill the registers.
constexpr int kMostTaps = 7;

// Some taps of a filter's row, and the inputs that they meet: output r takes input r + t times tap t.
struct Taps {
  int count;
  ptrdiff_t weight, input;  // Where tap 0 lies in the filter's row, and input 0 in the input's.
  uint32_t inside;          // Bit j is set if input j exists and some output takes it.
};

// Up to kRunOutputs outputs of a row. The same runs serve every row.
struct Run {
  int64_t column;  // Of the first output.
  int outputs;
  std::vector<Taps> taps;
};

// The filter's rows that one output row meets, with the input's row for each.
struct FilterRows {
  int64_t count;
  ptrdiff_t weight, input;  // The first of each.
};

// How a pass walks the tensors. All offsets and steps are in floats.
struct Sweep {
  std::vector<Run> runs;
  ptrdiff_t output_step, input_step, tap_step, input_row_step, weight_row_step;

  // Adds taps [first, first + count * stride) by `stride`, whose input 0 is column `origin` of a row of `extent`.
  void add_taps(int64_t first, int64_t count, int64_t origin, int64_t extent, int channels) {
    Run& run = runs.back();
    const int64_t column_step = input_step / channels;
    for (int64_t done = 0; done < count; done += kMostTaps) {
      const int64_t column = origin + done * column_step;
      Taps taps{int(std::min<int64_t>(count - done, kMostTaps)), first * channels + done * tap_step, column * channels,
                0};
      for (int j = 0; j < run.outputs + taps.count - 1; ++j) {
        taps.inside |= uint32_t{uint64_t(column + j * column_step) < uint64_t(extent)} << j;
      }
      if (taps.inside) run.taps.push_back(taps);
    }
  }
};

// From x to y, and for dw.
Sweep forward_sweep(const Window& window, const Tensor& x, const Tensor& y) {
  const int64_t c = x.c, stride = window.stride;
  Sweep sweep{{}, c, stride * c, stride * c, x.w * c, window.w * c};
  for (int64_t column = 0; column < y.w; column += kRunOutputs) {
    sweep.runs.push_back({column, int(std::min<int64_t>(y.w - column, kRunOutputs)), {}});
    for (int phase = 0; phase < std::min(window.stride, window.w); ++phase) {
      sweep.add_taps(phase, ceil_div(window.w - phase, stride), column * stride - window.left + phase, x.w, c);
    }
  }
  return sweep;
}

// From dy to dx, with the filter turned around.
Sweep backward_sweep(const Window& window, const Tensor& dy, const Tensor& dx) {
  const int64_t c = dx.c, stride = window.stride;
  Sweep sweep{{}, stride * c, c, -stride * c, -dy.w * c, stride * window.w * c};
  for (int64_t begin = 0; begin < dx.w; begin += kRunOutputs * stride) {
    for (int64_t column = begin; column < std::min<int64_t>(begin + stride, dx.w); ++column) {
      sweep.runs.push_back({column, int(std::min<int64_t>(ceil_div(dx.w - column, stride), kRunOutputs)), {}});
      const int64_t phase = (column + window.left) % stride, count = ceil_div(window.w - phase, stride);
      sweep.add_taps(phase + (count - 1) * stride, count, (column + window.left) / stride - (count - 1), dy.w, c);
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

// Calls use(count), with the count as a constant.
template <int kCount = kMostTaps, class Use>
MINIDNN_INLINE void with_constant(int count, const Use& use) {
  if (count == kCount) return use(std::integral_constant<int, kCount>());
  if constexpr (kCount > 1) with_constant<kCount - 1>(count, use);
}

// Calls meet(r, t, input) for each output and tap whose input is inside.
template <int kTaps, class Meet>
MINIDNN_INLINE void slide(const float* input, ptrdiff_t step, uint32_t inside, const Meet& meet) {
  asm("" : "+r"(inside));  // Keeps the compiler from hoisting each test, and then spilling it.
#pragma GCC unroll 32
  for (int j = 0; j < kRunOutputs + kTaps - 1; ++j, input += step) {
    asm("" : "+r"(input));  // The same for each address.
    if (__builtin_expect(!(inside >> j & 1), false)) continue;
    const Vec value = load(input);
    MINIDNN_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      if (j - t >= 0 && j - t < kRunOutputs) meet(j - t, t, value);
    }
  }
}

#define MINIDNN_INLINED __attribute__((always_inline))

// One run of y, or of dx. `out` is its row.
void correlate(const Sweep& sweep, const Run& run, const FilterRows rows, int channels, const float* in, const float* w,
               const float* bias, float* out) {
  const ptrdiff_t input_step = sweep.input_step, tap_step = sweep.tap_step, output_step = sweep.output_step;
  const int outputs = run.outputs;
  for (int c = 0; c < channels; c += kLanes) {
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

// Adds one run's share to dw and dbias. `dy` is its row.
void add_weight_gradient(const Sweep& sweep, const Run& run, const FilterRows rows, int channels, const float* x,
                         const float* dy, float* dw, float* dbias) {
  const ptrdiff_t input_step = sweep.input_step, tap_step = sweep.tap_step;
  const int outputs = run.outputs;
  for (int c = 0; c < channels; c += kLanes) {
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

void depthwise_forward(const DepthwiseForward& op, const Sweep& sweep, int64_t row) {
  const FilterRows rows = forward_rows(op.window, op.x, op.y, row);
  for (const Run& run : sweep.runs) {
    const int64_t pixel = row * op.y.w;
    correlate(sweep, run, rows, op.x.c, op.x.data(), op.w.data(), op.bias.data(), op.y.data() + pixel * op.y.c);
    finish(op.epilogue, op.y, Patch(op.y, {pixel + run.column, pixel + run.column + run.outputs}));
  }
}

// For one row of dy. `sums` is dw followed by dbias.
void depthwise_backward(const DepthwiseBackward& op, const Sweep& forward, const Sweep& backward, int64_t row,
                        float* sums) {
  const int channels = op.x.c;
  if (op.dw) {
    const FilterRows rows = forward_rows(op.window, op.x, op.dy, row);
    const float* dy = op.dy.data() + row * op.dy.w * channels;
    for (const Run& run : forward.runs) {
      add_weight_gradient(forward, run, rows, channels, op.x.data(), dy, sums, sums + op.w.size());
    }
  }
  if (!op.dx) return;
  for (int64_t i = row * op.dx.h / op.dy.h; i < (row + 1) * op.dx.h / op.dy.h; ++i) {
    const FilterRows rows = backward_rows(op.window, op.dy, op.dx, i);
    float* dx = op.dx.data() + i * op.dx.w * channels;
    for (const Run& run : backward.runs)
      correlate(backward, run, rows, channels, op.dy.data(), op.w.data(), nullptr, dx);
    finish(op.epilogue, op.dx, Patch(op.dx, {i * op.dx.w, (i + 1) * op.dx.w}));
  }
}

}  // namespace

Kernel prepare(const DepthwiseForward& op, Context& context) {
  return {"depthwise", [&op, &context, sweep = forward_sweep(op.window, op.x, op.y)] {
            context.for_ranges(int64_t{op.y.n} * op.y.h, op.y.w * op.w.size() / 4, [&](Range rows) {
              for (int64_t row = rows.begin; row < rows.end; ++row) depthwise_forward(op, sweep, row);
            });
          }};
}

Kernel prepare(const DepthwiseBackward& op, Context& context) {
  const int64_t weights = op.w.size(), columns = weights + op.x.c;
  const RowSums sums({1, int64_t{op.dy.n} * op.dy.h, columns, op.dy.w * weights}, context);
  const Sweep forward = forward_sweep(op.window, op.x, op.dy), backward = backward_sweep(op.window, op.dy, op.x);
  return {"depthwise", [&op, weights, columns, sums, forward, backward] {
            sums.add_up([&](int64_t, Range rows, float* own) {
              for (int64_t row = rows.begin; row < rows.end; ++row) depthwise_backward(op, forward, backward, row, own);
            });
            if (op.dw) sums.write({0, weights}, op.dw);
            if (op.dbias) sums.write({weights, columns}, op.dbias);
          }};
}

}  // namespace minidnn::cpu
