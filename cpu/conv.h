// Convolutions, whose kernels depend on their place in the program.
#pragma once

#include "cpu/batch_norm.h"

namespace minidnn::cpu {

struct ConvRole {
  // No layer has mixed x's channels yet. They may differ by many orders of magnitude, so the products stay in fp32.
  bool reads_raw_input = false;
  bool input_was_bytes = false;
  // Where they are not null, the op may apply the first, which makes its x or dy, and take the sums of the second,
  // which reads its y or dx.
  BatchNorm *norm_before = nullptr, *norm_after = nullptr;
  BatchNorm* norm_again = nullptr;  // It may also apply this one, which makes a backward op's x.

  // A window of an image's bytes is the exception to the rule on raw input: 16 bits lose nothing of it.
  bool allows_int16(const Tensor& x, const Window& window) const {
    const bool in_image = x.c <= 4 && window.h < x.h && window.w < x.w;
    return !reads_raw_input || (input_was_bytes && in_image);
  }
};

Kernel prepare(const ConvForward& op, Context& context, const ConvRole& role);
Kernel prepare(const ConvBackward& op, Context& context, const ConvRole& role);

}  // namespace minidnn::cpu
