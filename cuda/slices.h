// Sums down the columns of a table, as a parameter's gradient is a sum over pixels. Blocks each sum a slice of the
// rows, and a second kernel adds the slices in a fixed order.
#pragma once

#include "cuda/view.h"

namespace minidnn::cuda {

// A thread may as well take this many rows, if that spares the launch that adds the slices.
constexpr int kRowsWorthALaunch = 16;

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
    for_several_rows<1>([](int row) { return row; }, [&](const Spots<1>& row) { use(row[0]); });
  }

  // The same N rows at a time, as Spots that hold start(row).
  template <int N, class Start, class Use>
  MINIDNN_DEVICE void for_several_rows(Start start, Use use) const {
    const int first = blockIdx.y * share_, end = has_column() ? first + min(share_, rows_ - first) : 0;
    const int step = block_.depth();
    MINIDNN_ROLLED
    for (int row = first + block_.rank(); row < end; row += N * step) {
      use(several<N>([&](int i) { return row + i * step < end ? start(row + i * step) : -1; }));
    }
  }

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
