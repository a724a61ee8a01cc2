// A factor for each channel, learnt or a sample's own. Forward, a thread computes 8 channels of one pixel. Backward,
// it follows 8 factors down the pixels that share them, so one reading of dy gives both gradients.
#include "cuda/epilogue.h"
#include "cuda/packed.h"
#include "cuda/slices.h"

namespace minidnn::cuda {
namespace {

struct ScaleArgs {
  Groups groups;
  Divisor sharing;  // The pixels that have the same factors.
  View x, scale;
  Output y;
};

__global__ void __launch_bounds__(kBlock) scale_forward(const ScaleArgs a) {
  const Groups::Share mine = a.groups.share();
  if (!mine.real) return;
  const Group x = a.x.load(mine.at);
  const Group scale = a.scale.load(a.sharing.divide(mine.pixel).quotient * a.groups.channels() + mine.channel);
  a.y.write(mine.at, each([&](int j) { return x[j] * scale[j]; }));
}

struct ScaleGradArgs {
  Slices slices;  // A column for each group of factors.
  Divisor channels;
  int sharing, factors;
  Operands x_and_dy;
  View scale;
  bool has_dx, has_dscale;
  GradOutput dx, dscale;
  float* slice_sums;  // Null if there is one slice.
};

__global__ void __launch_bounds__(kBlock) scale_backward(const ScaleGradArgs a) {
  const int factor = a.slices.column() * kGroup;
  const Divisor::Result place = a.channels.divide(factor);
  const Group scale = a.slices.has_column() ? a.scale.load(factor) : Group{};
  Group sum{};
  a.slices.for_each_row([&](int pixel) {
    const int at = (place.quotient * a.sharing + pixel) * a.channels.value() + place.remainder;
    Group x, dy;
    a.x_and_dy.load(at, x, dy);
    add_product(sum, x, dy);
    if (a.has_dx) a.dx.write(at, each([&](int j) { return dy[j] * scale[j]; }));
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
  recorder.launch("scale", scale_forward, groups.shape(), {groups, sharing, op.x, op.scale, Output(op.epilogue, op.y)});
}

void record(Recorder& recorder, const ScaleBackward& op) {
  if (!op.dx && !op.dscale) return;
  const int factors = int(op.scale.size()), sharing = int(op.x.pixels() / op.scale.n);
  const Slices slices(factors / kGroup, sharing, 8, 4 * recorder.tuning.multiprocessors);
  const Out sums =
      op.dscale && slices.count() > 1 ? recorder.private_scratch(DType::f32, slices.count(), 1, 1, factors) : Out{};
  recorder.launch("scale", scale_backward, slices.shape<Group>(),
                  {slices, op.x.c, sharing, factors, Operands(op.x, op.dy), op.scale, bool(op.dx), bool(op.dscale),
                   GradOutput(op.epilogue, op.dx), GradOutput(op.scale_epilogue, op.dscale), sums.data()});
  if (sums) recorder.add(GradientSum{sums, op.scale_epilogue, op.dscale});
}

}  // namespace minidnn::cuda
