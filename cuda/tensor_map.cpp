#include "cuda/tensor_map.h"

#include <stdexcept>

#include "cuda/context.h"

namespace minidnn::cuda {
namespace {

constexpr cuuint64_t kElementBytes = 2;

// Asking the runtime for the driver's function keeps the library loadable on a machine with no driver.
template <class Function, class... Arguments>
CUtensorMap encode(const char* name, Arguments... arguments) {
  void* function = nullptr;
  MINIDNN_CHECK(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
  CUtensorMap map;
  const CUresult status = !function ? CUDA_ERROR_NOT_FOUND
                                    : reinterpret_cast<Function*>(function)(
                                          &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, arguments...,
                                          CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw std::runtime_error(name + (" failed with error " + std::to_string(status)));
  return map;
}

// How far the last window's corner lies past the last pixel.
int64_t overhang(int input, int output, int stride, int padding) {
  return int64_t{output - 1} * stride - padding - (input - 1);
}

bool lie_side_by_side(int input, int output, int window, int stride, int padding) {
  return padding == 0 && input == int64_t{output} * window && (output == 1 || stride == window);
}

}  // namespace

CUtensorMap map_matrices(const Tensor& tensor, int count, int rows, int columns, int lines) {
  const cuuint64_t sizes[] = {cuuint64_t(columns), cuuint64_t(rows), cuuint64_t(count)};
  const cuuint64_t pitches[] = {kElementBytes * columns, kElementBytes * columns * rows};
  const cuuint32_t box[] = {kLine, cuuint32_t(lines), 1}, steps[] = {1, 1, 1};
  return encode<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled", 3, tensor.data<void>(), sizes, pitches, box,
                                                  steps);
}

Windows Windows::merged() const {
  if (!lie_side_by_side(x.h, h, window.h, window.stride, window.top) ||
      !lie_side_by_side(x.w, w, window.w, window.stride, window.left)) {
    return *this;
  }
  // Each row of windows is an image, and each line of a window a pixel; or the whole window, if it is alone in its row.
  const int lines = w == 1 ? 1 : window.h;
  Tensor view = x;
  view.n = x.n * h, view.h = lines, view.w = w, view.c = x.c * window.w * (window.h / lines);
  return {view, Window{lines, 1}, 1, w};
}

bool Windows::is_flat() const {
  return window.h * window.w == 1 && window.stride == 1 && !window.top && !window.left && h == x.h && w == x.w;
}

bool Windows::can_map() const {
  const auto fits = [](int64_t number) { return std::abs(number) < 128; };
  return window.stride <= 8 && fits(window.h) && fits(window.w) && fits(window.top) && fits(window.left) &&
         fits(overhang(x.h, h, window.stride, window.top)) && fits(overhang(x.w, w, window.stride, window.left));
}

CUtensorMap Windows::map(int lines) const {
  if (is_flat()) return map_matrices(x, 1, int(x.pixels()), x.c, lines);
  const cuuint64_t sizes[] = {cuuint64_t(x.c), cuuint64_t(x.w), cuuint64_t(x.h), cuuint64_t(x.n)};
  const cuuint64_t pitches[] = {kElementBytes * x.c, kElementBytes * x.c * x.w, kElementBytes * x.c * x.w * x.h};
  const int first[] = {-window.left, -window.top};
  const int last[] = {int(overhang(x.w, w, window.stride, window.left)),
                      int(overhang(x.h, h, window.stride, window.top))};
  const cuuint32_t steps[] = {1, cuuint32_t(window.stride), cuuint32_t(window.stride), 1};
  return encode<decltype(cuTensorMapEncodeIm2col)>("cuTensorMapEncodeIm2col", 4, x.data<void>(), sizes, pitches, first,
                                                   last, kLine, lines, steps);
}

}  // namespace minidnn::cuda
