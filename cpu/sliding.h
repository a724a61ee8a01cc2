// The loops of a depthwise convolution over one row, a vector of channels at a time.
//
// The output and both gradients are made of one loop, which holds a run of the row's outputs in registers and slides
// a few taps along the input, loading each input once and skipping those that lie in the padding. A stride of s splits
// the taps, and backward the outputs, into s phases, each of which slides by one.
#pragma once

#include "cpu/row_fetcher.h"

namespace minidnn::cpu::sliding {

constexpr int kRunOutputs =
    kRegisters == 32 ? 14 : 7;  // With kMostTaps weights and one input, these fill the registers.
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

// How a pass walks the tensors. All offsets and steps are in floats.
struct Sweep {
  std::vector<Run> runs;
  ptrdiff_t output_step, input_step, tap_step, input_row_step, weight_row_step;
};

// The filter's rows that one output row meets, with the input's row for each.
struct FilterRows {
  int64_t count;
  ptrdiff_t weight, input;  // The first of each.
};

// From x to y, and for dw.
Sweep forward_sweep(const Window& window, const Tensor& x, const Tensor& y);
FilterRows forward_rows(const Window& window, const Tensor& x, const Tensor& y, int64_t row);

// From dy to dx, with the filter turned around.
Sweep backward_sweep(const Window& window, const Tensor& dy, const Tensor& dx);
FilterRows backward_rows(const Window& window, const Tensor& dy, const Tensor& dx, int64_t row);

// Both take a step of the fetcher for each vector of channels.

// One run of y, or of dx. `out` is its row.
void correlate(const Sweep& sweep, const Run& run, FilterRows rows, int channels, const float* in, const float* w,
               const float* bias, float* out, RowFetcher& fetcher);

// Adds one run's share to dw and dbias. `dy` is its row.
void add_weight_gradient(const Sweep& sweep, const Run& run, FilterRows rows, int channels, const float* x,
                         const float* dy, float* dw, float* dbias, RowFetcher& fetcher);

}  // namespace minidnn::cpu::sliding
