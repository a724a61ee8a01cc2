// Batch normalisation with the batch's own statistics, in one kernel each way: a block merges the partials of its
// strip of channels (see folding.h), and applies the totals to its slice of the pixels.
//
// The partials mostly come from the kernel that wrote the input. Otherwise one more kernel folds them, unless there
// are so few pixels that a block can fold its whole strip itself. Very many partials are first merged into fewer.
#include "cuda/folding.h"

namespace minidnn::cuda {
namespace {

constexpr int kFewPixels = 512;  // Eight for each thread of a column.

template <class T>
struct FromPartials {
  using Totals = T;

  const Totals* partials;
  int groups;

  MINIDNN_DEVICE void visit(int slice, int channel, Totals& totals) const {
    totals.merge(partials[slice * groups + channel / kGroup]);
  }
};

struct FromInput {
  using Totals = Moments;

  View x;
  int channels;

  MINIDNN_DEVICE void visit(int pixel, int channel, Moments& totals) const {
    totals.add(x.load(pixel * channels + channel));
  }
};

struct FromGradient {
  using Totals = Slopes;

  View x, dy;
  const float* mean;
  int channels;

  MINIDNN_DEVICE void visit(int pixel, int channel, Slopes& totals) const {
    const View::Bits input = x.fetch(pixel * channels + channel), gradient = dy.fetch(pixel * channels + channel);
    totals.add(dy.unpack(gradient), x.unpack(input), load(mean + channel));
  }
};

// Returns partials that the main kernel can merge, or none if it folds for itself. `inputs` are the source's tensors.
template <class Source>
Tensor prepare_partials(Recorder& recorder, const Tensor& given, const Source& source, std::vector<Access> inputs) {
  using Totals = typename Source::Totals;
  const Tensor x = inputs.front().tensor;
  if (given ? given.n <= kMostSlices : x.pixels() <= kFewPixels) return given;
  if (given) inputs = {{given, false}};
  const Tensor partials =
      given ? record_fold(recorder, "merge", FromPartials<Totals>{given.data<Totals>(), given.h}, given.n, x.c)
            : record_fold(recorder, "fold", source, int(x.pixels()), x.c);
  inputs.push_back({partials, true});
  recorder.launches.back().accesses = inputs;
  if (given) recorder.done_with(given);
  return partials;
}

// How the main kernels come by the totals, and share out `rows` of work.
template <class Source>
struct Totalling {
  using Totals = typename Source::Totals;

  Source source;
  int pixels, count;  // Of x, and of its partials' slices.
  FromPartials<Totals> partials;
  Slices slices;

  // A block has at least three pixels for each partial that it merges.
  Totalling(const Source& source, const Tensor& x, const Tensor& given, int rows, const Tuning& tuning)
      : source(source),
        pixels(int(x.pixels())),
        count(given.n),
        partials{given.data<Totals>(), given.h},
        slices(strips_of(x.c, rows, count ? ceil_div(pixels, 3 * count) : 1, tuning, 1)) {}

  MINIDNN_DEVICE int channel() const { return slices.column() * kGroup; }

  // The whole block must call it. Every block of a strip gets the same bits, and it is true for one thread of each
  // group in the whole grid.
  MINIDNN_DEVICE bool find(Totals& totals) const {
    slices.for_each_of(count, [&](int slice) { partials.visit(slice, channel(), totals); });
    if (!count) slices.for_each_of(pixels, [&](int pixel) { source.visit(pixel, channel(), totals); });
    return slices.merge(totals) && blockIdx.y == 0;
  }
};

struct NormArgs {
  Totalling<FromInput> totalling;
  const float *gamma, *beta;
  float epsilon, momentum;
  float *running_mean, *running_var, *mean, *inverse_std;
  Output y;
  View addend, sum;

  // A thread takes a window of the pool at a time. With no pool, a window is one pixel.
  int windows, window_h, window_w;
  Divisor windows_across;
  bool pools, averages;
  uint16_t* argmax;
  Output pooled;
};

MINIDNN_DEVICE void follow(float* running, const Group& batch, float momentum) {
  const Group old = load(running);
  store(running, each([&](int j) { return old[j] + momentum * (batch[j] - old[j]); }));
}

__global__ void __launch_bounds__(kBlock, 2) batch_norm_forward(const NormArgs a) {
  const Slices& slices = a.totalling.slices;
  Moments t{};
  const bool reports = a.totalling.find(t);
  if (!slices.has_column()) return;
  const int channel = a.totalling.channel(), channels = a.totalling.source.channels;
  const Group inverse_std = each([&](int j) { return 1 / sqrtf(t.squares[j] / t.count + a.epsilon); });
  if (reports) {
    store(a.mean + channel, t.mean);
    store(a.inverse_std + channel, inverse_std);
    if (a.running_mean) {
      follow(a.running_mean + channel, t.mean, a.momentum);
      follow(a.running_var + channel, each([&](int j) { return t.squares[j] / fmaxf(t.count - 1, 1); }), a.momentum);
    }
  }

  const Group gamma = load(a.gamma + channel), beta = load(a.beta + channel);
  const Group gain = each([&](int j) { return gamma[j] * inverse_std[j]; });
  const View& x = a.totalling.source.x;
  const int width = a.windows_across.value() * a.window_w, cells = a.window_h * a.window_w;
  slices.for_each_row([&](int window) {
    // Few threads fit beside these registers, so each asks for its next pixel early.
    if (const int next = window + slices.row_step(); next < a.windows && cells == 1) {
      x.prefetch(next * channels + channel, kGroup);
    }
    const auto [line, across] = a.windows_across.divide(window);
    Maximum maximum(0);
    Group total{};
    MINIDNN_ROLLED
    for (int cell = 0, pixel = line * a.window_h * width + across * a.window_w, right = 0; cell < cells; ++cell) {
      const int at = (pixel + right) * channels + channel;
      const View::Bits bits = x.fetch(at), addend = a.addend.fetch(at);
      const Group input = x.unpack(bits);
      Group v = a.y.write(at, each([&](int j) { return (input[j] - t.mean[j]) * gain[j] + beta[j]; }));
      if (a.sum) {
        v.merge(a.addend.unpack(addend));
        v = a.sum.store(at, v);
      }
      if (a.pools) {
        maximum.offer(v, cell);
        total.merge(v);
      }
      if (++right == a.window_w) {
        right = 0;
        pixel += width;
      }
    }
    if (!a.pools) return;
    const int at = window * channels + channel;
    if (a.argmax) maximum.store_cells(a.argmax + at);
    a.pooled.write(at, a.averages ? each([&](int j) { return total[j] * (1.0f / float(cells)); }) : maximum.best);
  });
}

struct NormGradArgs {
  Totalling<FromGradient> totalling;
  const float *gamma, *inverse_std;
  float *dgamma, *dbeta;
  bool has_dx;
  GradOutput dx;
  const uint16_t* argmax;
  Divisor width;
  View spread;
};

__global__ void __launch_bounds__(kBlock, 2) batch_norm_backward(const NormGradArgs a) {
  const Slices& slices = a.totalling.slices;
  const FromGradient& in = a.totalling.source;
  Slopes t{};
  const bool reports = a.totalling.find(t);
  if (!slices.has_column()) return;
  const int channel = a.totalling.channel();
  const Group mean = load(in.mean + channel), inverse_std = load(a.inverse_std + channel);
  const Group dgamma = each([&](int j) { return t.centred[j] * inverse_std[j]; });
  if (reports) {
    store(a.dgamma + channel, dgamma);
    store(a.dbeta + channel, t.plain);
  }

  const float per_pixel = 1 / float(a.totalling.pixels);
  const Group gamma = load(a.gamma + channel), gain = each([&](int j) { return gamma[j] * inverse_std[j]; });
  const Group level = each([&](int j) { return t.plain[j] * per_pixel; });
  const Group slope = each([&](int j) { return dgamma[j] * inverse_std[j] * per_pixel; });
  if (!a.has_dx) return;
  slices.for_each_row([&](int pixel) {
    const int at = pixel * in.channels + channel;
    const View::Bits x_bits = in.x.fetch(at), dy_bits = in.dy.fetch(at);
    const uint4 argmax = a.argmax ? *reinterpret_cast<const uint4*>(a.argmax + at) : uint4{};
    const Group x = in.x.unpack(x_bits), dy = in.dy.unpack(dy_bits);
    const Group dx =
        a.dx.write(at, each([&](int j) { return gain[j] * (dy[j] - level[j] - (x[j] - mean[j]) * slope[j]); }));
    if (!a.argmax) return;
    const auto [line, across] = a.width.divide(pixel);
    MINIDNN_UNROLL
    for (int cell = 0; cell < 4; ++cell) {
      const int to = (2 * line + cell / 2) * 2 * a.width.value() + 2 * across + cell % 2;
      a.spread.store(to * in.channels + channel, won_by(cell, argmax, dx));
    }
  });
}

}  // namespace

void record(Recorder& recorder, const FusedNormForward& fused) {
  const BatchNormForward& op = fused.norm;
  const PoolForward& pool = fused.pool;
  const FromInput source{op.x, op.x.c};
  const Tensor partials = prepare_partials(recorder, fused.partials, source, {{op.x, false}});
  const Tensor& last = pool.y ? pool.y : op.y;
  const NormArgs args{{source, op.x, partials, int(last.pixels()), recorder.tuning},
                      op.gamma.data(),
                      op.beta.data(),
                      op.epsilon,
                      op.momentum,
                      op.running_mean.data(),
                      op.running_var.data(),
                      op.mean.data(),
                      op.inverse_std.data(),
                      Output(op.epilogue, op.y),
                      fused.addend,
                      fused.sum,
                      int(last.pixels()),
                      pool.window.h,
                      pool.window.w,
                      last.w,
                      bool(pool.y),
                      pool.average,
                      pool.argmax.data<uint16_t>(),
                      Output(pool.epilogue, pool.y)};
  recorder.launch("normalise", batch_norm_forward, args.totalling.slices.shape<Moments>(), args);
}

void record(Recorder& recorder, const FusedNormBackward& fused) {
  const BatchNormBackward& op = fused.norm;
  const FromGradient source{op.x, op.dy, op.mean.data(), op.x.c};
  const Tensor partials =
      prepare_partials(recorder, fused.partials, source, {{op.x, false}, {op.dy, false}, {op.mean, false}});
  Totalling<FromGradient> totalling(source, op.x, partials, int(op.x.pixels()), recorder.tuning);
  if (!op.dx) totalling.slices = strips_of(op.x.c, int(op.x.pixels()), 1, recorder.tuning);
  recorder.launch("dx", batch_norm_backward, totalling.slices.shape<Slopes>(),
                  {totalling, op.gamma.data(), op.inverse_std.data(), op.dgamma.data(), op.dbeta.data(), bool(op.dx),
                   GradOutput(op.epilogue, op.dx), fused.argmax.data<uint16_t>(), op.x.w, fused.spread});
}

}  // namespace minidnn::cuda
