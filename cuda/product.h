// Chooses a product's kernel, and records its launches. A pass gives its Problem (gemm.h) and its Boxes
// (warpgroup_gemm.h), which on the host also have:
//
//   fits(op)            whether the copy engine can serve it
//   problem(op)         the Problem whose rows they stand for
//   most_steps          of any tile
//   map(op, tile_rows)  fills in their tensor maps
#pragma once

#include "cuda/boxes.h"

namespace minidnn::cuda {

// What recording a product needs to know, besides its Problem.
struct Request {
  std::string name;
  Tensor a, b;                 // The operands.
  bool fold = false;           // Whether to return partials, if the sums are not split.
  bool in_background = false;  // Whether it runs beside other work, which does not wait for it.
};

// Records the launch that `launch(product)` describes, and the sum of its parts. Returns any partials.
template <class Problem, class LaunchTiles>
Tensor record_tiles(Recorder& recorder, const Request& request, const Problem& problem, int across, int split,
                    int slices, LaunchTiles launch) {
  using Totals = typename Problem::Totals;
  const int m = problem.extents.m, n = problem.extents.n;
  Out parts, partials;
  if (split > 1) {
    parts = std::is_same_v<Totals, NoTotals> ? recorder.private_scratch(DType::f32, split, 1, m, n)
                                             : recorder.scratch(DType::f32, split, 1, m, n);
  } else if (request.fold) {
    partials = new_partials<Totals>(recorder, slices, n);
  }
  const Columns columns = Columns::with_depth(ceil_div(split, kPartsAtOnce));
  const Product<Problem> product{problem, across, split, parts.data(), partials.data<Totals>(), columns};
  launch(product);
  if (parts) {
    recorder.launches.back().accesses = {{request.a, false}, {request.b, false}, {parts, true}};
    recorder.done_with(request.a);
    recorder.done_with(request.b);
    recorder.launch("sum of " + std::to_string(split), add_parts<Problem>,
                    {dim3(ceil_div(m * (n / kGroup), columns.width())), kBlock, kBlock * sizeof(Group)}, product);
  }
  return partials;
}

inline std::string name_of(const Request& request, const char* feed, const Offer& tile) {
  return request.name + feed + std::to_string(tile.m) + "x" + std::to_string(tile.n);
}

template <class Problem, class... Tile>
std::vector<std::optional<Offer>> warp_offers(const Problem& problem, std::tuple<Tile...>*) {
  return {problem.template offer<Tile>()...};
}

template <class Problem, class... Tile>
Tensor record_warps(Recorder& recorder, const Request& request, const Problem& problem, const Tiling& tiling,
                    const Offer& tile, std::tuple<Tile...>*) {
  void (*const kernels[])(Product<Problem>) = {gemm<Problem, Tile>...};
  const char* const feeds[] = {Tile::kFeed == Feed::kHalo ? " halo " : Tile::kFeed == Feed::kThin ? " thin " : " " ...};
  const int down = ceil_div(problem.extents.m, tile.m), across = ceil_div(problem.extents.n, tile.n);
  return record_tiles(recorder, request, problem, across, tiling.split, down, [&](const Product<Problem>& product) {
    recorder.launch(name_of(request, feeds[tiling.tile], tile), kernels[tiling.tile],
                    {dim3(down * across, tiling.split), kTileThreads, size_t(tile.shared_bytes)}, product);
  });
}

template <class Boxes, class... Tile>
std::vector<Offer> warpgroup_offers(const Boxes& boxes, std::tuple<Tile...>*) {
  return {Offer{Tile::kM, Tile::kN, boxes.most_steps, true, Tile::kStages, 1, int(sizeof(typename Tile::Memory)), 0, 0,
                false, boxes.rows}...};
}

template <class Boxes, class ConvOp, class... Tile>
Tensor record_warpgroups(Recorder& recorder, const Request& request, const ConvOp& op, const Tiling& tiling,
                         const Offer& tile, std::tuple<Tile...>*) {
  using Problem = decltype(Boxes::problem(op));
  void (*const kernels[])(WarpgroupProduct<Problem, Boxes>) = {warpgroup_gemm<Problem, Boxes, Tile>...};
  const Problem problem = Boxes::problem(op);
  Boxes boxes(op);
  boxes.map(op, tile.m);
  const int n = problem.extents.n, down = ceil_div(boxes.rows, tile.m), across = ceil_div(n, tile.n);
  const int items = down * across * tiling.split, most = recorder.tuning.multiprocessors;
  int blocks = std::min(items, request.fold && tiling.split == 1 ? std::max(most / across, 1) * across : most);
  if constexpr (Boxes::kSumsColumns) blocks = boxes.bias_row < 0 ? blocks : items;
  return record_tiles(
      recorder, request, problem, across, tiling.split, blocks / across, [&](const Product<Problem>& product) {
        recorder.launch(name_of(request, " wgmma ", tile), kernels[tiling.tile - kWarpTiles],
                        {dim3(blocks), 4 * kWarpgroup, size_t(tile.shared_bytes)},
                        WarpgroupProduct<Problem, Boxes>{boxes, product, down, ceil_div(n / kGroup, across), items});
      });
}

// Records Problem<T>(op), where T is the element of its operands.
template <template <class> class Problem, class Boxes, class ConvOp>
Tensor record_product(Recorder& recorder, const Request& request, const ConvOp& op) {
  return visit_element(request.a, [&](auto element) {
    using T = decltype(element);
    constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
    typename Problem<T>::Tiles* const warp_tiles = nullptr;
    WarpgroupTiles* const warpgroup_tiles = nullptr;
    const Problem<T> problem(op);
    std::vector<std::optional<Offer>> offers = warp_offers(problem, warp_tiles);
    if (kIsBf16) offers.resize(kWarpTiles + std::tuple_size_v<WarpgroupTiles>);
    if (kIsBf16 && recorder.tuning.has_warpgroups && Boxes::fits(op)) {
      const std::vector<Offer> more = warpgroup_offers(Boxes(op), warpgroup_tiles);
      std::copy(more.begin(), more.end(), offers.begin() + kWarpTiles);
    }
    const Tiling tiling =
        choose_tiling(problem.extents.m, problem.extents.n, offers, request.in_background, recorder.tuning);
    const Offer& tile = *offers[tiling.tile];
    return tiling.tile < kWarpTiles ? record_warps(recorder, request, problem, tiling, tile, warp_tiles)
                                    : record_warpgroups<Boxes>(recorder, request, op, tiling, tile, warpgroup_tiles);
  });
}

}  // namespace minidnn::cuda
