#include "cpu/kernel.h"

namespace minidnn::cpu {

Kernel prepare(const PositionForward&, Context&) { throw std::runtime_error("PositionForward has no CPU kernel yet"); }
Kernel prepare(const PositionBackward&, Context&) {
  throw std::runtime_error("PositionBackward has no CPU kernel yet");
}

}  // namespace minidnn::cpu
