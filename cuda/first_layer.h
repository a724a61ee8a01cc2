// The forward loader for images of up to 4 channels, which memory pads to 8. It multiplies only the first 4, so a
// slice of 16 terms covers four taps, and it loads A from L1 straight into the tensor cores' registers.
//
// In a fragment of A, lane l holds terms 2t, 2t + 1, 2t + 8 and 2t + 9 of rows l / 4 and l / 4 + 8, where t = l % 4.
// The order of a sum's terms is free, so let those be the 4 channels of tap t, which lie side by side. B's
// rows are copied in the same order.
#pragma once

#include "cuda/conv.h"

namespace minidnn::cuda {

template <int N>
using ThinTile = MmaTile<256, N, 32, 3, 2, 1, Feed::kThin>;

template <class Tile>
class ThinLoader {
  static constexpr int kStepTaps = Tile::kK / 4;

  struct Order {
    // The filter's row, counted from the step's first, that a row of the panel holds.
    MINIDNN_DEVICE static int term(int row) {
      return (row / 16 * 4 + row % 8 / 2) * kGroup + row / 8 % 2 * 2 + row % 2;
    }
  };
  using Filters = MatrixCopies<Bf16, typename Tile::template B<false>, Order>;

 public:
  // Terms are counted as rows of the filter. The sums are never split.
  static constexpr int kStep = kStepTaps * kGroup, kCopies = Filters::kCopies;

  MINIDNN_DEVICE ThinLoader(const Patches<Bf16>& x, const Pixels& pixels, const Elements<Bf16>& w,
                            const Extents& extents, const Block& block)
      : real(x.length), x_(x), filters_(w, extents.n, block.left, extents.n), n_(extents.n) {
    MINIDNN_UNROLL
    for (int i = 0; i < 2 * Tile::kFragments; ++i) {
      const Place p = pixels(min(block.top + int(Tile::top() + 8 * i + Tile::lane() / 4), extents.m - 1));
      corners_[i] = x.corner(p.image, p.y, p.x).kept<true>();
    }
  }

  MINIDNN_DEVICE void copy(int i, char* stage) const { filters_.copy(i, stage, (x_.length - real) * n_, real); }
  MINIDNN_DEVICE void advance() { real -= kStep; }

  MINIDNN_DEVICE auto a(const char*) const {
    const int step = uint32_t(x_.length - real) / kStep - (Tile::kStages - 1);  // The copies run ahead.
    return [this, step](uint32_t (&to)[4], int i, int k) {
      const int tap = step * kStepTaps + k / 4 + Tile::lane() % 4;
      const auto [y, x] = x_.window_w.divide(tap);
      const Point term = x_.point(0, y, x, 0);
      MINIDNN_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Point p = corners_[2 * i + half] + term;
        // Two loads, since an 8-byte one would fill neighbouring registers, which mma takes for different rows.
        const uint32_t* pairs = static_cast<const uint32_t*>(x_.data + p.offset);
        const bool real = (y < x_.window.h) & (p.y < x_.h) & (p.x < x_.w);
        to[half] = real ? __ldg(pairs) : 0;
        to[half + 2] = real ? __ldg(pairs + 1) : 0;
      }
    };
  }

  int real;

 private:
  const Patches<Bf16>& x_;
  Filters filters_;
  Point corners_[2 * Tile::kFragments];
  uint32_t n_;
};

}  // namespace minidnn::cuda
