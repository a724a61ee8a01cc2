// Per-channel scaling and dropout, which are the same forward and backward, followed by an epilogue.
#include "cpu/epilogue.h"
#include "minidnn/random.h"

namespace minidnn::cpu {
namespace {

void rescale(const Tensor& from, const float* scale, const float* shift, float* to, Range pixels) {
  const int channels = from.c;
  const float* x = from.data();
  if (!scale) return copy(x + pixels.begin * channels, pixels.size() * channels, to + pixels.begin * channels);
  for (int64_t i = pixels.begin * channels; i < pixels.end * channels; i += channels) {
    for (int c = 0; c < channels; c += kLanes) {
      store(to + i + c, load(x + i + c) * load(scale + c) + (shift ? load(shift + c) : Vec{}));
    }
  }
}

void drop_out(const Out& out, float drop, const Stream& stream, Range pixels) {
  constexpr int kRun = std::max(kLanes, kDropoutGroup);
  const int threshold = dropout_threshold(drop), channels = out.c;
  const float gain = 1 / (1 - drop);
  const uint32_t step = current_step(stream.clock), area = out.h * out.w;
  for (uint32_t pixel = pixels.begin; pixel < pixels.end; ++pixel) {
    float* y = out.data() + int64_t{pixel} * channels;
    const uint32_t place = stream.first + pixel / area, position = pixel % area;
    for (int c = 0; c < channels; c += kRun) {
      uint16_t draws[kRun];
      for (int i = 0; i < kRun; i += kDropoutGroup) {
        const Random128 bits = dropout_draws(stream.key, step, place, position, (c + i) / kDropoutGroup);
        memcpy(draws + i, bits.word, sizeof bits.word);
      }
      for (int i = 0; i < kRun; i += kLanes) {
        store(y + c + i, load(draws + i) >= threshold ? load(y + c + i) * gain : Vec{});
      }
    }
  }
}

void pointwise_forward(const PointwiseForward& op, Range pixels) {
  rescale(op.x, op.scale.data(), op.shift.data(), op.y.data(), pixels);
  if (op.drop > 0) drop_out(op.y, op.drop, op.stream, pixels);
}

void pointwise_backward(const PointwiseBackward& op, Range pixels) {
  rescale(op.dy, op.scale.data(), nullptr, op.dx.data(), pixels);
  if (op.drop > 0) drop_out(op.dx, op.drop, op.stream, pixels);
}

}  // namespace

Kernel prepare(const PointwiseForward& op, Context& context) {
  return {op.drop > 0 ? "dropout" : "pointwise", [&op, &context] {
            for_pixels(context, op.epilogue, op.y, [&](Range pixels) { pointwise_forward(op, pixels); });
          }};
}

Kernel prepare(const PointwiseBackward& op, Context& context) {
  return {op.drop > 0 ? "dropout" : "pointwise", [&op, &context] {
            for_pixels(context, op.epilogue, op.dx, [&](Range pixels) { pointwise_backward(op, pixels); });
          }};
}

}  // namespace minidnn::cpu
