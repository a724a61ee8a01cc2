#include "cuda/recorder.h"

namespace minidnn::cuda {

void record(Recorder&, const LayerNormForward&) { throw std::runtime_error("LayerNormForward has no CUDA kernel yet"); }
void record(Recorder&, const LayerNormBackward&) {
  throw std::runtime_error("LayerNormBackward has no CUDA kernel yet");
}

}  // namespace minidnn::cuda
