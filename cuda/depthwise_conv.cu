#include "cuda/recorder.h"

namespace minidnn::cuda {

void record(Recorder&, const DepthwiseForward&) { throw std::runtime_error("DepthwiseForward has no CUDA kernel yet"); }
void record(Recorder&, const DepthwiseBackward&) {
  throw std::runtime_error("DepthwiseBackward has no CUDA kernel yet");
}

}  // namespace minidnn::cuda
