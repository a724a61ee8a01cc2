#include "cpu/filter.h"

#include "cpu/int16_gemm.h"

namespace minidnn::cpu {
namespace {

// The columns that are quantized at a time. A whole stretch of them in every plane should fit in L2.
int64_t columns_at_once(const Lowering& l) { return l.planes == 1 ? kMaxPanelVectors * kLanes : kLineFloats; }

int64_t scratch_plane(const Lowering& l, int64_t rows) {
  return staggered(std::min<int64_t>(rows, kScaledDepth) * columns_at_once(l));
}

}  // namespace

Filter::Filter(const ConvPlan& plan, bool transposed, Context& context)
    : l_(*plan.lowering),
      context_(context),
      int16_(plan.int16),
      transposed_(transposed),
      rows_(transposed ? l_.shape.out : l_.depth),
      columns_(transposed ? l_.depth : l_.shape.out),
      plane_floats_(staggered(int16_ ? QuantizedForm{rows_, columns_}.floats() : rows_ * columns_)) {
  if (int16_) context.reserve(&Worker::block, l_.planes * scratch_plane(l_, rows_));
}

void Filter::lower(const Tensor& w, float* u) const {
  const int64_t row_parts = int16_ ? QuantizedForm{rows_, columns_}.stretches() : ceil_div(rows_, 64);
  const int64_t panels = panel_count(columns_);
  const Range all{0, row_parts * panels};
  const int64_t tasks = context_.tasks_for(all.size(), floats() / all.size());
  context_.for_each(tasks, [&](int64_t task, Worker& worker) {
    const Range pieces = all.part(task, tasks);
    for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
      // In the order of the weights in memory.
      const int64_t part = transposed_ ? piece % row_parts : piece / panels;
      const Range panel = panel_columns(columns_, transposed_ ? piece / row_parts : piece % panels);
      if (int16_) {
        quantize(w.data(), part, panel, u, worker);
      } else {
        pack(w.data(), Range{0, rows_}.part(part, row_parts, kLineFloats), panel, u, worker);
      }
    }
  });
}

void Filter::pack(const float* w, Range rows, Range panel, float* u, Worker& worker) const {
  float* to = u + panel.begin * rows_ + rows.begin * panel.size();
  l_.lower_filter(w, transposed_, rows, panel, {to, panel.size(), plane_floats_}, worker);
}

void Filter::quantize(const float* w, int64_t index, Range panel, float* u, Worker& worker) const {
  const QuantizedForm form{rows_, columns_};
  const Stretch stretch = form.stretch(index);
  for (int64_t first = panel.begin; first < panel.end; first += columns_at_once(l_)) {
    const Range columns = panel.within({first, first + columns_at_once(l_)});
    const Planes exact{worker.block.data(), columns.size(), scratch_plane(l_, rows_)};
    l_.lower_filter(w, transposed_, stretch.depth, columns, exact, worker);
    for (int plane = 0; plane < l_.planes; ++plane) {
      const Quantized to = form.piece(u + plane * plane_floats_, stretch, panel).from_column(first - panel.begin);
      quantize_columns(exact.row(0, plane), exact.row_stride, stretch.depth.size(), columns.size(), to);
    }
  }
}

std::shared_ptr<KeptFilter> KeptFilter::of(const Tensor& w, const ConvPlan& plan, const Filter& filter,
                                           Context& context) {
  auto& known = *context.kept_filters;
  for (auto entry = known.begin(); entry != known.end();)
    entry = entry->second.expired() ? known.erase(entry) : ++entry;

  // A living entry's program keeps its weights alive, so no other tensor can have taken their address.
  const Lowering& l = *plan.lowering;
  auto& entry = known[{w.data(), {w.h, w.w, w.c, w.n, l.shape.window.stride, l.planes, plan.int16}}];
  auto kept = entry.lock();
  if (!kept) {
    entry = kept = std::make_shared<KeptFilter>();
    kept->pages_.reserve_floats(filter.floats());
  }
  return kept;
}

const float* KeptFilter::current(const Tensor& w, const Filter& filter) {
  const std::lock_guard guard(mutex_);
  const uint64_t version = w.buffer->version;
  if (version_ != version) filter.lower(w, pages_.data());
  version_ = version;
  return pages_.data();
}

}  // namespace minidnn::cpu
