// Depthwise convolution, for any filter and stride. A thread works on 8 channels of a strip of four outputs in a row.
//
// The taps of a filter's row that lie a stride apart form a convolution of stride 1, so in all three passes a thread
// loads a run of pixels once and uses each for several taps. A block's threads run along 128 bytes or so of channels
// and then down the image, so that the rows which their windows share meet in L1.
#include "cuda/folding.h"
#include "cuda/packed.h"
#include "cuda/slices.h"

namespace minidnn::cuda {
namespace depthwise {
namespace {

constexpr int kStrip = 4;
// The taps that one run serves: as many as leave room in the registers for 512 threads on a multiprocessor.
template <class T>
constexpr int kTaps = std::is_same_v<T, Bf16> ? 4 : 2;

struct Size {
  int h, w, c;

  Size(const Tensor& tensor) : h(tensor.h), w(tensor.w), c(tensor.c) {}
  // Of a row that may lie outside the image.
  MINIDNN_DEVICE unsigned row_start(unsigned image, unsigned y) const { return (image * h + y) * w * c; }
};

// Cuts the channels into slabs of about 8 groups. The last may overhang.
struct Slabs {
  int count;
  Divisor width;

  explicit Slabs(int channels) : count(std::max(1, channels / kGroup / 8)), width(ceil_div(channels / kGroup, count)) {}
  MINIDNN_DEVICE int channel(int slab, int lane) const { return (slab * width.value() + lane) * kGroup; }
};

// Along one axis: tap number `tap + t * tap_step` meets pixel `pixel + t * pixel_step`, for each t under `count`.
// The next output of a strip meets the pixels one pixel_step further.
struct Taps {
  int count, tap, tap_step, pixel, pixel_step;
};

// Up to kLength evenly spaced pixels of a row. Those outside the row are zero.
template <class T, int kLength>
struct Run {
  Packed<T> pixels[kLength];

  // All are loaded before any is used.
  MINIDNN_DEVICE Run(const T* data, unsigned row_start, const Size& size, unsigned first, unsigned step, int count) {
    MINIDNN_UNROLL
    for (int i = 0; i < kLength; ++i) {
      const unsigned x = first + i * step;
      pixels[i] = load_packed(data, row_start + x * size.c, i < count && x < unsigned(size.w));
    }
  }

  MINIDNN_DEVICE Group operator[](int i) const { return pixels[i].unpack(); }
};

// The forward pass. A strip's outputs are neighbours, and meet one set of taps for each remainder modulo the stride.
struct Correlation {
  using Tail = ForwardTail;
  Window window;
  Divisor stride;

  MINIDNN_INLINE int tap_sets() const { return window.stride < window.w ? window.stride : window.w; }
  MINIDNN_INLINE int output_step() const { return 1; }

  MINIDNN_DEVICE Taps rows(int y) const { return {window.h, 0, 1, y * window.stride - window.top, 1}; }
  MINIDNN_DEVICE Taps columns(int x, int set) const {
    const int s = window.stride;
    return {stride.divide(window.w - set + s - 1).quotient, set, s, x * s - window.left + set, s};
  }
};

// The data gradient. A strip's outputs lie a stride apart, and so all meet the same taps, last to first.
struct Transposed {
  using Tail = GradTail;
  Window window;
  Divisor stride;

  MINIDNN_INLINE int tap_sets() const { return 1; }
  MINIDNN_INLINE int output_step() const { return window.stride; }

  MINIDNN_DEVICE Taps rows(int y) const { return reaching(y + window.top, window.h); }
  MINIDNN_DEVICE Taps columns(int x, int) const { return reaching(x + window.left, window.w); }

  MINIDNN_DEVICE Taps reaching(int padded, int taps) const {
    const auto [last_pixel, first_tap] = stride.divide(padded);
    const int s = window.stride, count = stride.divide(taps - first_tap + s - 1).quotient;
    return {count, first_tap + (count - 1) * s, -s, last_pixel - (count - 1), 1};
  }
};

template <class Pass>
struct Args {
  Pass pass;
  Strips table;                           // Of channels, and a row for each strip of outputs.
  Divisor rows, interleaved, row_strips;  // A strip's number counts through these, and then the images.
  const void *input_data, *filter;
  Size input, output;
  typename Pass::Tail tail;
  typename Pass::Tail::Totals* partials;  // Optional.

  // Of a strip's first output.
  MINIDNN_DEVICE Place place(int strip) const {
    const auto [column, y] = rows.divide(strip);
    const auto [run, offset] = interleaved.divide(column);
    const auto [image, across] = row_strips.divide(run);
    return {image, y, across * kStrip * pass.output_step() + offset};
  }
};

// Adds what the taps of `columns` from number `done` on give, as many as one run serves, in every row of the filter.
template <class T, class Pass>
MINIDNN_DEVICE void add_taps(Group (&sums)[kStrip], const Args<Pass>& a, const T* input, const T* filter, int image,
                             int channel, const Taps& rows, const Taps& columns, int done) {
  const int count = columns.count - done, first = columns.pixel + done * columns.pixel_step;
  MINIDNN_ROLLED
  for (int row = max(0, -rows.pixel); row < min(rows.count, a.input.h - rows.pixel); ++row) {
    const Run<T, kStrip + kTaps<T> - 1> run(input, a.input.row_start(image, rows.pixel + row) + channel, a.input, first,
                                            columns.pixel_step, kStrip + count - 1);
    const int first_tap = (rows.tap + row * rows.tap_step) * a.pass.window.w + columns.tap + done * columns.tap_step;
    Packed<T> weights[kTaps<T>];
    MINIDNN_UNROLL
    for (int t = 0; t < kTaps<T>; ++t) {
      weights[t] = load_packed(filter, (first_tap + min(t, count - 1) * columns.tap_step) * a.input.c + channel);
    }
    MINIDNN_UNROLL
    for (int t = 0; t < kTaps<T>; ++t) {
      if (t > 0 && t >= count) break;
      MINIDNN_UNROLL
      for (int i = 0; i < kStrip; ++i) add_product(sums[i], run[i + t], weights[t].unpack());
    }
  }
}

// Has L2 fetch the inputs that a strip is the first to need, so that its loads will not wait for main memory.
template <class T, class Pass>
MINIDNN_DEVICE void prefetch(const Args<Pass>& a, const Place& p, int channel) {
  const Taps rows = a.pass.rows(p.y), columns = a.pass.columns(p.x, 0);
  const int fresh = a.pass.tap_sets(), top = rows.pixel + rows.count / 2;
  const int left = columns.pixel + columns.count / 2 * columns.pixel_step;
  MINIDNN_ROLLED
  for (int y = max(top, 0); y < min(top + fresh, a.input.h); ++y) {
    const T* const row = static_cast<const T*>(a.input_data) + a.input.row_start(p.image, y) + channel;
    MINIDNN_ROLLED
    for (int x = max(left, 0); x < min(left + kStrip * fresh, a.input.w); ++x) ptx::prefetch(row + x * a.input.c);
  }
}

template <class T, class Pass>
__global__ void __launch_bounds__(Strips::kThreads) convolve(const Args<Pass> a) {
  if (!ptx::kHasBf16 && std::is_same_v<T, Bf16>) return __trap();
  using Totals = typename Pass::Tail::Totals;
  constexpr int N = !std::is_same_v<T, Bf16> ? 1 : std::is_same_v<Pass, Transposed> ? kStrip / 2 : kStrip;
  // The taps leave no registers for these.
  Totals& kept = reinterpret_cast<StripMerge<Totals>*>(ptx::shared_memory())->table[threadIdx.x];
  kept = {};
  const int channel = a.table.channel(), step = a.pass.output_step();
  MINIDNN_ROLLED
  for (int strip = a.table.first_row(); strip >= 0; strip -= a.table.row_step()) {
    if (strip >= a.table.row_step()) prefetch<T>(a, a.place(strip - a.table.row_step()), channel);
    const Place p = a.place(strip);
    const int start = a.output.row_start(p.image, p.y) + channel;
    if constexpr (std::is_same_v<Pass, Transposed>) {
      repeat<kStrip>([&](int i) {
        if (p.x + i * step < a.output.w) a.tail.prefetch(start + (p.x + i * step) * a.output.c, 1);
      });
    }

    Group sums[kStrip] = {};
    const Taps rows = a.pass.rows(p.y);
    MINIDNN_ROLLED
    for (int set = 0; set < a.pass.tap_sets(); ++set) {
      const Taps columns = a.pass.columns(p.x, set);
      MINIDNN_ROLLED
      for (int done = 0; done < columns.count; done += kTaps<T>) {
        add_taps(sums, a, static_cast<const T*>(a.input_data), static_cast<const T*>(a.filter), p.image, channel, rows,
                 columns, done);
      }
    }

    Totals totals = kept;
    const Group constants = a.tail.constants(channel);
    MINIDNN_ROLLED
    for (int done = 0; done < kStrip; done += N) {
      const Spots<N> at = several<N>([&](int i) {
        const int x = p.x + (done + i) * step;
        return x < a.output.w ? start + x * a.output.c : -1;
      });
      auto v = several<N>([&](int) { return take_first(sums); });
      a.tail.write(at, v, constants, a.tail.template fetch<T>(at), totals);
    }
    kept = totals;
  }
  if (!a.partials) return;
  merge_strip(a.table, Totals(kept), a.partials + blockIdx.y * (a.output.c / kGroup) + a.table.first_group());
}

// Returns the partials, if it `folds`.
template <class Pass>
Tensor record_convolution(Recorder& recorder, const char* name, const Window& window, const Tensor& input,
                          const Tensor& filter, const Tensor& output, const typename Pass::Tail& tail, bool folds) {
  using Totals = typename Pass::Tail::Totals;
  const Pass pass{window, window.stride};
  const int interleaved = std::min(pass.output_step(), output.w);
  const int row_strips = ceil_div(output.w, kStrip * pass.output_step());
  const Strips table(output.c, output.n * row_strips * interleaved * output.h, kMostSlices, recorder.tuning);
  const Out partials = folds ? new_partials<Totals>(recorder, table.slices(), output.c) : Out{};
  recorder.launch(name, input.dtype == DType::bf16 ? convolve<Bf16, Pass> : convolve<float, Pass>,
                  table.shape(sizeof(StripMerge<Totals>)),
                  {pass, table, output.h, interleaved, row_strips, input.data<void>(), filter.data<void>(), input,
                   output, tail, partials.data<Totals>()});
  return partials;
}

template <class T>
struct TapSums {
  Group taps[kTaps<T>], bias;

  MINIDNN_DEVICE void merge(const TapSums& other) {
    MINIDNN_UNROLL
    for (int t = 0; t < kTaps<T>; ++t) taps[t].merge(other.taps[t]);
    bias.merge(other.bias);
  }
};

// The table's rows are the strips of dy. A column is one run's taps, of one row of the filter, for 8 channels.
template <class T>
struct WeightArgs {
  Slices slices;
  Correlation pass;
  Slabs slabs;
  Divisor runs, tap_sets, filter_rows;  // A column's number counts through its lane, and then these.
  Raster strips;                        // Transposed, so that neighbours lie below each other.
  const T *x, *dy;
  Size input, output;
  bool has_bias;
  float* slice_sums;  // [slices, the taps and then any bias, channels]
};

template <class T>
__global__ void __launch_bounds__(kBlock, 2) depthwise_weight_gradient(const WeightArgs<T> a) {
  const auto [task, lane] = a.slabs.width.divide(a.slices.column());
  const Divisor::Result run = a.runs.divide(task), set = a.tap_sets.divide(run.quotient);
  const Divisor::Result row = a.filter_rows.divide(set.quotient);
  const int channel = a.slabs.channel(row.quotient, lane), done = run.remainder * kTaps<T>;
  const Taps taps = a.pass.columns(0, set.remainder);
  const int count = channel < a.input.c ? taps.count - done : 0;
  const bool has_bias = a.has_bias && count > 0 && run.remainder == 0 && set.remainder == 0 && row.remainder == 0;

  TapSums<T> sums{};
  a.slices.for_each_row([&](int strip) {
    if (count <= 0) return;
    const Place p = a.strips(strip);
    const int left = p.y * kStrip, y = a.pass.rows(p.x).pixel + row.remainder;
    const bool inside = unsigned(y) < unsigned(a.input.h);
    const Run<T, kStrip> dy(a.dy, a.output.row_start(p.image, p.x) + channel, a.output, left, 1, kStrip);
    const Run<T, kStrip + kTaps<T> - 1> x(a.x, a.input.row_start(p.image, y) + channel, a.input,
                                          taps.pixel + (left + done) * taps.pixel_step, taps.pixel_step,
                                          inside ? kStrip + count - 1 : 0);
    MINIDNN_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      MINIDNN_UNROLL
      for (int t = 0; t < kTaps<T>; ++t) add_product(sums.taps[t], x[i + t], dy[i]);
    }
    if (!has_bias) return;
    MINIDNN_UNROLL
    for (int i = 0; i < kStrip; ++i) sums.bias.merge(dy[i]);
  });
  if (!a.slices.merge(sums)) return;

  const int width = a.pass.window.w, area = a.pass.window.h * width;
  float* const slice = a.slice_sums + int64_t{blockIdx.y} * (area + a.has_bias) * a.input.c + channel;
  MINIDNN_UNROLL
  for (int t = 0; t < kTaps<T>; ++t) {
    if (t < count)
      store(slice + (row.remainder * width + taps.tap + (done + t) * taps.tap_step) * a.input.c, sums.taps[t]);
  }
  if (has_bias) store(slice + area * a.input.c, sums.bias);
}

template <class T>
void record_weight_gradient(Recorder& recorder, const DepthwiseWeightGradient& op) {
  const Correlation pass{op.window, op.window.stride};
  const Slabs slabs(op.x.c);
  const int runs = ceil_div(ceil_div(op.window.w, op.window.stride), kTaps<T>), strips = ceil_div(op.dy.w, kStrip);
  const int columns = slabs.count * op.window.h * pass.tap_sets() * runs * slabs.width.value();
  const Slices slices(columns, op.dy.n * strips * op.dy.h, 32, 4 * recorder.tuning.multiprocessors);
  const Out sums = recorder.private_scratch(DType::f32, slices.count(), 1, 1, int(op.dw.size() + op.dbias.size()));
  recorder.launch("dw", depthwise_weight_gradient<T>, slices.shape<TapSums<T>>(),
                  {slices, pass, slabs, runs, pass.tap_sets(), op.window.h, Raster{strips, op.dy.h}, op.x.data<T>(),
                   op.dy.data<T>(), op.x, op.dy, bool(op.dbias), sums.data()});
  recorder.add(ParameterSum{sums, op.dw, op.dbias});
}

}  // namespace
}  // namespace depthwise

Tensor record(Recorder& recorder, const FusedDepthwiseForward& fused) {
  const DepthwiseForward& op = fused.conv;
  return depthwise::record_convolution<depthwise::Correlation>(recorder, "depthwise", op.window, op.x, op.w, op.y,
                                                               {op.bias, op.epilogue, op.y, fused.fold}, fused.fold);
}

Tensor record(Recorder& recorder, const DepthwiseDataGradient& op) {
  return depthwise::record_convolution<depthwise::Transposed>(recorder, "dx", op.window, op.dy, op.w, op.dx,
                                                              {op.epilogue, op.dx, op.after}, bool(op.after.norm_x));
}

void record(Recorder& recorder, const DepthwiseWeightGradient& op) {
  visit_element(op.x, [&](auto element) { depthwise::record_weight_gradient<decltype(element)>(recorder, op); });
}

}  // namespace minidnn::cuda
