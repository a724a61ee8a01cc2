#include "cpu/kernel.h"

namespace minidnn::cpu {

Kernel prepare(const DepthwiseForward&, Context&) {
  throw std::runtime_error("DepthwiseForward has no CPU kernel yet");
}
Kernel prepare(const DepthwiseBackward&, Context&) {
  throw std::runtime_error("DepthwiseBackward has no CPU kernel yet");
}

}  // namespace minidnn::cpu
