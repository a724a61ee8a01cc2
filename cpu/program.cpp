// Each op makes its own kernel, but some share their work so that a tensor comes from memory once:
// - A convolution applies the batch normalisation before it, and takes the sums of the one after it.
// - At a small batch, a large dense layer's backward pass takes its share of the update.
#include "cpu/program.h"

#include "cpu/conv.h"
#include "cpu/dataflow.h"
#include "cpu/dense.h"
#include "cpu/depthwise_conv.h"
#include "cpu/update.h"

namespace minidnn::cpu {
namespace {

// The tensor that flows into an op, and the one that flows out, in the direction of its pass.
template <class Forward>
auto flow_of(const Forward& op) -> decltype(std::tie(op.x, op.y)) {
  return std::tie(op.x, op.y);
}
template <class Backward>
auto flow_of(const Backward& op) -> decltype(std::tie(op.dy, op.dx)) {
  return std::tie(op.dy, op.dx);
}

bool has_sums(const BatchNormForward& op) { return !op.again; }
bool has_sums(const BatchNormBackward&) { return true; }

bool is_read_by(const Op& op, const Tensor& tensor) {
  bool found = false;
  for_each_tensor(op, [&](const Tensor& own, bool is_written) { found |= !is_written && overlap(own, tensor); });
  return found;
}

class Preparation {
 public:
  Preparation(const std::vector<Op>& ops, Context& context) : ops_(ops), context_(context), norms_(ops.size()) {}

  std::vector<Kernel> kernels() {
    std::vector<Kernel> result;
    for (; index_ < ops_.size(); raw_.pass(ops_[index_++])) {
      result.push_back(std::visit([&](const auto& op) { return kernel(op); }, ops_[index_]));
    }
    for (size_t i = 0; i < ops_.size(); ++i) {
      if (norms_[i]) result[i].name = norms_[i]->name();  // Known only once its neighbours have chosen.
    }
    return result;
  }

 private:
  template <class AnyOp>
  Kernel kernel(const AnyOp& op) {
    return prepare(op, context_);
  }

  Kernel kernel(const Update& op) { return prepare(op, context_, updated_[&op]); }
  Kernel kernel(const BatchNormForward& op) { return norm_kernel(op); }
  Kernel kernel(const BatchNormBackward& op) { return norm_kernel(op); }
  Kernel kernel(const ConvForward& op) { return prepare(op, context_, role<BatchNormForward>(op)); }
  Kernel kernel(const DepthwiseForward& op) { return prepare(op, context_, role<BatchNormForward>(op)); }
  Kernel kernel(const DepthwiseBackward& op) { return prepare(op, context_, role<BatchNormBackward>(op)); }

  Kernel kernel(const ConvBackward& op) {
    const Update* update = gains_by_updating(op, context_) ? early_update(ops_, index_) : nullptr;
    if (!update) return prepare(op, context_, role<BatchNormBackward>(op));
    const int64_t first = op.dw.data() - update->gradient.data();
    updated_[update].push_back({first, first + op.dw.size()});
    return prepare_dense(op, *update, first, context_, context_.bf16 && !raw_.has(op.x));
  }

  template <class Norm>
  Kernel norm_kernel(const Norm& op) {
    return {"", [norm = norm_at(index_, op)] { norm->run(); }};
  }

  template <class Norm>
  const std::shared_ptr<BatchNorm>& norm_at(size_t index, const Norm& op) {
    if (!norms_[index]) norms_[index] = BatchNorm::of(op, context_);
    return norms_[index];
  }

  template <class Norm, class Conv>
  ConvRole role(const Conv& op) {
    const Gather* input = std::get_if<Gather>(&ops_[0]);
    ConvRole role{raw_.has(op.x), input && input->source.dtype == DType::u8};
    if (!option(context_.options, "share_norms", 1)) return role;
    const auto [inflow, outflow] = flow_of(op);
    size_t start = index_;  // Of this op, with any that only makes its x again.
    if (const auto* again = start > 0 ? std::get_if<BatchNormForward>(&ops_[start - 1]) : nullptr) {
      const bool is_backward = std::is_same_v<Norm, BatchNormBackward>;
      if (is_backward && again->again && is_same(again->y, op.x) &&
          may_interleave(ops_[start - 1], op.x, ops_[start])) {
        role.norm_again = norm_at(--start, *again).get();
      }
    }
    const Norm* before = start > 0 ? std::get_if<Norm>(&ops_[start - 1]) : nullptr;
    if (before && may_interleave(ops_[start - 1], std::get<1>(flow_of(*before)), ops_[index_], inflow) &&
        (!role.norm_again || may_interleave(ops_[start - 1], {}, ops_[start]))) {
      role.norm_before = norm_at(start - 1, *before).get();
    }
    const Norm* after = index_ + 1 < ops_.size() ? std::get_if<Norm>(&ops_[index_ + 1]) : nullptr;
    if (after && has_sums(*after)) {
      const Op& next = ops_[index_ + 1];
      const Tensor& taken = std::get<0>(flow_of(*after));
      const bool unready = reads_more_of(ops_[index_], next, taken) ||
                           (role.norm_before && reads_more_of(ops_[start - 1], next, taken)) ||
                           (role.norm_again && is_read_by(next, op.x));
      if (is_same(outflow, taken) && !unready) role.norm_after = norm_at(index_ + 1, *after).get();
    }
    return role;
  }

  const std::vector<Op>& ops_;
  Context& context_;
  size_t index_ = 0;
  RawTensors raw_;
  std::vector<std::shared_ptr<BatchNorm>> norms_;
  std::map<const Update*, std::vector<Range>> updated_;
};

}  // namespace

std::vector<Kernel> prepare_all(const std::vector<Op>& ops, Context& context) {
  return Preparation(ops, context).kernels();
}

}  // namespace minidnn::cpu
