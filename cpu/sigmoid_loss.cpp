#include "cpu/kernel.h"

namespace minidnn::cpu {

Kernel prepare(const SigmoidLoss&, Context&) { throw std::runtime_error("SigmoidLoss has no CPU kernel yet"); }

}  // namespace minidnn::cpu
