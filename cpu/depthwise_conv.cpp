// Depthwise convolution and its gradients; sliding.h has the loops. Threads share the rows of y. Backward they share
// those of dy, each of which gives its part of dw, and the rows of dx beside it, while it is in cache.
#include "cpu/depthwise_conv.h"

#include "cpu/conv_plan.h"
#include "cpu/epilogue.h"
#include "cpu/sliding.h"
#include "cpu/sums.h"

namespace minidnn::cpu {
namespace {

// The batch normalisations whose passes a kernel takes on. Windows overlap, so the one before it is applied only by
// tasks that have whole images to themselves, and only if there are enough of those for the threads.
struct SharedNorms {
  BatchNorm *before, *again, *after;
  int64_t item_rows;  // Tasks are made of items: rows, or images.

  SharedNorms(const ConvRole& role, const Tensor& y, const Context& context)
      : before(images_share_evenly(y.n, context.threads()) ? role.norm_before : nullptr),
        again(images_share_evenly(y.n, context.threads()) ? role.norm_again : nullptr),
        after(role.norm_after),
        item_rows(before || again ? y.h : 1) {}

  void promise(int64_t tasks) const {
    if (before) before->leave_applying();
    if (again) again->leave_applying();
    if (after) after->leave_sums(tasks);
  }

  void add_tensors(RowFetcher& fetcher, int64_t input_ahead) const {
    for (size_t i = 0; before && i < before->applied.size(); ++i) fetcher.add(*before->applied[i], input_ahead);
    for (size_t i = 0; after && i < after->summed.size(); ++i) fetcher.add(*after->summed[i]);
  }
};

// The rows of an op's input that a task has had the batch normalisation before it make.
class MadeRows {
 public:
  MadeRows(const BatchNorm* norm, const Tensor& input, int64_t first_image)
      : norm_(norm), input_(input), made_(first_image * input.h) {}

  // Makes an image's first rows, and all of the task's before them.
  void reach(int64_t image, int64_t rows) {
    const int64_t end = image * input_.h + std::min<int64_t>(rows, input_.h);
    if (norm_ && end > made_) norm_->apply({std::exchange(made_, end) * input_.w, end * input_.w});
  }

 private:
  const BatchNorm* norm_;
  const Tensor& input_;
  int64_t made_;
};

// How many of its image's rows of x the windows of a row of y reach.
int64_t rows_reached(const Window& window, int64_t row) { return row * window.stride - window.top + window.h; }

void depthwise_forward(const DepthwiseForward& op, const sliding::Sweep& sweep, const SharedNorms& norms, Range rows,
                       int64_t task) {
  const int64_t channels = op.x.c, ahead = rows_reached(op.window, -1) * op.x.w * channels;
  const Finisher finisher(op.epilogue, op.y);
  MadeRows input(norms.before, op.x, rows.begin / op.y.h);
  if (norms.after) norms.after->clear_sums(task);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    RowFetcher fetcher(row, int64_t{op.y.n} * op.y.h, sweep.runs.size() * channels / kLanes);
    fetcher.add(op.x, ahead);
    fetcher.add({&op.y, &op.epilogue.addend, &op.epilogue.pre});
    norms.add_tensors(fetcher, ahead);

    input.reach(row / op.y.h, rows_reached(op.window, row % op.y.h));
    const sliding::FilterRows filter = sliding::forward_rows(op.window, op.x, op.y, row);
    const int64_t pixel = row * op.y.w;
    float* y = op.y.data() + pixel * channels;
    for (const sliding::Run& run : sweep.runs) {
      sliding::correlate(sweep, run, filter, channels, op.x.data(), op.w.data(), op.bias.data(), y, fetcher);
      finisher(Patch(op.y, {pixel + run.column, pixel + run.column + run.outputs}));
    }
    if (norms.after) norms.after->add_to_sums({pixel, pixel + op.y.w}, task);
  }
  input.reach((rows.end - 1) / op.y.h, op.x.h);  // Other ops may read the rows that no window does.
}

struct BackwardSweeps {
  sliding::Sweep for_dw, for_dx;
};

RowFetcher backward_fetcher(const DepthwiseBackward& op, const BackwardSweeps& sweeps, const SharedNorms& norms,
                            int64_t row) {
  const int64_t dw_runs = op.dw ? sweeps.for_dw.runs.size() : 0;
  const int64_t dx_runs = op.dx ? sweeps.for_dx.runs.size() * op.dx.h / op.dy.h : 0;
  const int64_t dy_ahead = ceil_div(op.window.top, op.window.stride) * op.dy.w * op.dy.c;
  RowFetcher fetcher(row, int64_t{op.dy.n} * op.dy.h, std::max<int64_t>(dw_runs + dx_runs, 1) * op.x.c / kLanes);
  fetcher.add(op.dy, dy_ahead);
  const int64_t x_ahead = rows_reached(op.window, -1) * op.x.w * op.x.c;
  if (op.dw) fetcher.add(op.x, x_ahead);
  for (size_t i = 0; norms.again && i < norms.again->applied.size(); ++i)
    fetcher.add(*norms.again->applied[i], x_ahead);
  fetcher.add({&op.dx, &op.epilogue.addend, &op.epilogue.at});
  norms.add_tensors(fetcher, dy_ahead);
  return fetcher;
}

// `sums` is the task's dw, followed by its dbias.
void depthwise_backward(const DepthwiseBackward& op, const BackwardSweeps& sweeps, const SharedNorms& norms, Range rows,
                        int64_t task, float* sums) {
  const int64_t channels = op.x.c;
  const Finisher finisher(op.epilogue, op.dx);
  MadeRows gradient(norms.before, op.dy, rows.begin / op.dy.h), input(norms.again, op.x, rows.begin / op.dy.h);
  if (norms.after) norms.after->clear_sums(task);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    RowFetcher fetcher = backward_fetcher(op, sweeps, norms, row);
    const int64_t image = row / op.dy.h;
    gradient.reach(image, row % op.dy.h + 1);
    input.reach(image, std::max(rows_reached(op.window, row % op.dy.h), (row % op.dy.h + 1) * op.x.h / op.dy.h));
    if (op.dw) {
      const sliding::FilterRows filter = sliding::forward_rows(op.window, op.x, op.dy, row);
      const float* dy = op.dy.data() + row * op.dy.w * channels;
      for (const sliding::Run& run : sweeps.for_dw.runs) {
        sliding::add_weight_gradient(sweeps.for_dw, run, filter, channels, op.x.data(), dy, sums, sums + op.w.size(),
                                     fetcher);
      }
    }
    for (int64_t i = row * op.dx.h / op.dy.h; op.dx && i < (row + 1) * op.dx.h / op.dy.h; ++i) {
      gradient.reach(image, (i % op.dx.h + op.window.top) / op.window.stride + 1);
      const sliding::FilterRows filter = sliding::backward_rows(op.window, op.dy, op.dx, i);
      const Range pixels{i * op.dx.w, (i + 1) * op.dx.w};
      float* dx = op.dx.data() + pixels.begin * channels;
      for (const sliding::Run& run : sweeps.for_dx.runs) {
        sliding::correlate(sweeps.for_dx, run, filter, channels, op.dy.data(), op.w.data(), nullptr, dx, fetcher);
      }
      finisher(Patch(op.dx, pixels));
      if (norms.after) norms.after->add_to_sums(pixels, task);
    }
  }
}

}  // namespace

Kernel prepare(const DepthwiseForward& op, Context& context, const ConvRole& role) {
  const SharedNorms norms(role, op.y, context);
  const Range rows{0, int64_t{op.y.n} * op.y.h};
  const int64_t tasks = context.tasks_for(rows.size() / norms.item_rows, norms.item_rows * op.y.w * op.w.size() / 4);
  norms.promise(tasks);
  return {"depthwise", [&op, &context, norms, rows, tasks, sweep = sliding::forward_sweep(op.window, op.x, op.y)] {
            context.for_each(tasks, [&](int64_t task, Worker&) {
              depthwise_forward(op, sweep, norms, rows.part(task, tasks, norms.item_rows), task);
            });
          }};
}

Kernel prepare(const DepthwiseBackward& op, Context& context, const ConvRole& role) {
  const SharedNorms norms(role, op.dy, context);
  const int64_t weights = op.w.size(), columns = weights + op.x.c, items = int64_t{op.dy.n} * op.dy.h / norms.item_rows;
  const RowSums sums({1, items, columns, norms.item_rows * op.dy.w * weights}, context);
  const BackwardSweeps sweeps{sliding::forward_sweep(op.window, op.x, op.dy),
                              sliding::backward_sweep(op.window, op.dy, op.x)};
  norms.promise(sums.parts());
  return {"depthwise", [&op, norms, weights, columns, sums, sweeps] {
            sums.add_up([&](const RowSums::Part& part) {
              const Range rows{part.items.begin * norms.item_rows, part.items.end * norms.item_rows};
              depthwise_backward(op, sweeps, norms, rows, part.index, part.sums);
            });
            if (op.dw) sums.write({0, weights}, op.dw);
            if (op.dbias) sums.write({weights, columns}, op.dbias);
          }};
}

}  // namespace minidnn::cpu
