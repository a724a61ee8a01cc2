#include "cpu/kernel.h"

namespace minidnn::cpu {

Kernel prepare(const ScaleForward&, Context&) { throw std::runtime_error("ScaleForward has no CPU kernel yet"); }
Kernel prepare(const ScaleBackward&, Context&) { throw std::runtime_error("ScaleBackward has no CPU kernel yet"); }

}  // namespace minidnn::cpu
