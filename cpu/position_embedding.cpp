// A class token and learnt positions. Threads share the tokens that are written.
#include "cpu/epilogue.h"

namespace minidnn::cpu {
namespace {

void position_forward(const PositionForward& op, Range tokens) {
  const int channels = op.y.c, count = op.y.w, extra = bool(op.token);
  for (int64_t i = tokens.begin; i < tokens.end; ++i) {
    const int64_t sample = i / count, place = i % count;
    const float* x = place < extra ? op.token.data() : op.x.data() + (i - (sample + 1) * extra) * channels;
    const float* position = op.positions.data() + place * channels;
    float* y = op.y.data() + i * channels;
    for (int c = 0; c < channels; c += kLanes) store(y + c, load(x + c) + load(position + c));
  }
}

void position_backward(const PositionBackward& op, Range pixels) {
  const int channels = op.dy.c, extra = op.class_token, area = op.dy.w - extra;
  for (int64_t i = pixels.begin; i < pixels.end; ++i) {
    copy(op.dy.data() + (i + (i / area + 1) * extra) * channels, channels, op.dx.data() + i * channels);
  }
}

void add_samples(const PositionBackward& op, Range places) {
  const int channels = op.dy.c;
  for (int64_t place = places.begin; place < places.end; ++place) {
    float* sums = op.dpositions.data() + place * channels;
    clear(sums, channels);
    for (int64_t sample = 0; sample < op.dy.n; ++sample) {
      add(op.dy.data() + (sample * op.dy.w + place) * channels, channels, sums);
    }
  }
}

}  // namespace

Kernel prepare(const PositionForward& op, Context& context) {
  return {"positions", [&op, &context] {
            for_pixels(context, op.epilogue, op.y, [&](Range tokens) { position_forward(op, tokens); });
          }};
}

Kernel prepare(const PositionBackward& op, Context& context) {
  return {"positions", [&op, &context] {
            if (op.dx) for_pixels(context, op.epilogue, op.dx, [&](Range pixels) { position_backward(op, pixels); });
            if (!op.dpositions) return;
            context.for_ranges(op.dy.w, int64_t{op.dy.n} * op.dy.c, [&](Range places) { add_samples(op, places); });
            if (op.dtoken) copy(op.dpositions.data(), op.dy.c, op.dtoken.data());
          }};
}

}  // namespace minidnn::cpu
