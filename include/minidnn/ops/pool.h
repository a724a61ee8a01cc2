// Max and average pooling.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

inline void check_pooling(const Tensor& x, const Tensor& y, const Window& window, const Tensor& argmax) {
  window.check();
  MINIDNN_REQUIRE(is_activation(x) && is_activation(y) && y.n == x.n && y.c == x.c);
  const int64_t last_top = int64_t{y.h - 1} * window.stride - window.top;
  const int64_t last_left = int64_t{y.w - 1} * window.stride - window.left;
  const bool first_inside = window.top < window.h && window.left < window.w;
  require(first_inside && last_top < x.h && last_left < x.w, "every window to overlap the input");
  MINIDNN_REQUIRE(!argmax || (shaped_as(argmax, DType::u16, y) && window.h * window.w <= 65536));
}

// The maximum or mean of the cells of each window that lie inside x. Of equal maxima the first in
// row-major order wins; the first NaN beats everything.
struct PoolForward {
  Tensor x;
  Window window;
  bool average = false;
  Out argmax;  // Optional; u16, shaped as y: row * window.w + column of the winner.
  Epilogue epilogue;
  Out y;
  MINIDNN_OP(PoolForward, x, window, average, argmax, epilogue, y)

  void check() const {
    check_pooling(x, y, window, argmax);
    MINIDNN_REQUIRE(!(average && argmax));
    epilogue.check(y);
  }
};

struct PoolBackward {
  Tensor dy;
  Window window;
  Tensor argmax;  // Empty for an average.
  GradEpilogue epilogue;
  Out dx;
  MINIDNN_OP(PoolBackward, dy, window, argmax, epilogue, dx)

  void check() const {
    check_pooling(dx, dy, window, argmax);
    epilogue.check(dx);
  }
};

}  // namespace minidnn
