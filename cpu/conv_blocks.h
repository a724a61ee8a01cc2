// Convolution runs a cache block of tiles at a time: lower the block, multiply in each plane, raise the result.
// lowering.h has the algebra and conv_plan.h the choices. This is what both passes need to move the blocks along.
#pragma once

#include "cpu/conv.h"
#include "cpu/conv_plan.h"

namespace minidnn::cpu {

// Staggers only the rows that would otherwise collide.
inline int64_t row_stride(int64_t columns) { return aliases(columns) ? staggered(columns) : round_up(columns, kLanes); }

// Whoever works on a block: all the threads, or one.
class Crew {
 public:
  explicit Crew(Context& context) : context_(&context), size_(context.threads()) {}
  // Its own tiles, as far as it knows, go on up to `end`.
  Crew(Worker& worker, int64_t end) : worker_(&worker), end_(end) {}

  bool has_next(Range block) const { return block.end < end_; }

  // Has a lone thread fetch, while it does a block's products, what it touches after them: this block's part of
  // some tensors, and then the next block's part of others.
  void look_ahead(const Lowering& l, Range block, int products, const Tensors& this_block,
                  const Tensors& next_block) const {
    if (!worker_) return;
    // Unless it is a pixel, a tile reaches to the end of its row of tiles in memory.
    const int64_t unit = l.input_is_v ? 1 : l.tiles_w;
    const auto place = [&](int64_t tile) { return double(round_up(tile, unit)) / l.tiles(); };
    const double work = double(products) * block.size() * l.rows_per_tile * l.planes * l.depth * l.shape.out;
    Lookahead& lookahead = worker_->lookahead;
    lookahead.forget_block();
    lookahead.expect_part(this_block, place(block.begin), place(block.end), work);
    if (has_next(block))
      lookahead.expect_part(next_block, place(block.end + 1), place(block.end + 1 + block.size()), work);
  }

  // The number of tasks that evens out the members' loads.
  int64_t tasks() const { return size_ == 1 ? 1 : 4 * size_; }

  template <class Task>
  void for_each(int64_t tasks, const Task& task) const {
    if (context_) return context_->for_each(tasks, task);
    for (int64_t index = 0; index < tasks; ++index) task(index, *worker_);
  }

  // Calls visit(run, its first row in the block, worker) for the block's tiles.
  template <class Visit>
  void for_each_run(const Lowering& l, Range block, const Visit& visit) const {
    const int64_t parts = std::min(tasks(), block.size());
    for_each(parts, [&](int64_t index, Worker& worker) {
      const Range tiles = block.part(index, parts);
      const int64_t first = (tiles.begin - block.begin) * l.rows_per_tile;
      l.for_each_run(tiles, [&](const TileRun& run, int64_t row) { visit(run, first + row, worker); });
    });
  }

  // Calls visit(plane, share, worker) for shares of a result in each plane.
  template <class Visit>
  void for_each_share(int planes, int64_t rows, int64_t columns, const Visit& visit) const {
    const Shares shares(rows, columns, planes == 1 ? size_ : ceil_div(tasks(), 2 * planes));
    for_each(planes * shares.size(), [&](int64_t index, Worker& worker) {
      visit(index / shares.size(), shares[index % shares.size()], worker);
    });
  }

 private:
  Context* context_ = nullptr;
  Worker* worker_ = nullptr;
  int size_ = 1;
  int64_t end_ = 0;
};

// What both passes share.
class BlockedConv {
 protected:
  BlockedConv(ConvPlan plan, Context& context)
      : plan_(std::move(plan)),
        l_(*plan_.lowering),
        context_(context),
        out_(l_.shape.out),
        v_stride_(l_.offsets.empty() ? row_stride(l_.depth + (l_.shape.in % kLanes ? kLanes : 0)) : 1),
        m_stride_(row_stride(out_)),
        block_rows_(plan_.block_tiles * l_.rows_per_tile) {
    context.reserve(&Worker::tile, l_.scratch_floats);
  }

  // Takes on what it can of its neighbours' passes. A task can apply or sum only pixels that no other task touches, so
  // unless those are its very rows it has to take whole images. Returns whether that is so.
  bool take_norms(const ConvRole& role, bool input_in_place, bool output_in_place) {
    if (plan_.team) return false;
    const bool by_image = images_share_evenly(l_.shape.n, context_.threads());
    if (input_in_place || by_image) norm_before_ = role.norm_before;
    if (output_in_place || by_image) norm_after_ = role.norm_after;
    if ((output_in_place || by_image) && !l_.margined_floats) norm_again_ = role.norm_again;
    return (norm_before_ && !input_in_place) || ((norm_after_ || norm_again_) && !output_in_place);
  }

  // Once the number of tasks is known.
  void tell_norms(int64_t tasks) {
    for (BatchNorm* norm : {norm_before_, norm_again_}) {
      if (!norm) continue;
      norm->leave_applying();
      next_block_.insert(next_block_.end(), norm->applied.begin(), norm->applied.end());
    }
    if (norm_after_) {
      norm_after_->leave_sums(tasks);
      if (!norm_again_) this_block_.insert(this_block_.end(), norm_after_->summed.begin(), norm_after_->summed.end());
    }
  }

  // Calls work(crew, its block's memory, block, task, whether it is the task's first) for every block. Each task has a
  // stretch of the tiles, cut at multiples of `unit`, and takes its blocks in order.
  template <class Work>
  void for_each_block(int64_t tasks, int64_t unit, const Work& work) const {
    const auto run_task = [&](const Crew& crew, float* memory, int64_t task) {
      if (norm_after_) norm_after_->clear_sums(task);
      const Range tiles = Range{0, l_.tiles()}.part(task, tasks, unit);
      const int64_t blocks = ceil_div(tiles.size(), plan_.block_tiles);
      const int64_t whole_tiles = plan_.block_tiles % kPanelRows == 0 ? kPanelRows : 1;
      for (int64_t i = 0; i < blocks; ++i) work(crew, memory, tiles.part(i, blocks, whole_tiles), task, i == 0);
    };
    if (plan_.team) {
      for (int64_t task = 0; task < tasks; ++task) run_task(Crew(context_), context_.shared.data() + team_block_, task);
      return;
    }
    const int64_t each = ceil_div(tasks, context_.threads());  // A thread starts on so many in a row.
    context_.for_each(tasks, [&](int64_t task, Worker& worker) {
      const int64_t end = Range{0, l_.tiles()}.part(std::min(round_up(task + 1, each), tasks) - 1, tasks, unit).end;
      run_task(Crew(worker, end), worker.block.data(), task);
    });
  }

  // The shared scratch space holds `shared` floats, then x with its margins if it needs them, and a team's block.
  void reserve(int64_t shared, int64_t block) {
    margined_ = shared;
    team_block_ = margined_ + round_up(l_.margined_floats, kLineFloats);
    context_.shared.reserve_floats(team_block_ + (plan_.team ? block : 0));
    if (!plan_.team) context_.reserve(&Worker::block, block);
  }

  void add_margins(const Tensor& x) const {
    if (!l_.margined_floats) return;
    float* to = context_.shared.data() + margined_;
    context_.for_ranges(x.n, l_.margined_floats / x.n, [&](Range images) { l_.add_margins(x.data(), images, to); });
  }

  // One plane of V as an operand.
  Left operand(Planes v, int plane, const Tensor& x) const {
    if (l_.offsets.empty()) return {v.row(0, plane), v.row_stride};
    const float* data = l_.margined_floats ? context_.shared.data() + margined_ : x.data();
    return {data, 0, Left::kIndexed, reinterpret_cast<const int32_t*>(v.data), l_.offsets.data()};
  }

  // The rows of a tensor that stand for V or M as they lie.
  static Planes in_place(const Tensor& tensor, int64_t columns, Range block) {
    return {tensor.data() + block.begin * columns, columns, 0};
  }

  const ConvPlan plan_;
  const Lowering& l_;
  Context& context_;
  const int64_t out_, v_stride_, m_stride_, block_rows_;
  BatchNorm *norm_before_ = nullptr, *norm_after_ = nullptr, *norm_again_ = nullptr;
  Tensors this_block_, next_block_;  // For Crew::look_ahead.
  int64_t margined_ = 0, team_block_ = 0;
};

}  // namespace minidnn::cpu
