// A dense layer's three matrix products. They keep no packed copy of the weights, which at small batches would
// cost as much as the product. Threads share each result.
#include "cpu/dense.h"

#include "cpu/epilogue.h"
#include "cpu/lowering.h"
#include "cpu/update.h"

namespace minidnn::cpu {
namespace {

constexpr int kBand = kPanelVectors * kLanes;

// Calls finish_share(rows, columns) on each share of the result as it is completed.
template <class Finish>
void multiply(Product product, bool fast, Context& context, const Finish& finish_share) {
  product.bf16 = fast;
  const int64_t work = (product.rows + kLanes) * product.columns * product.depth;
  const Shares shares(product.rows, product.columns, std::min<int64_t>(work >> 17, context.threads()));
  context.for_each(shares.size(), [&](int64_t index, Worker& worker) {
    gemm(product, shares[index], worker);
    finish_share(shares[index].rows, shares[index].columns(product.columns));
  });
}

// The tensor as a matrix with a row a sample.
Tensor flattened(Tensor x) {
  x.c *= std::exchange(x.h, 1) * std::exchange(x.w, 1);
  return x;
}

Product input_gradient(const ConvBackward& op, const Tensor& x) {
  const int out = op.dy.c;
  return {x.n, x.c, out, {op.dy.data(), out}, {op.w.data(), out, Right::kTransposed}, {op.dx.data(), x.c}};
}

// For some of the weights' rows.
Product weight_gradient(const ConvBackward& op, const Tensor& x, Range rows, float* to) {
  const int out = op.dy.c;
  return {rows.size(), out, x.n, {x.data() + rows.begin, x.c, Left::kTransposed}, {op.dy.data(), out}, {to, out}};
}

void bias_gradient(const ConvBackward& op, Range columns) {
  if (op.dbias) sum_rows(op.dy.data(), op.dy.c, op.dy.n, columns, false, op.dbias.data());
}

}  // namespace

Kernel prepare_dense(const ConvForward& op, Context& context, bool fast) {
  return {"dense", [&op, &context, fast, x = flattened(op.x)] {
            const int out = op.y.c;
            const Product y{
                x.n, out, x.c, {x.data(), x.c}, {op.w.data(), out}, {op.y.data(), out, false, op.bias.data()}};
            multiply(y, fast, context,
                     [&](Range rows, Range columns) { finish(op.epilogue, op.y, Patch(op.y, rows, columns)); });
          }};
}

Kernel prepare_dense(const ConvBackward& op, Context& context, bool fast) {
  return {"dense", [&op, &context, fast, x = flattened(op.x)] {
            if (op.dx) {
              multiply(input_gradient(op, x), fast, context,
                       [&](Range rows, Range columns) { finish(op.epilogue, op.dx, Patch(x, rows, columns)); });
            }
            if (op.dw) {
              multiply(weight_gradient(op, x, {0, x.c}, op.dw.data()), fast, context, [&](Range rows, Range columns) {
                if (rows.begin == 0) bias_gradient(op, columns);
              });
            }
          }};
}

bool gains_by_updating(const ConvBackward& op, const Context& context) {
  constexpr int64_t kMostSamples = 40, kFewestWeights = 64 << 10;  // Else products take the time, or the cache has all.
  return op.dw && ConvShape(op).is_dense() && op.x.n <= kMostSamples &&
         op.dw.size() >= kFewestWeights * context.threads() && flattened(op.x).c >= 4 * kBand * context.threads();
}

// A thread takes a band of the weights' rows through both products and the update.
Kernel prepare_dense(const ConvBackward& op, const Update& rule, int64_t first, Context& context, bool fast) {
  const Tensor x = flattened(op.x);
  const int64_t out = op.dy.c, step = std::clamp<int64_t>((16 << 10) / out / kPanelRows, 1, 4) * kPanelRows;
  context.reserve(&Worker::block, step * out);
  return {"dense and update", [&op, &rule, &context, x, out, step, first, fast] {
            const int64_t bands = op.dx ? panel_count(x.c) : ceil_div(x.c, kBand);
            context.for_each(bands, [&](int64_t index, Worker& worker) {
              const Range band = op.dx ? panel_columns(x.c, index) : Range{0, x.c}.part(index, bands);
              if (op.dx) {
                Product dx = input_gradient(op, x);
                dx.bf16 = fast;
                gemm(dx, {{0, x.n}, {index, index + 1}}, worker);
                finish(op.epilogue, op.dx, Patch(x, {0, x.n}, band));
              }
              for (int64_t row = band.begin; row < band.end; row += step) {
                const Range rows = band.within({row, row + step});
                gemm(weight_gradient(op, x, rows, worker.block.data()), worker);
                update(rule, {first + rows.begin * out, first + rows.end * out}, worker.block.data());
              }
              if (index == 0) bias_gradient(op, {0, out});
            });
          }};
}

}  // namespace minidnn::cpu
