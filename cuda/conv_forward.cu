// Convolution with its bias, 2x2 max pool, epilogue and dropout: the patches of x times w.
//
// Rows are output pixels in memory order. Under a pool, the four pixels of each window follow each other instead,
// so that one thread sees them all and the unpooled tensor is never written.
#include "cuda/first_layer.h"
#include "cuda/halo.h"

namespace minidnn::cuda {
namespace {

template <class T>
struct Forward {
  using Element = T;
  using Tiles = TilesWithHalo<T, ThinTile<64>, ThinTile<32>>;
  using Totals = Moments;
  static constexpr bool kDeepA = true, kDeepB = false;
  static_assert(std::tuple_size_v<Tiles> == kMostTiles<T>);

  Pixels pixels;
  Patches<T> x;
  Elements<T> w;
  Extents extents;
  Halo halo;
  bool thin;
  uint16_t* argmax;
  ForwardTail tail;

  explicit Forward(const FusedConvForward& fused) : Forward(fused, fused.conv, fused.conv.pool ? 2 : 1) {}

  Forward(const FusedConvForward& fused, const ConvForward& op, int pool_side)
      : pixels{{op.y.h, op.y.w}, op.pool},
        x(op.x, op.window, op.y.h * pool_side, op.y.w * pool_side),
        w(op.w),
        extents{int(op.y.pixels()) * span(), op.y.c, x.length},
        halo(op.x, pixels, op.window.top, op.window.left),
        thin(fused.thin),
        argmax(op.argmax.data<uint16_t>()),
        tail(op.bias, op.epilogue, op.y, fused.fold, fused.dropout) {}

  MINIDNN_INLINE int span() const { return pixels.pooled ? 4 : 1; }

  template <class Tile>
  std::optional<Offer> offer() const {
    if constexpr (Tile::kFeed == Feed::kHalo) {
      return halo.offer<Tile>(x.window, extents.m);
    } else if constexpr (Tile::kFeed == Feed::kThin) {
      return thin ? std::optional(offer_of<Tile>(extents.k / 2, false)) : std::nullopt;
    } else {
      return offer_of<Tile>(extents.k, !pixels.pooled);
    }
  }

  template <class Tile>
  using Filters = MatrixCopies<T, typename Tile::template B<kDeepB>>;

  template <class Tile, bool kPadded>
  struct Loader {
    using Fill = Filling<typename Tile::template A<kDeepA>>;
    static constexpr int kStep = Tile::kK, kCopies = Fill::kRows + Filters<Tile>::kCopies;

    const Forward& f;
    Terms terms;
    int real;
    uint32_t origin;  // Of the next step's first term in w.
    Odometer term;    // The tap's row and column, and the channel.
    Filters<Tile> filters;
    Fill fill;
    Point corners[Fill::kRows];

    MINIDNN_DEVICE Loader(const Forward& f, const Block& block)
        : f(f),
          terms(block.terms(f.extents.k, Tile::kK)),
          real(terms.count),
          origin(uint32_t(terms.first) * f.extents.n),
          term(terms.first + Fill::column(), Tile::kK, f.x.window.w, f.x.channels, {f.x.w * f.x.c, f.x.c, 1}),
          filters(f.w, f.extents.n, block.left, f.extents.n) {
      MINIDNN_UNROLL
      for (int i = 0; i < Fill::kRows; ++i) {
        const Place p = f.pixels(min(block.top + Fill::row(i), f.extents.m - 1));
        corners[i] = f.x.corner(p.image, p.y, p.x).template kept<kPadded>();
      }
    }

    MINIDNN_DEVICE void copy(int i, char* stage) const {
      if (i >= Fill::kRows) return filters.copy(i - Fill::kRows, stage + Tile::kABytes, origin, real);
      const Point element{term.at.slow, term.at.middle, term.offset};
      f.x.template copy<kPadded>(fill(stage, i), corners[i], element, Fill::column() < real);
    }

    MINIDNN_DEVICE void advance() {
      real -= Tile::kK;
      origin += Tile::kK * f.extents.n;
      term.advance();
    }

    MINIDNN_DEVICE const char* a(const char* stage) const { return stage; }
  };

  template <class Tile>
  MINIDNN_DEVICE void accumulate(Tile& tile, const Block& block) const {
    if constexpr (Tile::kFeed == Feed::kHalo) {
      const auto origin = [&](int tap, int channel) { return (tap * x.c + channel) * extents.n; };
      halo.run<Forward>(tile, block.top, Filters<Tile>(w, extents.n, block.left, extents.n), origin);
    } else if constexpr (Tile::kFeed == Feed::kThin) {
      run_steps<Forward>(tile, ThinLoader<Tile>(x, pixels, w, extents, block));
    } else {
      run_panels(*this, x.padded, tile, block);
    }
  }

  template <class Sums>
  MINIDNN_DEVICE void write(unsigned row, int column, Sums sums, Moments& totals) const {
    const int at = (pixels.pooled ? row / 4 : row) * extents.n + column;
    Group v = sums(0);
    if (pixels.pooled) {
      Maximum maximum(0);
      MINIDNN_UNROLL
      for (int cell = 0; cell < 4; ++cell) maximum.offer(sums(cell), cell);
      if (argmax) maximum.store_cells(argmax + at);
      v = maximum.best;
    }
    write_one<T>(tail, at, column, v, totals);
  }
};

}  // namespace

Tensor record(Recorder& recorder, const FusedConvForward& op) {
  return record_product<Forward>(recorder, {"forward", op.conv.x, op.conv.w, op.fold}, op);
}

}  // namespace minidnn::cuda
