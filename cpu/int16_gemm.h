// gemm's 16-bit path, and the form in which it takes a right operand that was quantized beforehand.
#pragma once

#include "cpu/gemm.h"
#include "cpu/quantize.h"

namespace minidnn::cpu {

// A part of the depth that has scales of its own.
struct Stretch {
  int64_t index;
  Range depth;

  int64_t rows() const { return 1 + pairs_in(depth.size()); }  // The scales, and the pairs.
};

// Right::kQuantized: stretch after stretch, in each of them panel after panel, and in each of those its rows.
struct QuantizedForm {
  int64_t depth, columns;

  int64_t stretches() const { return ceil_div(depth, kScaledDepth); }
  Stretch stretch(int64_t index) const { return {index, Range{0, depth}.part(index, stretches(), 2 * kLanes)}; }
  int64_t floats() const { return (stretches() + pairs_in(depth)) * columns; }

  Quantized piece(float* data, const Stretch& stretch, Range panel) const {
    float* scales = data + (stretch.index + stretch.depth.begin / 2) * columns + panel.begin * stretch.rows();
    return {scales + panel.size(), panel.size(), scales};
  }
};

void int16_gemm(const Product& product, const Share& share, Worker& worker);

}  // namespace minidnn::cpu
