// What the three passes of a convolution have Hopper's copy engine copy: see warpgroup_gemm.h. The engine gathers the
// windows itself, one tap and 64 channels at a time, and supplies the padding.
#pragma once

#include "cuda/warpgroup_gemm.h"

namespace minidnn::cuda {

// The windows over a tensor, numbered in memory order.
struct WindowBoxes {
  CUtensorMap map{};
  Raster pixels;
  Window window;
  Divisor chunks;  // Of 64 channels.
  bool flat;

  explicit WindowBoxes(const Windows& windows)
      : pixels{windows.h, windows.w},
        window(windows.window),
        chunks(ceil_div(windows.x.c, kLine)),
        flat(windows.is_flat()) {}

  MINIDNN_DEVICE Place corner(int number) const {
    if (flat) return {0, 0, number};
    const Place p = pixels(number);
    return {p.image, p.y * window.stride - window.top, p.x * window.stride - window.left};
  }

  MINIDNN_DEVICE void copy(char* to, ptx::Barrier* barrier, const Place& corner, int y, int x, int chunk) const {
    if (flat) return ptx::copy_box(to, map, barrier, chunk * kLine, corner.x, 0);
    ptx::copy_tap(to, map, barrier, chunk * kLine, corner.x, corner.y, corner.image, x, y);
  }
};

// The taps that a tile of the forward pass or the data gradient sums, line by line. The first lies at (y, x) of the
// windows, and each next one `direction` further on.
struct TapWalk {
  int first_window, columns, y, x, direction;
  int filter, filter_line, filter_step;  // The first tap's matrix in the filter, and how that moves down and across.
};

// `filter` maps a matrix for each tap, with a row for each input channel.
template <class Tile, bool kDeepB, class Next>
MINIDNN_DEVICE void copy_taps(const WindowBoxes& source, const CUtensorMap& filter, const TapWalk& walk,
                              const Work& work, Next next) {
  const Place corner = source.corner(walk.first_window);
  const Divisor::Result first = source.chunks.divide(work.first);
  int chunk = first.remainder, y = 0, x = first.quotient;
  while (x >= walk.columns && work.steps) x -= walk.columns, ++y;
  MINIDNN_ROLLED
  for (int step = 0; step < work.steps; ++step) {
    const Stage stage = next();
    source.copy(stage.data, stage.barrier, corner, walk.y + walk.direction * y, walk.x + walk.direction * x, chunk);
    const int tap = walk.filter + y * walk.filter_line + x * walk.filter_step;
    repeat<Tile::kN / kLine>([&](int j) {
      const int term = chunk * kLine, column = work.left + j * kLine;
      ptx::copy_box(stage.data + Tile::kABytes + j * kBoxBytes, filter, stage.barrier, kDeepB ? term : column,
                    kDeepB ? column : term, tap);
    });
    if (++chunk < source.chunks.value()) continue;
    chunk = 0;
    if (++x == walk.columns) x = 0, ++y;
  }
}

}  // namespace minidnn::cuda
