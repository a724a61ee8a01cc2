// How a convolution's three passes address their operands.
//
//                    rows           columns   terms          A    B
//   forward          output pixel   out       tap, in        x    w
//   data gradient    input pixel    in        tap, out       dy   w
//   weight gradient  tap, in        out       output pixel   x    dy
//
// An element of A lies at the sum of two Points, one from its row and one from its term. A thread finds its rows'
// Points before the main loop, and steps its term's with an Odometer, so the loop divides nothing. Rows and columns
// past the result's edge repeat the last one, and their sums are never written.
//
// The taps of neighbouring pixels read the same memory, so A is copied through L1 and B around it.
#pragma once

#include "cuda/gemm.h"

namespace minidnn::cuda {

// A place in an image, or a distance. The numbers wrap, and `offset` means something only inside the image.
struct Point {
  uint32_t y, x, offset;

  MINIDNN_DEVICE Point operator+(const Point& other) const { return {y + other.y, x + other.x, offset + other.offset}; }
  // For a Point that a loop adds others to. Only a loop that checks bounds needs y and x.
  template <bool kPadded>
  MINIDNN_DEVICE Point kept() const {
    return {kPadded ? ptx::kept(y) : y, kPadded ? ptx::kept(x) : x, ptx::kept(offset)};
  }
};

// A number as three digits, to which a fixed step is added with carries. It also follows `offset`, the sum of each
// digit times its pitch.
class Odometer {
 public:
  struct Digits {
    uint32_t slow, middle, fast;
  };

  Odometer() = default;
  MINIDNN_DEVICE Odometer(int start, int step, uint32_t middles, const Divisor& fasts, const Digits& pitches)
      : at(split(start, middles, fasts)),
        offset(weigh(at, pitches)),
        step_(split(step, middles, fasts)),
        middles_(middles),
        fasts_(fasts.value()),
        middle_step_carried_(ptx::kept(step_.middle + 1)),
        offset_step_(ptx::kept(weigh(step_, pitches))),
        fast_carry_(ptx::kept(pitches.middle - fasts_ * pitches.fast)),
        middle_carry_(ptx::kept(pitches.slow - middles * pitches.middle)) {}

  MINIDNN_DEVICE void advance() {
    const uint32_t fast = at.fast + step_.fast,
                   middle = at.middle + (fast >= fasts_ ? middle_step_carried_ : step_.middle);
    offset += offset_step_;
    if (fast >= fasts_) offset += fast_carry_;
    if (middle >= middles_) offset += middle_carry_;
    // A digit under its radix wraps when that is subtracted, and so stays the smaller.
    at = {at.slow + step_.slow + (middle >= middles_), umin(middle, middle - middles_), umin(fast, fast - fasts_)};
  }

  Digits at;
  uint32_t offset;

 private:
  MINIDNN_DEVICE static Digits split(int number, uint32_t middles, const Divisor& fasts) {
    const auto [rest, fast] = fasts.divide(number);
    return {rest / middles, rest % middles, uint32_t(fast)};
  }

  MINIDNN_DEVICE static uint32_t weigh(const Digits& digits, const Digits& pitches) {
    return digits.slow * pitches.slow + digits.middle * pitches.middle + digits.fast * pitches.fast;
  }

  Digits step_;
  uint32_t middles_, fasts_, middle_step_carried_, offset_step_, fast_carry_, middle_carry_;
};

// A tensor's elements. Their size is hidden from the compiler, so that an address is one IMAD.WIDE and not two shifts.
template <class T>
class Elements {
 public:
  explicit Elements(const Tensor& t) : data_(t.data<char>()) {}

  MINIDNN_DEVICE const void* operator+(uint32_t offset) const { return data_ + uint64_t{offset} * size_; }

 private:
  const char* data_;
  uint32_t size_ = sizeof(T);
};

template <class T>
struct Images {
  Elements<T> data;
  uint32_t h, w, c;

  explicit Images(const Tensor& t) : data(t), h(t.h), w(t.w), c(t.c) {}

  MINIDNN_DEVICE Point point(uint32_t image, uint32_t y, uint32_t x, uint32_t channel) const {
    return {y, x, ((image * h + y) * w + x) * c + channel};
  }
  MINIDNN_DEVICE bool contains(const Point& p) const { return p.y < h && p.x < w; }

  // Copies the chunk at `row + term`, or zeros unless the term is real. Only if kPadded may that be outside the image.
  template <bool kPadded>
  MINIDNN_DEVICE void copy(char* to, const Point& row, const Point& term, bool real) const {
    const Point p = row + term;
    ptx::copy_async<true>(to, data + p.offset, kPadded ? real & (p.y < h) & (p.x < w) : real);
  }
};

// The input as the forward pass and the weight gradient see it: a row for each output pixel, holding its window.
template <class T>
struct Patches : Images<T> {
  Window window;
  Divisor channels, window_w;
  int length;
  bool padded;  // Whether any window reaches outside the image.

  Patches(const Tensor& x, const Window& window, int output_h, int output_w)
      : Images<T>(x),
        window(window),
        channels(x.c),
        window_w(window.w),
        length(window.h * window.w * x.c),
        padded(window.top || window.left || (output_h - 1) * window.stride + window.h > x.h ||
               (output_w - 1) * window.stride + window.w > x.w) {}

  MINIDNN_DEVICE Point corner(uint32_t image, uint32_t y, uint32_t x) const {
    return this->point(image, y * window.stride - window.top, x * window.stride - window.left, 0);
  }

  MINIDNN_DEVICE Point element(int index) const {
    const auto [tap, channel] = channels.divide(index);
    const auto [y, x] = window_w.divide(tap);
    return this->point(0, y, x, channel);
  }
};

// The pixels that a product's rows stand for: in memory order, or with the four of each 2x2 window side by side.
struct Pixels {
  Raster raster;  // Of the windows, if pooled.
  bool pooled;

  MINIDNN_INLINE Place operator()(unsigned row) const {
    const Place p = raster(pooled ? row / 4 : row);
    return pooled ? Place{p.image, 2 * p.y + int(row / 2 % 2), 2 * p.x + int(row % 2)} : p;
  }
};

struct InOrder {
  MINIDNN_DEVICE static int term(int row) { return row; }
};

// One thread's copies of B, from a row-major matrix whose rows are `pitch` apart. The result has n columns, and the
// block's start at `left`. Order::term gives the term in each row of a panel that is not deep.
template <class T, class P, class Order = InOrder>
class MatrixCopies {
  using Fill = Filling<P>;

 public:
  static constexpr int kCopies = Fill::kRows;

  MINIDNN_DEVICE MatrixCopies(const Elements<T>& data, uint32_t pitch, int left, int n) : data_(data) {
    MINIDNN_UNROLL
    for (int i = 0; i < kCopies; ++i) {
      offsets_[i] = ptx::kept(P::kDeep ? min(left + Fill::row(i), n - 1) * pitch + term(i)
                                       : term(i) * pitch + min(left + Fill::column(), n - P::kChunkLength));
    }
  }

  // For the step whose first term starts at the element `origin`. Only its first `real` terms are read.
  MINIDNN_DEVICE void copy(int i, char* panel, uint32_t origin, int real) const {
    ptx::copy_async<false>(fill_(panel, i), data_ + (origin + offsets_[i]), term(i) < real);
  }

 private:
  MINIDNN_DEVICE static int term(int i) { return P::kDeep ? Fill::column() : Order::term(Fill::row(i)); }

  Elements<T> data_;
  Fill fill_;
  uint32_t offsets_[kCopies];
};

// Runs the main loop with Problem::Loader<Tile, kPadded>. The tiles of large layers have a second loop, which checks
// no bounds, for layers that need none.
template <class Problem, class Tile>
MINIDNN_DEVICE void run_panels(const Problem& problem, bool padded, Tile& tile, const Block& block) {
  if constexpr (std::is_same_v<typename Tile::Element, Bf16> && Tile::kM * Tile::kN >= 128 * 64) {
    if (!padded) return run_steps<Problem>(tile, typename Problem::template Loader<Tile, false>(problem, block));
  }
  run_steps<Problem>(tile, typename Problem::template Loader<Tile, true>(problem, block));
}

}  // namespace minidnn::cuda
