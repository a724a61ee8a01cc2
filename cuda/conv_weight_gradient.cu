// A convolution's weight gradient: the patches of x, transposed, times dy.
//
// The bias is the weight of an input that is always 1, so its gradient is one more row of the same product. There
// are few tiles and very many terms: the sums are split to fill the card.
#include "cuda/conv.h"
#include "cuda/slices.h"

namespace minidnn::cuda {
namespace {

struct ParameterTail {
  using Totals = NoTotals;

  WeightAndBias result;

  MINIDNN_DEVICE Group constants(int) const { return {}; }
  template <class T, int N>
  MINIDNN_DEVICE NoTotals fetch(const Spots<N>&) const {
    return {};
  }
  template <int N>
  MINIDNN_DEVICE void write(const Spots<N>& at, Several<Group, N>& v, const Group&, NoTotals, NoTotals&) const {
    repeat<N>([&](int i) {
      if (at[i] >= 0) result.write(at[i], v[i]);
    });
  }
};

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
  ParameterTail tail;

  explicit WeightGradient(const ConvWeightGradient& op)
      : x(op.x, op.window, op.dy.h, op.dy.w),
        dy(op.dy),
        pixels{op.dy.h, op.dy.w},
        extents{x.length + bool(op.dbias), op.dy.c, int(op.dy.pixels())},
        tail{{op.dw, op.dbias}} {}

  MINIDNN_INLINE int span() const { return 1; }
  MINIDNN_DEVICE int start(int row) const { return row * extents.n; }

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
    tail.result.write(start(row) + column, sums(0));
  }
};

// Each 64 rows of a tile are one chunk of one tap's channels, and a step is 64 pixels.
struct WeightGradientBoxes {
  static constexpr bool kSumsColumns = true;

  WindowBoxes a;
  CUtensorMap b{};
  Divisor window_w;
  int channels, rows, most_steps, bias_row;

  static Windows windows(const ConvWeightGradient& op) { return Windows{op.x, op.window, op.dy.h, op.dy.w}.merged(); }
  static bool fits(const ConvWeightGradient& op) { return windows(op).can_map(); }
  static WeightGradient<Bf16> problem(const ConvWeightGradient& op) { return WeightGradient<Bf16>(op); }

  explicit WeightGradientBoxes(const ConvWeightGradient& op)
      : a(windows(op)),
        window_w(a.window.w),
        channels(windows(op).x.c),
        rows(a.window.h * a.window.w * a.chunks.value() * kLine),
        most_steps(ceil_div(int(op.dy.pixels()), kLine)),
        bias_row(op.dbias ? a.window.h * a.window.w * channels : -1) {}

  void map(const ConvWeightGradient& op, int) {
    a.map = windows(op).map(kLine);
    b = map_matrices(op.dy, 1, int(op.dy.pixels()), op.dy.c, kLine);
  }

  MINIDNN_DEVICE int row(int row) const {
    const auto [tap, chunk] = a.chunks.divide(row / kLine);
    const int channel = chunk * kLine + row % kLine;
    return row < rows && channel < channels ? tap * channels + channel : -1;
  }
  MINIDNN_DEVICE int steps(int) const { return most_steps; }

  template <class Tile, class Next>
  MINIDNN_DEVICE void copy(const Work& work, Next next) const {
    struct Chunk {
      int y, x, number;
    };
    const auto chunks = several<Tile::kM / kLine>([&](int i) {
      if (work.top + i * kLine >= rows) return Chunk{0, 0, a.chunks.value()};  // Zeros, which nothing need read.
      const auto [tap, chunk] = a.chunks.divide(work.top / kLine + i);
      const auto [y, x] = window_w.divide(tap);
      return Chunk{y, x, chunk};
    });
    MINIDNN_ROLLED
    for (int pixel = work.first * kLine; pixel < (work.first + work.steps) * kLine; pixel += kLine) {
      const Place corner = a.corner(pixel);
      const Stage stage = next();
      repeat<Tile::kM / kLine>([&](int i) {
        a.copy(stage.data + i * kBoxBytes, stage.barrier, corner, chunks[i].y, chunks[i].x, chunks[i].number);
      });
      repeat<Tile::kN / kLine>([&](int j) {
        ptx::copy_box(stage.data + Tile::kABytes + j * kBoxBytes, b, stage.barrier, work.left + j * kLine, pixel, 0);
      });
    }
  }
};

}  // namespace

void record(Recorder& recorder, const ConvWeightGradient& op) {
  // A 1x1 layer on images waits for memory, and needs a block on every multiprocessor to keep that busy.
  const bool streams = op.window.h * op.window.w == 1 && op.dy.h * op.dy.w > 1;
  record_product<WeightGradient, WeightGradientBoxes>(recorder, {"dw", op.x, op.dy, false, op.beside && !streams}, op);
}

}  // namespace minidnn::cuda
