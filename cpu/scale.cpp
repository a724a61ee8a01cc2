// A factor for each channel, of each sample or of all. Threads share the pixels. Backward, both gradients come from
// one pass over dy.
#include "cpu/epilogue.h"
#include "cpu/sums.h"

namespace minidnn::cpu {
namespace {

void scale_forward(const Tensor& from, const Tensor& scale, const Out& to, Range pixels) {
  const int channels = from.c;
  const int64_t sharing = from.pixels() / scale.n;
  const float* x = from.data();
  float* y = to.data();
  for (int64_t group = pixels.begin / sharing; group * sharing < pixels.end; ++group) {
    const float* factors = scale.data() + group * channels;
    const Range own = pixels.within({group * sharing, (group + 1) * sharing});
    for (int64_t i = own.begin * channels; i < own.end * channels; i += channels) {
      for (int c = 0; c < channels; c += kLanes) store(y + i + c, load(x + i + c) * load(factors + c));
    }
  }
}

void scale_backward(const ScaleBackward& op, Range pixels, float* sums) {
  const int channels = op.x.c;
  const int64_t run = ceil_div(2048, channels);  // Stays in L1.
  const float *x = op.x.data(), *dy = op.dy.data();
  for (int64_t begin = pixels.begin; begin < pixels.end; begin += run) {
    const Range own = pixels.within({begin, begin + run});
    for (int64_t i = own.begin * channels; op.dscale && i < own.end * channels; i += channels) {
      for (int c = 0; c < channels; c += kLanes) store(sums + c, load(sums + c) + load(dy + i + c) * load(x + i + c));
    }
    if (!op.dx) continue;
    scale_forward(op.dy, op.scale, op.dx, own);
    finish(op.epilogue, op.dx, Patch(op.dx, own));
  }
}

}  // namespace

Kernel prepare(const ScaleForward& op, Context& context) {
  return {"scale", [&op, &context] {
            for_pixels(context, op.epilogue, op.y, [&](Range pixels) { scale_forward(op.x, op.scale, op.y, pixels); });
          }};
}

Kernel prepare(const ScaleBackward& op, Context& context) {
  const int64_t sharing = op.x.pixels() / op.scale.n;
  const RowSums sums({op.scale.n, sharing, op.x.c, op.x.c}, context);
  return {"scale", [&op, sharing, sums] {
            sums.add_up([&](const RowSums::Part& part) {
              const int64_t first = part.group * sharing;
              scale_backward(op, {first + part.items.begin, first + part.items.end}, part.sums);
            });
            if (!op.dscale) return;
            sums.write({0, op.x.c}, op.dscale);
            finish(op.scale_epilogue, op.dscale, Patch(op.dscale, {0, op.scale.n}));
          }};
}

}  // namespace minidnn::cpu
