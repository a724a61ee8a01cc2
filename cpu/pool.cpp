// Max and average pooling of NHWC tensors. Threads share the rows of what is written: backward, a row of dx collects
// from the windows that cover it, so overlapping windows cannot race. The mean of a whole image has too few rows for
// that, so there they share the pixels that are read.
#include "cpu/pool.h"

#include "cpu/epilogue.h"
#include "cpu/row_fetcher.h"
#include "cpu/sums.h"

namespace minidnn::cpu {
namespace {

// The input rows (or columns) that output row `index` reads, and the first of them had there been no padding.
struct Cells {
  int64_t origin;
  Range inside;

  Cells(int64_t index, int size, int stride, int padding, int extent)
      : origin(index * stride - padding), inside(Range{origin, origin + size}.within({0, extent})) {}
};

// Some vectors of channels of one window, side by side so that none waits for its own last comparison. `image` and
// `out` are at the first of them.
template <int kVectors>
MINIDNN_INLINE void pool_window(const PoolForward& op, const float* image, const Cells& rows, const Cells& columns,
                                int64_t out) {
  const int64_t channels = op.x.c, width = op.x.w, window_width = op.window.w;
  const auto number = [&](int64_t i, int64_t j) { return int((i - rows.origin) * window_width + j - columns.origin); };
  const auto for_each_cell = [&](const auto& visit) {
    for (int64_t i = rows.inside.begin; i < rows.inside.end; ++i) {
      for (int64_t j = columns.inside.begin; j < columns.inside.end; ++j) {
        MINIDNN_UNROLL
        for (int v = 0; v < kVectors; ++v)
          visit(v, load(image + (i * width + j) * channels + v * kLanes), number(i, j));
      }
    }
  };
  float* y = op.y.data() + out;
  if (op.average) {
    const float share = 1.0f / (rows.inside.size() * columns.inside.size());
    Vec totals[kVectors] = {};
    for_each_cell([&](int v, Vec value, int) { totals[v] += value; });
    MINIDNN_UNROLL
    for (int v = 0; v < kVectors; ++v) store(y + v * kLanes, totals[v] * share);
    return;
  }
  Maximum best[kVectors];
  MINIDNN_UNROLL
  for (Maximum& each : best)
    each = {splat(-__builtin_inff()), IntVec{} + number(rows.inside.begin, columns.inside.begin)};
  for_each_cell([&](int v, Vec value, int cell) { best[v].consider(value, cell); });
  MINIDNN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    store(y + v * kLanes, best[v].value);
    if (op.argmax) store(op.argmax.data<uint16_t>() + out + v * kLanes, best[v].index);
  }
}

void pool_forward(const PoolForward& op, int64_t row) {
  constexpr int kTogether = 4;
  const Window& window = op.window;
  const int channels = op.x.c;
  const int64_t row_floats = int64_t{op.x.w} * channels;
  const float* image = op.x.data() + row / op.y.h * op.x.h * row_floats;
  const Cells rows(row % op.y.h, window.h, window.stride, window.top, op.x.h);
  RowFetcher fetcher(row, int64_t{op.y.n} * op.y.h, op.y.w);
  fetcher.add(op.x, (window.h - window.top - window.stride) * row_floats);
  for (int column = 0; column < op.y.w; ++column) {
    fetcher.step();
    const Cells columns(column, window.w, window.stride, window.left, op.x.w);
    const int64_t out = (row * op.y.w + column) * channels;
    int c = 0;
    for (; c + kTogether * kLanes <= channels; c += kTogether * kLanes) {
      pool_window<kTogether>(op, image + c, rows, columns, out + c);
    }
    for (; c < channels; c += kLanes) pool_window<1>(op, image + c, rows, columns, out + c);
  }
}

void pool_backward(const PoolBackward& op, int64_t row) {
  const Window& window = op.window;
  const int channels = op.dx.c;
  const int64_t image = row / op.dx.h, i = row % op.dx.h;
  const float* dy = op.dy.data();
  const uint16_t* argmax = op.argmax.data<uint16_t>();
  float* dx = op.dx.data() + row * op.dx.w * channels;
  clear(dx, int64_t{op.dx.w} * channels);
  const int64_t first = ceil_div(std::max<int64_t>(i + window.top - window.h + 1, 0), window.stride);
  const int64_t last = std::min<int64_t>((i + window.top) / window.stride, op.dy.h - 1);
  RowFetcher fetcher(row, int64_t{op.dx.n} * op.dx.h, std::max<int64_t>(last - first + 1, 1) * op.dy.w);
  fetcher.add({&op.dx, &op.epilogue.addend, &op.epilogue.at});
  for (int64_t out_row = first; out_row <= last; ++out_row) {
    const Cells rows(out_row, window.h, window.stride, window.top, op.dx.h);
    for (int column = 0; column < op.dy.w; ++column) {
      fetcher.step();
      const Cells columns(column, window.w, window.stride, window.left, op.dx.w);
      const int64_t from = ((image * op.dy.h + out_row) * op.dy.w + column) * channels;
      const float share = 1.0f / (rows.inside.size() * columns.inside.size());
      for (int64_t j = columns.inside.begin; j < columns.inside.end; ++j) {
        const int cell = (i - rows.origin) * window.w + j - columns.origin;
        float* to = dx + j * channels;
        for (int c = 0; c < channels; c += kLanes) {
          const Vec gradient = load(dy + from + c);
          const Vec part = !argmax ? gradient * share : load(argmax + from + c) == cell ? gradient : Vec{};
          store(to + c, load(to + c) + part);
        }
      }
    }
  }
}

template <class PoolOp, class Row>
Kernel pool_by_rows(const char* name, const PoolOp& op, const Out& out, Context& context, Row compute_row) {
  return {name, [&op, &out, &context, compute_row] {
            const int64_t reads = int64_t{out.w} * out.c * std::min(op.window.h * op.window.w, 16);
            context.for_ranges(int64_t{out.n} * out.h, reads, [&](Range rows) {
              for (int64_t row = rows.begin; row < rows.end; ++row) {
                compute_row(op, row);
                finish(op.epilogue, out, Patch(out, {row * out.w, (row + 1) * out.w}));
              }
            });
          }};
}

bool covers_image(const Window& window, const Tensor& x, const Tensor& y) {
  return y.h == 1 && y.w == 1 && window.h - window.top >= x.h && window.w - window.left >= x.w;
}

void add_pixels(const Tensor& x, Range pixels, float* sums) {
  constexpr int kRun = 8;  // Few enough that the processor prefetches each pixel's channels as a stream.
  const int64_t channels = x.c;
  const float* values = x.data();
  for (int64_t begin = pixels.begin; begin < pixels.end; begin += kRun) {
    const int64_t end = std::min(begin + kRun, pixels.end);
    for (int64_t c = 0; c < channels; c += kLanes) {
      Vec total{};
      for (int64_t i = begin; i < end; ++i) total += load(values + i * channels + c);
      store(sums + c, load(sums + c) + total);
    }
  }
}

Kernel prepare_mean(const PoolForward& op, Context& context) {
  const int64_t area = int64_t{op.x.h} * op.x.w;
  const RowSums sums({op.x.n, area, op.x.c, op.x.c}, context);
  return {"mean", [&op, area, sums] {
            sums.add_up([&](const RowSums::Part& part) {
              const int64_t first = part.group * area;
              add_pixels(op.x, {first + part.items.begin, first + part.items.end}, part.sums);
            });
            sums.write({0, op.x.c}, op.y, 1.0f / area);
            finish(op.epilogue, op.y, Patch(op.y, {0, op.y.n}));
          }};
}

void spread_mean(const PoolBackward& op, Range pixels) {
  const int64_t channels = op.dx.c, area = int64_t{op.dx.h} * op.dx.w;
  const float share = 1.0f / area;
  for (int64_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    const float* dy = op.dy.data() + pixel / area * channels;
    float* dx = op.dx.data() + pixel * channels;
    for (int64_t c = 0; c < channels; c += kLanes) store(dx + c, load(dy + c) * share);
  }
}

}  // namespace

Kernel prepare(const PoolForward& op, Context& context) {
  if (op.average && covers_image(op.window, op.x, op.y)) return prepare_mean(op, context);
  return pool_by_rows("pool", op, op.y, context, pool_forward);
}

Kernel prepare(const PoolBackward& op, Context& context) {
  if (op.argmax || !covers_image(op.window, op.dx, op.dy))
    return pool_by_rows("unpool", op, op.dx, context, pool_backward);
  return {"mean",
          [&op, &context] { for_pixels(context, op.epilogue, op.dx, [&](Range pixels) { spread_mean(op, pixels); }); }};
}

}  // namespace minidnn::cpu
