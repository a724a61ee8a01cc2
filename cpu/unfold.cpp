// The direct lowering: a row of V is the window of one output pixel, and U is the filter. Only one cache block
// of V ever exists. With pooling, a tile is one 2x2 pooling window, so that its four rows of M lie together.
#include "cpu/epilogue.h"
#include "cpu/lowering.h"
#include "cpu/pool.h"

namespace minidnn::cpu {
namespace {

class Unfold : public Lowering {
 public:
  explicit Unfold(const ConvShape& s) : Lowering(s, s.pool ? 2 : 1) {
    const Window& w = s.window;
    name = "direct";
    rows_per_tile = tile * tile;
    depth = int64_t{w.h} * w.w * s.in;
    output_is_m = !s.pool;
    input_is_v =
        !s.pool && depth == s.in && w.stride == 1 && w.top == 0 && w.left == 0 && s.out_h == s.h && s.out_w == s.w;
  }

  void lower_filter(const float* w, bool transposed, Range rows, Range columns, Planes u, Worker&) const override {
    pack_panel({w, shape.out, transposed ? Right::kTransposed : Right::kPlain}, rows, columns, u.data, u.row_stride);
  }

  void lower_input(const float* x, const TileRun& run, Planes v) const override {
    const int height = shape.window.h;
    const int64_t in = shape.in, line = shape.window.w * in, pitch = shape.w * in;
    for_each_window(run, v, [=](float* to, int64_t corner, Range rows, Range columns) __attribute__((always_inline)) {
      const bool whole = rows.size() == height && columns.size() * in == line;
      if (!whole) std::fill_n(to, height * line, 0.0f);
      const int64_t skipped = columns.begin * in;
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        const float* from = x + (corner + i * pitch + skipped);
        if (whole || in % kLanes == 0) {  // What overhangs is written over next, or lies in the row's slack.
          copy(from, columns.size() * in, to + i * line + skipped);
        } else {
          std::copy_n(from, columns.size() * in, to + i * line + skipped);
        }
      }
    });
  }

  // Called only with pooling: without it, M is y.
  void raise_output(Planes m, const TileRun& run, const ConvForward& op, Worker&) const override {
    const Range pixels = pixels_of(run);
    uint16_t* argmax = op.argmax.data<uint16_t>();
    for (int64_t i = pixels.begin; i < pixels.end; ++i) {
      pool_2x2(m.row(4 * (i - pixels.begin)), m.row_stride, 2 * m.row_stride, shape.out, op.y.data() + i * shape.out,
               argmax ? argmax + i * shape.out : nullptr);
    }
    finish(op.epilogue, op.y, Patch(op.y, pixels));
  }

  // Called only with pooling: without it, dM is dy.
  void lower_gradient(const ConvBackward& op, const TileRun& run, Planes dm, Worker&) const override {
    const Range pixels = pixels_of(run);
    for (int64_t i = pixels.begin; i < pixels.end; ++i) {
      unpool_2x2(op.dy.data() + i * shape.out, op.argmax.data<uint16_t>() + i * shape.out, shape.out,
                 dm.row(4 * (i - pixels.begin)), dm.row_stride, 2 * dm.row_stride);
    }
  }

  void raise_input_gradient(Planes dv, const TileRun& run, Range channels, float* dx, Worker&) const override {
    const int64_t in = shape.in, line = shape.window.w * in, pitch = shape.w * in;
    const bool all_channels = channels.size() == in;
    for_each_window(run, dv, [=](const float* from, int64_t corner, Range rows, Range columns) {
      const int64_t step = all_channels ? columns.size() : 1;
      for (int64_t i = rows.begin; i < rows.end; ++i) {
        for (int64_t j = columns.begin; j < columns.end; j += step) {
          const int64_t at = j * in + channels.begin;
          add(from + i * line + at, step * channels.size(), dx + (corner + i * pitch + at));
        }
      }
    });
  }

 private:
  Range pixels_of(const TileRun& run) const {
    const int64_t line = (run.image * tiles_h + run.row) * tiles_w;
    return {line + run.columns.begin, line + run.columns.end};
  }

  // Calls visit(row of V, offset in x of the window's corner, the window's rows and columns that lie inside x).
  template <class Visit>
  MINIDNN_INLINE void for_each_window(const TileRun& run, Planes v, const Visit& visit) const {
    const ConvShape s = shape;
    const int side = tile;
    for (int down = 0; down < side; ++down) {
      const int64_t top = (int64_t{run.row} * side + down) * s.window.stride - s.window.top;
      const Range rows = Range{0, s.window.h}.within({-top, s.h - top});
      const int64_t line = (run.image * s.h + top) * s.w, pixels = run.columns.size() * side;
      int64_t left = run.columns.begin * side * s.window.stride - s.window.left;
      for (int64_t pixel = 0; pixel < pixels; ++pixel, left += s.window.stride) {
        const int64_t row = side == 1 ? pixel : pixel / 2 * 4 + down * 2 + pixel % 2;
        const Range all{0, s.window.w};
        if (left >= 0 && left + all.end <= s.w) {
          visit(v.row(row), (line + left) * s.in, rows, all);
        } else {
          visit(v.row(row), (line + left) * s.in, rows, all.within({-left, s.w - left}));
        }
      }
    }
  }
};

// For a first layer, whose few channels do not fill a vector. Copying such short lines can take longer than
// multiplying them, so the products read the windows where they lie.
class UnfoldInPlace : public Unfold {
 public:
  explicit UnfoldInPlace(const ConvShape& s) : Unfold(s), height_(height(s)), pitch_(width(s) * s.in) {
    const int64_t line = int64_t{s.window.w} * s.in;
    if (height_ > s.h || pitch_ > int64_t{s.w} * s.in) margined_floats = s.n * height_ * pitch_;
    name = "direct, in place";
    input_is_v = false;
    for (int64_t k = 0; k < depth; ++k) offsets.push_back(k / line * pitch_ + k % line);
  }

  // Unless the padding dwarfs the input.
  static bool suits(const ConvShape& s) {
    const double pixels = double(s.n) * height(s) * width(s);
    return s.in % kLanes && pixels <= 8.0 * s.n * s.h * s.w && pixels * s.in <= INT32_MAX;
  }

  void add_margins(const float* x, Range images, float* to) const override {
    const int64_t line = int64_t{shape.w} * shape.in, left = int64_t{shape.window.left} * shape.in;
    for (int64_t image = images.begin; image < images.end; ++image) {
      float* own = to + image * height_ * pitch_;
      std::fill_n(own, height_ * pitch_, 0.0f);
      for (int64_t i = 0; i < shape.h; ++i) {
        std::copy_n(x + (image * shape.h + i) * line, line, own + (i + shape.window.top) * pitch_ + left);
      }
    }
  }

  void lower_input(const float*, const TileRun& run, Planes v) const override {
    const int64_t across = int64_t{shape.window.stride} * shape.in, down = shape.window.stride * pitch_;
    int32_t* corners = reinterpret_cast<int32_t*>(v.data);
    int64_t corner = run.image * height_ * pitch_ + tile * (run.row * down + run.columns.begin * across);
    for (int64_t j = 0; j < run.columns.size(); ++j, corner += tile * across) {
      *corners++ = corner;
      if (!shape.pool) continue;
      *corners++ = corner + across;
      *corners++ = corner + down;
      *corners++ = corner + down + across;
    }
  }

 private:
  // Of the input and as much padding as the windows reach.
  static int64_t height(const ConvShape& s) {
    return std::max(int64_t{s.window.top} + s.h, int64_t{s.out_h - 1} * s.window.stride + s.window.h);
  }
  static int64_t width(const ConvShape& s) {
    return std::max(int64_t{s.window.left} + s.w, int64_t{s.out_w - 1} * s.window.stride + s.window.w);
  }

  const int64_t height_, pitch_;
};

}  // namespace

std::unique_ptr<Lowering> unfold(const ConvShape& shape) { return std::make_unique<Unfold>(shape); }

std::unique_ptr<Lowering> unfold_in_place(const ConvShape& shape) {
  return UnfoldInPlace::suits(shape) ? std::make_unique<UnfoldInPlace>(shape) : nullptr;
}

}  // namespace minidnn::cpu
