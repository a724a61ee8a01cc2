// Chooses a matrix product's tile and split by counting clocks, never by timing, so that a run can be repeated
// to the bit.
#pragma once

#include <optional>
#include <vector>

#include "cuda/recorder.h"

namespace minidnn::cuda {

// An m x n result, each element a sum of up to k terms.
struct Extents {
  int m, n, k;
};

// What one tile would need for a product.
struct Offer {
  int m, n;
  int steps;  // Of a whole sum.
  bool may_split;
  int stages;
  int resident;      // Blocks that a multiprocessor's registers are sure to hold.
  int shared_bytes;  // Of one block.
  int copies;        // That a thread starts each step.
  int step_clocks;   // For which one step of one block keeps a multiprocessor busy.
  bool must_fill;    // Whether it is worth its longer start only with a block for each multiprocessor.
};

struct Tiling {
  int tile, split;
};

// For an m x n result. The "tile" option must be under `most_tiles`, and is ignored if that tile makes no offer.
Tiling choose_tiling(int m, int n, const std::vector<std::optional<Offer>>& offers, int most_tiles, bool in_background,
                     const Tuning& tuning);

}  // namespace minidnn::cuda
