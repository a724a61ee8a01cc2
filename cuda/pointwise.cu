// Scale and shift, dropout and the epilogue, element by element. A thread computes 8 channels of one pixel, which
// is also what one Philox call serves.
#include "cuda/epilogue.h"

namespace minidnn::cuda {
namespace {

struct PointwiseArgs {
  Groups groups;
  View x;
  const float *scale, *shift;
  Dropout dropout;
  Output y;
};

__global__ void __launch_bounds__(kBlock) pointwise_forward(const PointwiseArgs a) {
  const Groups::Share mine = a.groups.share();
  if (!mine.real) return;
  Group v = a.x.load(mine.at);
  if (a.scale) {
    const Group scale = load(a.scale + mine.channel), shift = load(a.shift + mine.channel);
    v = each([&](int j) { return v[j] * scale[j] + shift[j]; });
  }
  a.y.write(mine.at, a.dropout(mine.at, v));
}

struct PointwiseGradArgs {
  Groups groups;
  View dy;
  const float* scale;
  Dropout dropout;
  GradOutput dx;
};

__global__ void __launch_bounds__(kBlock, 4) pointwise_backward(const PointwiseGradArgs a) {
  const Groups::Share mine = a.groups.share();
  if (!mine.real) return;
  Group v = a.dropout(mine.at, a.dy.load(mine.at));
  if (a.scale) {
    const Group scale = load(a.scale + mine.channel);
    v = each([&](int j) { return v[j] * scale[j]; });
  }
  a.dx.write(mine.at, v);
}

}  // namespace

void record(Recorder& recorder, const PointwiseForward& op) {
  const Groups groups(op.y);
  recorder.launch(
      "pointwise", pointwise_forward, groups.shape(),
      {groups, op.x, op.scale.data(), op.shift.data(), Dropout(op.drop, op.stream, op.x), Output(op.epilogue, op.y)});
}

void record(Recorder& recorder, const PointwiseBackward& op) {
  const Groups groups(op.dx);
  recorder.launch("pointwise", pointwise_backward, groups.shape(),
                  {groups, op.dy, op.scale.data(), Dropout(op.drop, op.stream, op.dy), GradOutput(op.epilogue, op.dx)});
}

}  // namespace minidnn::cuda
