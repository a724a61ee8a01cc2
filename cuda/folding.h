// The per-channel totals that batch normalisation needs, which any kernel that writes its input can gather.
//
// Each block of such a kernel folds a slice of the pixels. Together they leave "partials": a Totals for each slice
// and group of channels, in a u8 tensor of [slices, groups, 1, sizeof(Totals)]. Every merge is in a fixed order.
#pragma once

#include "cuda/epilogue.h"
#include "cuda/fusion.h"
#include "cuda/slices.h"

namespace minidnn::cuda {

// The forward totals: a mean and the squared distances from it, merged as Chan, Golub and LeVeque do. Plain sums of
// squares would lose the variance of a channel whose mean is far from 0.
struct alignas(16) Moments {
  Group mean, squares;
  float count;

  MINIDNN_DEVICE void add(const Group& v) {
    const float share = 1 / ++count;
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
};

template <class Totals>
Out new_partials(Recorder& recorder, int slices, int channels) {
  return recorder.scratch(DType::u8, slices, channels / kGroup, 1, sizeof(Totals));
}

// A GradEpilogue, and the AfterGradient that follows it.
class GradTail {
 public:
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

  MINIDNN_DEVICE void write(int at, int channel, Group v, Slopes& totals) const {
    const View::Bits x = norm_x_.fetch(at);
    if (bare_) v = dropout_(at, bare_.store(at, v));
    v = output_.write(at, v);
    if (norm_x_) totals.add(v, norm_x_.unpack(x), load(norm_mean_ + channel));
  }

 private:
  View bare_;  // The first op's dx, if a pointwise op follows.
  Dropout dropout_;
  GradOutput output_;
  View norm_x_;
  const float* norm_mean_;
};

// Up to this many slices are merged again by each block that needs the totals, which spares a launch.
constexpr int kMostSlices = 256;

// Shares out `rows` of that many channels, in strips of 32 channels and at most `most` slices. A column is a group.
inline Slices strips_of(int channels, int rows, int most, const Tuning& tuning, int least_rows_each = 4) {
  constexpr int kWidth = 4;
  const int groups = channels / kGroup;
  const int64_t limit = int64_t{most} * std::max(groups / kWidth, 1);
  return Slices(groups, rows, kWidth, int(std::min<int64_t>(6 * tuning.multiprocessors, limit)), least_rows_each);
}

// A Source has Totals, and visit(pixel, channel, totals), which adds one group to them.
template <class Source>
struct Folding {
  Source source;
  Slices slices;
  int groups;
  typename Source::Totals* partials;
};

template <class Source>
__global__ void __launch_bounds__(kBlock) fold(const Folding<Source> a) {
  const int group = a.slices.column();
  typename Source::Totals totals{};
  a.slices.for_each_row([&](int pixel) { a.source.visit(pixel, group * kGroup, totals); });
  if (a.slices.merge(totals)) a.partials[blockIdx.y * a.groups + group] = totals;
}

// Returns the partials.
template <class Source>
Tensor record_fold(Recorder& recorder, const char* name, const Source& source, int pixels, int channels) {
  using Totals = typename Source::Totals;
  const Slices slices = strips_of(channels, pixels, kMostSlices, recorder.tuning);
  const Out partials = new_partials<Totals>(recorder, slices.count(), channels);
  recorder.launch(name, fold<Source>, slices.shape<Totals>(), {source, slices, partials.h, partials.data<Totals>()});
  return partials;
}

}  // namespace minidnn::cuda
