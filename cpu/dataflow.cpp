#include "cpu/dataflow.h"

#include <algorithm>

#include "cpu/simd.h"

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

// Whether clash(a is written, b, b is written) holds for any two of the ops' tensors that overlap.
template <class Clash>
bool any_overlap(const Op& first, const Op& second, const Clash& clash) {
  bool found = false;
  for_each_tensor(first, [&](const Tensor& a, bool writes_a) {
    for_each_tensor(second,
                    [&](const Tensor& b, bool writes_b) { found |= overlap(a, b) && clash(writes_a, b, writes_b); });
  });
  return found;
}

}  // namespace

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

bool may_interleave(const Op& first, const Tensor& made, const Op& second, const Tensor& taken) {
  return is_same(made, taken) && !any_overlap(first, second, [&](bool writes_a, const Tensor& b, bool writes_b) {
           return &b != &taken && (writes_a || writes_b);
         });
}

bool may_interleave(const Op& first, const Tensor& made, const Op& second) {
  return !any_overlap(first, second, [&](bool writes_a, const Tensor& b, bool writes_b) {
    return writes_b || (writes_a && !is_same(b, made));
  });
}

bool reads_more_of(const Op& first, const Op& second, const Tensor& taken) {
  return any_overlap(first, second, [&](bool writes_a, const Tensor& b, bool writes_b) {
    return &b != &taken && writes_a && !writes_b;
  });
}

bool RawTensors::has(const Tensor& tensor) const {
  return std::any_of(raw_.begin(), raw_.end(), [&](const Tensor& raw) { return overlap(raw, tensor); });
}

void RawTensors::pass(const Op& op) {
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

}  // namespace minidnn::cpu
