#include "cuda/tiling.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace minidnn::cuda {
namespace {

// Estimates for an H100, in clocks. None has been measured.
constexpr double kLoadLatency = 600;     // From L2.
constexpr double kBarrier = 50;          // A step's barrier.
constexpr double kCopy = 10;             // Stepping the address of one copy in each thread, and starting it.
constexpr double kOutputWork = 0.25;     // An epilogue's 32 instructions for an output, on 128 lanes.
constexpr double kOutputLatency = 0.4;   // An epilogue takes 1024 outputs at a time, and waits for memory.
constexpr double kLaunch = 4000;         // One more kernel in a chain.
constexpr double kL2BytesPerClock = 24;  // For each multiprocessor.

constexpr int kMaxSplit = 1024;

double clocks(int m, int n, const Offer& tile, int split, bool in_background, const Tuning& tuning) {
  // Work in the background counts on half of the card, and the rest of the step fills the gaps that it leaves.
  const double multiprocessors = tuning.multiprocessors * (in_background ? 0.5 : 1);
  const int resident =
      std::clamp(tuning.shared_budget() / (tile.shared_bytes + tuning.shared_reserved), 1, tile.resident);
  const double blocks = std::ceil(double(m) / tile.m) * std::ceil(double(n) / tile.n) * split;
  const double steps = std::ceil(double(tile.steps) / split);
  const double mean = blocks / multiprocessors, share = in_background ? mean : std::ceil(mean);  // Of the busiest.
  const double waves = in_background ? std::max(1.0, share / resident) : std::ceil(share / resident);
  const double outputs = tile.m * tile.n;

  // A multiprocessor is limited by its work if its blocks fill each other's gaps, and else by one block's pace.
  const double work = share * (steps * tile.step_clocks + outputs * kOutputWork);
  const double busy = tile.step_clocks + kBarrier + tile.copies * kCopy;
  // An ordinary copy holds up its thread until the load arrives, however many stages there are.
  const double step = tuning.copies_async ? std::max(busy, kLoadLatency / (tile.stages - 1)) : busy + kLoadLatency;
  const double pace = waves * (kLoadLatency + steps * step + outputs * kOutputLatency);
  const double partial_bytes = 2.0 * sizeof(float) * split * m * n;  // Written, then read.
  const double reduction = split > 1 ? kLaunch + partial_bytes / (kL2BytesPerClock * multiprocessors) : 0;
  return std::max(work, pace) + reduction;
}

}  // namespace

Tiling choose_tiling(int m, int n, const std::vector<std::optional<Offer>>& offers, int most_tiles, bool in_background,
                     const Tuning& tuning) {
  if (tuning.tile < -1 || tuning.tile >= most_tiles || tuning.split < 0 || tuning.split > kMaxSplit) {
    throw std::invalid_argument("in this precision, 'tile' must be under " + std::to_string(most_tiles) +
                                " and 'split' at most " + std::to_string(kMaxSplit));
  }
  const int count = int(offers.size());
  const bool forced = tuning.tile >= 0 && tuning.tile < count && offers[tuning.tile];
  Tiling best{};
  double least = INFINITY;
  for (int tile = 0; tile < count; ++tile) {
    if (!offers[tile] || (forced && tile != tuning.tile)) continue;
    const Offer& offer = *offers[tile];
    const double blocks = std::ceil(double(m) / offer.m) * std::ceil(double(n) / offer.n);
    if (offer.must_fill && !forced && blocks < 0.95 * tuning.multiprocessors) continue;
    const int first = offer.may_split && tuning.split ? tuning.split : 1;
    const int last = offer.may_split && !tuning.split ? std::clamp(offer.steps, 1, kMaxSplit) : first;
    for (int split = first; split <= last; ++split) {
      const double time = clocks(m, n, offer, split, in_background, tuning);
      if (time < least) {
        least = time;
        best = {tile, split};
      }
    }
  }
  return best;
}

}  // namespace minidnn::cuda
