// The per-channel totals that batch normalisation needs, which any kernel that writes its input can gather.
//
// Each block of such a kernel folds a slice of the pixels. Together they leave "partials": a Totals for each slice
// and group of channels, in a u8 tensor of [slices, groups, 1, sizeof(Totals)]. Every merge is in a fixed order.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/fusion.h"
#include "cuda/strips.h"

namespace minidnn::cuda {

// One channel's totals, in a form in which merging is adding.
struct alignas(16) Addends {
  float first, second, count;

  MINIDNN_DEVICE void merge(const Addends& other) {
    first += other.first, second += other.second, count += other.count;
  }
};

// The forward totals: a mean and the squared distances from it, merged as Chan, Golub and LeVeque do. Plain sums of
// squares would lose the variance of a channel whose mean is far from 0.
struct alignas(16) Moments {
  Group mean, squares;
  float count;

  MINIDNN_DEVICE void add(const Group& v) {
    const float share = ptx::reciprocal(++count);
    const Group gap = each([&](int j) { return v[j] - mean[j]; });
    mean.merge(each([&](int j) { return gap[j] * share; }));
    squares.merge(each([&](int j) { return gap[j] * (v[j] - mean[j]); }));
  }

  MINIDNN_DEVICE void merge(const Moments& other) {
    const float total = count + other.count, share = other.count / fmaxf(total, 1);
    const Group gap = each([&](int j) { return other.mean[j] - mean[j]; });
    mean.merge(each([&](int j) { return gap[j] * share; }));
    squares.merge(each([&](int j) { return other.squares[j] + gap[j] * (count * share) * gap[j]; }));
    count = total;
  }

  // Distances are taken from the mean of `origin`, which must be among those that are added.
  MINIDNN_DEVICE Addends addends(int j, const Moments& origin) const {
    const float gap = mean[j] - origin.mean[j];
    return {count * gap, squares[j] + count * gap * gap, count};
  }

  MINIDNN_DEVICE void set(int j, const Addends& sums, const Moments& origin) {
    const float gap = sums.first / fmaxf(sums.count, 1);
    mean.value[j] = origin.mean[j] + gap;
    squares.value[j] = math::at_least(sums.second - sums.first * gap, 0.0f);
    if (j == 0) count = sums.count;
  }
};

// The backward totals: of dy, and of dy * (x - mean).
struct alignas(16) Slopes {
  Group plain, centred;

  MINIDNN_DEVICE void add(const Group& dy, const Group& x, const Group& mean) {
    plain.merge(dy);
    centred.merge(each([&](int j) { return dy[j] * (x[j] - mean[j]); }));
  }

  MINIDNN_DEVICE void merge(const Slopes& other) {
    plain.merge(other.plain);
    centred.merge(other.centred);
  }

  MINIDNN_DEVICE Addends addends(int j, const Slopes&) const { return {plain[j], centred[j], 0}; }
  MINIDNN_DEVICE void set(int j, const Addends& sums, const Slopes&) {
    plain.value[j] = sums.first, centred.value[j] = sums.second;
  }
};

// Merges the totals of kThreads threads, which form `width` columns of `depth`. It takes two barriers, whatever the
// depth, since each channel has threads of its own.
template <class Totals, int kThreads>
struct ColumnMerge {
  Totals table[kThreads];
  Addends parts[kThreads];

  // All kThreads must call it, each with its number, and `sync` is their barrier. A thread's `slot` is its rank times
  // the width plus its column, or -1. Rank 0 must have seen a pixel. The first `count` columns go to `result`.
  template <class Sync>
  MINIDNN_DEVICE void run(int thread, const Totals& own, int slot, const Divisor& width, int depth, Totals* result,
                          int count, Sync sync) {
    if (slot >= 0) table[slot] = own;
    sync();
    const int j = thread % kGroup, sharing = width.divide(kThreads / kGroup).quotient;
    const auto [part, column] = width.divide(thread / kGroup);
    Addends sums{};
    _Pragma("unroll 4") for (int rank = part; rank < depth && part < sharing; rank += sharing) {
      sums.merge(table[rank * width.value() + column].addends(j, table[column]));
    }
    parts[thread] = sums;
    sync();
    if (part > 0 || column >= count) return;
    _Pragma("unroll 4") for (int other = 1; other < sharing; ++other) {
      sums.merge(parts[thread + other * width.value() * kGroup]);
    }
    result[column].set(j, sums, table[column]);
  }
};

template <class Totals>
using StripMerge = ColumnMerge<Totals, Strips::kThreads>;

// The whole block must call it.
template <class Totals>
MINIDNN_DEVICE void merge_strip(const Strips& strips, const Totals& own, Totals* result) {
  reinterpret_cast<StripMerge<Totals>*>(ptx::shared_memory())
      ->run(threadIdx.x, own, threadIdx.x, strips.width(), strips.depth(), result, strips.groups(),
            [] { __syncthreads(); });
}

template <class Totals>
Out new_partials(Recorder& recorder, int slices, int channels) {
  return recorder.scratch(DType::u8, slices, channels / kGroup, 1, sizeof(Totals));
}

// A "tail" is all that happens to a kernel's sums:
//
//   constants(channel)                          what it needs for each channel, which a thread may keep
//   fetch<T>(at)                                starts the loads that `write` needs
//   write(at, v, constants, inputs, totals)
template <class T, class Tail>
MINIDNN_DEVICE void write_one(const Tail& tail, int at, int channel, const Group& v, typename Tail::Totals& totals) {
  const Spots<1> spot{{at}};
  Several<Group, 1> one{{v}};
  tail.write(spot, one, tail.constants(channel), tail.template fetch<T>(spot), totals);
}

// A bias, an Epilogue, and then a batch normalisation's totals or dropout.
class ForwardTail {
 public:
  using Totals = Moments;

  ForwardTail(const Tensor& bias, const Epilogue& epilogue, const Tensor& y, bool folds,
              const PointwiseForward& dropout = {})
      : bias_(bias.data()),
        output_(epilogue, y),
        folds_(folds),
        dropout_(dropout.drop, dropout.stream, dropout.y),
        dropped_(dropout.y) {}

  MINIDNN_DEVICE Group constants(int channel) const { return bias_ ? load(bias_ + channel) : Group{}; }

  template <class T, int N>
  MINIDNN_DEVICE auto fetch(const Spots<N>& at) const {
    return output_.fetch<T>(at);
  }

  template <int N, class Inputs>
  MINIDNN_DEVICE void write(const Spots<N>& at, Several<Group, N>& v, const Group& bias, const Inputs& inputs,
                            Moments& totals) const {
    if (bias_) repeat<N>([&](int i) { v[i].merge(bias); });
    output_.write(at, v, inputs);
    if (folds_) {
      repeat<N>([&](int i) {
        if (at[i] >= 0) totals.add(v[i]);
      });
    }
    if (dropped_) {
      dropout_.apply(at, v);
      dropped_.store(at, v);
    }
  }

 private:
  const float* bias_;
  Output output_;
  bool folds_;
  Dropout dropout_;
  View dropped_;
};

// A GradEpilogue, and the AfterGradient that follows it.
class GradTail {
 public:
  using Totals = Slopes;

  template <class T, int N>
  struct Inputs {
    GradOutput::Inputs<T, N> output;
    Several<Packed<T>, N> x;
  };

  GradTail(const GradEpilogue& epilogue, const Tensor& dx, const AfterGradient& after)
      : bare_(after.pointwise.dx ? dx : Tensor{}),
        dropout_(after.pointwise.drop, after.pointwise.stream, after.pointwise.dx),
        output_(after.pointwise.dx ? GradOutput(after.pointwise.epilogue, after.pointwise.dx)
                                   : GradOutput(epilogue, dx)),
        norm_x_(after.norm_x),
        norm_mean_(after.norm_mean.data()) {}

  MINIDNN_DEVICE void prefetch(int at, int count) const {
    output_.prefetch(at, count);
    norm_x_.prefetch(at, count);
  }

  MINIDNN_DEVICE Group constants(int channel) const { return norm_x_ ? load(norm_mean_ + channel) : Group{}; }

  template <class T, int N>
  MINIDNN_DEVICE Inputs<T, N> fetch(const Spots<N>& at) const {
    return {output_.fetch<T>(at), norm_x_.fetch<T>(at)};
  }

  template <class T, int N>
  MINIDNN_DEVICE void write(const Spots<N>& at, Several<Group, N>& v, const Group& mean, const Inputs<T, N>& inputs,
                            Slopes& totals) const {
    if (bare_) {
      bare_.store(at, v);
      dropout_.apply(at, v);
    }
    output_.write(at, v, inputs.output);
    if (!norm_x_) return;
    repeat<N>([&](int i) {
      if (at[i] >= 0) totals.add(v[i], norm_x_.unpack(inputs.x[i]), mean);
    });
  }

 private:
  View bare_;  // The first op's dx, if a pointwise op follows.
  Dropout dropout_;
  GradOutput output_;
  View norm_x_;
  const float* norm_mean_;
};

// Up to this many slices are merged again by each block that needs the totals, which spares a launch.
constexpr int kMostSlices = 264;

// A Source has Totals, and fold(strips, row, step, totals), which adds every step-th row from that one down to 0.
template <class Source>
struct Folding {
  Source source;
  Strips strips;
  int groups;
  typename Source::Totals* partials;
};

template <class Source>
__global__ void __launch_bounds__(Strips::kThreads) fold(const Folding<Source> a) {
  typename Source::Totals totals{};
  a.source.fold(a.strips, a.strips.first_row(), a.strips.row_step(), totals);
  merge_strip(a.strips, totals, a.partials + blockIdx.y * a.groups + a.strips.first_group());
}

// Returns the partials.
template <class Source>
Tensor record_fold(Recorder& recorder, const char* name, const Source& source, int pixels, int channels) {
  using Totals = typename Source::Totals;
  const Strips strips(channels, pixels, kMostSlices, recorder.tuning);
  const Out partials = new_partials<Totals>(recorder, strips.slices(), channels);
  recorder.launch(name, fold<Source>, strips.shape(sizeof(StripMerge<Totals>)),
                  {source, strips, partials.h, partials.data<Totals>()});
  return partials;
}

}  // namespace minidnn::cuda
