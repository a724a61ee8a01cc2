// How threads share a prediction.
//
// Given enough samples, each thread takes a few at a time through the whole network, in memory of its own. The
// activations then stay in its cache, and it waits for nobody. With fewer samples, the threads share each op.
#pragma once

#include "cpu/kernel.h"

namespace minidnn::cpu {

// Null if the ops are not a prediction.
std::unique_ptr<Executable> compile_prediction(const std::vector<Op>& ops, Context& context);

}  // namespace minidnn::cpu
