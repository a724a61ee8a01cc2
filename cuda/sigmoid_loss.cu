#include "cuda/recorder.h"

namespace minidnn::cuda {

void record(Recorder&, const SigmoidLoss&) { throw std::runtime_error("SigmoidLoss has no CUDA kernel yet"); }

}  // namespace minidnn::cuda
