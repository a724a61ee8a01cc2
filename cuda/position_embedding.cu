#include "cuda/recorder.h"

namespace minidnn::cuda {

void record(Recorder&, const PositionForward&) { throw std::runtime_error("PositionForward has no CUDA kernel yet"); }
void record(Recorder&, const PositionBackward&) { throw std::runtime_error("PositionBackward has no CUDA kernel yet"); }

}  // namespace minidnn::cuda
