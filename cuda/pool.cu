// Max and average pooling. A thread computes 8 channels of one pixel of the result. The backward pass gathers
// from the windows that cover its pixel, so overlapping windows need no atomics.
#include "cuda/folding.h"

namespace minidnn::cuda {
namespace {

// The part of a window that lies inside the input.
struct Cells {
  int top, left;  // Of the whole window.
  int y0, y1, x0, x1;

  MINIDNN_DEVICE Cells(const Window& window, int y, int x, int h, int w)
      : top(y * window.stride - window.top),
        left(x * window.stride - window.left),
        y0(max(top, 0)),
        y1(min(top + window.h, h)),
        x0(max(left, 0)),
        x1(min(left + window.w, w)) {}

  MINIDNN_DEVICE int number(const Window& window, int y, int x) const { return (y - top) * window.w + x - left; }
  MINIDNN_DEVICE float share() const { return 1.0f / float((y1 - y0) * (x1 - x0)); }
};

struct AverageArgs {
  Slices slices;  // A column for each group of y.
  Divisor channels;
  int pixels, outputs;
  View x;
  Output y;
  float* slice_sums;  // Null if there is one slice.
};

// The mean of a whole image is too long a sum for one thread. A column shares it, and blocks too if the images are few.
template <class T>
__global__ void __launch_bounds__(kBlock) global_average(const AverageArgs a) {
  constexpr int N = 16 / sizeof(T);
  const int at = a.slices.column() * kGroup;
  const Divisor::Result place = a.channels.divide(at);
  Group sum{};
  const auto start = [&](int pixel) {
    return (place.quotient * a.pixels + pixel) * a.channels.value() + place.remainder;
  };
  a.slices.for_several_rows<N>(start, [&](const Spots<N>& spots) {
    const auto x = a.x.fetch<T>(spots);
    repeat<N>([&](int i) {
      if (spots[i] >= 0) sum.merge(x[i].unpack());
    });
  });
  if (!a.slices.merge(sum)) return;
  const Group mean = each([&](int j) { return sum[j] / a.pixels; });
  if (a.slice_sums) {
    store(a.slice_sums + int64_t{blockIdx.y} * a.outputs + at, mean);
  } else {
    a.y.write(at, mean);
  }
}

bool is_global_average(const PoolForward& op) {
  const Window& window = op.window;
  return op.average && op.y.h == 1 && op.y.w == 1 && window.h - window.top >= op.x.h &&
         window.w - window.left >= op.x.w;
}

void record_global_average(Recorder& recorder, const PoolForward& op) {
  const int outputs = int(op.y.size()), pixels = op.x.h * op.x.w;
  const Slices slices(outputs / kGroup, pixels, 4, 2 * recorder.tuning.multiprocessors, kRowsWorthALaunch);
  const Out sums = slices.count() > 1 ? recorder.scratch(DType::f32, slices.count(), 1, 1, outputs) : Out{};
  recorder.launch("average", op.x.dtype == DType::bf16 ? global_average<Bf16> : global_average<float>,
                  slices.shape<Group>(),
                  {slices, op.x.c, pixels, outputs, op.x, Output(op.epilogue, op.y), sums.data()});
  if (sums) recorder.add(OutputSum{sums, op.epilogue, op.y});
}

struct PoolArgs {
  Groups groups;
  Raster pixels;
  View x;
  int h, w;
  Window window;
  bool average;
  uint16_t* argmax;
  Output y;
};

__global__ void __launch_bounds__(kBlock) pool_forward(const PoolArgs a) {
  const Groups::Share mine = a.groups.share();
  if (!mine.real) return;
  const Place p = a.pixels(mine.pixel);
  const Cells cells(a.window, p.y, p.x, a.h, a.w);
  Group sum{};
  Maximum maximum(cells.number(a.window, cells.y0, cells.x0));
  for (int y = cells.y0; y < cells.y1; ++y) {
    MINIDNN_ROLLED
    for (int x = cells.x0; x < cells.x1; ++x) {
      const Group v = a.x.load(((p.image * a.h + y) * a.w + x) * a.groups.channels() + mine.channel);
      if (a.average) {
        sum.merge(v);
      } else {
        maximum.offer(v, cells.number(a.window, y, x));
      }
    }
  }
  if (a.argmax) maximum.store_cells(a.argmax + mine.at);
  a.y.write(mine.at, a.average ? each([&](int j) { return sum[j] * cells.share(); }) : maximum.best);
}

template <class T>
struct Unpool {
  using Totals = Slopes;

  Groups groups;
  Raster pixels;
  View dy;
  int h, w;
  Window window;
  Divisor stride;
  const uint16_t* argmax;
  GradTail dx;

  // One group's gradient, before the tail.
  MINIDNN_DEVICE Group gather(int pixel, int channel) const {
    const Place p = pixels(pixel);
    const auto first = [&](int at, int size) { return stride.divide(max(0, at - size + window.stride)).quotient; };
    const auto last = [&](int at, int count) { return min(stride.divide(at).quotient, count - 1); };
    const int y1 = last(p.y + window.top, h), x1 = last(p.x + window.left, w);
    Group sum{};
    for (int y = first(p.y + window.top, window.h); y <= y1; ++y) {
      MINIDNN_ROLLED
      for (int x = first(p.x + window.left, window.w); x <= x1; ++x) {
        const int at = ((p.image * h + y) * w + x) * groups.channels() + channel;
        const Cells cells(window, y, x, pixels.h.value(), pixels.w.value());
        const Group v = dy.load(at);
        if (argmax) {
          sum.merge(won_by(cells.number(window, p.y, p.x), *reinterpret_cast<const uint4*>(argmax + at), v));
        } else {
          sum.merge(each([&](int j) { return v[j] * cells.share(); }));
        }
      }
    }
    return sum;
  }

  MINIDNN_DEVICE void fold(const Strips& strips, int row, int step, Slopes& totals) const {
    constexpr int N = 4 / sizeof(T);
    const int channel = strips.channel();
    const Group constants = dx.constants(row >= 0 ? channel : 0);
    MINIDNN_ROLLED
    for (; row >= 0; row -= N * step) {
      const Spots<N> at = strips.spots<N>(row, step);
      const auto inputs = dx.fetch<T>(at);
      auto v = several<N>([&](int i) { return gather(max(row - i * step, 0), channel); });
      dx.write(at, v, constants, inputs, totals);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kBlock) pool_backward(const Unpool<T> a) {
  const Groups::Share mine = a.groups.share();
  Slopes unused{};
  if (mine.real) write_one<T>(a.dx, mine.at, mine.channel, a.gather(mine.pixel, mine.channel), unused);
}

}  // namespace

void record(Recorder& recorder, const PoolForward& op) {
  if (is_global_average(op)) return record_global_average(recorder, op);
  const Groups groups(op.y);
  recorder.launch("pool", pool_forward, groups.shape(),
                  {groups, Raster{op.y.h, op.y.w}, op.x, op.x.h, op.x.w, op.window, op.average,
                   op.argmax.data<uint16_t>(), Output(op.epilogue, op.y)});
}

Tensor record(Recorder& recorder, const FusedPoolBackward& fused) {
  const PoolBackward& op = fused.pool;
  return visit_element(op.dx, [&](auto element) -> Tensor {
    using T = decltype(element);
    const Unpool<T> unpool{Groups(op.dx),
                           Raster{op.dx.h, op.dx.w},
                           op.dy,
                           op.dy.h,
                           op.dy.w,
                           op.window,
                           op.window.stride,
                           op.argmax.data<uint16_t>(),
                           GradTail(op.epilogue, op.dx, fused.after)};
    if (fused.after.norm_x) return record_fold(recorder, "unpool", unpool, int(op.dx.pixels()), op.dx.c);
    recorder.launch("unpool", pool_backward<T>, unpool.groups.shape(), unpool);
    return {};
  });
}

}  // namespace minidnn::cuda
