#include "cuda/recorder.h"

namespace minidnn::cuda {

void record(Recorder&, const ScaleForward&) { throw std::runtime_error("ScaleForward has no CUDA kernel yet"); }
void record(Recorder&, const ScaleBackward&) { throw std::runtime_error("ScaleBackward has no CUDA kernel yet"); }

}  // namespace minidnn::cuda
