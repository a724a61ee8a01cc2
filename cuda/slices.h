// Sums down the columns of a table, as a parameter's gradient is a sum over pixels. Blocks each sum a slice of the
// rows, and a second kernel adds the slices in a fixed order.
#pragma once

#include "cuda/values.h"

namespace minidnn::cuda {

// Shares a table out: blockIdx.x picks some columns, and blockIdx.y a slice of the rows.
class Slices {
 public:
  // A block takes up to `width` columns, or more where the rows are too few for its threads.
  Slices(int columns, int rows, int width, int blocks_wanted, int least_rows_each = 4)
      : block_(Columns::with_depth(std::min(rows, kBlock / std::min(columns, width)))), columns_(columns), rows_(rows) {
    const int wanted = ceil_div(blocks_wanted, ceil_div(columns, block_.width()));
    share_ = std::max(ceil_div(rows, wanted), least_rows_each * block_.depth());
  }

  int count() const { return ceil_div(rows_, share_); }

  template <class Sums>
  Shape shape() const {
    return {dim3(ceil_div(columns_, block_.width()), count()), kBlock, kBlock * sizeof(Sums)};
  }

  MINIDNN_DEVICE int column() const { return block_.column(); }
  MINIDNN_DEVICE bool has_column() const { return column() < columns_; }

  // Calls use(row) for each of this thread's rows.
  template <class Use>
  MINIDNN_DEVICE void for_each_row(Use use) const {
    const int first = blockIdx.y * share_, end = has_column() ? first + min(share_, rows_ - first) : 0;
    MINIDNN_ROLLED
    for (int row = first + block_.rank(); row < end; row += block_.depth()) use(row);
  }

  // Shares `count` other things among the block's threads of this column, the same in every slice.
  template <class Use>
  MINIDNN_DEVICE void for_each_of(int count, Use use) const {
    MINIDNN_ROLLED
    for (int i = block_.rank(); i < count && has_column(); i += block_.depth()) use(i);
  }

  // From one of a thread's rows to the next.
  MINIDNN_DEVICE int row_step() const { return block_.depth(); }

  // The whole block must call it. Every thread's sums are then its column's, and it is true for one of them.
  template <class Sums>
  MINIDNN_DEVICE bool merge(Sums& sums) const {
    sums = reduce(sums, block_.width());
    return has_column() && block_.rank() == 0;
  }

 private:
  Columns block_;
  int columns_, rows_, share_;
};

// Ops of the back end's own, which add up `slices`, an f32 [slices, 1, 1, length]. They name only what they touch, so
// nothing waits for them that does not need the total.
struct ParameterSum {
  Tensor slices;
  Out weight, bias;  // The total is a weight's gradient, followed by its bias's if it has one.
  MINIDNN_FIELDS(ParameterSum, slices, weight, bias)
};

struct OutputSum {
  Tensor slices;
  Epilogue epilogue;
  Out y;
  MINIDNN_FIELDS(OutputSum, slices, epilogue, y)
};

struct GradientSum {
  Tensor slices;
  GradEpilogue epilogue;
  Out dx;
  MINIDNN_FIELDS(GradientSum, slices, epilogue, dx)
};

void record(Recorder& recorder, const ParameterSum& op);
void record(Recorder& recorder, const OutputSum& op);
void record(Recorder& recorder, const GradientSum& op);

}  // namespace minidnn::cuda
