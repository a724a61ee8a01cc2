// Mixup's draw, which the batch and its loss share.
#pragma once

#include "cpu/kernel.h"
#include "minidnn/augment.h"

namespace minidnn::cpu {

inline Mix mix_of(float alpha, const Stream& stream, int row, int rows) {
  return stream.clock ? Mix(alpha, stream.key, current_step(stream.clock), stream.first, row, rows) : Mix(row);
}

}  // namespace minidnn::cpu
