// Batch normalisation with the batch's own statistics, in one kernel each way: a block merges the partials of its
// strip of channels (see folding.h), and applies the totals to its slice of the pixels.
//
// The partials mostly come from the kernel that wrote the input. Otherwise one more kernel folds them, unless there
// are so few pixels that a block can fold its whole strip itself. Very many partials are first merged into fewer.
#include "cuda/folding.h"

namespace minidnn::cuda {
namespace {

constexpr int kFewPixels = 512;  // Eight for each thread of a column.

// The groups that a thread takes at a time: 64 bytes of each tensor.
template <class T>
constexpr int kAtOnce = 8 / sizeof(T);

template <class T>
struct FromPartials {
  using Totals = T;

  const Totals* partials;
  int groups;

  MINIDNN_DEVICE void fold(const Strips& strips, int row, int step, Totals& totals) const {
    const Totals* const column = partials + strips.channel() / kGroup;
    MINIDNN_ROLLED
    for (; row >= 0; row -= 3 * step) {
      const auto slices = several<3>([&](int i) { return column[max(row - i * step, 0) * groups]; });
      repeat<3>([&](int i) {
        if (row >= i * step) totals.merge(slices[i]);
      });
    }
  }
};

template <class T>
struct FromInput {
  using Totals = Moments;

  View x;

  MINIDNN_DEVICE void fold(const Strips& strips, int row, int step, Moments& totals) const {
    constexpr int N = 2 * kAtOnce<T>;
    MINIDNN_ROLLED
    for (; row >= 0; row -= N * step) {
      const Spots<N> at = strips.spots<N>(row, step);
      const auto inputs = x.fetch<T>(at);
      repeat<N>([&](int i) {
        if (at[i] >= 0) totals.add(inputs[i].unpack());
      });
    }
  }
};

template <class T>
struct FromGradient {
  using Totals = Slopes;

  View x, dy;
  const float* mean;

  MINIDNN_DEVICE void fold(const Strips& strips, int row, int step, Slopes& totals) const {
    constexpr int N = kAtOnce<T>;
    const Group centre = row >= 0 ? load(mean + strips.channel()) : Group{};
    MINIDNN_ROLLED
    for (; row >= 0; row -= N * step) {
      const Spots<N> at = strips.spots<N>(row, step);
      const auto inputs = x.fetch<T>(at), gradients = dy.fetch<T>(at);
      repeat<N>([&](int i) {
        if (at[i] >= 0) totals.add(gradients[i].unpack(), inputs[i].unpack(), centre);
      });
    }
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
  Strips strips;

  Totalling(const Source& source, const Tensor& x, const Tensor& given, int rows, const Tuning& tuning)
      : source(source),
        pixels(int(x.pixels())),
        count(given.n),
        partials{given.data<Totals>(), given.h},
        strips(x.c, rows, given ? rows : 1, tuning) {}

  Shape shape() const { return strips.shape(sizeof(StripMerge<Totals>) + strips.width().value() * sizeof(Totals)); }

  // This thread's share of its strip's totals.
  MINIDNN_DEVICE Totals fold() const {
    Totals own{};
    const int row = strips.has_column() ? (count ? count : pixels) - 1 - strips.rank() : -1;
    count ? partials.fold(strips, row, strips.depth(), own) : source.fold(strips, row, strips.depth(), own);
    return own;
  }

  // The whole block must call it. Every block of a strip gets the same bits.
  MINIDNN_DEVICE const Totals& merge(const Totals& own) const {
    Totals* const merged = reinterpret_cast<Totals*>(ptx::shared_memory() + sizeof(StripMerge<Totals>));
    merge_strip(strips, own, merged);
    __syncthreads();  // Each thread reads channels that other threads merged.
    return merged[strips.lane()];
  }

  // True for one thread of each group in the whole grid.
  MINIDNN_DEVICE bool reports() const { return blockIdx.y == 0 && strips.rank() == 0; }
};

template <class T>
struct NormArgs {
  Totalling<FromInput<T>> totalling;
  const float *gamma, *beta;
  float epsilon, momentum;
  float *running_mean, *running_var, *mean, *inverse_std;
  Output y;
  View addend, sum;

  // Under a pool, the table's rows are its windows.
  int channels, window_h, window_w;
  Divisor windows_across;
  bool averages;
  uint16_t* argmax;
  Output pooled;
};

MINIDNN_DEVICE void follow(float* running, const Group& batch, float momentum) {
  const Group old = load(running);
  store(running, each([&](int j) { return old[j] + momentum * (batch[j] - old[j]); }));
}

// One thread's channels.
template <class T>
struct Normaliser {
  const NormArgs<T>& a;
  Group mean, gain, beta;

  // The whole block must call it. Returns whether this thread has channels.
  MINIDNN_DEVICE bool prepare() {
    const bool real = a.totalling.strips.has_column();
    const int channel = real ? a.totalling.strips.channel() : 0;
    const Moments own = a.totalling.fold();
    const Group gamma = load(a.gamma + channel);
    beta = load(a.beta + channel);
    const Moments& t = a.totalling.merge(own);
    if (!real) return false;
    const Group inverse_std = each([&](int j) { return 1 / sqrtf(t.squares[j] / t.count + a.epsilon); });
    mean = t.mean;
    gain = each([&](int j) { return gamma[j] * inverse_std[j]; });
    if (!a.totalling.reports()) return true;
    store(a.mean + channel, mean);
    store(a.inverse_std + channel, inverse_std);
    if (a.running_mean) {
      follow(a.running_mean + channel, mean, a.momentum);
      follow(a.running_var + channel, each([&](int j) { return t.squares[j] / fmaxf(t.count - 1, 1); }), a.momentum);
    }
    return true;
  }

  template <int N>
  MINIDNN_DEVICE Several<Group, N> apply(const Several<Packed<T>, N>& inputs) const {
    return several<N>([&](int i) {
      const Group x = inputs[i].unpack();
      return each([&](int j) { return (x[j] - mean[j]) * gain[j] + beta[j]; });
    });
  }

  // At most one of the epilogue and the sum has an addend.
  template <int N>
  MINIDNN_DEVICE Several<Packed<T>, N> fetch_addend(const Spots<N>& at) const {
    return a.sum ? a.addend.template fetch<T>(at) : a.y.template fetch<T>(at);
  }

  template <int N>
  MINIDNN_DEVICE void write(const Spots<N>& at, Several<Group, N>& v, const Several<Packed<T>, N>& addend) const {
    a.y.write(at, v, addend);
    if (!a.sum) return;
    repeat<N>([&](int i) { v[i].merge(addend[i].unpack()); });
    a.sum.store(at, v);
  }
};

template <class T>
__global__ void __launch_bounds__(Strips::kThreads) batch_norm_forward(const NormArgs<T> a) {
  constexpr int N = kAtOnce<T>;
  const Strips& strips = a.totalling.strips;
  const View& x = a.totalling.source.x;
  const int step = strips.row_step();
  auto inputs = x.fetch<T>(strips.spots<N>(strips.first_row(), step));
  Normaliser<T> normaliser{a, {}, {}, {}};
  if (!normaliser.prepare()) return;
  MINIDNN_ROLLED
  for (int row = strips.first_row(); row >= 0; row -= N * step) {
    const Spots<N> at = strips.spots<N>(row, step);
    const auto addend = normaliser.fetch_addend(at);
    auto v = normaliser.apply(inputs);
    if (row >= N * step) inputs = x.fetch<T>(strips.spots<N>(row - N * step, step));
    normaliser.write(at, v, addend);
  }
}

// A thread takes a window at a time, in pairs of cells.
template <class T>
__global__ void __launch_bounds__(Strips::kThreads) batch_norm_and_pool(const NormArgs<T> a) {
  const Strips& strips = a.totalling.strips;
  Normaliser<T> normaliser{a, {}, {}, {}};
  if (!normaliser.prepare()) return;
  const int width = a.windows_across.value() * a.window_w, channel = strips.channel();
  MINIDNN_ROLLED
  for (int window = strips.first_row(); window >= 0; window -= strips.row_step()) {
    const auto [line, across] = a.windows_across.divide(window);
    const int corner = line * a.window_h * width + across * a.window_w;
    Maximum maximum(0);
    Group total{};
    MINIDNN_ROLLED
    for (int y = 0, x = 0; y < a.window_h;) {
      const int first = (corner + y * width + x) * a.channels + channel;
      const Spots<2> at{{first, x + 1 < a.window_w ? first + a.channels : -1}};
      const auto addend = normaliser.fetch_addend(at);
      auto v = normaliser.apply(a.totalling.source.x.template fetch<T>(at));
      normaliser.write(at, v, addend);
      repeat<2>([&](int i) {
        if (at[i] < 0) return;
        maximum.offer(v[i], y * a.window_w + x + i);
        total.merge(v[i]);
      });
      if ((x += 2) >= a.window_w) x = 0, ++y;
    }
    const int at = window * a.channels + channel;
    const float share = 1.0f / float(a.window_h * a.window_w);
    if (a.argmax) maximum.store_cells(a.argmax + at);
    a.pooled.write(at, a.averages ? each([&](int j) { return total[j] * share; }) : maximum.best);
  }
}

template <class T>
struct NormGradArgs {
  Totalling<FromGradient<T>> totalling;
  const float *gamma, *inverse_std;
  float *dgamma, *dbeta;
  bool has_dx;
  GradOutput dx;
  const uint16_t* argmax;
  Divisor width;
  int channels;
  View spread;
};

// With kPlain, dx has no epilogue and is not spread, which leaves registers for twice the loads in flight.
template <class T, bool kPlain>
__global__ void __launch_bounds__(Strips::kThreads) batch_norm_backward(const NormGradArgs<T> a) {
  constexpr int N = kPlain ? kAtOnce<T> : kAtOnce<T> / 2;
  const Strips& strips = a.totalling.strips;
  const FromGradient<T>& in = a.totalling.source;
  const int step = strips.row_step(), channel = strips.has_column() ? strips.channel() : 0;
  Spots<N> at = strips.spots<N>(strips.first_row(), step);
  auto inputs = in.x.template fetch<T>(at), gradients = in.dy.template fetch<T>(at);
  const Slopes own = a.totalling.fold();
  const Group inverse_std = load(a.inverse_std + channel), gamma = load(a.gamma + channel);
  const Group mean = load(in.mean + channel);
  const Slopes& t = a.totalling.merge(own);
  if (!strips.has_column()) return;
  const Group dgamma = each([&](int j) { return t.centred[j] * inverse_std[j]; });
  if (a.totalling.reports()) {
    store(a.dgamma + channel, dgamma);
    store(a.dbeta + channel, t.plain);
  }
  if (!a.has_dx) return;

  const float per_pixel = 1 / float(a.totalling.pixels);
  const Group gain = each([&](int j) { return gamma[j] * inverse_std[j]; });
  const Group level = each([&](int j) { return t.plain[j] * per_pixel; });
  const Group slope = each([&](int j) { return dgamma[j] * inverse_std[j] * per_pixel; });
  MINIDNN_ROLLED
  for (int row = strips.first_row(); row >= 0; row -= N * step) {
    auto dx = several<N>([&](int i) {
      const Group x = inputs[i].unpack(), dy = gradients[i].unpack();
      return each([&](int j) { return gain[j] * (dy[j] - level[j] - (x[j] - mean[j]) * slope[j]); });
    });
    const Spots<N> next = strips.spots<N>(row - N * step, step);
    if (next[0] >= 0) inputs = in.x.template fetch<T>(next), gradients = in.dy.template fetch<T>(next);
    if constexpr (kPlain) {
      a.dx.tensor().store(at, dx);
    } else {
      const auto argmax = several<N>(
          [&](int i) { return a.argmax ? *reinterpret_cast<const uint4*>(a.argmax + max(at[i], 0)) : uint4{}; });
      a.dx.write(at, dx, a.dx.template fetch<T>(at));
      repeat<N>([&](int i) {
        if (!a.argmax || at[i] < 0) return;
        const Divisor::Result place = a.width.divide(row - i * step);
        repeat<4>([&](int cell) {
          const int to = (2 * place.quotient + cell / 2) * 2 * a.width.value() + 2 * place.remainder + cell % 2;
          a.spread.store(to * a.channels + channel, won_by(cell, argmax[i], dx[i]));
        });
      });
    }
    at = next;
  }
}

}  // namespace

void record(Recorder& recorder, const FusedNormForward& fused) {
  const BatchNormForward& op = fused.norm;
  const PoolForward& pool = fused.pool;
  visit_element(op.x, [&](auto element) {
    using T = decltype(element);
    const FromInput<T> source{op.x};
    const Tensor partials = prepare_partials(recorder, fused.partials, source, {{op.x, false}});
    const Tensor& last = pool.y ? pool.y : op.y;
    const Totalling<FromInput<T>> totalling(source, op.x, partials, int(last.pixels()), recorder.tuning);
    recorder.launch("normalise", pool.y ? batch_norm_and_pool<T> : batch_norm_forward<T>, totalling.shape(),
                    {totalling, op.gamma.data(), op.beta.data(), op.epsilon, op.momentum, op.running_mean.data(),
                     op.running_var.data(), op.mean.data(), op.inverse_std.data(), Output(op.epilogue, op.y),
                     fused.addend, fused.sum, op.x.c, pool.window.h, pool.window.w, last.w, pool.average,
                     pool.argmax.data<uint16_t>(), Output(pool.epilogue, pool.y)});
  });
}

void record(Recorder& recorder, const FusedNormBackward& fused) {
  const BatchNormBackward& op = fused.norm;
  visit_element(op.x, [&](auto element) {
    using T = decltype(element);
    const FromGradient<T> source{op.x, op.dy, op.mean.data()};
    const Tensor partials =
        prepare_partials(recorder, fused.partials, source, {{op.x, false}, {op.dy, false}, {op.mean, false}});
    const Totalling<FromGradient<T>> totalling(source, op.x, partials, op.dx ? int(op.x.pixels()) : 1, recorder.tuning);
    const bool is_plain = !op.epilogue.addend && !op.epilogue.at && !fused.argmax;
    recorder.launch("dx", is_plain ? batch_norm_backward<T, true> : batch_norm_backward<T, false>, totalling.shape(),
                    {totalling, op.gamma.data(), op.inverse_std.data(), op.dgamma.data(), op.dbeta.data(), bool(op.dx),
                     GradOutput(op.epilogue, op.dx), fused.argmax.data<uint16_t>(), op.x.w, op.x.c, fused.spread});
  });
}

}  // namespace minidnn::cuda
