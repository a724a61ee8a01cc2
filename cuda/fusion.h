// Lets neighbouring ops of a program share kernels. The structs here are the back end's own ops: each is a
// program's op with the work that it takes over from the next ones, whose fields stay empty where it takes none.
//
// Every output of every op is still written, with the values that separate kernels would give, except that a batch
// normalisation's sums are added in another order.
//
// "Partials" are a batch normalisation's totals over slices of the pixels: see folding.h. An op that is asked for
// them returns them, or nothing if its kernel cannot fold; the batch normalisation then folds for itself.
#pragma once

#include "cuda/recorder.h"

namespace minidnn::cuda {

struct FusedConvForward {
  ConvForward conv;
  bool thin = false;           // x has 8 channels, of which the last 4 are zeros.
  PointwiseForward dropout{};  // Of y, with no scale and no epilogue.
  bool fold = false;           // Asks for y's partials.
  MINIDNN_FIELDS(FusedConvForward, conv, dropout)
};

// What may follow an op that writes a gradient.
struct AfterGradient {
  PointwiseBackward pointwise{};  // With no scale, and only after an op with no epilogue.
  Tensor norm_x, norm_mean;       // Ask for the partials of the BatchNormBackward that has them.
  MINIDNN_FIELDS(AfterGradient, pointwise, norm_x, norm_mean)
};

// The two halves of a ConvBackward with no pool. Each names only the tensors that it touches, so they run side by side.
struct ConvDataGradient {
  Tensor w, dy;
  Window window;
  GradEpilogue epilogue;
  Out dx;
  AfterGradient after;
  MINIDNN_FIELDS(ConvDataGradient, w, dy, epilogue, dx, after)
};

struct ConvWeightGradient {
  Tensor x, dy;
  Window window;
  Out dw, dbias;
  bool beside;  // Whether a data gradient, and so the rest of the backward pass, runs beside it.
  MINIDNN_FIELDS(ConvWeightGradient, x, dy, dw, dbias)
};

struct FusedDepthwiseForward {
  DepthwiseForward conv;
  bool fold = false;
  MINIDNN_FIELDS(FusedDepthwiseForward, conv)
};

struct DepthwiseDataGradient : ConvDataGradient {};
struct DepthwiseWeightGradient : ConvWeightGradient {};

struct FusedPoolBackward {
  PoolBackward pool;
  AfterGradient after;
  MINIDNN_FIELDS(FusedPoolBackward, pool, after)
};

struct FusedNormForward {
  BatchNormForward norm;
  Tensor partials;
  Tensor addend;  // With `sum`, which receives y + addend.
  Out sum;
  PoolForward pool{};  // Of the sum if there is one, else of y. Its windows cover each pixel once.
  MINIDNN_FIELDS(FusedNormForward, norm, partials, addend, sum, pool)
};

struct FusedNormBackward {
  BatchNormBackward norm;
  Tensor partials;
  Tensor argmax;  // With `spread`, which receives dx taken back through a 2x2 max pool.
  Out spread;
  MINIDNN_FIELDS(FusedNormBackward, norm, partials, argmax, spread)
};

Tensor record(Recorder& recorder, const FusedConvForward& op);
Tensor record(Recorder& recorder, const ConvDataGradient& op);
void record(Recorder& recorder, const ConvWeightGradient& op);
Tensor record(Recorder& recorder, const FusedDepthwiseForward& op);
Tensor record(Recorder& recorder, const DepthwiseDataGradient& op);
void record(Recorder& recorder, const DepthwiseWeightGradient& op);
Tensor record(Recorder& recorder, const FusedPoolBackward& op);
void record(Recorder& recorder, const FusedNormForward& op);
void record(Recorder& recorder, const FusedNormBackward& op);

// Records the ops. Returns, for each, the number of launches so far.
std::vector<size_t> record_program(Recorder& recorder, const std::vector<Op>& ops);

}  // namespace minidnn::cuda
