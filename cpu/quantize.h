// Rounding a product's operands to scaled 16-bit integers.
//
// Each row of the left operand and each column of the right one, up to kScaledDepth long, is scaled to a Euclidean norm
// of just under 2^15. Every element then fits in 16 bits and, by the Cauchy-Schwarz inequality, every sum in 32. The
// two scales multiply the sum on its way out, and a NaN or an infinity makes its scale NaN.
#pragma once

#include "cpu/range.h"
#include "cpu/simd.h"

namespace minidnn::cpu {

// The error grows with the root of this, to 2e-4 of the result. Shorter stretches would leave the registers too often.
constexpr int kScaledDepth = 256;

// Position k of the depth is paired with position k + pairs_in(depth).
constexpr int64_t pairs_in(int64_t depth) { return ceil_div(depth, 2); }

struct Quantized {
  float* pairs;
  ptrdiff_t stride;
  float* scales;

  Quantized from_column(int64_t j) const { return {pairs + j, stride, scales + j}; }
};

// Both read and write whole vectors.

// The depth runs along the rows of `from` and of the pairs. An odd depth's last partner is arbitrary.
void quantize_rows(const float* from, ptrdiff_t stride, int rows, int depth, Quantized to);

// The depth runs down the columns of `from` and of the pairs. An odd depth's last partner is zero.
void quantize_columns(const float* from, ptrdiff_t stride, int depth, int columns, Quantized to);

}  // namespace minidnn::cpu
