// Builds a batch from the data set: picks, augments, normalises and mixes. A thread writes 8 channels of one pixel, and
// draws its image's augmentation for itself, which is cheaper than a barrier and the wait for another thread.
#include "cuda/view.h"
#include "minidnn/augment.h"

namespace minidnn::cuda {
namespace {

struct GatherArgs {
  Groups groups;
  Raster pixels;
  const void* source;
  bool is_bytes;
  int rows, source_channels, channels;
  Samples samples;
  const float *scale, *shift;
  Augment augment;
  const uint32_t* clock;  // Null if nothing is drawn.
  uint64_t key;
  uint32_t first;
  View y;
};

// The source's values at one of its pixels, for the 8 channels from `channel` on.
MINIDNN_DEVICE Group read_source(const GatherArgs& a, int64_t pixel, int channel) {
  return each([&](int j) {
    if (channel + j >= a.channels) return 0.0f;
    const int64_t at = pixel * a.source_channels + (a.source_channels == 1 ? 0 : channel + j);
    return a.is_bytes ? float(static_cast<const uint8_t*>(a.source)[at]) : static_cast<const float*>(a.source)[at];
  });
}

// A pixel of one row of the batch, before mixup.
MINIDNN_DEVICE Group augmented(const GatherArgs& a, int row, int y, int x, int channel) {
  const int h = a.pixels.h.value(), w = a.pixels.w.value();
  ImageView view(a.augment, h, w);
  if (a.clock) view.draw(a.augment, a.key, a.clock[kStep], a.first + row);
  const int shown = view.source(y, x);
  if (shown < 0) return {};

  const int64_t image = a.samples[row] * h * w;
  Group raw{};
  if (view.cropped) {
    const CropAxis::Tap down = view.rows(view.source_row(y)), across = view.columns(view.source_column(x));
    MINIDNN_ROLLED
    for (int corner = 0; corner < 4; ++corner) {
      const bool lower = corner / 2, right = corner % 2;
      const int pixel = (lower ? down.second : down.first) * w + (right ? across.second : across.first);
      const float share = (lower ? down.share : 1 - down.share) * (right ? across.share : 1 - across.share);
      const Group v = read_source(a, image + pixel, channel);
      raw.merge(each([&](int j) { return share * v[j]; }));
    }
  } else {
    raw = read_source(a, image + shown, channel);
  }
  const Group scale = load(a.scale + channel), shift = load(a.shift + channel);
  return each(
      [&](int j) { return channel + j < a.channels ? (raw[j] * scale[j] + shift[j]) * view.gain + view.offset : 0; });
}

__global__ void __launch_bounds__(kBlock) gather(const GatherArgs a) {
  const Groups::Share mine = a.groups.share();
  if (!mine.real) return;
  const Place p = a.pixels(mine.pixel);
  const Mix mix = a.clock ? Mix(a.augment.mixup, a.key, a.clock[kStep], a.first, p.image, a.rows) : Mix(p.image);
  Group sum{};
  MINIDNN_ROLLED
  for (int side = 0; side < (mix.partner == p.image ? 1 : 2); ++side) {
    const Group v = augmented(a, side ? mix.partner : p.image, p.y, p.x, mine.channel);
    sum.merge(each([&](int j) { return (side ? mix.share : 1 - mix.share) * v[j]; }));
  }
  a.y.store(mine.at, sum);
}

}  // namespace

void record(Recorder& recorder, const Gather& op) {
  const Groups groups(op.y);
  recorder.launch("gather", gather, groups.shape(),
                  {groups, Raster{op.y.h, op.y.w}, op.source.data<void>(), op.source.dtype == DType::u8, op.y.n,
                   op.source.c, op.channels, Samples(op.batch, op.source), op.scale.data(), op.shift.data(), op.augment,
                   op.stream.clock.data<uint32_t>(), op.stream.key, uint32_t(op.stream.first), op.y});
}

}  // namespace minidnn::cuda
