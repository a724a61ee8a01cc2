// Each op makes its own kernel, with one exception. At a small batch a large dense layer's time goes in moving its
// weights and their gradient through memory, so its backward pass takes its share of the update, while both are in
// cache.
#include "cpu/program.h"

#include <map>

#include "cpu/conv.h"
#include "cpu/dense.h"
#include "cpu/update.h"

namespace minidnn::cpu {
namespace {

// The elements of `whole` that lie where `part` does in `like`.
Tensor counterpart(const Tensor& whole, Tensor part, const Tensor& like) {
  part.buffer = whole.buffer;
  part.offset += whole.offset - like.offset;
  return part;
}

bool applies_to(const Update& update, const ConvBackward& layer) {
  const Tensor &all = update.gradient, &dw = layer.dw, w = counterpart(update.parameters, dw, all);
  const bool inside =
      dw.buffer == all.buffer && dw.offset >= all.offset && dw.offset + dw.bytes() <= all.offset + all.bytes();
  return inside && (dw.offset - all.offset) % sizeof(Vec) == 0 && w.buffer == layer.w.buffer &&
         w.offset == layer.w.offset;
}

// Whether an op could tell that the layer's share of the update came early, or would have changed it.
bool notices(const Op& op, const Update& update, const ConvBackward& layer) {
  bool result = false;
  for_each_tensor(op, [&](const Tensor& tensor, bool is_written) {
    result |= is_written && (overlap(tensor, update.clock) || overlap(tensor, update.rates));
    for (const Tensor& state :
         {Tensor(update.parameters), Tensor(update.velocity), Tensor(update.second_moment), Tensor(update.average)}) {
      const Tensor share = counterpart(state, layer.dw, update.gradient);
      result |= state && &tensor != &layer.w && overlap(tensor, share);
    }
  });
  return result;
}

// The update of the weights of ops[index], if nothing else uses their gradient or stands in the way.
const Update* early_update(const std::vector<Op>& ops, size_t index) {
  const auto& layer = std::get<ConvBackward>(ops[index]);
  const Update* found = nullptr;
  size_t at = 0;
  int uses = 0;
  for (size_t i = 0; i < ops.size(); ++i) {
    for_each_tensor(ops[i], [&](const Tensor& tensor, bool) { uses += overlap(tensor, layer.dw); });
    const auto* update = std::get_if<Update>(&ops[i]);
    if (i > index && update && !update->sum_of_squares && applies_to(*update, layer))
      std::tie(found, at) = std::pair(update, i);
  }
  if (!found || uses != 2) return nullptr;
  for (size_t i = index; i < at; ++i) {
    if (notices(ops[i], *found, layer)) return nullptr;
  }
  return found;
}

// Follows the input through the ops, for as long as no convolution has mixed its channels.
class RawTensors {
 public:
  bool has(const Tensor& tensor) const {
    return std::any_of(raw_.begin(), raw_.end(), [&](const Tensor& raw) { return overlap(raw, tensor); });
  }

  void pass(const Op& op) {
    const auto* conv = std::get_if<ConvForward>(&op);
    bool stays_raw = std::holds_alternative<Gather>(op);
    for_each_tensor(op, [&](const Tensor& tensor, bool is_written) {
      stays_raw |= !is_written && !(conv && &tensor == &conv->x) && has(tensor);
    });
    for_each_tensor(op, [&](const Tensor& tensor, bool is_written) {
      if (!is_written) return;
      const auto overwritten = [&](const Tensor& raw) { return overlap(raw, tensor); };
      raw_.erase(std::remove_if(raw_.begin(), raw_.end(), overwritten), raw_.end());
      if (stays_raw) raw_.push_back(tensor);
    });
  }

 private:
  std::vector<Tensor> raw_;
};

}  // namespace

std::vector<Kernel> prepare_all(const std::vector<Op>& ops, Context& context) {
  std::vector<Kernel> kernels;
  std::map<const Update*, std::vector<Range>> done;
  RawTensors raw;
  for (size_t i = 0; i < ops.size(); raw.pass(ops[i++])) {
    const auto* layer = std::get_if<ConvBackward>(&ops[i]);
    if (const Update* update = layer && gains_by_updating(*layer, context) ? early_update(ops, i) : nullptr) {
      const int64_t first = layer->dw.data() - update->gradient.data();
      done[update].push_back({first, first + layer->dw.size()});
      kernels.push_back(prepare_dense(*layer, *update, first, context, context.bf16 && !raw.has(layer->x)));
      continue;
    }
    std::visit(
        [&](const auto& op) {
          using Kind = std::decay_t<decltype(op)>;
          if constexpr (std::is_same_v<Kind, Update>) {
            kernels.push_back(prepare(op, context, done[&op]));
          } else if constexpr (std::is_same_v<Kind, ConvForward> || std::is_same_v<Kind, ConvBackward>) {
            kernels.push_back(prepare(op, context, ConvRole{raw.has(op.x)}));
          } else {
            kernels.push_back(prepare(op, context));
          }
        },
        ops[i]);
  }
  return kernels;
}

}  // namespace minidnn::cpu
