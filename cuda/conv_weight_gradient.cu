// A convolution's weight gradient: the patches of x, transposed, times dy.
//
// The bias is the weight of an input that is always 1, so its gradient is one more row of the same product. There
// are few tiles and very many terms: the sums are split to fill the card.
#include "cuda/conv.h"

namespace minidnn::cuda {
namespace {

template <class T>
struct WeightGradient {
  using Element = T;
  using Tiles = cuda::Tiles<T, MmaTile<320, 32, 32, 3, 2, 1>>;  // Holds the 289 rows of 3x3 taps and 32 channels.
  using Totals = NoTotals;
  static constexpr bool kDeepA = false, kDeepB = false;

  Patches<T> x;
  Elements<T> dy;
  Raster pixels;
  Extents extents;
  float *dw, *dbias;

  explicit WeightGradient(const ConvWeightGradient& op)
      : x(op.x, op.window, op.dy.h, op.dy.w),
        dy(op.dy),
        pixels{op.dy.h, op.dy.w},
        extents{x.length + bool(op.dbias), op.dy.c, int(op.dy.pixels())},
        dw(op.dw.data()),
        dbias(op.dbias.data()) {}

  MINIDNN_INLINE int span() const { return 1; }

  template <class Tile>
  std::optional<Offer> offer() const {
    return offer_of<Tile>(extents.k, true);
  }

  template <class Tile, bool kPadded>
  struct Loader {
    using A = typename Tile::template A<kDeepA>;
    // Few threads share a pixel, so that each follows only one or two pixels, for several elements of their windows.
    static constexpr int kLanes = std::max(kTileThreads / Tile::kK, 4);
    using Fill = Filling<A, kLanes>;
    using Gradients = MatrixCopies<T, typename Tile::template B<kDeepB>>;
    static constexpr int kStep = Tile::kK, kInputs = Fill::kRows * Fill::kColumns,
                         kCopies = kInputs + Gradients::kCopies;

    const WeightGradient& g;
    Terms terms;
    int real;
    uint32_t origin;  // Of the next step's first term in dy.
    int bias = -1;    // Where this thread copies to the chunk that starts with the bias's row, if it does.
    Gradients gradients;
    Odometer pixels[Fill::kRows];
    Fill fill;
    Point elements[Fill::kColumns];  // Of the first pixel's window.

    MINIDNN_DEVICE Loader(const WeightGradient& g, const Block& block)
        : g(g),
          terms(block.terms(g.extents.k, Tile::kK)),
          real(terms.count),
          origin(uint32_t(terms.first) * g.extents.n),
          gradients(g.dy, g.extents.n, block.left, g.extents.n) {
      const uint32_t stride = g.x.window.stride, line = g.x.w * g.x.c;
      const Odometer::Digits pitches{g.x.h * line, stride * line, stride * g.x.c};
      MINIDNN_UNROLL
      for (int i = 0; i < Fill::kRows; ++i) {
        pixels[i] = Odometer(terms.first + Fill::row(i), Tile::kK, g.pixels.h.value(), g.pixels.w, pitches);
      }
      MINIDNN_UNROLL
      for (int j = 0; j < Fill::kColumns; ++j) {
        const int row = block.top + Fill::column(j);
        const Point element = g.x.element(min(row, g.x.length - A::kChunkLength));
        elements[j] = (g.x.corner(0, 0, 0) + element).template kept<kPadded>();
        if (row == g.x.length) bias = A::offset(Fill::row(0), Fill::column(j) / A::kChunkLength);
      }
    }

    MINIDNN_DEVICE void copy(int copy, char* stage) const {
      if (copy >= kInputs) return gradients.copy(copy - kInputs, stage + Tile::kABytes, origin, real);
      const int i = copy / Fill::kColumns, j = copy % Fill::kColumns;
      const uint32_t stride = g.x.window.stride;
      const Point shift{pixels[i].at.middle * stride, pixels[i].at.fast * stride, pixels[i].offset};
      g.x.template copy<kPadded>(fill(stage, i, j), elements[j], shift, Fill::row(i) < real);
    }

    MINIDNN_DEVICE void advance() {
      real -= Tile::kK;
      origin += Tile::kK * g.extents.n;
      MINIDNN_UNROLL
      for (Odometer& pixel : pixels) pixel.advance();
    }

    // The thread that copied the bias's row overwrites it with 1, before the barrier that lets others read it.
    MINIDNN_DEVICE const char* a(char* stage) const {
      MINIDNN_UNROLL
      for (int i = 0; i < Fill::kRows && bias >= 0; ++i) {
        char* const chunk = stage + bias + i * (kTileThreads / kLanes) * A::kRowBytes;
        *reinterpret_cast<uint32_t*>(chunk) = std::is_same_v<T, Bf16> ? 0x3f80 : 0x3f800000;
      }
      return stage;
    }
  };

  template <class Tile>
  MINIDNN_DEVICE void accumulate(Tile& tile, const Block& block) const {
    run_panels(*this, x.padded, tile, block);
  }

  template <class Sums>
  MINIDNN_DEVICE void write(int row, int column, Sums sums, NoTotals&) const {
    store((row < x.length ? dw + row * extents.n : dbias) + column, sums(0));
  }
};

}  // namespace

void record(Recorder& recorder, const ConvWeightGradient& op) {
  // A 1x1 layer on images waits for memory, and needs a block on every multiprocessor to keep that busy.
  const bool streams = op.window.h * op.window.w == 1 && op.dy.h * op.dy.w > 1;
  record_product<WeightGradient>(recorder, {"dw", op.x, op.dy, false, op.beside && !streams}, op);
}

}  // namespace minidnn::cuda
