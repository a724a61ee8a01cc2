// What a program's list of ops allows its kernels to do. None of it may be visible in the results.
#pragma once

#include <vector>

#include "minidnn/ops.h"

namespace minidnn::cpu {

// The update of the weights of ops[index], a ConvBackward, if nothing else uses their gradient or stands in the way.
const Update* early_update(const std::vector<Op>& ops, size_t index);

inline bool is_same(const Tensor& a, const Tensor& b) {
  return a && a.buffer == b.buffer && a.offset == b.offset && a.pixels() == b.pixels() && a.c == b.c;
}

// Whether two ops may take turns at the pixels: what the first writes as `made`, the second reads as `taken`, and
// neither writes anything else that the other touches.
bool may_interleave(const Op& first, const Tensor& made, const Op& second, const Tensor& taken);

// The same where the second may read `made` in any of its roles, or with an empty one, not at all.
bool may_interleave(const Op& first, const Tensor& made, const Op& second);

// Whether the second op reads anything that the first writes, apart from `taken`.
bool reads_more_of(const Op& first, const Op& second, const Tensor& taken);

// Follows the input through the ops, for as long as no convolution has mixed its channels.
class RawTensors {
 public:
  bool has(const Tensor& tensor) const;
  void pass(const Op& op);

 private:
  std::vector<Tensor> raw_;
};

}  // namespace minidnn::cpu
