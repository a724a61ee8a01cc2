#include "cuda/fusion.h"

#include <utility>

namespace minidnn::cuda {
namespace {

constexpr int kMostPooledCells = 16;  // One thread takes a whole window, so larger ones would leave the card idle.

bool is_same(const Tensor& a, const Tensor& b) { return a && a.data() == b.data() && like(a, b); }

bool is_identity(const Activation& activation) { return activation.kind == Activation::kIdentity; }

// Whether the windows along one axis cover each of its pixels once.
bool covers_once(int input, int output, int window, int stride, int padding) {
  return padding == 0 && input == int64_t{output} * window && (output == 1 || stride == window);
}

// Whether a kernel that does `host` can do `guest` as well, handing it `input` in registers. A planner that reuses
// the host's memory for the guest's output rules that out.
template <class Host, class Guest>
bool can_join(const Host& host, const Tensor& output, Guest guest, Tensor Guest::* input) {
  const bool follows = is_same(std::exchange(guest.*input, {}), output);
  return follows && !conflict(accesses_of(host), accesses_of(guest));
}

// Where a convolution's pooled gradient is spread out, once for both halves: tensor cores gain nothing from zeros.
Out spread_of(Recorder& recorder, const ConvBackward& op) {
  const Tensor& dy = op.dy;
  return op.dw ? recorder.private_scratch(dy.dtype, dy.n, 2 * dy.h, 2 * dy.w, dy.c)
               : recorder.scratch(dy.dtype, dy.n, 2 * dy.h, 2 * dy.w, dy.c);
}

// `spread` is empty unless an earlier kernel has filled it. Returns the partials that `after` asks for.
Tensor record_halves(Recorder& recorder, const ConvBackward& op, Out spread, const AfterGradient& after) {
  if (op.argmax && !spread) {
    spread = spread_of(recorder, op);
    recorder.add(PoolBackward{op.dy, Window{2, 2, 2}, op.argmax, {}, spread});
  }
  const Tensor& dy = op.argmax ? spread : op.dy;
  Tensor partials;
  if (op.dx) partials = recorder.add(ConvDataGradient{op.w, dy, op.window, op.epilogue, op.dx, after});
  if (op.dw) recorder.add(ConvWeightGradient{op.x, dy, op.window, op.dw, op.dbias, bool(op.dx)});
  return partials;
}

Tensor record_halves(Recorder& recorder, const DepthwiseBackward& op, const AfterGradient& after) {
  Tensor partials;
  if (op.dx) partials = recorder.add(DepthwiseDataGradient{{op.w, op.dy, op.window, op.epilogue, op.dx, after}});
  if (op.dw) recorder.add(DepthwiseWeightGradient{{op.x, op.dy, op.window, op.dw, op.dbias, bool(op.dx)}});
  return partials;
}

// Walks through a program. Each `start` records one op, with those that it takes from the front of the rest.
class Fuser {
 public:
  Fuser(Recorder& recorder, const std::vector<Op>& ops) : recorder_(recorder), ops_(ops) {}

  std::vector<size_t> run() {
    std::vector<size_t> ends;
    while (next_ < ops_.size()) {
      std::visit([&](const auto& op) { start(op); }, ops_[next_++]);
      while (ends.size() < next_) {
        watch_thin(ops_[ends.size()]);
        ends.push_back(recorder_.launches.size());
      }
    }
    return ends;
  }

 private:
  // The next op, if it is of this kind.
  template <class Kind>
  const Kind* peek() const {
    return recorder_.tuning.fuse && next_ < ops_.size() ? std::get_if<Kind>(&ops_[next_]) : nullptr;
  }

  bool is_normalised_next(const Tensor& y) const {
    const auto* norm = peek<BatchNormForward>();
    return norm && is_same(norm->x, y);
  }

  void watch_thin(const Op& op) {
    if (conflict({{thin_, false}}, accesses_of(op))) thin_ = {};
    const Gather* gather = std::get_if<Gather>(&op);
    if (gather && gather->channels <= 4 && gather->y.c == 8) thin_ = gather->y;
  }

  template <class Other>
  void start(const Other& op) {
    recorder_.add(op);
  }

  void start(const ConvForward& op) {
    FusedConvForward fused{op, is_same(op.x, thin_)};
    fused.fold = is_normalised_next(op.y);
    if (const auto* next = peek<PointwiseForward>()) {
      const Epilogue& epilogue = next->epilogue;
      const bool only_drops = !next->scale && !epilogue.addend && !epilogue.pre && is_identity(epilogue.activation);
      if (only_drops && can_join(op, op.y, *next, &PointwiseForward::x)) {
        fused.dropout = *next;
        ++next_;
      }
    }
    partials_ = recorder_.add(fused);
  }

  void start(const BatchNormForward& op) {
    FusedNormForward fused{op, std::exchange(partials_, {}), {}, {}};
    if (const auto* next = peek<PointwiseForward>()) {
      PointwiseForward sum = *next;
      Epilogue& epilogue = sum.epilogue;
      if (is_same(epilogue.addend, op.y)) std::swap(epilogue.addend, sum.x);
      const bool only_adds = !sum.scale && sum.drop == 0 && !epilogue.pre && is_identity(epilogue.activation);
      if (only_adds && epilogue.addend && !op.epilogue.addend && can_join(op, op.y, sum, &PointwiseForward::x)) {
        fused.addend = epilogue.addend;
        fused.sum = sum.y;
        ++next_;
      }
    }
    if (const auto* pool = peek<PoolForward>()) {
      const Window& window = pool->window;
      const bool fits = window.h * window.w <= kMostPooledCells &&
                        covers_once(pool->x.h, pool->y.h, window.h, window.stride, window.top) &&
                        covers_once(pool->x.w, pool->y.w, window.w, window.stride, window.left);
      if (fits && can_join(fused, fused.sum ? fused.sum : op.y, *pool, &PoolForward::x)) {
        fused.pool = *pool;
        ++next_;
      }
    }
    recorder_.add(fused);
  }

  void start(const BatchNormBackward& op) {
    FusedNormBackward fused{op, std::exchange(partials_, {}), {}, {}};
    const auto* conv = peek<ConvBackward>();
    if (conv && conv->argmax && is_same(conv->dy, op.dx) && !conflict(accesses_of(op), {{conv->argmax, false}})) {
      fused.argmax = conv->argmax;
      fused.spread = spread_ = spread_of(recorder_, *conv);
    }
    recorder_.add(fused);
  }

  void start(const ConvBackward& op) {
    const AfterGradient after = op.dx ? take_after(op) : AfterGradient{};
    partials_ = record_halves(recorder_, op, std::exchange(spread_, {}), after);
  }

  void start(const DepthwiseForward& op) {
    partials_ = recorder_.add(FusedDepthwiseForward{op, is_normalised_next(op.y)});
  }

  void start(const DepthwiseBackward& op) {
    partials_ = record_halves(recorder_, op, op.dx ? take_after(op) : AfterGradient{});
  }

  void start(const PoolBackward& op) { partials_ = recorder_.add(FusedPoolBackward{op, take_after(op)}); }

  template <class Backward>
  AfterGradient take_after(const Backward& op) {
    AfterGradient after;
    const auto* next = peek<PointwiseBackward>();
    const bool is_bare = !op.epilogue.addend && !op.epilogue.at;
    if (next && is_bare && !next->scale && can_join(op, op.dx, *next, &PointwiseBackward::dy)) {
      after.pointwise = *next;
      ++next_;
    }
    const auto* norm = peek<BatchNormBackward>();
    if (norm && is_same(norm->dy, after.pointwise.dx ? after.pointwise.dx : op.dx)) {
      const std::vector<Access> reads{{norm->x, false}, {norm->mean, false}};
      if (!conflict(accesses_of(op), reads) && !conflict(accesses_of(after), reads)) {
        after.norm_x = norm->x;
        after.norm_mean = norm->mean;
      }
    }
    return after;
  }

  Recorder& recorder_;
  const std::vector<Op>& ops_;
  size_t next_ = 0;
  // What one op leaves for the very next.
  Tensor partials_;
  Out spread_;
  Tensor thin_;  // A batch of images with at most 4 channels, for as long as nothing overwrites it.
};

}  // namespace

std::vector<size_t> record_program(Recorder& recorder, const std::vector<Op>& ops) {
  return Fuser(recorder, ops).run();
}

// Alone, as other ops add them.
void record(Recorder& recorder, const ConvForward& op) { recorder.add(FusedConvForward{op}); }
void record(Recorder& recorder, const ConvBackward& op) { record_halves(recorder, op, {}, {}); }
void record(Recorder& recorder, const DepthwiseForward& op) { recorder.add(FusedDepthwiseForward{op}); }
void record(Recorder& recorder, const DepthwiseBackward& op) { record_halves(recorder, op, {}); }
void record(Recorder& recorder, const PoolBackward& op) { recorder.add(FusedPoolBackward{op, {}}); }
void record(Recorder& recorder, const BatchNormForward& op) { recorder.add(FusedNormForward{op, {}, {}, {}}); }
void record(Recorder& recorder, const BatchNormBackward& op) { recorder.add(FusedNormBackward{op, {}, {}, {}}); }

}  // namespace minidnn::cuda
