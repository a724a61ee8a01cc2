// How a convolution becomes matrix products.
//
// The output is cut into square tiles, numbered in row-major order through the batch. A lowering turns each
// tile's patch of the input into rows of V, and the filter into U, such that the tile's outputs follow from the
// same rows of M = V U. There may be several planes, each with its own V, U and M. The backward pass is the
// adjoint, and so does no more work: dV = dM U^T and dU = V^T dM.
#pragma once

#include <memory>

#include "cpu/gemm.h"

namespace minidnn::cpu {

struct ConvShape {
  int n, h, w, in;
  int out_h, out_w, out;  // Before any pooling.
  Window window;
  bool pool;

  ConvShape(const Tensor& x, const Tensor& y, const Window& window, bool pool)
      : n(x.n), h(x.h), w(x.w), in(x.c), out_h(y.h << pool), out_w(y.w << pool), out(y.c), window(window), pool(pool) {}
  explicit ConvShape(const ConvForward& op) : ConvShape(op.x, op.y, op.window, op.pool) {}
  explicit ConvShape(const ConvBackward& op) : ConvShape(op.x, op.dy, op.window, bool(op.argmax)) {}

  bool is_dense() const {
    return window.h == h && window.w == w && window.top == 0 && window.left == 0 && out_h == 1 && out_w == 1;
  }

  // A dense layer as a 1x1 convolution of one pixel a sample.
  ConvShape flattened() const {
    ConvShape flat = *this;
    flat.in *= std::exchange(flat.h, 1) * std::exchange(flat.w, 1);
    flat.window = {};
    return flat;
  }
};

// A matrix for each plane.
struct Planes {
  float* data;
  ptrdiff_t row_stride, plane_stride;

  float* row(int64_t index, int plane = 0) const { return data + index * row_stride + plane * plane_stride; }
  Planes from(int64_t index) const { return {row(index), row_stride, plane_stride}; }
};

// Tiles that lie side by side.
struct TileRun {
  int64_t image;
  int row;
  Range columns;
};

constexpr int kFilterGradientRun = 256;

class Lowering {
 public:
  virtual ~Lowering() = default;

  ConvShape shape;
  std::string name;
  int tile;  // The side of a tile, in output pixels.
  int tiles_h, tiles_w;
  int planes = 1;
  int rows_per_tile = 1;
  int64_t depth = 0;         // The columns of V.
  float error_gain = 1;      // How many times larger the rounding of V and U comes out than in a direct product.
  bool input_is_v = false;   // V is x as it lies...
  bool output_is_m = false;  // ...and M is y, so that neither is copied.
  // If there are any, V is never written out: its element (i, k) is x[corner i + offsets[k]], and lower_input gives
  // each row's corner, as an int32_t. That x is the one with the margins, if the lowering has any.
  std::vector<int32_t> offsets;
  int64_t margined_floats = 0;
  int64_t scratch_floats = 0;  // Needed in Worker::tile.

  int64_t tiles_per_image() const { return int64_t{tiles_h} * tiles_w; }
  int64_t tiles() const { return shape.n * tiles_per_image(); }

  // For the tiles before this one: the first pixel of x, or of y, that none of them touches...
  int64_t input_reached(int64_t end) const {
    const int64_t overlap = round_up(shape.window.h, shape.window.stride) - shape.window.stride;
    return input_is_v ? end : input_line(ceil_div(end, tiles_w), overlap);
  }
  int64_t output_reached(int64_t end) const { return output_is_m ? end : output_line(ceil_div(end, tiles_w)); }
  // ...and the first that a later tile does.
  int64_t input_left(int64_t end) const { return input_is_v ? end : input_line(end / tiles_w, 0); }
  int64_t output_left(int64_t end) const { return output_is_m ? end : output_line(end / tiles_w); }

  // Fills one panel of each plane's packed U, or U^T, for some of its rows.
  virtual void lower_filter(const float* w, bool transposed, Range rows, Range columns, Planes u, Worker&) const = 0;
  // Copies some images of x to their places in a tensor of margined_floats, with the padding written out.
  virtual void add_margins(const float*, Range, float*) const {}
  virtual void lower_input(const float* x, const TileRun& run, Planes v) const = 0;
  // Adds the bias if there are several planes, pools if the op does, and applies the epilogue.
  virtual void raise_output(Planes m, const TileRun& run, const ConvForward& op, Worker&) const = 0;

  virtual void lower_gradient(const ConvBackward& op, const TileRun& run, Planes dm, Worker&) const = 0;
  // Adds the run's part of dx to it, for some of the channels.
  virtual void raise_input_gradient(Planes dv, const TileRun& run, Range channels, float* dx, Worker&) const = 0;
  // For up to kFilterGradientRun of the elements of a plane of dU. With one plane, dU is dw already.
  virtual void raise_filter_gradient(Planes, Range /*elements*/, float* /*dw*/, Worker&) const {}

  // Calls visit(run, its first row counted from the first tile's) for the runs that make up a range of tiles.
  template <class Visit>
  void for_each_run(Range tiles, const Visit& visit) const {
    for (int64_t line = tiles.begin / tiles_w, at = tiles.begin; at < tiles.end; at = ++line * tiles_w) {
      const Range columns{at - line * tiles_w, std::min<int64_t>(tiles.end - line * tiles_w, tiles_w)};
      visit(TileRun{line / tiles_h, int(line % tiles_h), columns}, (at - tiles.begin) * rows_per_tile);
    }
  }

 protected:
  Lowering(const ConvShape& shape, int tile)
      : shape(shape), tile(tile), tiles_h(ceil_div(shape.out_h, tile)), tiles_w(ceil_div(shape.out_w, tile)) {}

 private:
  // Both count rows of tiles through the batch, and give a pixel. An image's first row takes in its top margin.
  int64_t input_line(int64_t row, int64_t below_top) const {
    const int64_t line = row % tiles_h * tile * shape.window.stride - shape.window.top + below_top;
    return (row / tiles_h * shape.h + (row % tiles_h ? std::clamp<int64_t>(line, 0, shape.h) : 0)) * shape.w;
  }
  int64_t output_line(int64_t row) const {
    return ((row / tiles_h * shape.out_h + row % tiles_h * tile) >> shape.pool) * (shape.out_w >> shape.pool);
  }
};

// Any convolution, with a row of V for each output pixel.
std::unique_ptr<Lowering> unfold(const ConvShape& shape);

// The same without copying V, for channels that do not fill whole vectors; null otherwise.
std::unique_ptr<Lowering> unfold_in_place(const ConvShape& shape);

// Winograd's algorithm on input tiles of this side (4, 6 or 8), or null where it does not apply.
std::unique_ptr<Lowering> winograd(const ConvShape& shape, int side);

// Whether a fused pool would cost a layer more than it saves. An even number of taps gives Winograd tiles of an odd
// side, which cut the pool's windows; with two taps, little is lost.
bool pool_rules_out_winograd(const Window& window, int in);

}  // namespace minidnn::cpu
