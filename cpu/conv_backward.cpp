// A convolution's backward pass: dU += V^T dM and dV = dM U^T in each plane, for each block of tiles.
#include "cpu/conv_blocks.h"
#include "cpu/dense.h"
#include "cpu/filter.h"

namespace minidnn::cpu {
namespace {

// Each crew takes a stretch of the tiles in order and sums its own dU and bias gradient, which are added up last.
class Backward : BlockedConv {
 public:
  Backward(const ConvBackward& op, ConvPlan plan, const ConvRole& role, Context& context)
      : BlockedConv(std::move(plan), context),
        op_(op),
        filter_(plan_, true, context),
        finisher_(op.epilogue, op.dx),
        v_plane_(staggered(block_rows_ * v_stride_)),
        m_plane_(staggered(block_rows_ * m_stride_)),
        du_plane_(staggered(l_.depth * out_)),
        sums_offset_(op.dx ? filter_.floats() : 0),
        sums_floats_(op.dw ? staggered(out_) + du_plane_ * l_.planes : 0) {
    next_block_ = {&op.x, &op.dy, &op.argmax};
    // A product fetches the tensors that it writes and finishes itself.
    if (!l_.input_is_v) this_block_ = {&op.dx, &op.epilogue.addend, &op.epilogue.at};

    // Tiles add into their neighbours' part of dx.
    if (take_norms(role, l_.output_is_m, l_.input_is_v) || (op.dx && !l_.input_is_v)) unit_ = l_.tiles_per_image();
    crews_ = plan_.team ? 1 : std::min<int64_t>(context.threads(), l_.tiles() / unit_);
    tell_norms(crews_);
    reserve(sums_offset_ + crews_ * sums_floats_, (v_plane_ + m_plane_) * l_.planes);
  }

  void run() const {
    if (op_.dx) filter_.lower(op_.w, context_.shared.data());
    add_margins(op_.x);
    for_each_block(crews_, unit_, [&](const Crew& crew, float* memory, Range block, int64_t index, bool first) {
      if (norm_before_) norm_before_->apply(gradient_pixels(block));
      if (norm_again_) norm_again_->apply({l_.input_reached(block.begin), l_.input_reached(block.end)});
      run_block(crew, memory, block, index, !first);
      if (norm_after_) norm_after_->add_to_sums({l_.input_left(block.begin), l_.input_left(block.end)}, index);
    });
    if (op_.dw) add_up_sums();
  }

 private:
  // What the products of one block work on.
  struct Block {
    int64_t rows;
    Planes v, dm, dv, du;
    bool accumulate;  // Into du.
    bool has_next;
  };

  // The pixels of dy that a block is the first to read.
  Range gradient_pixels(Range tiles) const { return {l_.output_reached(tiles.begin), l_.output_reached(tiles.end)}; }

  float* dbias_of(int64_t crew) const { return context_.shared.data() + sums_offset_ + crew * sums_floats_; }

  // With one plane U is the filter, so the first crew sums straight into dw.
  Planes du_of(int64_t crew) const {
    return {crew == 0 && l_.planes == 1 ? op_.dw.data() : dbias_of(crew) + staggered(out_), out_, du_plane_};
  }

  void run_block(const Crew& crew, float* memory, Range tiles, int64_t index, bool accumulate) const {
    const Planes own_v{memory, v_stride_, v_plane_}, own_m{memory + v_plane_ * l_.planes, m_stride_, m_plane_};
    const Block block{
        tiles.size() * l_.rows_per_tile,
        l_.input_is_v ? in_place(op_.x, l_.depth, tiles) : own_v,
        l_.output_is_m ? in_place(op_.dy, out_, tiles) : own_m,
        l_.input_is_v && op_.dx ? in_place(op_.dx, l_.depth, tiles) : own_v,  // In V's place, once that is used.
        du_of(index),
        accumulate,
        crew.has_next(tiles)};

    const bool lowers_input = op_.dw && !l_.input_is_v;
    if (lowers_input || !l_.output_is_m) {
      crew.for_each_run(l_, tiles, [&](const TileRun& run, int64_t row, Worker& worker) {
        if (lowers_input) l_.lower_input(op_.x.data(), run, block.v.from(row));
        if (!l_.output_is_m) l_.lower_gradient(op_, run, block.dm.from(row), worker);
      });
    }
    if (op_.dbias) bias_gradient(crew, tiles, dbias_of(index), accumulate);

    crew.look_ahead(l_, tiles, bool(op_.dw) + bool(op_.dx), this_block_, next_block_);
    if (l_.planes >= crew.tasks()) {
      crew.for_each(l_.planes, [&](int plane, Worker& worker) { both_products(block, plane, worker); });
    } else {
      if (op_.dw) {
        crew.for_each_share(l_.planes, l_.depth, out_, [&](int plane, const Share& share, Worker& worker) {
          gemm(filter_gradient(block, plane), share, worker);
        });
      }
      if (op_.dx) {
        crew.for_each_share(l_.planes, block.rows, l_.depth, [&](int plane, const Share& share, Worker& worker) {
          gemm(input_gradient(block, plane), share, worker);
        });
      }
    }
    if (op_.dx && !l_.input_is_v) raise_input_gradient(crew, tiles, block.dv);
  }

  Product filter_gradient(const Block& block, int plane) const {
    const Left v = operand(block.v, plane, op_.x).transposed();
    const Right dm{block.dm.row(0, plane), block.dm.row_stride};
    Result du{block.du.row(0, plane), out_, block.accumulate};
    du.continues = plane + 1 < l_.planes;
    return {l_.depth, out_, block.rows, v, dm, du, plan_.int16};
  }

  Product input_gradient(const Block& block, int plane) const {
    const Left dm{block.dm.row(0, plane), block.dm.row_stride};
    Result dv{block.dv.row(0, plane), block.dv.row_stride};
    if (l_.input_is_v) dv.finisher = &finisher_;
    dv.continues = l_.input_is_v && block.has_next;
    return {block.rows, l_.depth, out_, dm, filter_.plane(context_.shared.data(), plane), dv};
  }

  // While the plane is in cache.
  void both_products(const Block& block, int plane, Worker& worker) const {
    Lookahead& lookahead = worker.lookahead;
    lookahead.soon.clear();
    if (plane + 1 < l_.planes) {
      if (op_.dw) lookahead.expect_operand(block.du.row(0, plane + 1), du_plane_);
      lookahead.expect_operand(block.v.row(0, plane + 1), block.rows * block.v.row_stride);
      lookahead.expect_operand(block.dm.row(0, plane + 1), block.rows * block.dm.row_stride);
    }
    if (op_.dx) lookahead.expect_operand(filter_.plane(context_.shared.data(), plane).data, filter_.plane_floats());
    if (op_.dw) gemm(filter_gradient(block, plane), worker);
    if (op_.dx) gemm(input_gradient(block, plane), worker);
  }

  void bias_gradient(const Crew& crew, Range tiles, float* sums, bool accumulate) const {
    const Range pixels = gradient_pixels(tiles);
    const int64_t parts = std::min(crew.tasks(), ceil_div(out_, 16 * kLineFloats));
    crew.for_each(parts, [&](int64_t index, Worker&) {
      const Range columns = Range{0, out_}.part(index, parts, kLineFloats);
      if (!accumulate) clear(sums + columns.begin, columns.size());
      sum_rows(op_.dy.data() + pixels.begin * out_, out_, pixels.size(), columns, true, sums);
    });
  }

  // Neighbouring tiles add into the same pixels, so a crew shares this stage by image and by channel.
  void raise_input_gradient(const Crew& crew, Range block, Planes dv) const {
    const int64_t first_image = block.begin / unit_, images = ceil_div(block.end, unit_) - first_image;
    const int64_t image_parts = std::min(images, crew.tasks());
    const int64_t channel_parts = std::min(ceil_div(crew.tasks(), 2 * image_parts), ceil_div(op_.dx.c, kLineFloats));
    crew.for_each(image_parts * channel_parts, [&](int64_t index, Worker& worker) {
      const Range own = Range{first_image, first_image + images}.part(index / channel_parts, image_parts);
      const Range tiles = block.within({own.begin * unit_, own.end * unit_});
      const Range channels = Range{0, op_.dx.c}.part(index % channel_parts, channel_parts, kLineFloats);
      const Planes rows = dv.from((tiles.begin - block.begin) * l_.rows_per_tile);
      l_.for_each_run(tiles, [&](const TileRun& run, int64_t row) { add_run(rows.from(row), run, channels, worker); });
    });
  }

  // Lines of dx are cleared just before the first tile that reaches them and finished just after the last,
  // so that each comes into cache once.
  void add_run(Planes dv, const TileRun& run, Range channels, Worker& worker) const {
    const int64_t first = (run.image * l_.tiles_h + run.row) * l_.tiles_w, next = first + l_.tiles_w;
    float* dx = op_.dx.data();
    if (run.columns.begin == 0) {
      const Patch fresh(op_.dx, {l_.input_reached(first), l_.input_reached(next)}, channels);
      fresh.for_each_vector([=](int64_t i) { store(dx + i, Vec{}); });
    }
    l_.raise_input_gradient(dv, run, channels, dx, worker);
    if (run.columns.end == l_.tiles_w) finisher_(Patch(op_.dx, {l_.input_left(first), l_.input_left(next)}, channels));
  }

  void add_up_sums() const {
    constexpr int64_t kRun = kFilterGradientRun;
    const Planes du = du_of(0);
    const int64_t elements = l_.depth * out_;
    const Range all{0, ceil_div(elements, kRun)};
    const int64_t tasks = context_.tasks_for(all.size(), kRun * l_.planes * crews_);
    context_.for_each(tasks, [&](int64_t task, Worker& worker) {
      const Range runs = all.part(task, tasks);
      for (int64_t run = runs.begin; run < runs.end; ++run) {
        const Range part = Range{0, elements}.within({run * kRun, (run + 1) * kRun});
        for (int64_t crew = 1; crew < crews_; ++crew) {
          for (int plane = 0; plane < l_.planes; ++plane) {
            add(du_of(crew).row(0, plane) + part.begin, part.size(), du.row(0, plane) + part.begin);
          }
        }
        l_.raise_filter_gradient(du, part, op_.dw.data(), worker);
      }
    });
    if (op_.dbias) sum_rows(dbias_of(0), sums_floats_, crews_, {0, out_}, false, op_.dbias.data());
  }

  const ConvBackward& op_;
  const Filter filter_;
  const Finisher finisher_;
  const int64_t v_plane_, m_plane_, du_plane_, sums_offset_, sums_floats_;
  int64_t crews_, unit_ = 1;  // Crews take tiles in multiples of the unit.
};

}  // namespace

Kernel prepare(const ConvBackward& op, Context& context, const ConvRole& role) {
  const bool fast = context.bf16 && role.allows_int16(op.x, op.window);
  const ConvShape shape(op);
  if (shape.is_dense()) return prepare_dense(op, context, fast);
  const ConvPlan plan = plan_conv(shape, op.dx ? Pass::kBothGradients : Pass::kFilterGradient, fast, context);
  return {plan.name(), [conv = std::make_shared<Backward>(op, plan, role, context)] { conv->run(); }};
}

}  // namespace minidnn::cpu
