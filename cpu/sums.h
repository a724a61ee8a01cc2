// Sums in a fixed order: across a vector's lanes, and down a tensor's pixels on all threads.
#pragma once

#include "cpu/kernel.h"

namespace minidnn::cpu {

template <int kDistance>
struct SwapLanes {
  static constexpr int lane(int i) { return i ^ kDistance; }
};

// The sum of x's lanes, in every lane.
template <int kDistance = kLanes / 2>
MINIDNN_INLINE Vec lane_sum(Vec x) {
  x += shuffle<SwapLanes<kDistance>>(x, x, std::make_index_sequence<kLanes>());
  if constexpr (kDistance > 1) x = lane_sum<kDistance / 2>(x);
  return x;
}

// x with zeros from lane `count` on.
MINIDNN_INLINE Vec first_lanes(Vec x, int count) { return lane_numbers() < count ? x : Vec{}; }

// For each of some groups, a row of sums over that group's items. The items are cut into parts, which threads sum
// apart. The cut depends on neither the number of groups nor that of threads, and so the result does not.
class RowSums {
 public:
  struct Shape {
    int64_t groups, items, columns;  // The columns are a multiple of kLanes.
    int64_t work;                    // Additions for each item.
  };

  struct Part {
    int64_t group, index;
    Range items;
    float* sums;  // Zeros at first.
  };

  RowSums(Shape shape, Context& context) : shape_(shape), context_(context) {
    // Enough work in a part to repay handing it over, and clearing and adding its row.
    const int64_t least = std::max<int64_t>(32 << 10, 64 * shape.columns);
    const int64_t most = std::min<int64_t>({shape.items * shape.work / least, shape.items, 128});
    while (2 * parts_ <= most) parts_ *= 2;  // Even shares for the usual numbers of threads.
    context.shared.reserve_floats(shape.groups * parts_ * shape.columns);
  }

  int64_t parts() const { return parts_; }

  // Calls add(part), which adds the part's items to its sums.
  template <class Add>
  void add_up(const Add& add) const {
    const int64_t work = shape_.items * shape_.work / parts_;
    context_.for_ranges(shape_.groups * parts_, work, [&](Range tasks) {
      for (int64_t task = tasks.begin; task < tasks.end; ++task) {
        clear(row(task), shape_.columns);
        const int64_t index = task % parts_;
        add(Part{task / parts_, index, Range{0, shape_.items}.part(index, parts_), row(task)});
      }
    });
  }

  // After add_up, writes some columns of each group's totals, times a factor, as the rows of `to`.
  void write(Range columns, const Out& to, float factor = 1) const {
    const int64_t vectors = columns.size() / kLanes;
    context_.for_ranges(shape_.groups * vectors, parts_ * kLanes, [&](Range own) {
      for (int64_t i = own.begin; i < own.end; ++i) {
        const float* from = row(i / vectors * parts_) + columns.begin + i % vectors * kLanes;
        Vec total{};
        for (int64_t part = 0; part < parts_; ++part) total += load(from + part * shape_.columns);
        store(to.data() + i * kLanes, total * factor);
      }
    });
  }

 private:
  float* row(int64_t task) const { return context_.shared.data() + task * shape_.columns; }

  Shape shape_;
  Context& context_;
  int64_t parts_ = 1;
};

}  // namespace minidnn::cpu
