// Layer normalisation. Forward, a team of neighbouring threads holds a pixel's channels in registers, so x is read
// once. Backward, a block takes few enough pixels to stay in cache: teams find each pixel's two sums, and then each
// thread follows 8 channels down the pixels, writing dx and summing the parameters' gradients.
#include "cuda/epilogue.h"
#include "cuda/packed.h"
#include "cuda/slices.h"

namespace minidnn::cuda {
namespace layer_norm {
namespace {

constexpr int kHeld = 4;  // Groups in a thread's registers. A pixel that has more is read again for each sum.

// The threads that share a pixel: a power of two, within one warp.
class Team {
 public:
  explicit Team(int channels) {
    while (size() < 32 && size() * kHeld * kGroup < channels) ++shift_;
  }

  MINIDNN_INLINE int size() const { return 1 << shift_; }
  MINIDNN_INLINE int per_block() const { return kBlock >> shift_; }
  MINIDNN_DEVICE int number() const { return int(threadIdx.x >> shift_); }
  MINIDNN_DEVICE int rank() const { return int(threadIdx.x & (size() - 1)); }

  // Over all the team's channels. The whole warp must call it.
  MINIDNN_DEVICE float sum(const Group& v) const {
    float total = ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
    MINIDNN_ROLLED
    for (int mask = 1; mask < size(); mask *= 2) total += ptx::shuffle_xor(total, mask);
    return total;
  }

 private:
  int shift_ = 0;
};

// Zero past the first `count` channels.
MINIDNN_DEVICE Group only_first(int count, const Group& v) {
  if (count >= kGroup) return v;
  return each([&](int j) { return j < count ? v[j] : 0.0f; });
}

struct Args {
  Team team;
  int pixels, pitch, channels;
  Operands x;
  const float *gamma, *beta;
  float epsilon;
  float *mean, *inverse_std;
  Output y;
};

__global__ void __launch_bounds__(kBlock) layer_norm_forward(const Args a) {
  const int pixel = blockIdx.x * a.team.per_block() + a.team.number();
  const bool real = pixel < a.pixels;  // The others still take part in their warp's sums.
  const int start = real ? pixel * a.pitch : 0, step = a.team.size() * kGroup, first = a.team.rank() * kGroup;
  const bool fits = a.pitch <= kHeld * step;

  Group held[kHeld] = {};
  const auto fetch = [&](int channel) {
    a.x.visit([&](auto* x, auto*) {
      decltype(load_packed(x, 0)) packed[kHeld];
      MINIDNN_UNROLL
      for (int i = 0; i < kHeld; ++i)
        packed[i] = load_packed(x, unsigned(start) + channel + i * step, channel + i * step < a.pitch);
      MINIDNN_UNROLL
      for (int i = 0; i < kHeld; ++i) held[i] = packed[i].unpack();
    });
  };

  // The mean comes first: plain sums of squares would lose the variance of a pixel whose mean is far from 0.
  Group sums{};
  MINIDNN_ROLLED
  for (int channel = first; channel < a.pitch; channel += kHeld * step) {
    fetch(channel);
    MINIDNN_UNROLL
    for (int i = 0; i < kHeld; ++i) sums.merge(only_first(a.channels - channel - i * step, held[i]));
  }
  const float mean = a.team.sum(sums) / a.channels;

  Group squares{};
  MINIDNN_ROLLED
  for (int channel = first; channel < a.pitch; channel += kHeld * step) {
    if (!fits) fetch(channel);
    MINIDNN_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const Group gap = only_first(a.channels - channel - i * step, each([&](int j) { return held[i][j] - mean; }));
      add_product(squares, gap, gap);
    }
  }
  const float inverse_std = 1 / sqrtf(a.team.sum(squares) / a.channels + a.epsilon);

  if (!real) return;
  if (a.mean && first == 0) {
    a.mean[pixel] = mean;
    a.inverse_std[pixel] = inverse_std;
  }
  MINIDNN_ROLLED
  for (int channel = first, i = 0; channel < a.pitch; channel += step, ++i) {
    if (!fits && i % kHeld == 0) fetch(channel);
    const Group x = take_first(held), gamma = load(a.gamma + channel), beta = load(a.beta + channel);
    const Group y = each([&](int j) { return (x[j] - mean) * inverse_std * gamma[j] + beta[j]; });
    a.y.write(start + channel, only_first(a.channels - channel, y));
  }
}

// With g = dy * gamma and z the normalised x, dx = (g - level - z * slope) * inverse_std.
struct alignas(16) Pixel {
  float mean, inverse_std, level, slope;

  MINIDNN_DEVICE Group normalised(const Group& x) const {
    return each([&](int j) { return (x[j] - mean) * inverse_std; });
  }
};

struct GradArgs {
  Team team;
  Divisor width;  // The groups of channels that a block follows at once...
  int depth;      // ...and the threads for each.
  int pixels, share, pitch, channels;
  Operands x_and_dy;
  const float *gamma, *mean, *inverse_std;
  bool has_dx;
  GradOutput dx;
  float* slice_sums;  // Optional; [blocks, dgamma and dbeta, pitch].
};

MINIDNN_DEVICE void describe_pixels(const GradArgs& a, int top, int count, Pixel* pixels) {
  MINIDNN_ROLLED
  for (int done = 0; done < count; done += a.team.per_block()) {
    const int row = done + a.team.number();
    const bool real = row < count;
    Pixel pixel{real ? a.mean[top + row] : 0, real ? a.inverse_std[top + row] : 0, 0, 0};
    Group level{}, slope{};
    MINIDNN_ROLLED
    for (int channel = a.team.rank() * kGroup; real && channel < a.channels; channel += a.team.size() * kGroup) {
      Group x, dy;
      const Group gamma = load(a.gamma + channel);
      a.x_and_dy.load((top + row) * a.pitch + channel, x, dy);
      const Group g = only_first(a.channels - channel, each([&](int j) { return dy[j] * gamma[j]; }));
      level.merge(g);
      add_product(slope, g, pixel.normalised(x));
    }
    pixel.level = a.team.sum(level) / a.channels;
    pixel.slope = a.team.sum(slope) / a.channels;
    if (real && a.team.rank() == 0) pixels[row] = pixel;
  }
}

// Adds up the threads that followed the same channels, of which the block's first is `left`.
MINIDNN_DEVICE void store_column_sums(const GradArgs& a, int left, const Group& sums, float* to) {
  float* const table = reinterpret_cast<float*>(ptx::shared_memory());
  const int columns = a.width.value() * kGroup;
  __syncthreads();  // Slower warps are still reading the last table.
  store(table + threadIdx.x * kGroup, sums);
  __syncthreads();  // Each thread reads what other warps stored.
  for (int column = threadIdx.x; column < min(columns, a.pitch - left); column += kBlock) {
    float total = 0;
    for (int rank = 0; rank < a.depth; ++rank) total += table[rank * columns + column];
    to[left + column] = total;
  }
}

constexpr size_t kTableBytes = kBlock * sizeof(Group);

__global__ void __launch_bounds__(kBlock) layer_norm_backward(const GradArgs a) {
  Pixel* const pixels = reinterpret_cast<Pixel*>(ptx::shared_memory() + kTableBytes);
  const int top = blockIdx.x * a.share, count = min(a.share, a.pixels - top);
  describe_pixels(a, top, count, pixels);
  __syncthreads();  // Each thread reads pixels that other warps described.

  const auto [rank, group] = a.width.divide(threadIdx.x);
  MINIDNN_ROLLED
  for (int left = 0; left < a.pitch; left += a.width.value() * kGroup) {
    const int channel = left + group * kGroup, real_channels = a.channels - channel;
    Group dgamma{}, dbeta{};
    if (rank < a.depth && channel < a.pitch) {
      const Group gamma = load(a.gamma + channel);
      MINIDNN_ROLLED
      for (int row = rank; row < count; row += a.depth) {
        const int at = (top + row) * a.pitch + channel;
        Group x, dy;
        a.x_and_dy.load(at, x, dy);
        const Pixel p = pixels[row];
        const Group z = p.normalised(x);
        add_product(dgamma, dy, z);
        dbeta.merge(dy);
        const Group dx = each([&](int j) { return (dy[j] * gamma[j] - p.level - z[j] * p.slope) * p.inverse_std; });
        if (a.has_dx) a.dx.write(at, only_first(real_channels, dx));
      }
    }
    if (a.slice_sums) {
      float* const sums = a.slice_sums + int64_t{blockIdx.x} * 2 * a.pitch;
      store_column_sums(a, left, only_first(real_channels, dgamma), sums);
      store_column_sums(a, left, only_first(real_channels, dbeta), sums + a.pitch);
    }
  }
}

// Enough blocks to fill the card, each with few enough pixels that all of theirs fit in L2 together, but with enough
// that the parameters' sums are a small part of the traffic.
int pixels_per_block(int pixels, int channels, const Tuning& tuning) {
  constexpr int kMostElements = 12 << 10, kLeastPixels = 8;
  return std::max(kLeastPixels, std::min(ceil_div(pixels, 4 * tuning.multiprocessors), kMostElements / channels));
}

}  // namespace
}  // namespace layer_norm

void record(Recorder& recorder, const LayerNormForward& op) {
  const layer_norm::Team team(op.x.c);
  const int pixels = int(op.x.pixels());
  recorder.launch("layer norm", layer_norm::layer_norm_forward, {dim3(ceil_div(pixels, team.per_block())), kBlock},
                  {team, pixels, op.x.c, op.channels, op.x, op.gamma.data(), op.beta.data(), op.epsilon, op.mean.data(),
                   op.inverse_std.data(), Output(op.epilogue, op.y)});
}

void record(Recorder& recorder, const LayerNormBackward& op) {
  const int pixels = int(op.x.pixels()), groups = op.x.c / kGroup;
  const int share = layer_norm::pixels_per_block(pixels, op.x.c, recorder.tuning), blocks = ceil_div(pixels, share);
  const int width = ceil_div(groups, ceil_div(groups, kBlock / 2));
  const Out sums = op.dgamma ? recorder.private_scratch(DType::f32, blocks, 1, 1, 2 * op.x.c) : Out{};
  const size_t shared_bytes = layer_norm::kTableBytes + share * sizeof(layer_norm::Pixel);
  recorder.launch("layer norm", layer_norm::layer_norm_backward, {dim3(blocks), kBlock, shared_bytes},
                  {layer_norm::Team(op.x.c), width, kBlock / width, pixels, share, op.x.c, op.channels,
                   Operands(op.x, op.dy), op.gamma.data(), op.mean.data(), op.inverse_std.data(), bool(op.dx),
                   GradOutput(op.epilogue, op.dx), sums.data()});
  if (sums) recorder.add(ParameterSum{sums, op.dgamma, op.dbeta});
}

}  // namespace minidnn::cuda
