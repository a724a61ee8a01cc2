// Depthwise convolutions, which like the others may do the passes of the batch normalisations beside them.
#pragma once

#include "cpu/conv.h"

namespace minidnn::cpu {

Kernel prepare(const DepthwiseForward& op, Context& context, const ConvRole& role);
Kernel prepare(const DepthwiseBackward& op, Context& context, const ConvRole& role);

}  // namespace minidnn::cpu
