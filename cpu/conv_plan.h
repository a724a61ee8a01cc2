// Chooses how a convolution runs: its lowering, its cache blocks, and how threads share them. The choice is by
// rule and never by timing, so that a run repeats to the bit.
#pragma once

#include "cpu/lowering.h"

namespace minidnn::cpu {

enum class Pass { kInference, kForward, kFilterGradient, kBothGradients };

struct ConvPlan {
  std::shared_ptr<const Lowering> lowering;
  // Alone, each thread takes its own blocks through every stage while they are in its cache. As a team, the
  // threads share each stage of one larger block: that suits few tiles, or many threads.
  bool team;
  int64_t block_tiles;
  bool int16;

  std::string name() const { return lowering->name + (int16 ? ", int16" : "") + (team ? ", team" : ""); }
};

// Whether threads that take whole images would get nearly equal loads.
inline bool images_share_evenly(int64_t images, int64_t threads) { return round_up(images, threads) <= 1.15 * images; }

// `fast` lets the products be in int16.
ConvPlan plan_conv(const ConvShape& shape, Pass pass, bool fast, const Context& context);

}  // namespace minidnn::cpu
