// A transformer's learnt positions and class token. Forward, a thread computes 8 channels of one token. Backward, a
// column of threads follows those through the samples, so one reading of dy gives all the gradients.
#include "cuda/epilogue.h"
#include "cuda/slices.h"

namespace minidnn::cuda {
namespace {

struct PositionArgs {
  Groups groups;
  Divisor sample_size;  // Of y, in elements.
  int token_size;       // 0 if there is no class token.
  View x;
  const float *token, *positions;
  Output y;
};

__global__ void __launch_bounds__(kBlock) position_forward(const PositionArgs a) {
  const Groups::Share mine = a.groups.share();
  if (!mine.real) return;
  const auto [sample, at] = a.sample_size.divide(mine.at);
  Group v = at < a.token_size ? load(a.token + at) : a.x.load(mine.at - (sample + 1) * a.token_size);
  v.merge(load(a.positions + at));
  a.y.write(mine.at, v);
}

struct PositionGradArgs {
  Slices slices;  // Only one.
  int sample_size, token_size;
  View dy;
  bool has_dx;
  GradOutput dx;
  float *dpositions, *dtoken;
};

__global__ void __launch_bounds__(kBlock) position_backward(const PositionGradArgs a) {
  const int at = a.slices.column() * kGroup;
  const bool is_token = at < a.token_size;
  Group sum{};
  a.slices.for_each_row([&](int sample) {
    const Group dy = a.dy.load(sample * a.sample_size + at);
    sum.merge(dy);
    if (a.has_dx && !is_token) a.dx.write(sample * a.sample_size + at - (sample + 1) * a.token_size, dy);
  });
  if (!a.dpositions || !a.slices.merge(sum)) return;
  store(a.dpositions + at, sum);
  if (a.dtoken && is_token) store(a.dtoken + at, sum);
}

}  // namespace

void record(Recorder& recorder, const PositionForward& op) {
  const Groups groups(op.y);
  recorder.launch("positions", position_forward, groups.shape(),
                  {groups, op.y.w * op.y.c, op.token ? op.y.c : 0, op.x, op.token.data(), op.positions.data(),
                   Output(op.epilogue, op.y)});
}

void record(Recorder& recorder, const PositionBackward& op) {
  const int sample_size = op.dy.w * op.dy.c;
  const Slices slices(sample_size / kGroup, op.dy.n, 16, 1);
  recorder.launch("positions", position_backward, slices.shape<Group>(),
                  {slices, sample_size, op.class_token ? op.dy.c : 0, op.dy, bool(op.dx),
                   GradOutput(op.epilogue, op.dx), op.dpositions.data(), op.dtoken.data()});
}

}  // namespace minidnn::cuda
