// A factor for each channel, learnt or a sample's own. Forward, a thread computes 8 channels of two pixels. Backward,
// it follows 8 factors down the pixels that share them, so one reading of dy gives both gradients.
#include "cuda/epilogue.h"
#include "cuda/packed.h"
#include "cuda/slices.h"

namespace minidnn::cuda {
namespace {

constexpr int kScaledAtOnce = 2;

struct ScaleArgs {
  Groups groups;
  Divisor sharing;  // The pixels that have the same factors.
  View x, scale;
  Output y;
};

template <class T>
__global__ void __launch_bounds__(kBlock) scale_forward(const ScaleArgs a) {
  const auto mine = several<kScaledAtOnce>([&](int i) { return a.groups.share(i, kScaledAtOnce); });
  const Spots<kScaledAtOnce> at = several<kScaledAtOnce>([&](int i) { return mine[i].real ? mine[i].at : -1; });
  const auto x = a.x.fetch<T>(at), addend = a.y.fetch<T>(at);
  const auto scale = a.scale.fetch<Either>(several<kScaledAtOnce>([&](int i) {
    return mine[i].real ? a.sharing.divide(mine[i].pixel).quotient * a.groups.channels() + mine[i].channel : -1;
  }));
  auto y = several<kScaledAtOnce>([&](int i) {
    const Group input = x[i].unpack(), factor = a.scale.unpack(scale[i]);
    return each([&](int j) { return input[j] * factor[j]; });
  });
  a.y.write(at, y, addend);
}

struct ScaleGradArgs {
  Slices slices;  // A column for each group of factors.
  Divisor channels;
  int sharing, factors;
  View x, dy, scale;
  bool has_dx, has_dscale;
  GradOutput dx, dscale;
  float* slice_sums;  // Null if there is one slice.
};

template <class T>
__global__ void __launch_bounds__(kBlock) scale_backward(const ScaleGradArgs a) {
  constexpr int N = 4 / sizeof(T);
  const int factor = a.slices.column() * kGroup;
  const Divisor::Result place = a.channels.divide(factor);
  const Group scale = a.slices.has_column() ? a.scale.load(factor) : Group{};
  Group sum{};
  const auto start = [&](int pixel) {
    return (place.quotient * a.sharing + pixel) * a.channels.value() + place.remainder;
  };
  a.slices.for_several_rows<N>(start, [&](const Spots<N>& at) {
    const auto x = a.x.fetch<T>(at), dy = a.dy.fetch<T>(at);
    auto dx = several<N>([&](int i) {
      const Group gradient = dy[i].unpack();
      if (at[i] >= 0) add_product(sum, x[i].unpack(), gradient);
      return each([&](int j) { return gradient[j] * scale[j]; });
    });
    if (a.has_dx) a.dx.write(at, dx, a.dx.fetch<T>(at));
  });
  if (!a.has_dscale || !a.slices.merge(sum)) return;
  if (a.slice_sums) {
    store(a.slice_sums + int64_t{blockIdx.y} * a.factors + factor, sum);
  } else {
    a.dscale.write(factor, sum);
  }
}

}  // namespace

void record(Recorder& recorder, const ScaleForward& op) {
  const Groups groups(op.y);
  const int sharing = int(op.x.pixels() / op.scale.n);
  recorder.launch("scale", op.x.dtype == DType::bf16 ? scale_forward<Bf16> : scale_forward<float>,
                  groups.shape(kScaledAtOnce), {groups, sharing, op.x, op.scale, Output(op.epilogue, op.y)});
}

void record(Recorder& recorder, const ScaleBackward& op) {
  if (!op.dx && !op.dscale) return;
  const int factors = int(op.scale.size()), sharing = int(op.x.pixels() / op.scale.n);
  const Slices slices(factors / kGroup, sharing, op.scale.n > 1 ? 4 : 8, 2 * recorder.tuning.multiprocessors,
                      op.scale.n > 1 ? kRowsWorthALaunch : 4);
  const Out sums =
      op.dscale && slices.count() > 1 ? recorder.private_scratch(DType::f32, slices.count(), 1, 1, factors) : Out{};
  recorder.launch("scale", op.x.dtype == DType::bf16 ? scale_backward<Bf16> : scale_backward<float>,
                  slices.shape<Group>(),
                  {slices, op.x.c, sharing, factors, op.x, op.dy, op.scale, bool(op.dx), bool(op.dscale),
                   GradOutput(op.epilogue, op.dx), GradOutput(op.scale_epilogue, op.dscale), sums.data()});
  if (sums) recorder.add(GradientSum{sums, op.scale_epilogue, op.dscale});
}

}  // namespace minidnn::cuda
