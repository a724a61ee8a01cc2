// The optimiser's step over the flat buffers, with what it needs before and after: the gradient's norm and the
// clock. A thread takes four floats, so that a warp's accesses are contiguous.
#include "cuda/values.h"
#include "minidnn/update.h"

namespace minidnn::cuda {
namespace {

struct Sum {
  float value;

  MINIDNN_DEVICE void merge(const Sum& other) { value += other.value; }
};

struct SumArgs {
  const float* x;
  int count;
  float* sums;  // One for each block.
};

__global__ void __launch_bounds__(kBlock) add_squares(const SumArgs a) {
  Sum sum{};
  for (int i = thread_index(); i < a.count / 4; i += gridDim.x * kBlock) {
    const float4 v = reinterpret_cast<const float4*>(a.x)[i];
    sum.value += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
  }
  sum = reduce(sum);
  if (threadIdx.x == 0) a.sums[blockIdx.x] = sum.value;
}

__global__ void __launch_bounds__(kBlock) add_sums(const SumArgs a) {
  Sum sum{};
  for (int i = threadIdx.x; i < a.count; i += kBlock) sum.value += a.x[i];
  sum = reduce(sum);
  if (threadIdx.x == 0) a.sums[0] = sum.value;
}

struct alignas(16) Four {
  float value[4];
};

struct UpdateArgs {
  int count, decayed;  // In fours.
  UpdateRule rule;
  StepTable<float> rates;
  float rate_factor, decay, max_norm;
  const float* sum_of_squares;
  const Four* gradient;
  Four *parameters, *velocity, *second_moment, *average;
  uint2* mirror;
};

__global__ void __launch_bounds__(kBlock) update(const UpdateArgs a) {
  const int i = thread_index();
  if (i >= a.count) return;
  // All loads come before the first store, so that they are in flight together.
  const Four g = a.gradient[i];
  Four w = a.parameters[i], velocity = a.velocity[i], second{}, average{};
  if (a.second_moment) second = a.second_moment[i];
  if (a.average) average = a.average[i];
  UpdateRule rule = a.rule;
  rule.rates = *reinterpret_cast<const Rates*>(a.rates.row());
  rule.rates.learning_rate *= a.rate_factor;
  const float clip = a.sum_of_squares ? clip_factor(*a.sum_of_squares, a.max_norm) : 1;
  const float decay = i < a.decayed ? a.decay : 0;

  MINIDNN_UNROLL
  for (int j = 0; j < 4; ++j) {
    if (a.second_moment) {
      rule.adamw(g.value[j] * clip, decay, w.value[j], velocity.value[j], second.value[j],
                 [](float x) { return sqrtf(x); });
    } else {
      rule.sgd(g.value[j] * clip, decay, w.value[j], velocity.value[j]);
    }
    rule.average(w.value[j], average.value[j]);
  }

  a.parameters[i] = w;
  a.velocity[i] = velocity;
  if (a.second_moment) a.second_moment[i] = second;
  if (a.average) a.average[i] = average;
  if (a.mirror) a.mirror[i] = {ptx::pack_bf16(w.value[0], w.value[1]), ptx::pack_bf16(w.value[2], w.value[3])};
}

__global__ void advance(uint32_t* clock) { ++clock[threadIdx.x]; }

}  // namespace

void record(Recorder& recorder, const SumOfSquares& op) {
  const int count = int(op.x.size());
  const int blocks = std::min(ceil_div(count / 4, kBlock), 8 * recorder.tuning.multiprocessors);
  float* sums = recorder.scratch(DType::f32, 1, 1, 1, blocks).data();
  recorder.launch("squares", add_squares, {dim3(blocks), kBlock, kBlock * sizeof(Sum)}, {op.x.data(), count, sums});
  recorder.launch("sum", add_sums, {dim3(1), kBlock, kBlock * sizeof(Sum)}, {sums, blocks, op.sum.data()});
}

void record(Recorder& recorder, const Update& op) {
  const int count = int(op.parameters.size() / 4);
  recorder.launch(
      op.second_moment ? "adamw" : "sgd", update, {dim3(ceil_div(count, kBlock)), kBlock},
      {count, op.decayed / 4, UpdateRule{{}, op.momentum, op.beta2, op.epsilon, op.nesterov},
       StepTable<float>(op.rates, op.clock), op.rate_factor, op.decay, op.max_norm, op.sum_of_squares.data(),
       op.gradient.data<Four>(), op.parameters.data<Four>(), op.velocity.data<Four>(), op.second_moment.data<Four>(),
       op.average.data<Four>(), op.mirror.data<uint2>()});
}

void record(Recorder& recorder, const Advance& op) {
  recorder.launch("advance", advance, {dim3(1), kClockSlots}, op.clock.data<uint32_t>());
}

}  // namespace minidnn::cuda
