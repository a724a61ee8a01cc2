// The matrix product under every convolution and dense layer, on one thread.
//
// The result's columns are cut into panels a few vectors wide. A microkernel keeps several rows of one panel in
// registers and walks the depth, multiplying a broadcast element of the left operand by a row of the right one.
#pragma once

#include "cpu/epilogue.h"
#include "cpu/microkernel.h"

namespace minidnn::cpu {

constexpr size_t kPackingFloats = 144 << 10;

// An odd number of cache lines, so that rows or planes this far apart spread over all the cache's sets.
constexpr int64_t staggered(int64_t floats) { return round_up(floats, kLineFloats) | kLineFloats; }

// With two vectors to a panel an odd one joins a neighbour, since a panel of one is bound by its loads.
inline int panel_count(int64_t columns) {
  const int64_t vectors = columns / kLanes;
  return kPanelVectors == 2 ? std::max<int64_t>(vectors / 2, 1) : ceil_div(vectors, kPanelVectors);
}

inline Range panel_columns(int64_t columns, int64_t panel) {
  constexpr int kWidth = kPanelVectors * kLanes;
  return {panel * kWidth, panel + 1 == panel_count(columns) ? columns : (panel + 1) * kWidth};
}

struct Right {
  enum Layout {
    kPlain,       // Element (k, j) is data[k * stride + j].
    kTransposed,  // Element (k, j) is data[j * stride + k]; the depth is a multiple of kLanes.
    kPacked,      // Panel after panel, each [depth][its width].
    kQuantized,   // See int16_gemm.h. The product is then always in int16.
  };
  const float* data;
  ptrdiff_t stride;
  Layout layout = kPlain;

  static Right packed(const float* data) { return {data, 0, kPacked}; }

  // As a plain operand: some rows of a plain one's columns, or of a packed one's panel.
  Right piece(int64_t depth, Range rows, Range columns) const {
    if (layout == kPlain) return {data + rows.begin * stride + columns.begin, stride};
    return {data + columns.begin * depth + rows.begin * columns.size(), columns.size()};
  }
};

struct Result {
  float* data;
  ptrdiff_t stride;
  bool accumulate = false;             // Adds to what is there.
  const float* bias = nullptr;         // Otherwise, adds this row if there is one.
  const Finisher* finisher = nullptr;  // If the result lies in its output: applied to each tile once that is whole.
  bool continues = false;              // This thread will next write the rows that follow.
};

struct Product {
  int64_t rows, columns, depth;  // The columns are a multiple of kLanes.
  Left left;
  Right right;
  Result result;
  bool bf16 = false;  // The fast precision: the operands may be rounded to 16 bits, where that pays.
};

// A rectangle of a product's result.
struct Share {
  Range rows, panels;

  Range columns(int64_t all) const {
    return {panel_columns(all, panels.begin).begin, panel_columns(all, panels.end - 1).end};
  }
};

// Cuts a result into at most `tasks` shares, along whichever side makes them read less.
class Shares {
 public:
  Shares(int64_t rows, int64_t columns, int64_t tasks);
  int64_t size() const { return row_parts_ * panel_parts_; }
  Share operator[](int64_t index) const {
    return {rows_.part(index % row_parts_, row_parts_, kPanelRows), panels_.part(index / row_parts_, panel_parts_)};
  }

 private:
  Range rows_, panels_;
  int64_t row_parts_ = 1, panel_parts_ = 1;
};

void gemm(const Product& product, const Share& share, Worker& worker);

inline void gemm(const Product& product, Worker& worker) {
  gemm(product, {{0, product.rows}, {0, panel_count(product.columns)}}, worker);
}

// Adds one stretch of the depth to some rows of one panel of a share. The operands are that part's.
void multiply_panel(const Product& product, const Share& share, const Operands& operands, Range rows, Range columns,
                    Range depth, Lookahead& lookahead);

// Copies part of a plain or transposed operand to `to`, as the rows of a panel this wide.
void pack_panel(const Right& from, Range depth, Range columns, float* to, int64_t panel_width);

// sums[j] (+)= the sum of column j.
void sum_rows(const float* matrix, ptrdiff_t stride, int64_t rows, Range columns, bool accumulate, float* sums);

}  // namespace minidnn::cpu
