// Hopper's kernel for the products of gemm.h. One block stays on each multiprocessor, and its four warpgroups work on
// different tiles at once:
//
//   the copier       one thread, which has the copy engine fill a ring of stages with 64 terms each
//   the multiplier   which runs wgmma on the stages, and leaves each tile's sums in shared memory
//   two writers      which each take half of those rows through the Problem's tail
//
// So the tensor cores do not wait for an epilogue, and the next tile's operands are there before they are needed.
// "Boxes" say what to copy:
//
//   rows, row(r)             how many rows the tiles cover, and which row of the Problem each is, if any, else -1
//   steps(top)               of the tile that starts at that row
//   copy<Tile>(work, next)   starts the copies of each of its steps, into the Stage that next() gives
//   kSumsColumns, bias_row   whether B's columns may be summed too, and the Problem's row for that, or -1
#pragma once

#include "cuda/gemm.h"
#include "cuda/ptx_hopper.h"
#include "cuda/tensor_map.h"

namespace minidnn::cuda {

constexpr int kWarpgroup = 128, kBoxBytes = kLine * kLine * sizeof(Bf16);

template <int M, int N>
struct WarpgroupTile {
  static constexpr int kM = M, kN = N, kThreads = 4 * kWarpgroup;
  static constexpr int kABytes = M / kLine * kBoxBytes, kStageBytes = kABytes + N / kLine * kBoxBytes;
  static constexpr int kSumBytes = M * N * sizeof(float), kStages = ((226 << 10) - kSumBytes) / kStageBytes;
  static constexpr int kMultiplierRegisters = M * N > 128 * 128 ? 232 : 160;
  static constexpr int kCopierRegisters = M * N > 128 * 128 ? 40 : 48;
  static constexpr int kWriterRegisters = (4 * 128 - kMultiplierRegisters - kCopierRegisters) / 2;

  struct Memory {
    char stages[kStages][kStageBytes], sums[kSumBytes];
    ptx::Barrier filled[kStages], multiplied[kStages], summed[2], written[2];
  };

  // Where the sums have four of a group's columns. The permutation spreads over all banks both the 4 rows that half a
  // warp stores and the 8 groups that a quarter loads.
  MINIDNN_DEVICE static unsigned sums_at(unsigned row, unsigned group, unsigned half) {
    return (row * (N / 4) + half * (N / 8) + (group ^ (row % 4 * 2 + half))) * 16;
  }
};

// In the order of the "tile" option, after those of tiles.h.
using WarpgroupTiles =
    std::tuple<WarpgroupTile<128, 128>, WarpgroupTile<128, 192>, WarpgroupTile<256, 64>, WarpgroupTile<128, 64>>;

// Some steps of one tile.
struct Work {
  int top, left, part, first, steps;
};

struct Stage {
  char* data;
  ptx::Barrier* barrier;
};

// A place in a ring, and the parity of the lap.
template <int kSize>
struct Turn {
  int index = 0, parity = 0;

  MINIDNN_DEVICE void advance() {
    if (++index == kSize) index = 0, parity ^= 1;
  }
};

template <class Problem, class Boxes>
struct WarpgroupProduct {
  Boxes boxes;
  Product<Problem> product;
  Divisor tiles_down, groups;  // The columns are shared equally, so a tile may use fewer groups than it has.
  int items;

  // With partials, the grid is a multiple of the tiles across, so that a block keeps to the same channels.
  template <class Tile, class Use>
  MINIDNN_DEVICE void for_each_work(Use use) const {
    MINIDNN_ROLLED
    for (int item = blockIdx.x; item < items; item += gridDim.x) {
      const auto [line, across] = product.tiles_across.divide(item);
      const auto [part, down] = tiles_down.divide(line);
      const int top = down * Tile::kM, all = boxes.steps(top);
      const int share = product.split.divide(all + product.split.value() - 1).quotient, first = min(part * share, all);
      use(Work{top, across * groups.value() * kGroup, part, first, min(share, all - first)});
    }
  }

  // Four groups of B's columns take a warp of the writers, and the tiles of a column share the warps out. A block then
  // has only one Work.
  MINIDNN_DEVICE bool sums_columns(int warp) const {
    if constexpr (Boxes::kSumsColumns) {
      const int down = tiles_down.divide(product.tiles_across.divide(blockIdx.x).quotient).remainder;
      return boxes.bias_row >= 0 && 4 * warp < groups.value() && tiles_down.divide(warp).remainder == down;
    } else {
      return false;
    }
  }

  MINIDNN_DEVICE float* part_at(const Work& work) const {
    return product.parts + int64_t{work.part} * product.problem.extents.m * product.problem.extents.n;
  }
};

template <class Tile, class Args>
MINIDNN_DEVICE void run_copier(const Args& a, typename Tile::Memory& memory) {
  Turn<Tile::kStages> turn;
  a.template for_each_work<Tile>([&](const Work& work) {
    a.boxes.template copy<Tile>(work, [&] {
      const Stage stage{memory.stages[turn.index], &memory.filled[turn.index]};
      ptx::wait(&memory.multiplied[turn.index], turn.parity ^ 1);
      ptx::arrive_expecting(stage.barrier, Tile::kStageBytes);
      turn.advance();
      return stage;
    });
  });
}

template <class Problem, class Tile, class Args>
MINIDNN_DEVICE void run_multiplier(const Args& a, typename Tile::Memory& memory) {
  constexpr int kBlocks = Tile::kM / kLine;
  // 16 terms further on, in bytes.
  constexpr int kSliceOfA = Problem::kDeepA ? 32 : 16 * 128, kSliceOfB = Problem::kDeepB ? 32 : 16 * 128;
  const unsigned lane = threadIdx.x % 32, own_row = threadIdx.x % kWarpgroup / 32 * 16 + lane / 4;
  const uint32_t ring = ptx::shared_address(memory.stages);
  float sums[kBlocks][Tile::kN / 2] = {};
  Turn<Tile::kStages> turn;
  int parity = 1;
  a.template for_each_work<Tile>([&](const Work& work) {
    int last = -1;
    MINIDNN_ROLLED
    for (int step = 0; step < work.steps; ++step) {
      const uint32_t stage = ring + turn.index * Tile::kStageBytes;
      ptx::wait(&memory.filled[turn.index], turn.parity);
      repeat<kBlocks>([&](int i) { ptx::pin(sums[i]); });
      ptx::begin_products();
      repeat<kLine / 16>([&](int slice) {
        repeat<kBlocks>([&](int i) {
          ptx::multiply_async<Problem::kDeepA, Problem::kDeepB>(sums[i], stage + i * kBoxBytes + slice * kSliceOfA,
                                                                stage + Tile::kABytes + slice * kSliceOfB);
        });
      });
      ptx::commit_products();
      ptx::wait_products<1>();
      if (last >= 0) ptx::arrive_as_warp(&memory.multiplied[last]);
      last = turn.index;
      turn.advance();
    }
    ptx::wait_products<0>();
    repeat<kBlocks>([&](int i) { ptx::pin(sums[i]); });
    if (last >= 0) ptx::arrive_as_warp(&memory.multiplied[last]);

    repeat<2>([&](int writer) {
      ptx::wait(&memory.written[writer], parity);
      repeat<Tile::kN / kGroup>([&](int group) {
        char* const to = memory.sums + Tile::sums_at(own_row, group, lane / 2 % 2) + lane % 2 * 8;
        repeat<kBlocks>([&](int eighth) {
          const int block = writer * kBlocks / 2 + eighth / 2, row = block * kLine + eighth % 2 * 8;
          float* const pair = &sums[block][4 * group + eighth % 2 * 2];
          if (group < a.groups.value()) *reinterpret_cast<float2*>(to + row * Tile::kN * 4) = {pair[0], pair[1]};
          pair[0] = pair[1] = 0;
        });
      });
      ptx::arrive_as_warp(&memory.summed[writer]);
    });
    parity ^= 1;
  });
}

// A lane adds every eighth line of one group of B's columns, while the tensor cores read them too.
template <class Tile, class Args>
MINIDNN_DEVICE void sum_columns(const Args& a, typename Tile::Memory& memory, const Work& work, int warp) {
  const int line = threadIdx.x % 8, group = 4 * warp + threadIdx.x % 32 / 8;
  const int offset = Tile::kABytes + group / 8 * kBoxBytes + line * 128 + (group % 8 ^ line) * 16;
  Group sum{};
  Turn<Tile::kStages> turn;
  MINIDNN_ROLLED
  for (int step = 0; step < work.steps; ++step, turn.advance()) {
    ptx::wait(&memory.filled[turn.index], turn.parity);
    const auto* const lines = reinterpret_cast<const Packed<Bf16>*>(memory.stages[turn.index] + offset);
    const auto values = several<8>([&](int i) { return lines[i * 64]; });
    ptx::arrive_as_warp(&memory.multiplied[turn.index]);
    repeat<8>([&](int i) { sum.merge(values[i].unpack()); });
  }
  repeat<3>([&](int bit) { sum.merge(each([&](int j) { return ptx::shuffle_xor(sum[j], 1 << bit); })); });
  const auto& problem = a.product.problem;
  const int column = work.left + group * kGroup;
  if (line || group >= a.groups.value() || column >= problem.extents.n) return;
  if (a.product.parts) return store(a.part_at(work) + a.boxes.bias_row * problem.extents.n + column, sum);
  NoTotals none;
  write_one<Bf16>(problem.tail, problem.start(a.boxes.bias_row) + column, column, sum, none);
}

template <class Problem, class Boxes, class Tile>
MINIDNN_DEVICE void run_writer(const WarpgroupProduct<Problem, Boxes>& a, typename Tile::Memory& memory, int warp) {
  using Totals = typename Problem::Totals;
  constexpr int kRows = Tile::kM / 2, N = Tile::kWriterRegisters > 128 || !std::is_same_v<Totals, Slopes> ? 4 : 2;
  const Problem& problem = a.product.problem;
  const int writer = warp / 4, n = problem.extents.n, depth = a.groups.divide(kWarpgroup).quotient;
  const Divisor::Result place = a.groups.divide(threadIdx.x % kWarpgroup);
  const int rank = place.quotient, group = place.remainder;
  Totals totals{};
  int parity = 0;
  a.template for_each_work<Tile>([&](const Work& work) {
    if constexpr (Boxes::kSumsColumns) {
      if (a.sums_columns(warp)) sum_columns<Tile>(a, memory, work, warp);
    }
    const int column = work.left + group * kGroup, rows = rank < depth && column < n ? kRows : 0;
    const Group constants = problem.tail.constants(rows ? column : 0);
    MINIDNN_ROLLED
    for (int done = 0; done < kRows; done += N * depth) {
      const Spots<N> at = several<N>([&](int i) {
        const int own = done + rank + i * depth, row = own < rows ? a.boxes.row(work.top + writer * kRows + own) : -1;
        const int start = row < 0 ? -1 : a.product.parts ? row * n : problem.start(row);
        return start < 0 ? -1 : start + column;
      });
      decltype(problem.tail.template fetch<Bf16>(at)) inputs;
      if (!a.product.parts) inputs = problem.tail.template fetch<Bf16>(at);
      if (done == 0) ptx::wait(&memory.summed[writer], parity);
      auto v = several<N>([&](int i) {
        const int row = writer * kRows + min(done + rank + i * depth, kRows - 1);
        const float4 low = *reinterpret_cast<const float4*>(memory.sums + Tile::sums_at(row, group, 0));
        const float4 high = *reinterpret_cast<const float4*>(memory.sums + Tile::sums_at(row, group, 1));
        return Group{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
      });
      if (done + N * depth >= kRows) ptx::arrive_as_warp(&memory.written[writer]);
      if (a.product.parts) {
        repeat<N>([&](int i) {
          if (at[i] >= 0) store(a.part_at(work) + at[i], v[i]);
        });
      } else {
        problem.tail.write(at, v, constants, inputs, totals);
      }
    }
    parity ^= 1;
  });

  if constexpr (!std::is_same_v<Totals, NoTotals>) {
    if (!a.product.partials) return;
    // Every stage has been multiplied by now.
    using Merge = ColumnMerge<Totals, 2 * kWarpgroup>;
    static_assert(sizeof(Merge) <= sizeof(memory.stages));
    const auto [slice, across] = a.product.tiles_across.divide(blockIdx.x);
    const int first = across * a.groups.value(), slot = (writer * depth + rank) * a.groups.value() + group;
    reinterpret_cast<Merge*>(memory.stages)
        ->run(threadIdx.x % (2 * kWarpgroup), totals, rank < depth ? slot : -1, a.groups, 2 * depth,
              a.product.partials + slice * (n / kGroup) + first, n / kGroup - first,
              [] { ptx::meet<2 * kWarpgroup>(); });
  }
}

template <class Problem, class Boxes, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    warpgroup_gemm(const __grid_constant__ WarpgroupProduct<Problem, Boxes> a) {
  if constexpr (ptx::kHasWarpgroups) {
    auto& memory = *reinterpret_cast<typename Tile::Memory*>(ptx::shared_memory());
    const int warp = ptx::warp();
    if (threadIdx.x < Tile::kStages) {
      int readers = 4;
      repeat<8>([&](int writer) { readers += a.sums_columns(writer); });
      ptx::initialize(&memory.filled[threadIdx.x], 1);
      ptx::initialize(&memory.multiplied[threadIdx.x], readers);
      if (threadIdx.x < 2) {
        ptx::initialize(&memory.summed[threadIdx.x], 4);
        ptx::initialize(&memory.written[threadIdx.x], 4);
      }
      ptx::publish_barriers();
    }
    if (threadIdx.x == 32) ptx::prefetch(a.boxes.a.map), ptx::prefetch(a.boxes.b);
    __syncthreads();  // The barriers must be set before any warp uses them.

    if (warp < 4) {
      ptx::set_registers<Tile::kCopierRegisters, 128>();
      ptx::await_inputs();
      if (warp == 0 && ptx::elect()) run_copier<Tile>(a, memory);
    } else if (warp < 8) {
      ptx::set_registers<Tile::kMultiplierRegisters, 128>();
      ptx::await_inputs();
      run_multiplier<Problem, Tile>(a, memory);
    } else {
      ptx::set_registers<Tile::kWriterRegisters, 128>();
      ptx::await_inputs();
      run_writer<Problem, Boxes, Tile>(a, memory, warp - 8);
    }
  } else {
    __trap();
  }
}

}  // namespace minidnn::cuda
