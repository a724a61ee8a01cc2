// A convolution's forward pass: M = V U in each plane, for each block of tiles.
#include "cpu/conv_blocks.h"
#include "cpu/dense.h"
#include "cpu/filter.h"

namespace minidnn::cpu {
namespace {

class Forward : BlockedConv {
 public:
  Forward(const ConvForward& op, ConvPlan plan, ConvRole role, Context& context)
      : BlockedConv(std::move(plan), context),
        op_(op),
        filter_(plan_, false, context),
        kept_(op.steady_weights ? KeptFilter::of(op.w, plan_, filter_, context) : nullptr),
        finisher_(op.epilogue, op.y),
        plane_(staggered(block_rows_ * std::max(v_stride_, m_stride_))),
        // One thread does the planes in order, so each M can take the place of the V before it, still in cache.
        v_offset_(plane_ * (plan_.team ? l_.planes : 1)) {
    reserve(kept_ ? 0 : filter_.floats(), v_offset_ + plane_ * l_.planes);
    next_block_ = {&op.x};
    // A product fetches the tensors that it writes and finishes itself.
    if (!l_.output_is_m) this_block_ = {&op.y, &op.argmax, &op.epilogue.addend, &op.epilogue.pre};

    // All of x is copied first, or its pixels are flattened into one.
    if (l_.margined_floats || l_.shape.in != op.x.c) role.norm_before = nullptr;
    const int64_t threads = plan_.team ? 1 : context.threads();
    if (take_norms(role, l_.input_is_v, l_.output_is_m)) {
      unit_ = l_.tiles_per_image();
      tasks_ = threads;
    } else {
      tasks_ = round_up(ceil_div(l_.tiles(), plan_.block_tiles), threads);
      if (plan_.block_tiles % kPanelRows == 0 && tasks_ > context.threads()) unit_ = kPanelRows;
      if (tasks_ > 4 * kMostTasks * threads) tasks_ = kMostTasks * threads;
    }
    tell_norms(tasks_);
  }

  void run() const {
    if (!kept_) filter_.lower(op_.w, context_.shared.data());
    const float* u = kept_ ? kept_->current(op_.w, filter_) : context_.shared.data();
    add_margins(op_.x);
    for_each_block(tasks_, unit_, [&](const Crew& crew, float* memory, Range block, int64_t task, bool) {
      if (norm_before_) norm_before_->apply({l_.input_reached(block.begin), l_.input_reached(block.end)});
      run_block(crew, memory, block, u);
      if (norm_after_) norm_after_->add_to_sums({l_.output_left(block.begin), l_.output_left(block.end)}, task);
    });
  }

 private:
  static constexpr int kMostTasks = 16;  // For each thread, where each would still have several blocks.

  void run_block(const Crew& crew, float* memory, Range block, const float* u) const {
    const int64_t rows = block.size() * l_.rows_per_tile;
    const Planes v = l_.input_is_v ? in_place(op_.x, l_.depth, block) : Planes{memory + v_offset_, v_stride_, plane_};
    const Planes m = l_.output_is_m ? in_place(op_.y, out_, block) : Planes{memory, m_stride_, plane_};
    if (!l_.input_is_v) {
      crew.for_each_run(
          l_, block, [&](const TileRun& run, int64_t row, Worker&) { l_.lower_input(op_.x.data(), run, v.from(row)); });
    }
    crew.look_ahead(l_, block, 1, this_block_, next_block_);
    crew.for_each_share(l_.planes, rows, out_, [&](int plane, const Share& share, Worker& worker) {
      worker.lookahead.soon.clear();
      if (plane + 1 < l_.planes) {
        worker.lookahead.expect_operand(v.row(0, plane + 1), rows * v.row_stride);
        worker.lookahead.expect_operand(filter_.plane(u, plane + 1).data, filter_.plane_floats());
      }
      Result result{m.row(0, plane), m.row_stride};
      if (l_.planes == 1) result.bias = op_.bias.data();
      if (l_.output_is_m) result.finisher = &finisher_;
      result.continues = l_.output_is_m && crew.has_next(block);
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
  int64_t tasks_, unit_ = 1;
};

}  // namespace

Kernel prepare(const ConvForward& op, Context& context, const ConvRole& role) {
  const bool fast = context.bf16 && role.allows_int16(op.x, op.window);
  ConvShape shape(op);
  if (shape.is_dense()) {
    // In the fast precision, a prediction's layers keep their weights ready and take one path at every batch size.
    if (!op.steady_weights || !context.bf16) return prepare_dense(op, context, fast);
    shape = shape.flattened();
  }
  const ConvPlan plan = plan_conv(shape, op.steady_weights ? Pass::kInference : Pass::kForward, fast, context);
  return {plan.name(), [conv = std::make_shared<Forward>(op, plan, role, context)] { conv->run(); }};
}

}  // namespace minidnn::cpu
