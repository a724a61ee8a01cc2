// The matrix product under every convolution and dense layer. Its operands are never built: a Problem says where
// each 16-byte chunk of them lies, and what becomes of the sums.
//
//   Element, Tiles            the operands' type, and the tiles to choose from
//   kDeepA, kDeepB            the operands' layouts: see tiles.h
//   extents                   the product's size
//   offer<Tile>()             on the host: whether and how that tile can compute it
//   accumulate(tile, block)   adds the block's part of the sums to the tile, mostly by run_steps
//   span()                    how many neighbouring rows make one output: 1, or 4 under a fused pool
//   write(row, column, sums, totals)
//                             takes 8 columns of those rows, as sums(0) to sums(span() - 1)
//   Totals                    what `write` folds for a batch normalisation: see folding.h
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
      Tile::kM, Tile::kN,          ceil_div(depth, Tile::kK), may_split, Tile::kStages, Tile::kResident, shared_bytes,
      copies,   Tile::kStepClocks, Tile::kFeed == Feed::kHalo};
}

// What recording a product needs to know, besides its Problem.
struct Request {
  std::string name;
  Tensor a, b;                 // The operands.
  bool fold = false;           // Whether to return partials, if the sums are not split.
  bool in_background = false;  // Whether it runs beside other work, which does not wait for it.
};

template <class Problem, class... Tile>
Tensor record_product(Recorder& recorder, const Request& request, const Problem& problem, std::tuple<Tile...>*) {
  using Totals = typename Problem::Totals;
  const std::vector<std::optional<Offer>> offers{problem.template offer<Tile>()...};
  void (*const kernels[])(Product<Problem>) = {gemm<Problem, Tile>...};
  const char* const feeds[] = {Tile::kFeed == Feed::kHalo ? " halo " : Tile::kFeed == Feed::kThin ? " thin " : " " ...};

  const int m = problem.extents.m, n = problem.extents.n;
  const Tiling tiling =
      choose_tiling(m, n, offers, kMostTiles<typename Problem::Element>, request.in_background, recorder.tuning);
  const Offer& tile = *offers[tiling.tile];
  const int split = tiling.split, down = ceil_div(m, tile.m), across = ceil_div(n, tile.n);
  Out parts, partials;
  if (split > 1) {
    parts = std::is_same_v<Totals, NoTotals> ? recorder.private_scratch(DType::f32, split, 1, m, n)
                                             : recorder.scratch(DType::f32, split, 1, m, n);
  } else if (request.fold) {
    partials = new_partials<Totals>(recorder, down, n);
  }
  const Columns columns = Columns::with_depth(ceil_div(split, kPartsAtOnce));
  const Product<Problem> product{problem, across, split, parts.data(), partials.data<Totals>(), columns};

  recorder.launch(request.name + feeds[tiling.tile] + std::to_string(tile.m) + "x" + std::to_string(tile.n),
                  kernels[tiling.tile], {dim3(down * across, split), kTileThreads, size_t(tile.shared_bytes)}, product);
  if (parts) {
    recorder.launches.back().accesses = {{request.a, false}, {request.b, false}, {parts, true}};
    recorder.done_with(request.a);
    recorder.done_with(request.b);
    recorder.launch("sum of " + std::to_string(split), add_parts<Problem>,
                    {dim3(ceil_div(m * (n / kGroup), columns.width())), kBlock, kBlock * sizeof(Group)}, product);
  }
  return partials;
}

// Records Problem<T>(op), where T is the element of its operands.
template <template <class> class Problem, class ConvOp>
Tensor record_product(Recorder& recorder, const Request& request, const ConvOp& op) {
  if (request.a.dtype == DType::bf16) {
    return record_product(recorder, request, Problem<Bf16>(op), static_cast<typename Problem<Bf16>::Tiles*>(nullptr));
  }
  return record_product(recorder, request, Problem<float>(op), static_cast<typename Problem<float>::Tiles*>(nullptr));
}

}  // namespace minidnn::cuda
