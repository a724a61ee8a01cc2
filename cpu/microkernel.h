// The innermost loops of gemm: a tile of a few rows of one panel, summed in registers.
#pragma once

#include "cpu/epilogue.h"
#include "cpu/quantize.h"

namespace minidnn::cpu {

constexpr int kPanelVectors = kRegisters / 8;
constexpr int kMaxPanelVectors = kPanelVectors == 2 ? 3 : kPanelVectors;  // See panel_count.
constexpr int kPanelRows = 6;

// Whether rows this far apart compete for a few of the cache's sets.
constexpr bool aliases(ptrdiff_t stride) { return stride % 128 == 0; }

// As many rows as leave registers for a row of the right operand and one broadcast.
constexpr int tile_rows(int vectors) { return vectors < kPanelVectors ? 8 : vectors == kPanelVectors ? kPanelRows : 4; }

struct Left {
  enum Layout {
    kPlain,       // Element (i, k) is data[i * stride + k].
    kTransposed,  // Element (i, k) is data[k * stride + i].
    kIndexed,     // Element (i, k) is data[rows[i] + depth[k]].
  };
  const float* data;
  ptrdiff_t stride;
  Layout layout = kPlain;
  const int32_t *rows = nullptr, *depth = nullptr;

  Left transposed() const {
    return {data, stride, layout == kPlain ? kTransposed : layout == kTransposed ? kPlain : kIndexed, depth, rows};
  }

  // What lies from element (i, k) on.
  Left from(ptrdiff_t i, ptrdiff_t k) const {
    if (layout == kIndexed) return {data, stride, layout, rows + i, depth + k};
    return {data + (layout == kPlain ? i * stride + k : k * stride + i), stride, layout};
  }
};

// A constant spares the kernel a register for each row.
constexpr int kPairsStride = kScaledDepth / 2 + kLineFloats;

// With scales, one for each row of a and each column of b, both hold pairs of int16 and the depth counts pairs.
struct Operands {
  int depth;
  Left a;  // With scales: transposed, or plain at kPairsStride.
  const float* b;
  ptrdiff_t b_stride;
  const float *a_scales = nullptr, *b_scales = nullptr;
};

// c = a b + addend, for one panel. The addend is c itself, or with a stride of 0 a bias.
struct Strip : Operands {
  int vectors;
  const float* addend;
  ptrdiff_t addend_stride;
  float* c;
  ptrdiff_t c_stride;
  float floor;               // The least result: 0 makes a ReLU, which is too short to be worth a call.
  const Finisher* finisher;  // Optional; for a few tiles at a time.
  // While a tile is summed, rows of its width are fetched from these many bytes past its corner. The last is 0.
  const ptrdiff_t* wanted;
};

// Computes some tiles of equally many rows, and moves the strip past them.
using Microkernel = void (*)(Strip& strip, int tiles, Lookahead& lookahead);

// For tiles of up to tile_rows(strip.vectors) rows.
Microkernel microkernel_for(const Strip& strip, int rows);

}  // namespace minidnn::cpu
