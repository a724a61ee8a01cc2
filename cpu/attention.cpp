#include "cpu/kernel.h"

namespace minidnn::cpu {

Kernel prepare(const AttentionForward&, Context&) {
  throw std::runtime_error("AttentionForward has no CPU kernel yet");
}
Kernel prepare(const AttentionBackward&, Context&) {
  throw std::runtime_error("AttentionBackward has no CPU kernel yet");
}

}  // namespace minidnn::cpu
