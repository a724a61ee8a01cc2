// Describes bf16 tensors to Hopper's copy engine. It copies a "box" to shared memory: lines of 64 channels, swizzled as
// wgmma reads them, with zeros for whatever lies outside the tensor.
#pragma once

#include <cuda.h>

#include "minidnn/op_parts.h"

namespace minidnn::cuda {

constexpr int kLine = 64;  // Elements.

// The tensor's memory as `count` row-major matrices, in boxes of `lines` rows.
CUtensorMap map_matrices(const Tensor& tensor, int count, int rows, int columns, int lines);

// The windows of an output of h x w pixels over images.
struct Windows {
  Tensor x;
  Window window;
  int h, w;

  // The same sums with fewer taps and more channels, if the windows lie side by side.
  Windows merged() const;
  // Whether each window is one pixel, so that x is a plain matrix.
  bool is_flat() const;
  // Whether the copy engine's fields are wide enough.
  bool can_map() const;
  // A box has one tap of `lines` windows.
  CUtensorMap map(int lines) const;
};

}  // namespace minidnn::cuda
