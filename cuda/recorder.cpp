#include "cuda/recorder.h"

#include <algorithm>

namespace minidnn::cuda {

bool conflict(const std::vector<Access>& first, const std::vector<Access>& second) {
  for (const Access& a : first) {
    for (const Access& b : second) {
      if ((a.is_written || b.is_written) && overlap(a.tensor, b.tensor)) return true;
    }
  }
  return false;
}

Out Recorder::scratch(DType dtype, int n, int h, int w, int c) {
  Out tensor{{nullptr, 0, dtype, n, h, w, c}};
  auto& buffer = scratch_[scratch_uses_++ % scratch_.size()];
  if (!buffer || buffer->bytes < tensor.bytes()) buffer = context_.allocate_unset(tensor.bytes());
  tensor.buffer = buffer;
  accesses_.push_back({tensor, true});
  return tensor;
}

Out Recorder::private_scratch(DType dtype, int n, int h, int w, int c) {
  Out tensor{{nullptr, 0, dtype, n, h, w, c}};
  tensor.buffer = context_.allocate_unset(tensor.bytes());
  accesses_.push_back({tensor, true});
  return tensor;
}

void Recorder::done_with(const Tensor& input) {
  // One entry only: the op may name the same tensor again in another role.
  const auto entry = std::find_if(accesses_.begin(), accesses_.end(), [&](const Access& access) {
    return access.tensor.data() == input.data() && access.tensor.bytes() == input.bytes();
  });
  if (entry != accesses_.end()) accesses_.erase(entry);
}

}  // namespace minidnn::cuda
