#include "cpu/kernel.h"

namespace minidnn::cpu {

Kernel prepare(const LayerNormForward&, Context&) {
  throw std::runtime_error("LayerNormForward has no CPU kernel yet");
}
Kernel prepare(const LayerNormBackward&, Context&) {
  throw std::runtime_error("LayerNormBackward has no CPU kernel yet");
}

}  // namespace minidnn::cpu
