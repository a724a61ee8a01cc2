// Layer normalisation, pixel by pixel: a pixel's channels come from memory once, and from L1 for the later passes.
// The variance is taken around the mean, so that a large mean does not swallow it.
#include "cpu/epilogue.h"
#include "cpu/sums.h"

namespace minidnn::cpu {
namespace {

// Calls visit(c, real) for each vector of a pixel, where real(v) is v with zeros in the padding channels.
template <class Visit>
MINIDNN_INLINE void for_channels(int channels, int padded, const Visit& visit) {
  int c = 0;
  for (; c + kLanes <= channels; c += kLanes) visit(c, [](Vec v) { return v; });
  for (; c < padded; c += kLanes) visit(c, [&](Vec v) { return first_lanes(v, channels - c); });
}

constexpr int kPixelsTogether = 8;

// For a few pixels. Each pass goes over them all, so that one pixel's sum is taken while another's is waited for.
void layer_norm_forward(const LayerNormForward& op, Range pixels) {
  const int channels = op.channels, padded = op.x.c, count = pixels.size();
  const float share = 1.0f / channels, epsilon = op.epsilon;
  const float *first = op.x.data() + pixels.begin * padded, *gamma = op.gamma.data(), *beta = op.beta.data();
  float means[kPixelsTogether], inverse_stds[kPixelsTogether];
  for (int64_t i = 0; i < count; ++i) {
    const float* x = first + i * padded;
    Vec total{};
    for_channels(channels, padded, [&](int c, auto real) { total += real(load(x + c)); });
    means[i] = lane_sum(total)[0] * share;
  }
  for (int64_t i = 0; i < count; ++i) {
    const float *x = first + i * padded, mean = means[i];
    Vec squares{};
    for_channels(channels, padded, [&](int c, auto real) {
      const Vec centred = real(load(x + c) - mean);
      squares += centred * centred;
    });
    inverse_stds[i] = 1 / __builtin_sqrtf(lane_sum(squares)[0] * share + epsilon);
  }
  for (int64_t i = 0; i < count; ++i) {
    const float *x = first + i * padded, mean = means[i], inverse_std = inverse_stds[i];
    float* y = op.y.data() + (pixels.begin + i) * padded;
    for_channels(channels, padded, [&](int c, auto real) {
      store(y + c, real((load(x + c) - mean) * inverse_std * load(gamma + c) + load(beta + c)));
    });
  }
  if (!op.mean) return;
  std::copy_n(means, count, op.mean.data() + pixels.begin);
  std::copy_n(inverse_stds, count, op.inverse_std.data() + pixels.begin);
}

// With g = dy * gamma and u the normalised x: dx = (g - mean(g) - u * mean(g * u)) * inverse_std.
void layer_norm_backward(const LayerNormBackward& op, int64_t pixel, float* dgamma, float* dbeta) {
  const int channels = op.channels, padded = op.x.c;
  const float *x = op.x.data() + pixel * padded, *dy = op.dy.data() + pixel * padded, *gamma = op.gamma.data();
  const float mean = op.mean.data()[pixel], inverse_std = op.inverse_std.data()[pixel];
  Vec total{}, products{};
  for_channels(channels, padded, [&](int c, auto real) {
    const Vec gradient = real(load(dy + c)), product = real(gradient * ((load(x + c) - mean) * inverse_std));
    store(dgamma + c, load(dgamma + c) + product);
    store(dbeta + c, load(dbeta + c) + gradient);
    total += gradient * load(gamma + c);
    products += product * load(gamma + c);
  });
  if (!op.dx) return;
  const float share = 1.0f / channels;
  const Vec offset = lane_sum(total) * share, slope = lane_sum(products) * (share * inverse_std);
  float* dx = op.dx.data() + pixel * padded;
  for_channels(channels, padded, [&](int c, auto real) {
    store(dx + c, real((load(dy + c) * load(gamma + c) - offset - (load(x + c) - mean) * slope) * inverse_std));
  });
}

}  // namespace

Kernel prepare(const LayerNormForward& op, Context& context) {
  return {"layer norm", [&op, &context] {
            for_pixels(context, op.epilogue, op.y, [&](Range pixels) {
              for (int64_t i = pixels.begin; i < pixels.end; i += kPixelsTogether) {
                layer_norm_forward(op, pixels.within({i, i + kPixelsTogether}));
              }
            });
          }};
}

Kernel prepare(const LayerNormBackward& op, Context& context) {
  const int64_t padded = op.x.c, run = ceil_div(2048, padded);  // A run stays in L1 for its epilogue.
  const RowSums sums({1, op.x.pixels(), 2 * padded, 4 * padded}, context);
  return {"layer norm", [&op, padded, run, sums] {
            sums.add_up([&](const RowSums::Part& part) {
              const Range all = part.items;
              float *dgamma = part.sums, *dbeta = dgamma + padded;
              for (int64_t begin = all.begin; begin < all.end; begin += run) {
                const Range pixels = all.within({begin, begin + run});
                for (int64_t i = pixels.begin; i < pixels.end; ++i) layer_norm_backward(op, i, dgamma, dbeta);
                if (op.dx) finish(op.epilogue, op.dx, Patch(op.dx, pixels));
              }
            });
            if (!op.dgamma) return;
            sums.write({0, padded}, op.dgamma);
            sums.write({padded, 2 * padded}, op.dbeta);
          }};
}

}  // namespace minidnn::cpu
