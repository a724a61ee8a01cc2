// The last step of every op, applied in place to values that its kernel has just left in cache.
#pragma once

#include "cpu/kernel.h"

namespace minidnn::cpu {

// Some channels of consecutive pixels of a tensor.
struct Patch {
  int64_t offset, runs, length, stride;  // `runs` runs of `length` elements, `stride` apart.

  Patch(int64_t first, int64_t pixels, int64_t channels, int64_t pitch)
      : offset(first), runs(pixels), length(channels), stride(pitch) {
    if (length == stride) length *= std::exchange(runs, 1);
  }
  Patch(const Tensor& tensor, Range pixels, Range channels)
      : Patch(pixels.begin * tensor.c + channels.begin, pixels.size(), channels.size(), tensor.c) {}
  Patch(const Tensor& tensor, Range pixels) : Patch(tensor, pixels, {0, tensor.c}) {}

  // Calls visit(offset) for each vector.
  template <class Visit>
  MINIDNN_INLINE void for_each_vector(const Visit& visit) const {
    const Patch own = *this;  // Stays in registers, whatever `visit` writes.
    for (int64_t run = 0, begin = own.offset; run < own.runs; ++run, begin += own.stride) {
      for (int64_t i = begin, end = begin + own.length; i < end; i += kLanes) visit(i);
    }
  }
};

// Either kind of epilogue, bound to its op's output.
class Finisher {
 public:
  Finisher(const Epilogue& epilogue, const Out& y);
  Finisher(const GradEpilogue& epilogue, const Out& dx);

  float* output() const { return out_; }
  // The other tensors that it touches, which are shaped as the output. Either may be null.
  std::array<const float*, 2> others() const { return {addend_, at_ ? at_ : pre_}; }
  bool is_only(Activation::Kind kind) const { return !addend_ && !pre_ && !at_ && activation_.kind == kind; }
  bool is_idle() const { return is_only(Activation::kIdentity); }

  void operator()(const Patch& patch) const;

 private:
  float* out_;
  const float* addend_;
  float* pre_ = nullptr;
  const float* at_ = nullptr;
  Activation activation_;
};

template <class AnyEpilogue>
void finish(const AnyEpilogue& epilogue, const Out& out, Patch patch) {
  Finisher(epilogue, out)(patch);
}

// Calls task(pixels) in parallel, on runs of the output's pixels short enough to stay in L1, and finishes each.
template <class AnyEpilogue, class Task>
void for_pixels(Context& context, const AnyEpilogue& epilogue, const Out& out, const Task& task) {
  const int64_t run = ceil_div(2048, out.c);
  context.for_ranges(out.pixels(), out.c, [&](Range all) {
    for (int64_t begin = all.begin; begin < all.end; begin += run) {
      const Range pixels = all.within({begin, begin + run});
      task(pixels);
      finish(epilogue, out, Patch(out, pixels));
    }
  });
}

}  // namespace minidnn::cpu
