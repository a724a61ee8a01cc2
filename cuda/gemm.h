// The matrix product under every convolution and dense layer. Its operands are never built: a Problem says where
// each 16-byte chunk of them lies, and what becomes of the sums.
//
//   Element, Tiles            the operands' type, and the tiles to choose from
//   kDeepA, kDeepB            the operands' layouts: see tiles.h
//   extents                   the product's size
//   offer<Tile>()             on the host: whether and how that tile can compute it
//   accumulate(tile, block)   adds the block's part of the sums to the tile, mostly by run_steps
//   span()                    how many neighbouring rows make one output: 1, or 4 under a fused pool
//   start(row), tail          where a row starts in the result, or -1, and what becomes of its sums: see folding.h
//   write(row, column, sums, totals)
//                             passes 8 columns of span() rows to the tail, from sums(0) to sums(span() - 1)
//   Totals                    what the tail folds for a batch normalisation
//
// blockIdx.x picks the tile, and blockIdx.y a part of its sums. If there are several parts, a second kernel adds
// them in a fixed order.
#pragma once

#include "cuda/folding.h"
#include "cuda/tiles.h"
#include "cuda/tiling.h"

namespace minidnn::cuda {

struct NoTotals {};

constexpr int kPartsAtOnce = 8;  // That a thread of add_parts loads.

template <class Problem>
struct Product {
  Problem problem;
  Divisor tiles_across, split;
  float* parts;                        // [split, m, n] if split > 1.
  typename Problem::Totals* partials;  // Optional, if split is 1: a slice for each row of tiles.
  Columns columns;
};

// The terms that a block sums: `count` of them from `first` on, or none if that is not positive.
struct Terms {
  int first, count;
};

// Where a block's tile starts in the result, and how many blocks share its sums.
struct Block {
  int top, left;
  Divisor split;

  MINIDNN_DEVICE Terms terms(int depth, int step) const {
    const int all = ceil_div(depth, step), share = split.divide(all + split.value() - 1).quotient;
    const int first = min(int(blockIdx.y) * share, all) * step;
    return {first, min(depth - first, share * step)};
  }
};

// The main loop. It runs kStages - 1 steps of copies ahead of the multiplications, through a ring of stages in shared
// memory. Copies past the last step write zeros, so the loop has no branch. A Loader is made by each thread, and has:
//
//   real              how many of the block's terms are still to be copied. It falls by kStep, below 0 too
//   copy(i, stage)    starts the i-th of this thread's kCopies copies for one step
//   advance()         goes on to the next step's copies
//   a(stage)          where the tile finds A. Called once a step, when this thread's own copies for it have landed
template <class Problem, class Tile, class Loader>
MINIDNN_DEVICE void run_steps(Tile& tile, Loader loader) {
  using A = typename Tile::template A<Problem::kDeepA>;
  using B = typename Tile::template B<Problem::kDeepB>;
  constexpr int kAhead = Tile::kStages - 1, kLastStage = kAhead * Tile::kStageBytes;
  char* const ring = ptx::shared_memory();
  const typename Tile::template Readers<A, B> readers{};
  char *filling = ring, *reading = ring;
  const auto start_copies = [&](int turn, int turns) {
    take_turn<Loader::kCopies>(turn, turns, [&](int i) { loader.copy(i, filling); });
  };

  MINIDNN_ROLLED
  for (; filling != ring + kLastStage; filling += Tile::kStageBytes) {
    start_copies(0, 1);
    ptx::commit_copies();
    loader.advance();
  }
  MINIDNN_ROLLED
  while (loader.real > -kAhead * Loader::kStep) {
    ptx::wait_copies<kAhead - 1>();
    const auto a = loader.a(reading);
    __syncthreads();  // Other warps' copies for this step must have landed, and their reads of the last one ended.
    tile.multiply(readers, a, reading + Tile::kABytes, start_copies);
    ptx::commit_copies();  // One group a step, which the wait counts on.
    loader.advance();
    filling = reading;
    reading = ptx::kept(reading == ring + kLastStage ? ring : reading + Tile::kStageBytes);
  }
}

template <class Problem, class Tile>
__global__ void __launch_bounds__(kTileThreads, Tile::kResident) gemm(const Product<Problem> product) {
  ptx::await_inputs();
  if (!ptx::kHasBf16 && std::is_same_v<typename Tile::Element, Bf16>) return __trap();
  const Problem& problem = product.problem;
  const Divisor::Result place = product.tiles_across.divide(blockIdx.x);
  const int top = place.quotient * Tile::kM, left = place.remainder * Tile::kN;
  Tile tile;
  problem.accumulate(tile, Block{top, left, product.split});
  tile.finish();

  // Passing through shared memory gives each thread whole groups of channels, and the epilogue a rolled loop.
  float* const sums = reinterpret_cast<float*>(ptx::shared_memory());
  ptx::wait_copies<0>();
  __syncthreads();  // The sums overwrite stages that slower warps are still reading, or filling with zeros.
  tile.template store<typename Tile::template A<Problem::kDeepA>, typename Tile::template B<Problem::kDeepB>>(sums);
  __syncthreads();  // Each thread reads sums that other warps stored.

  constexpr int kGroups = Tile::kN / kGroup;
  const int m = problem.extents.m, n = problem.extents.n, span = problem.span();
  const int column = threadIdx.x % kGroups * kGroup, rows = left + column < n ? min(Tile::kM, m - top) : 0;
  typename Problem::Totals totals{};
  MINIDNN_ROLLED
  for (int row = threadIdx.x / kGroups * span; row < rows; row += kTileThreads / kGroups * span) {
    const auto read = [&](int below) { return load(sums + (row + below) * Tile::kPitch + column); };
    if (product.parts) {
      store(product.parts + (int64_t{blockIdx.y} * m + top + row) * n + left + column, read(0));
    } else {
      problem.write(top + row, left + column, read, totals);
    }
  }

  if constexpr (!std::is_same_v<typename Problem::Totals, NoTotals>) {
    using Merge = ColumnMerge<typename Problem::Totals, kTileThreads>;
    static_assert(sizeof(Merge) <= Tile::kSumBytes || sizeof(Merge) <= Tile::kStages * Tile::kStageBytes);
    if (!product.partials) return;
    constexpr Divisor width(kGroups);
    __syncthreads();  // The totals overwrite sums that slower warps are still reading.
    reinterpret_cast<Merge*>(sums)->run(threadIdx.x, totals, threadIdx.x, width, kTileThreads / kGroups,
                                        product.partials + (place.quotient * n + left) / kGroup, (n - left) / kGroup,
                                        [] { __syncthreads(); });
  }
}

// A column of threads adds the parts of one group of sums.
template <class Problem>
__global__ void __launch_bounds__(kBlock) add_parts(const Product<Problem> product) {
  ptx::await_inputs();
  const int n = product.problem.extents.n, groups = n / kGroup, group = product.columns.column();
  const int64_t size = int64_t{product.problem.extents.m} * n, at = int64_t{group} * kGroup;
  Group sum{};
  if (at < size) {
    const int step = product.columns.depth(), count = product.split.value();
    MINIDNN_ROLLED
    for (int part = product.columns.rank(); part < count; part += kPartsAtOnce * step) {
      const auto parts = several<kPartsAtOnce>([&](int i) {
        return part + i * step < count ? load(product.parts + (part + i * step) * size + at) : Group{};
      });
      repeat<kPartsAtOnce>([&](int i) { sum.merge(parts[i]); });
    }
  }
  sum = reduce(sum, product.columns.width());
  if (at < size && product.columns.rank() == 0) {
    typename Problem::Totals unused{};
    product.problem.write(group / groups, group % groups * kGroup, [&](int) { return sum; }, unused);
  }
}

// A tile's offer for sums of `depth` terms. `extra_bytes` of shared memory follow its stages.
template <class Tile>
Offer offer_of(int depth, bool may_split, int extra_bytes = 0) {
  const int shared_bytes = std::max(Tile::kStages * Tile::kStageBytes + extra_bytes, Tile::kSumBytes);
  const int copies = Tile::kStageBytes / 16 / kTileThreads;
  return {
      Tile::kM, Tile::kN,          ceil_div(depth, Tile::kK),  may_split, Tile::kStages, Tile::kResident, shared_bytes,
      copies,   Tile::kStepClocks, Tile::kFeed == Feed::kHalo, 0};
}

}  // namespace minidnn::cuda
