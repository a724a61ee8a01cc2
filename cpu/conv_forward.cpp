// A convolution's forward pass: M = V U in each plane, for each block of tiles.
#include "cpu/conv.h"
#include "cpu/conv_blocks.h"
#include "cpu/dense.h"
#include "cpu/filter.h"

namespace minidnn::cpu {
namespace {

class Forward : BlockedConv {
 public:
  Forward(const ConvForward& op, ConvPlan plan, Context& context)
      : BlockedConv(std::move(plan), context),
        op_(op),
        filter_(plan_, false, context),
        kept_(op.steady_weights ? KeptFilter::of(op.w, plan_, filter_, context) : nullptr),
        finisher_(op.epilogue, op.y),
        plane_(staggered(block_rows_ * std::max(v_stride_, m_stride_))),
        // One thread does the planes in order, so each M can take the place of the V before it, still in cache.
        v_offset_(plane_ * (plan_.team ? l_.planes : 1)) {
    reserve(kept_ ? 0 : filter_.floats(), v_offset_ + plane_ * l_.planes);
  }

  void run() const {
    if (!kept_) filter_.lower(op_.w, context_.shared.data());
    const float* u = kept_ ? kept_->current(op_.w, filter_) : context_.shared.data();
    add_margins(op_.x);

    const Range tiles{0, l_.tiles()};
    const int64_t blocks = round_up(ceil_div(tiles.size(), plan_.block_tiles), plan_.team ? 1 : context_.threads());
    const int64_t unit = plan_.block_tiles % kPanelRows == 0 && blocks > context_.threads() ? kPanelRows : 1;
    for_each_crew(blocks, [&](const Crew& crew, float* memory, int64_t index) {
      const Range block = tiles.part(index, blocks, unit);
      if (!block.empty()) run_block(crew, memory, block, u);
    });
  }

 private:
  void run_block(const Crew& crew, float* memory, Range block, const float* u) const {
    const int64_t rows = block.size() * l_.rows_per_tile;
    const Planes v = l_.input_is_v ? in_place(op_.x, l_.depth, block) : Planes{memory + v_offset_, v_stride_, plane_};
    const Planes m = l_.output_is_m ? in_place(op_.y, out_, block) : Planes{memory, m_stride_, plane_};
    if (!l_.input_is_v) {
      crew.for_each_run(
          l_, block, [&](const TileRun& run, int64_t row, Worker&) { l_.lower_input(op_.x.data(), run, v.from(row)); });
    }
    if (l_.output_is_m) {
      crew.look_ahead(l_, block, 1, {}, {&op_.x});
    } else {
      crew.look_ahead(l_, block, 1, {&op_.y, &op_.argmax, &op_.epilogue.addend, &op_.epilogue.pre}, {&op_.x});
    }
    crew.for_each_share(l_.planes, rows, out_, [&](int plane, const Share& share, Worker& worker) {
      worker.lookahead.soon.clear();
      if (plane + 1 < l_.planes) {
        worker.lookahead.expect_operand(v.row(0, plane + 1), rows * v.row_stride);
        worker.lookahead.expect_operand(filter_.plane(u, plane + 1).data, filter_.plane_floats());
      }
      Result result{m.row(0, plane), m.row_stride};
      if (l_.planes == 1) result.bias = op_.bias.data();
      if (l_.output_is_m) result.finisher = &finisher_;
      gemm({rows, out_, l_.depth, operand(v, plane, op_.x), filter_.plane(u, plane), result}, share, worker);
    });
    if (l_.output_is_m) return;
    crew.for_each_run(l_, block, [&](const TileRun& run, int64_t row, Worker& worker) {
      l_.raise_output(m.from(row), run, op_, worker);
    });
  }

  const ConvForward& op_;
  const Filter filter_;
  const std::shared_ptr<KeptFilter> kept_;
  const Finisher finisher_;
  const int64_t plane_, v_offset_;
};

}  // namespace

Kernel prepare(const ConvForward& op, Context& context, const ConvRole& role) {
  const bool fast = context.bf16 && !role.reads_raw_input;
  ConvShape shape(op);
  if (shape.is_dense()) {
    // In the fast precision, a prediction's layers keep their weights ready and take one path at every batch size.
    if (!op.steady_weights || !context.bf16) return prepare_dense(op, context, fast);
    shape = shape.flattened();
  }
  const ConvPlan plan = plan_conv(shape, op.steady_weights ? Pass::kInference : Pass::kForward, fast, context);
  return {plan.name(), [conv = std::make_shared<Forward>(op, plan, context)] { conv->run(); }};
}

}  // namespace minidnn::cpu
