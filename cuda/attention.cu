#include "cuda/recorder.h"

namespace minidnn::cuda {

void record(Recorder&, const AttentionForward&) { throw std::runtime_error("AttentionForward has no CUDA kernel yet"); }
void record(Recorder&, const AttentionBackward&) {
  throw std::runtime_error("AttentionBackward has no CUDA kernel yet");
}

}  // namespace minidnn::cuda
