// Memory that a thread is about to need. The matrix product leaves the memory system idle, and whatever follows would
// wait on every line, so the product fetches those lines as it goes, a few at a time: a burst would stall it.
#pragma once

#include <array>
#include <vector>

#include "cpu/range.h"
#include "minidnn/math.h"
#include "minidnn/tensor.h"

namespace minidnn::cpu {

constexpr int kLineBytes = 64;

// Always inlined, or GCC may take it for a function with no effect and drop the calls.
MINIDNN_INLINE void fetch_to_l2(const void* line) { __builtin_prefetch(line, 0, 2); }

// Stretches of memory, the last one added to be fetched first.
class Wanted {
 public:
  // Where to start, and how far to go at each turn.
  struct Walk {
    const std::byte* at;
    ptrdiff_t step;
  };

  void clear() { size_ = 0; }

  void add(const void* data, int64_t bytes) {
    const auto* begin = static_cast<const std::byte*>(data);
    if (bytes > 0 && size_ < stretches_.size()) stretches_[size_++] = {begin, begin + bytes};
  }

  // With nothing wanted, the walk stays on a line that is in cache.
  Walk take(int turns, ptrdiff_t step) {
    if (size_ == 0) return {reinterpret_cast<const std::byte*>(this), 0};
    Stretch& next = stretches_[size_ - 1];
    const Walk walk{next.begin, step};
    next.begin += turns * step;
    size_ -= next.begin >= next.end;
    return walk;
  }

 private:
  struct Stretch {
    const std::byte *begin, *end;
  };
  size_t size_ = 0;
  std::array<Stretch, 12> stretches_;
};

using Tensors = std::vector<const Tensor*>;

struct Lookahead {
  static constexpr int64_t kMostFloats = 32 << 10;  // Of one operand: more would push the current ones out of L2.

  Wanted soon;     // The next product's operands, from the last level of cache, as fast as that goes.
  Wanted later;    // The tensors' parts that follow a block's products, from main memory...
  float pace = 0;  // ...at this many bytes a multiply-add.

  void expect_operand(const float* data, int64_t floats) { soon.add(data, std::min(floats, kMostFloats) * 4); }

  void forget_block() {
    later.clear();
    pace = 0;
  }

  // Asks for the same fraction of each tensor there is, to be fetched evenly over this many multiply-adds.
  void expect_part(const Tensors& tensors, double begin, double end, double multiply_adds) {
    for (const Tensor* tensor : tensors) {
      const int64_t bytes = *tensor ? tensor->bytes() : 0;
      const Range part = Range{int64_t(bytes * begin), int64_t(bytes * end)}.within({0, bytes});
      if (part.empty()) continue;
      later.add(tensor->data<std::byte>() + part.begin, part.size());
      pace += part.size() / std::max(multiply_adds, 1.0);
    }
  }
};

}  // namespace minidnn::cpu
