// Adds up the slices of a sum. A column of threads takes 8 channels of the total.
#include "cuda/epilogue.h"
#include "cuda/slices.h"

namespace minidnn::cuda {
namespace {

// A weight's gradient, followed by its bias's.
struct WeightAndBias {
  float *weight, *bias;
  int weight_size;

  WeightAndBias(const Tensor& weight, const Tensor& bias)
      : weight(weight.data()), bias(bias.data()), weight_size(int(weight.size())) {}

  MINIDNN_DEVICE void write(int at, const Group& sums) const {
    store(at < weight_size ? weight + at : bias + (at - weight_size), sums);
  }
};

template <class Result>
struct SliceSums {
  const float* sums;  // [slices, length]
  int slices, length;
  Columns block;
  Result result;
};

template <class Result>
__global__ void __launch_bounds__(kBlock, 4) add_slices(const SliceSums<Result> a) {
  const int at = a.block.column() * kGroup;
  Group sum{};
  if (at < a.length) {
    for (int slice = a.block.rank(); slice < a.slices; slice += a.block.depth()) {
      sum.merge(load(a.sums + int64_t{slice} * a.length + at));
    }
  }
  sum = reduce(sum, a.block.width());
  if (at < a.length && a.block.rank() == 0) a.result.write(at, sum);
}

template <class Result>
void record_slice_sums(Recorder& recorder, const Tensor& sums, const Result& result) {
  const Columns block = Columns::with_depth(ceil_div(sums.n, 4));
  const Shape shape{dim3(ceil_div(sums.c / kGroup, block.width())), kBlock, kBlock * sizeof(Group)};
  recorder.launch("sum of " + std::to_string(sums.n), add_slices<Result>, shape,
                  SliceSums<Result>{sums.data(), sums.n, sums.c, block, result});
}

}  // namespace

void record(Recorder& recorder, const ParameterSum& op) {
  record_slice_sums(recorder, op.slices, WeightAndBias(op.weight, op.bias));
}

void record(Recorder& recorder, const OutputSum& op) {
  record_slice_sums(recorder, op.slices, Output(op.epilogue, op.y));
}

void record(Recorder& recorder, const GradientSum& op) {
  record_slice_sums(recorder, op.slices, GradOutput(op.epilogue, op.dx));
}

}  // namespace minidnn::cuda
