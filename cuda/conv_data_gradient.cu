// A convolution's data gradient: each input pixel sums, over the taps that read it, dy times w transposed.
//
// Three things keep it from multiplying taps that read nothing:
//  - Pixels are sorted into phases by their coordinates modulo the stride. A phase meets every stride-th tap, and
//    is a convolution of stride 1 on a coarser grid. No tile spans two phases.
//  - Where the output is much smaller than that grid, rows run through the images first. A tile then covers few
//    positions, and sums only over the taps that reach the output from one of them.
//  - A dense layer becomes a 1x1 convolution of a single pixel.
#include <stdexcept>

#include "cuda/halo.h"

namespace minidnn::cuda {
namespace {

constexpr int kTallestTile = 256;

// The taps that one tile meets along one axis. From grid position p, the t-th of them is the filter's tap
// first + t * stride, and reaches output position p + reach - t.
struct Taps {
  int first, reach, count;
};

// The rows or the columns of the input.
struct Axis {
  int input, output, window, padding;
  Divisor stride, phases, grid;

  Axis(int input, int output, int window, int padding, int stride)
      : input(input),
        output(output),
        window(window),
        padding(padding),
        stride(stride),
        phases(std::min(stride, input)),
        grid(ceil_div(input, stride)) {}

  // Whether a tap that a phase meets may fall outside the output.
  bool is_padded() const { return padding || window > stride.value() || output < grid.value(); }

  // For grid positions from low to high.
  MINIDNN_DEVICE Taps taps(int phase, int low, int high) const {
    const auto [reach, first] = stride.divide(phase + padding);
    const int in_window = stride.divide(window - first + stride.value() - 1).quotient;
    const int skipped = max(0, low + reach - output + 1), end = min(in_window, high + reach + 1);
    return {first + skipped * stride.value(), reach - skipped, max(0, end - skipped)};
  }
};

template <class T>
struct DataGradient {
  using Element = T;
  using Tiles = TilesWithHalo<T>;
  using Totals = Slopes;
  static constexpr bool kDeepA = true, kDeepB = true;

  Images<T> dy;
  Elements<T> w;
  Axis down, across;
  int images, positions;  // A phase has a row for each image and grid position.
  bool images_first, in_order, padded;
  Divisor inner, phase_rows, filters;
  Extents extents;
  Halo halo;  // The filter, turned about, slides over dy.
  GradTail tail;

  explicit DataGradient(const ConvDataGradient& op)
      : dy(op.dy),
        w(op.w),
        down(op.dx.h, op.dy.h, op.window.h, op.window.top, op.window.stride),
        across(op.dx.w, op.dy.w, op.window.w, op.window.left, op.window.stride),
        images(op.dx.n),
        positions(down.grid.value() * across.grid.value()),
        images_first(op.dy.h * op.dy.w < 0.75 * positions),  // Otherwise L1's reuse of dy is worth more.
        in_order(!images_first && op.window.stride == 1),
        padded(down.is_padded() || across.is_padded()),
        inner(images_first ? images : positions),
        phase_rows(op.window.stride > 1 ? ceil_div(images * positions, kTallestTile) * kTallestTile
                                        : images * positions),
        filters(op.dy.c),
        halo(op.dy, Pixels{{op.dx.h, op.dx.w}, false}, 2 - op.window.top, 2 - op.window.left),
        tail(op.epilogue, op.dx, op.after) {
    const int64_t rows = int64_t{down.phases.value()} * across.phases.value() * phase_rows.value();
    if (rows * (op.dx.c / kGroup) > 1 << 30) throw std::invalid_argument("ConvBackward needs a smaller stride");
    const int taps = ceil_div(op.window.h, op.window.stride) * ceil_div(op.window.w, op.window.stride);
    extents = {int(rows), op.dx.c, taps * op.dy.c};
  }

  MINIDNN_INLINE int span() const { return 1; }

  template <class Tile>
  std::optional<Offer> offer() const {
    static_assert(kTallestTile % Tile::kM == 0);
    if constexpr (Tile::kFeed == Feed::kHalo) {
      return in_order ? halo.offer<Tile>(Window{down.window, across.window}, extents.m) : std::nullopt;
    } else {
      return offer_of<Tile>(extents.k, true);
    }
  }

  // The image and grid position of a phase's row.
  MINIDNN_DEVICE Place place(int row) const {
    const auto [slow, fast] = inner.divide(row);
    const auto [y, x] = across.grid.divide(images_first ? slow : fast);
    return {images_first ? fast : slow, y, x};
  }

  // Where a row starts in dx, or -1 if it only fills up a phase.
  MINIDNN_DEVICE int start(int row) const {
    if (in_order) return row * extents.n;
    const auto [phase, rest] = phase_rows.divide(row);
    const auto [phase_y, phase_x] = across.phases.divide(phase);
    const Place p = place(rest);
    const int y = p.y * down.stride.value() + phase_y, x = p.x * across.stride.value() + phase_x;
    const bool real = rest < images * positions && y < down.input && x < across.input;
    return real ? ((p.image * down.input + y) * across.input + x) * extents.n : -1;
  }

  template <class Tile>
  using Filters = MatrixCopies<T, typename Tile::template B<kDeepB>>;

  template <class Tile, bool kPadded>
  struct Loader {
    using Fill = Filling<typename Tile::template A<kDeepA>>;
    static constexpr int kStep = Tile::kK, kCopies = Fill::kRows + Filters<Tile>::kCopies;

    const DataGradient& g;
    Filters<Tile> filters;
    int real;
    Odometer term;  // The tap's row and column among the tile's taps, and the filter.
    uint32_t first_tap;
    Fill fill;
    Point pixels[Fill::kRows];

    MINIDNN_DEVICE Loader(const DataGradient& g, const Block& block)
        : g(g), filters(g.w, g.dy.c, block.left, g.extents.n) {
      const auto [phase, first] = g.phase_rows.divide(block.top);
      const auto [phase_y, phase_x] = g.across.phases.divide(phase);
      const int rows = g.images * g.positions;

      // The rectangle of grid positions that holds the tile's rows.
      Place low = g.place(first), high = g.place(min(first + Tile::kM, rows) - 1);
      if (!g.images_first) {
        low.y = 0;
        high.y = g.down.grid.value() - 1;
      }
      if (!g.images_first || low.y != high.y) {
        low.x = 0;
        high.x = g.across.grid.value() - 1;
      }
      const Taps down = g.down.taps(phase_y, low.y, high.y), across = g.across.taps(phase_x, low.x, high.x);

      const Terms terms = block.terms(first < rows ? down.count * across.count * g.filters.value() : 0, Tile::kK);
      real = terms.count;
      term = Odometer(terms.first + Fill::column(), Tile::kK, max(across.count, 1), g.filters,
                      {-g.dy.w * g.dy.c, -g.dy.c, 1});
      first_tap = down.first * g.across.window + across.first;
      MINIDNN_UNROLL
      for (int i = 0; i < Fill::kRows; ++i) {
        const Place p = g.place(min(first + Fill::row(i), rows - 1));
        pixels[i] = g.dy.point(p.image, p.y + down.reach, p.x + across.reach, 0).template kept<kPadded>();
      }
    }

    MINIDNN_DEVICE void copy(int i, char* stage) const {
      const auto [y, x, filter] = term.at;
      if (i < Fill::kRows) {
        return g.dy.template copy<kPadded>(fill(stage, i), pixels[i], {-y, -x, term.offset}, Fill::column() < real);
      }
      // Both panels are deep, so it is this thread's term of B too.
      const uint32_t tap = first_tap + (y * g.across.window + x) * g.down.stride.value();
      filters.copy(i - Fill::kRows, stage + Tile::kABytes, g.filter_at(tap, filter) - Fill::column(), real);
    }

    MINIDNN_DEVICE void advance() {
      real -= Tile::kK;
      term.advance();
    }

    MINIDNN_DEVICE const char* a(const char* stage) const { return stage; }
  };

  // Where w has this tap and filter for input channel 0.
  MINIDNN_DEVICE uint32_t filter_at(uint32_t tap, uint32_t filter) const { return tap * (extents.n * dy.c) + filter; }

  template <class Tile>
  MINIDNN_DEVICE void accumulate(Tile& tile, const Block& block) const {
    // The epilogue takes a thread's rows one by one, and would wait for main memory up to 16 times in a row.
    MINIDNN_ROLLED
    for (int row = block.top + threadIdx.x; row < min(block.top + Tile::kM, extents.m); row += kTileThreads) {
      if (const int at = start(row); at >= 0) tail.prefetch(at + block.left, min(Tile::kN, extents.n - block.left));
    }
    if constexpr (Tile::kFeed == Feed::kHalo) {
      const auto origin = [&](int tap, int filter) { return filter_at(8 - tap, filter); };
      halo.run<DataGradient>(tile, block.top, Filters<Tile>(w, dy.c, block.left, extents.n), origin);
    } else {
      run_panels(*this, padded, tile, block);
    }
  }

  template <class Sums>
  MINIDNN_DEVICE void write(int row, int column, Sums sums, Slopes& totals) const {
    if (const int at = start(row); at >= 0) write_one<T>(tail, at + column, column, sums(0), totals);
  }
};

}  // namespace

Tensor record(Recorder& recorder, const ConvDataGradient& op) {
  ConvDataGradient seen = op;
  const Window& window = op.window;
  if (op.dy.h * op.dy.w == 1 && window.h == op.dx.h && window.w == op.dx.w && window.top + window.left == 0) {
    seen.window = {};
    seen.dx.c *= op.dx.h * op.dx.w;
    seen.dx.h = seen.dx.w = 1;
    if (seen.dx.c != op.dx.c) seen.after.norm_x = {};  // A column is then no channel.
  }
  return record_product<DataGradient>(recorder, {"dx", op.dy, op.w, bool(seen.after.norm_x)}, seen);
}

}  // namespace minidnn::cuda
