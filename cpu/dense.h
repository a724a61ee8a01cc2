// Convolutions whose filter covers the whole input, which need no lowering.
#pragma once

#include "cpu/kernel.h"

namespace minidnn::cpu {

// `fast` lets the products be in int16.
Kernel prepare_dense(const ConvForward& op, Context& context, bool fast);
Kernel prepare_dense(const ConvBackward& op, Context& context, bool fast);

bool gains_by_updating(const ConvBackward& op, const Context& context);

// The backward pass with its share of an update, which starts at element `first`, in place of writing dw.
Kernel prepare_dense(const ConvBackward& op, const Update& rule, int64_t first, Context& context, bool fast);

}  // namespace minidnn::cpu
