// Max and average pooling of NHWC tensors, a vector of channels at a time. Threads share the rows of what is
// written: backward, a row of dx collects from the windows that cover it, so overlapping windows cannot race.
#include "cpu/pool.h"

#include "cpu/epilogue.h"

namespace minidnn::cpu {
namespace {

// The input rows (or columns) that output row `index` reads, and the first of them had there been no padding.
struct Cells {
  int64_t origin;
  Range inside;

  Cells(int64_t index, int size, int stride, int padding, int extent)
      : origin(index * stride - padding), inside(Range{origin, origin + size}.within({0, extent})) {}
};

void pool_forward(const PoolForward& op, int64_t row) {
  const Window& window = op.window;
  const int channels = op.x.c;
  const int64_t width = op.x.w;
  const float* image = op.x.data() + row / op.y.h * op.x.h * width * channels;
  const Cells rows(row % op.y.h, window.h, window.stride, window.top, op.x.h);
  float* y = op.y.data();
  uint16_t* argmax = op.argmax.data<uint16_t>();
  for (int column = 0; column < op.y.w; ++column) {
    const Cells columns(column, window.w, window.stride, window.left, width);
    const auto for_each_cell = [&](int c, auto&& visit) {
      for (int64_t i = rows.inside.begin; i < rows.inside.end; ++i) {
        for (int64_t j = columns.inside.begin; j < columns.inside.end; ++j) {
          visit(load(image + (i * width + j) * channels + c), (i - rows.origin) * window.w + j - columns.origin);
        }
      }
    };
    const int64_t out = (row * op.y.w + column) * channels;
    const int first = (rows.inside.begin - rows.origin) * window.w + columns.inside.begin - columns.origin;
    const float share = 1.0f / (rows.inside.size() * columns.inside.size());
    for (int c = 0; c < channels; c += kLanes) {
      if (op.average) {
        Vec total{};
        for_each_cell(c, [&](Vec value, int) { total += value; });
        store(y + out + c, total * share);
      } else {
        Maximum best{splat(-__builtin_inff()), IntVec{} + first};
        for_each_cell(c, [&](Vec value, int cell) { best.consider(value, cell); });
        store(y + out + c, best.value);
        if (argmax) store(argmax + out + c, best.index);
      }
    }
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
  for (int64_t out_row = first; out_row <= last; ++out_row) {
    const Cells rows(out_row, window.h, window.stride, window.top, op.dx.h);
    for (int column = 0; column < op.dy.w; ++column) {
      const Cells columns(column, window.w, window.stride, window.left, op.dx.w);
      const int64_t from = ((image * op.dy.h + out_row) * op.dy.w + column) * channels;
      const float share = 1.0f / (rows.inside.size() * columns.inside.size());
      for (int64_t j = columns.inside.begin; j < columns.inside.end; ++j) {
        const int cell = (i - rows.origin) * window.w + j - columns.origin;
        float* to = dx + j * channels;
        for (int c = 0; c < channels; c += kLanes) {
          const Vec gradient = load(dy + from + c);
          store(to + c, load(to + c) + (!argmax                           ? gradient * share
                                        : load(argmax + from + c) == cell ? gradient
                                                                          : Vec{}));
        }
      }
    }
  }
}

template <class PoolOp, class Row>
Kernel by_rows(const char* name, const PoolOp& op, const Out& out, Context& context, Row compute_row) {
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

}  // namespace

Kernel prepare(const PoolForward& op, Context& context) { return by_rows("pool", op, op.y, context, pool_forward); }
Kernel prepare(const PoolBackward& op, Context& context) {
  return by_rows("unpool", op, op.dx, context, pool_backward);
}

}  // namespace minidnn::cpu
