#include "cpu/gemm.h"

#include <cmath>

#include "cpu/int16_gemm.h"

namespace minidnn::cpu {
namespace {

constexpr int kDepthBlock = 256;          // A panel of this depth stays in L1 or, with AVX-512, streams from L2.
constexpr int kRowBlock = 96;             // The left operand's block stays in L2, beside...
constexpr int kColumnBlock = 256;         // ...this much of a right operand that is packed here.
constexpr int kFewRows = 4 * kPanelRows;  // Up to here, reading the right operand takes as long as the products.
constexpr int kLeftFloats = kDepthBlock * (kRowBlock + 2 * kLineFloats);
static_assert(kLeftFloats + kDepthBlock * (kColumnBlock + kLanes) <= kPackingFloats);

// Whether a few floats from each of many rows this far apart are slow to read: they collide, or nothing prefetches
// them.
constexpr bool scattered(ptrdiff_t stride) { return aliases(stride) || stride > 2 * kColumnBlock; }

// Runs one share of a product in cache blocks, packing the operands where that repays the copy.
class BlockedProduct {
 public:
  BlockedProduct(const Product& p, const Share& share, Worker& worker)
      : p_(p),
        share_(share),
        worker_(worker),
        few_rows_(share.rows.size() <= kFewRows),
        plain_(p.right.layout == Right::kPlain),
        pack_right_(p.right.layout == Right::kTransposed || (plain_ && !few_rows_ && scattered(p.right.stride))),
        long_right_(p.right.layout == Right::kPacked && p.depth * p.columns > Lookahead::kMostFloats) {}

  void run() const {
    // With little to do per element, the largest matrix is best walked in short strips that follow its rows.
    const bool wide_right = plain_ && few_rows_ && p_.right.stride > kColumnBlock / 4;
    const bool wide_result = p_.depth < 16 && p_.columns > kColumnBlock / 2;

    const bool long_panels = p_.right.layout == Right::kTransposed && few_rows_;
    const int64_t depth_parts = ceil_div(p_.depth, wide_right ? 16 : long_panels ? 4 * kDepthBlock : kDepthBlock);
    const int64_t row_parts =
        wide_result ? ceil_div(share_.rows.size(), 2 * kPanelRows) : ceil_div(share_.rows.size(), kRowBlock);
    const int64_t panel_block = !pack_right_  ? share_.panels.size()
                                : long_panels ? 1
                                              : kColumnBlock / (kPanelVectors * kLanes);
    for (int64_t panel = share_.panels.begin; panel < share_.panels.end; panel += panel_block) {
      const Range panels = share_.panels.within({panel, panel + panel_block});
      for (int64_t k = 0; k < depth_parts; ++k) {
        const Range depth = Range{0, p_.depth}.part(k, depth_parts, plain_ ? 1 : kLanes);
        if (pack_right_) pack_right(panels, depth);
        for (int64_t i = 0; i < row_parts; ++i)
          multiply_block(share_.rows.part(i, row_parts, kPanelRows), panels, depth);
      }
    }
  }

 private:
  float* packed_right(Range panels, Range depth, Range columns) const {
    return worker_.packing.data() + kLeftFloats +
           (columns.begin - panel_columns(p_.columns, panels.begin).begin) * depth.size();
  }

  // A plain operand is read a few rows at a time across all the panels, which is its order in memory.
  void pack_right(Range panels, Range depth) const {
    const int64_t step = plain_ ? 16 : depth.size();
    for (int64_t k = depth.begin; k < depth.end; k += step) {
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const Range columns = panel_columns(p_.columns, panel);
        pack_panel(p_.right, depth.within({k, k + step}), columns,
                   packed_right(panels, depth, columns) + (k - depth.begin) * columns.size(), columns.size());
      }
    }
  }

  Left left_block(Range rows, Range depth, int64_t panels) const {
    const Left left = p_.left.from(rows.begin, depth.begin);
    if (left.layout != Left::kTransposed || !scattered(left.stride) || panels <= 2) return left;
    float* to = worker_.packing.data();
    const ptrdiff_t stride = staggered(rows.size());
    for (int64_t k = 0; k < depth.size(); ++k) copy(left.data + k * left.stride, rows.size(), to + k * stride);
    return {to, stride, left.layout};
  }

  // Asks for the piece of a packed right operand that follows this one.
  void expect_after(int64_t panel, Range panels, Range depth) const {
    const bool last = panel + 1 == panels.end;
    const Range columns = panel_columns(p_.columns, last ? panels.begin : panel + 1);
    if (last) depth = Range{0, p_.depth}.within({depth.end, depth.end + depth.size()});
    if (!depth.empty())
      worker_.lookahead.expect_operand(p_.right.piece(p_.depth, depth, columns).data, depth.size() * columns.size());
  }

  void multiply_block(Range rows, Range panels, Range depth) const {
    const Left left = left_block(rows, depth, panels.size());
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Range columns = panel_columns(p_.columns, panel);
      const Right right = pack_right_ ? Right{packed_right(panels, depth, columns), columns.size()}
                                      : p_.right.piece(p_.depth, depth, columns);
      if (long_right_ && rows.begin == share_.rows.begin) expect_after(panel, panels, depth);
      multiply_panel(p_, share_, {int(depth.size()), left, right.data, right.stride}, rows, columns, depth,
                     worker_.lookahead);
    }
  }

  const Product& p_;
  const Share& share_;
  Worker& worker_;
  const bool few_rows_, plain_, pack_right_, long_right_;
};

// With few rows or little depth, rounding the operands would take longer than it saves.
bool gains_by_int16(const Product& p) {
  return p.bf16 && p.left.layout != Left::kIndexed && p.rows > kFewRows && p.depth > kFewRows;
}

}  // namespace

Shares::Shares(int64_t rows, int64_t columns, int64_t tasks) : rows_{0, rows}, panels_{0, panel_count(columns)} {
  const int64_t groups = ceil_div(rows, kPanelRows);
  double least = INFINITY;
  for (int64_t across = 1; across <= std::min(tasks, panels_.size()); ++across) {
    const int64_t down = std::min(tasks / across, groups);
    const double height = ceil_div(groups, down) * kPanelRows,
                 width = ceil_div(panels_.size(), across) * kPanelVectors * kLanes;
    const double cost = height * width + 8 * height + 16 * width;  // The products, and reading the two operands.
    if (cost >= least) continue;
    least = cost;
    row_parts_ = down;
    panel_parts_ = across;
  }
}

void gemm(const Product& product, const Share& share, Worker& worker) {
  if (product.right.layout == Right::kQuantized || gains_by_int16(product)) return int16_gemm(product, share, worker);
  BlockedProduct(product, share, worker).run();
}

void multiply_panel(const Product& product, const Share& share, const Operands& operands, Range rows, Range columns,
                    Range depth, Lookahead& lookahead) {
  static constexpr float kZeros[kMaxPanelVectors * kLanes] = {};
  const Result& result = product.result;
  const bool accumulate = result.accumulate || depth.begin > 0;
  const Finisher* finisher = depth.end == product.depth ? result.finisher : nullptr;
  const bool is_relu = finisher && finisher->is_only(Activation::kReLU);
  float* c = result.data + rows.begin * result.stride + columns.begin;
  ptrdiff_t wanted[3 * tile_rows(1) + 1];
  Strip strip{operands,
              int(columns.size() / kLanes),
              accumulate    ? c
              : result.bias ? result.bias + columns.begin
                            : kZeros,
              accumulate ? result.stride : 0,
              c,
              result.stride,
              is_relu ? 0 : -INFINITY,
              finisher && !finisher->is_idle() && !is_relu ? finisher : nullptr,
              wanted};

  // Each tile asks for its counterpart in the next panel, or after the last panel in the next rows. Never for another
  // thread's, which would have to fetch them back.
  const Range own = share.columns(product.columns);
  int64_t ahead = columns.size();
  if (columns.end == own.end) {
    const bool more_rows = rows.end < share.rows.end || result.continues;
    ahead = more_rows ? rows.size() * result.stride + own.begin - columns.begin : 0;
  }
  const auto multiply_tiles = [&](int height, int count) {
    ptrdiff_t* next = wanted;
    const auto want = [&](ptrdiff_t distance) {
      for (int i = 0; ahead && i < height; ++i) *next++ = distance + (ahead + i * result.stride) * sizeof(float);
    };
    want(0);
    for (const float* other : finisher ? finisher->others() : std::array<const float*, 2>{}) {
      if (other) want(intptr_t(other) - intptr_t(finisher->output()));
    }
    *next = 0;
    microkernel_for(strip, height)(strip, count, lookahead);
  };
  // Even tiles, 8 rows as 4 + 4 rather than 6 + 2: a short one waits on the latency of its few sums.
  const unsigned all = rows.size(), most = tile_rows(strip.vectors), tiles = (all + most - 1) / most;
  const unsigned height = all / tiles, taller = all % tiles;
  if (taller) multiply_tiles(height + 1, taller);
  multiply_tiles(height, tiles - taller);
}

void pack_panel(const Right& from, Range depth, Range columns, float* to, int64_t panel_width) {
  const int64_t width = columns.size();
  const ptrdiff_t stride = from.stride;
  if (from.layout == Right::kPlain) {
    const float* row = from.data + depth.begin * stride + columns.begin;
    for (int64_t k = 0; k < depth.size(); ++k) copy(row + k * stride, width, to + k * panel_width);
    return;
  }
  for (int64_t j = 0; j < width; j += kLanes) {
    const float* corner = from.data + (columns.begin + j) * stride + depth.begin;
    for (int64_t k = 0; k < depth.size(); k += kLanes) {
      Vec block[kLanes];
      MINIDNN_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = load(corner + i * stride + k);
      transpose(block);
      MINIDNN_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + (k + i) * panel_width + j, block[i]);
    }
  }
}

void sum_rows(const float* matrix, ptrdiff_t stride, int64_t rows, Range columns, bool accumulate, float* sums) {
  constexpr int kRun = 32;  // Rows summed apart from the total, which keeps them in L1 and rounding low.
  for (int64_t begin = 0; begin < rows; begin += kRun, accumulate = true) {
    for (int64_t j = columns.begin; j < columns.end; j += kLanes) {
      Vec total{};
      for (int64_t i = begin; i < std::min(begin + kRun, rows); ++i) total += load(matrix + i * stride + j);
      store(sums + j, accumulate ? load(sums + j) + total : total);
    }
  }
}

}  // namespace minidnn::cpu
