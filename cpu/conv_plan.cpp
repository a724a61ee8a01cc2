#include "cpu/conv_plan.h"

#include <cmath>

#include "cpu/quantize.h"

namespace minidnn::cpu {
namespace {

constexpr int64_t kMaxFilterFloats = 32 << 20;   // For U: past this, Winograd's memory is not worth its speed.
constexpr int64_t kMaxScratchFloats = 64 << 20;  // For all threads' blocks and partial sums together.

bool is_backward(Pass pass) { return pass == Pass::kFilterGradient || pass == Pass::kBothGradients; }

int64_t filter_floats(const Lowering& l) { return l.planes * l.depth * l.shape.out; }

// A lowering, and the arithmetic of its products.
struct Method {
  std::shared_ptr<const Lowering> lowering;
  bool int16;
};

// Whether int16 would be at least as exact as a direct product in bf16, whose error is about 2.3e-3.
bool is_exact_enough_in_int16(const Lowering& l) {
  const double depth = std::min<int64_t>(std::max<int64_t>(l.depth, l.shape.out), kScaledDepth);
  return l.error_gain * std::sqrt(2 * depth / 12) / 32767 <= 2.3e-3;
}

// An estimate for a batch of this size, in the time of one lane's multiply-add.
double cost(const Method& method, Pass pass, int64_t batch) {
  constexpr double kTransform = 18, kCopy = 4;   // For an element of V or M.
  constexpr double kCopyLine = 100;              // For starting on a line of a window.
  constexpr double kStream = 14, kPrepare = 20;  // For an element of U: reading it, and making it.
  constexpr double kQuantize = 6, kRescale = 2;  // For an element of an operand, and of the result.
  const Lowering& l = *method.lowering;
  const double rows = batch * l.tiles_per_image() * l.rows_per_tile, share = method.int16 ? 0.5 : 1;
  const bool copied = !l.input_is_v && l.offsets.empty();
  const double copying = copied ? kCopy * l.depth + kCopyLine * l.shape.window.h : 0;
  double per_row = l.planes > 1 ? kTransform * (l.depth + l.shape.out) : copying;
  if (method.int16) per_row += kQuantize * l.depth + kRescale * l.shape.out;
  const double per_weight = kStream * share + (pass == Pass::kInference ? 0 : kPrepare + method.int16 * 2 * kQuantize);
  return rows * l.planes * per_row + (rows * share + per_weight) * filter_floats(l);
}

// In the fast precision, rounding shows in a prediction. So that it is the same whatever else is in the batch, one
// method serves every size: the best for one sample and for the few that a thread takes at a time.
double rank(const Method& method, Pass pass, const Context& context) {
  if (pass == Pass::kInference && context.bf16) return cost(method, pass, 1) * cost(method, pass, 4);
  return cost(method, pass, method.lowering->shape.n);
}

Method choose_method(const ConvShape& shape, Pass pass, bool fast, const Context& context) {
  const int forced_side = option(context.options, "winograd", -1);
  std::vector<std::shared_ptr<const Lowering>> lowerings{unfold(shape)};
  if (auto in_place = unfold_in_place(shape)) lowerings.push_back(std::move(in_place));
  for (int side : {4, 6, 8}) {
    std::shared_ptr<const Lowering> candidate = winograd(shape, side);
    if (candidate && forced_side == side) lowerings = {candidate};
    if (candidate && forced_side < 0 && filter_floats(*candidate) <= kMaxFilterFloats) lowerings.push_back(candidate);
  }
  const bool forced_int16 = option(context.options, "int16", 0);
  std::vector<Method> methods;
  for (const auto& l : lowerings) {
    const bool int16 = fast && l->offsets.empty() && is_exact_enough_in_int16(*l);
    if (int16) methods.push_back({l, true});
    if (int16 && forced_int16 && shape.in % kLanes) break;  // Before the one in place.
    if (!int16 || !forced_int16) methods.push_back({l, false});
  }
  return *std::min_element(methods.begin(), methods.end(), [&](const Method& a, const Method& b) {
    return rank(a, pass, context) < rank(b, pass, context);
  });
}

// What a row of a block takes of the scratch space.
int64_t row_floats(const Lowering& l, Pass pass) {
  const int64_t v = l.offsets.empty() ? l.depth : 1, m = l.shape.out;
  return l.planes * (is_backward(pass) || l.planes == 1 ? v + m : std::max(v, m));
}

// The rows of a block for one thread: what fits in L2, but enough to repay streaming U, and dU, past it.
int64_t block_rows(const Method& method, Pass pass) {
  constexpr int64_t kCacheFloats = 48 << 10;
  const Lowering& l = *method.lowering;
  int64_t fewest = is_backward(pass) || l.planes == 1 || method.int16 ? 48 : 24;
  if (method.int16 && l.planes == 1) fewest = is_backward(pass) ? 240 : pass == Pass::kInference ? 144 : 96;
  return std::clamp<int64_t>(kCacheFloats / row_floats(l, pass) / 24 * 24, fewest, 240);
}

}  // namespace

ConvPlan plan_conv(const ConvShape& shape, Pass pass, bool fast, const Context& context) {
  const Method method = choose_method(shape, pass, fast, context);
  const auto& l = method.lowering;
  const int64_t threads = context.threads(), rows = l->tiles() * l->rows_per_tile;
  const int64_t block = option(context.options, "block", block_rows(method, pass));

  // A team passes V and M from core to core; alone, every thread reads all of U and keeps a dU of its own. The two
  // weigh the same at about this many rows a thread.
  const double even = double(l->depth) * shape.out / (l->depth + shape.out) * (is_backward(pass) ? 0.8 : 0.33);
  bool team = rows < threads * std::max<double>(even, kPanelRows);
  // Tiles add into their neighbours' part of dx, so threads working alone on that take whole images.
  if (pass == Pass::kBothGradients && !l->input_is_v) team |= !images_share_evenly(shape.n, threads);
  team |= threads * (block * row_floats(*l, pass) + is_backward(pass) * filter_floats(*l)) > kMaxScratchFloats;
  team = option(context.options, "team", team && threads > 1);

  const int64_t wanted = team ? std::max<int64_t>(block * threads, 2 * even) : block;
  const int64_t most = std::max<int64_t>(kMaxScratchFloats / row_floats(*l, pass), 1);
  return {l, team, ceil_div(std::min({wanted, rows, most}), l->rows_per_tile), method.int16};
}

}  // namespace minidnn::cpu
