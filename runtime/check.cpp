// What every op must keep to, and the parts of the ops' own checks that ask the device.
#include "runtime/runtime.h"

namespace minidnn {
namespace {

const Traits& traits_of(const Tensor& t) { return t.buffer->device->traits; }

void check_tensors(const Op& op, const Device& device) {
  for_each_tensor(op, [&](const auto& tensor, bool is_written) {
    const bool is_data_set = std::is_same_v<decltype(tensor), const DataSet&>;
    require(tensor.buffer->device.get() == &device, "all its tensors on the program's device");
    require(tensor.size() <= kMaxElements || is_data_set, "tensors under 2^31 elements");
    for_each_tensor(op, [&](const Tensor& other, bool) {
      require(!is_written || &other == &tensor || !overlap(tensor, other), "outputs that overlap nothing");
    });
  });
}

}  // namespace

bool is_on_host(const Tensor& t) { return t && traits_of(t).is_host; }

bool has_activation_type(const Tensor& t) { return t && t.dtype == traits_of(t).activation_type; }

bool is_whole_vectors(const Tensor& t, int64_t elements) { return t && elements % traits_of(t).channel_multiple == 0; }

bool is_input(const Tensor& t) { return has_activation_type(t) && t.c % traits_of(t).input_channel_multiple == 0; }

bool is_activation(const Tensor& t) { return is_input(t) && is_whole_vectors(t, t.c); }

bool is_logits(const Tensor& t) { return is_activation(t) || (t.dtype == DType::f32 && is_whole_vectors(t, t.c)); }

bool is_flat(const Tensor& t) { return t.dtype == DType::f32 && is_whole_vectors(t, t.size()); }

bool can_fuse_pool(const Tensor& x, const Window& window, int filters) {
  return x.buffer->device->fuses_pool(window, x.h, x.w, x.c, filters);
}

void check(const Op& op, Device& device) {
  try {
    check_tensors(op, device);
    std::visit([](const auto& concrete) { concrete.check(); }, op);
  } catch (const std::invalid_argument& unmet) {
    const std::string name = std::visit([](const auto& concrete) { return concrete.kName; }, op);
    throw std::invalid_argument(name + " needs " + unmet.what());
  }
}

}  // namespace minidnn
