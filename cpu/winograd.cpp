// Winograd's lowering, for square filters. A tile of m x m outputs takes one product in each of (m + r - 1)^2
// planes, where the direct form takes m^2 r^2: a fifth as many for r = 3 taps and m = 6.
//
// At a stride s, the pixels s apart form one of s^2 phases, and each phase meets its own 1 / s^2 of the filter at
// stride 1. The phases stand side by side in V, like further channels.
#include "cpu/epilogue.h"
#include "cpu/lowering.h"
#include "cpu/pool.h"
#include "cpu/toom_cook.h"

namespace minidnn::cpu {
namespace {

constexpr int kMaxCells = 64;
constexpr int kFilterRun = 16;  // Rows of U transformed at a time.

using ToPlanes = void (*)(const float* const* cells, int64_t count, float* planes, ptrdiff_t plane_stride);
using FromPlanes = void (*)(const float* planes, ptrdiff_t plane_stride, int64_t count, const float* bias,
                            float* const* cells);

struct Transforms {
  int side, taps;
  ToPlanes input, filter, gradient;
  FromPlanes input_back, filter_back, output;
};

template <int kSide, int kTaps>
constexpr Transforms transforms() {
  using namespace toom_cook;
  using Input = Spread<kSide>;
  using Filter = Evaluate<kSide, kTaps, true>;
  using Output = Evaluate<kSide, kSide - kTaps + 1>;
  return {kSide,
          kTaps,
          to_planes<Input>,
          to_planes<Filter>,
          to_planes<Output>,
          from_planes<Input, true>,
          from_planes<Filter, false>,
          from_planes<Output, false>};
}

constexpr Transforms kTransforms[] = {transforms<4, 2>(), transforms<4, 3>(), transforms<6, 2>(), transforms<6, 3>(),
                                      transforms<6, 4>(), transforms<6, 5>(), transforms<8, 3>(), transforms<8, 4>(),
                                      transforms<8, 5>(), transforms<8, 6>(), transforms<8, 7>()};

// Where the cells of a square, `step` pixels apart, lie in the images of an NHWC tensor.
class Squares {
 public:
  Squares(int h, int w, int c, int side, int step) : h_(h), w_(w), c_(c), side_(side), step_(step) {
    for (int cell = 0; cell < side * side; ++cell) offsets_[cell] = (cell / side * w_ + cell % side) * step * c_;
  }

  // Those outside the image's edges all get the address `outside`.
  template <class T>
  void locate(T* batch, int64_t image, int64_t top, int64_t left, T* outside, T** __restrict cells) const {
    T* corner = batch + ((image * h_ + top) * w_ + left) * c_;
    for (int cell = 0; cell < kMaxCells; ++cell) cells[cell] = corner + offsets_[cell];
    const int64_t span = (side_ - 1) * step_;
    if (top >= 0 && left >= 0 && top + span < h_ && left + span < w_) return;
    for (int i = 0; i < side_; ++i) {
      if (uint64_t(top + i * step_) >= uint64_t(h_)) std::fill_n(cells + i * side_, side_, outside);
      for (int j = 0; j < side_ && uint64_t(left + i * step_) >= uint64_t(w_); ++j) cells[j * side_ + i] = outside;
    }
  }

 private:
  int64_t h_, w_, c_, side_, step_, offsets_[kMaxCells] = {};
};

class Winograd : public Lowering {
 public:
  Winograd(const ConvShape& s, const Transforms& t)
      : Lowering(s, t.side - t.taps + 1),
        t_(t),
        inputs_(s.h, s.w, s.in, t.side, s.window.stride),
        outputs_(s.out_h, s.out_w, s.out, tile, 1),
        zeros_(std::max(s.in, s.out)) {
    const std::string outputs = std::to_string(tile), taps = std::to_string(t.taps);
    name = "winograd F(" + outputs + "," + taps + ")" + (s.window.stride > 1 ? " by phase" : "");
    planes = t.side * t.side;
    depth = int64_t{s.window.stride} * s.window.stride * s.in;
    error_gain = t.side == 4 ? 1.7 : t.side == 6 ? 5 : 20;  // For white inputs; the taps change it little.
    scratch_floats = int64_t{kMaxCells} * std::max({s.in, s.out, kFilterRun * 4 * kLanes});
  }

  void lower_filter(const float* w, bool transposed, Range rows, Range columns, Planes u,
                    Worker& worker) const override {
    float* cells[kMaxCells];
    for (int64_t begin = rows.begin; begin < rows.end; begin += kFilterRun) {
      const Range run = rows.within({begin, begin + kFilterRun});
      const int64_t count = run.size() * columns.size();
      for (int tap = 0; tap < t_.taps * t_.taps; ++tap) {
        cells[tap] = worker.tile.data() + tap * (count + kLineFloats);
        if (shape.window.stride > 1) clear(cells[tap], count);
      }
      for_each_phase(transposed ? columns : run, shape.in, [&](int phase, Range channels, int64_t skipped) {
        for (int tap = 0; tap < t_.taps * t_.taps; ++tap) {
          const float* from = tap_of(w, phase, tap);
          if (from && transposed)
            pack_panel({from, shape.out, Right::kTransposed}, run, channels, cells[tap] + skipped, columns.size());
          if (from && !transposed)
            pack_panel({from, shape.out}, channels, columns, cells[tap] + skipped * columns.size(), columns.size());
        }
      });
      t_.filter(cells, count, u.row(begin - rows.begin), u.plane_stride);
    }
  }

  void lower_input(const float* x, const TileRun& run, Planes v) const override {
    for_each_patch(x, zeros_.data(), run, v,
                   [&](const float* const* cells, float* row) { t_.input(cells, shape.in, row, v.plane_stride); });
  }

  void raise_output(Planes m, const TileRun& run, const ConvForward& op, Worker& worker) const override {
    float *cells[kMaxCells], *scratch = worker.tile.data();
    uint16_t* argmax = op.argmax.data<uint16_t>();
    const Finisher finisher(op.epilogue, op.y);
    if (shape.pool) lay_out_tile(scratch, cells);
    for (int64_t j = run.columns.begin; j < run.columns.end; ++j, m = m.from(1)) {
      if (!shape.pool) outputs_.locate(op.y.data(), run.image, run.row * tile, j * tile, scratch, cells);
      t_.output(m.data, m.plane_stride, shape.out, op.bias.data(), cells);
      const Patch lines = lines_of(op.y, run, j);
      for_each_pooled(lines, [&](int64_t corner, int64_t at) {
        pool_2x2(cells[corner], shape.out, tile * shape.out, shape.out, op.y.data() + at,
                 argmax ? argmax + at : nullptr);
      });
      finisher(lines);
    }
  }

  void lower_gradient(const ConvBackward& op, const TileRun& run, Planes dm, Worker& worker) const override {
    const float* cells[kMaxCells];
    float* scratch = worker.tile.data();
    for (int64_t j = run.columns.begin; j < run.columns.end; ++j, dm = dm.from(1)) {
      if (shape.pool) {
        std::fill_n(cells, tile * tile, zeros_.data());
        for_each_pooled(lines_of(op.dy, run, j), [&](int64_t corner, int64_t at) {
          for (int64_t cell : {corner, corner + 1, corner + tile, corner + tile + 1})
            cells[cell] = scratch + cell * shape.out;
          unpool_2x2(op.dy.data() + at, op.argmax.data<uint16_t>() + at, shape.out, scratch + corner * shape.out,
                     shape.out, tile * shape.out);
        });
      } else {
        outputs_.locate<const float>(op.dy.data(), run.image, run.row * tile, j * tile, zeros_.data(), cells);
      }
      t_.gradient(cells, shape.out, dm.data, dm.plane_stride);
    }
  }

  void raise_input_gradient(Planes dv, const TileRun& run, Range channels, float* dx, Worker& worker) const override {
    for_each_patch(dx + channels.begin, worker.tile.data(), run, dv, [&](float* const* cells, const float* row) {
      t_.input_back(row + channels.begin, dv.plane_stride, channels.size(), nullptr, cells);
    });
  }

  void raise_filter_gradient(Planes du, Range elements, float* dw, Worker& worker) const override {
    for_each_phase(elements, int64_t{shape.in} * shape.out, [&](int phase, Range own, int64_t skipped) {
      float* cells[kMaxCells];
      for (int tap = 0; tap < t_.taps * t_.taps; ++tap) {
        float* to = tap_of(dw, phase, tap);
        cells[tap] = to ? to + own.begin : worker.tile.data();
      }
      t_.filter_back(du.data + elements.begin + skipped, du.plane_stride, own.size(), nullptr, cells);
    });
  }

 private:
  // Cuts a range where its phases, `each` long, meet: visit(phase, the part counted from the phase's start, how much of
  // the range came before).
  template <class Visit>
  static void for_each_phase(Range range, int64_t each, const Visit& visit) {
    for (int64_t phase = range.begin / each, start = phase * each; start < range.end; ++phase, start += each) {
      const Range part = range.within({start, start + each});
      visit(phase, Range{part.begin - start, part.end - start}, part.begin - range.begin);
    }
  }

  // The [in, out] weights of one of a phase's taps, or null where the filter ends short of it.
  template <class T>
  T* tap_of(T* filter, int phase, int tap) const {
    const Window& w = shape.window;
    const int64_t i = tap / t_.taps * w.stride + phase / w.stride, j = tap % t_.taps * w.stride + phase % w.stride;
    return i < w.h && j < w.w ? filter + (i * w.w + j) * shape.in * shape.out : nullptr;
  }

  // Calls visit(cells, their part of the tile's row of V) for each phase of the input of each tile.
  template <class T, class Visit>
  void for_each_patch(T* batch, T* outside, const TileRun& run, Planes v, const Visit& visit) const {
    const Window& w = shape.window;
    const int64_t span = tile * w.stride;
    T* cells[kMaxCells];
    for (int64_t j = run.columns.begin; j < run.columns.end; ++j) {
      float* row = v.row(j - run.columns.begin);
      for (int down = 0; down < w.stride; ++down) {
        for (int across = 0; across < w.stride; ++across, row += shape.in) {
          inputs_.locate(batch, run.image, run.row * span - w.top + down, j * span - w.left + across, outside, cells);
          visit(cells, row);
        }
      }
    }
  }

  void lay_out_tile(float* scratch, float** cells) const {
    for (int cell = 0; cell < tile * tile; ++cell) cells[cell] = scratch + int64_t{cell} * shape.out;
  }

  // What the tile in this column covers of y, after any pooling: a run for each line.
  Patch lines_of(const Tensor& y, const TileRun& run, int64_t column) const {
    const int64_t side = tile >> shape.pool, top = run.row * side, left = column * side;
    Patch lines(((run.image * y.h + top) * y.w + left) * y.c, 1, std::min(side, y.w - left) * y.c, int64_t{y.w} * y.c);
    lines.runs = std::min(side, y.h - top);
    return lines;
  }

  // If there is a pool, calls visit(the first cell of its window, its offset in y) for each pixel of the lines.
  template <class Visit>
  void for_each_pooled(const Patch& lines, const Visit& visit) const {
    for (int64_t line = 0; shape.pool && line < lines.runs; ++line) {
      for (int64_t at = 0, corner = 2 * line * tile; at < lines.length; at += shape.out, corner += 2) {
        visit(corner, lines.offset + line * lines.stride + at);
      }
    }
  }

  const Transforms& t_;
  const Squares inputs_, outputs_;
  std::vector<float> zeros_;
};

// Null where there are none for this filter.
const Transforms* find_transforms(const Window& window, int in, int side) {
  if (window.h != window.w || window.stride < 1 || in % kLanes != 0) return nullptr;
  for (const Transforms& t : kTransforms) {
    if (t.side == side && t.taps == ceil_div(window.h, window.stride)) return &t;
  }
  return nullptr;
}

}  // namespace

std::unique_ptr<Lowering> winograd(const ConvShape& shape, int side) {
  const Transforms* t = find_transforms(shape.window, shape.in, side);
  if (!t || (shape.pool && t->taps % 2 == 0)) return nullptr;
  return std::make_unique<Winograd>(shape, *t);
}

bool pool_rules_out_winograd(const Window& window, int in) {
  const Transforms* t = find_transforms(window, in, 8);  // These start at three taps.
  return t && t->taps % 2 == 0;
}

}  // namespace minidnn::cpu
