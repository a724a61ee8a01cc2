// Builds a batch: picks its samples from the data set, normalises and augments them. Threads share the rows. A row's
// pixels are put in order while they are still bytes, and then normalised as one flat run, whatever the channels.
#include "cpu/mix.h"

namespace minidnn::cpu {
namespace {

// Calls use(channels) with a constant where that is worth unrolling.
template <class Use>
void with_channels(int channels, const Use& use) {
  if (channels == 1) return use(std::integral_constant<int, 1>());
  if (channels == 3) return use(std::integral_constant<int, 3>());
  use(channels);
}

// A thread's scratch space: five rows of the output.
struct GatherRows {
  static constexpr int kCount = 5;
  float *scale, *shift, *arranged, *blended, *partners;

  static int64_t floats_each(const Gather& op) { return round_up(int64_t{op.y.w} * op.y.c, kLineFloats); }

  GatherRows(const Gather& op, float* scratch)
      : scale(scratch),
        shift(scale + floats_each(op)),
        arranged(shift + floats_each(op)),
        blended(arranged + floats_each(op)),
        partners(blended + floats_each(op)) {
    for (int64_t j = 0; j < op.y.w; ++j) {
      std::copy_n(op.scale.data(), op.y.c, scale + j * op.y.c);
      std::copy_n(op.shift.data(), op.y.c, shift + j * op.y.c);
    }
  }
};

// One image of the batch, before any mixing.
template <class Source>
class AugmentedImage {
 public:
  AugmentedImage(const Gather& op, int64_t place, const GatherRows& scratch)
      : op_(op),
        scratch_(scratch),
        count_(int64_t{op.y.w} * op.y.c),
        source_count_(int64_t{op.y.w} * op.source.c),
        image_(op.source.data<Source>() + sample_in(op.batch, place, op.source) * op.y.h * source_count_),
        view_(op.augment, op.y.h, op.y.w) {
    if (!op.stream.clock) return;
    view_.draw(op.augment, op.stream.key, current_step(op.stream.clock), op.stream.first + uint32_t(place));
  }

  void write_row(int i, float* y) const {
    const int w = op_.y.w, pitch = op_.y.c;
    const Range shown = Range{view_.shown(i).begin, view_.shown(i).end}.within({0, w});
    if (!shown.empty()) write_source(view_.source_row(i), shown, y);
    const auto blank = [&](Range columns) {
      columns = columns.within({0, w});
      if (!columns.empty()) std::fill_n(y + columns.begin * pitch, columns.size() * pitch, 0.0f);
    };
    blank({0, shown.begin});
    blank({shown.end, w});
    blank({view_.cut(i).begin, view_.cut(i).end});
    for (int64_t j = 0; pitch > op_.channels && j < count_; j += pitch) {
      std::fill(y + j + op_.channels, y + j + pitch, 0.0f);
    }
  }

 private:
  void write_source(int row, Range columns, float* y) const {
    if (view_.cropped) {
      resample(row, columns, scratch_.arranged);
      return normalise(scratch_.arranged, y);
    }
    const Source* line = image_ + row * source_count_;
    if (columns.size() == op_.y.w && !view_.mirrored() && source_count_ == count_) return normalise(line, y);
    Source* arranged = reinterpret_cast<Source*>(scratch_.arranged);
    arrange(line, columns, arranged);
    normalise(arranged, y);
  }

  void arrange(const Source* line, Range columns, Source* arranged) const {
    with_channels(op_.channels, [&](auto constant) {
      const int channels = constant;
      const ptrdiff_t pitch = op_.y.c, source_pitch = op_.source.c, channel_step = source_pitch > 1;
      const ptrdiff_t step = view_.mirrored() ? -source_pitch : source_pitch;
      const Source* from = line + view_.source_column(columns.begin) * source_pitch;
      Source* to = arranged + columns.begin * pitch;
      for (int64_t left = columns.size(); left > 0; --left, from += step, to += pitch) {
        MINIDNN_UNROLL
        for (int c = 0; c < channels; ++c) to[c] = from[c * channel_step];
      }
    });
  }

  // Blends the two rows first, which takes whole vectors.
  void resample(int row, Range columns, float* arranged) const {
    const CropAxis::Tap down = view_.rows(row);
    const Source *upper = image_ + down.first * source_count_, *lower = image_ + down.second * source_count_;
    float* line = scratch_.blended;
    for (int64_t j = 0; j < source_count_; j += kLanes) {
      store(line + j, load(upper + j) + (load(lower + j) - load(upper + j)) * down.share);
    }
    with_channels(op_.channels, [&, view = view_](auto constant) {
      const int channels = constant;
      const ptrdiff_t pitch = op_.y.c, source_pitch = op_.source.c, channel_step = source_pitch > 1;
      for (int64_t j = columns.begin; j < columns.end; ++j) {
        const CropAxis::Tap across = view.columns(view.source_column(j));
        const float *left = line + across.first * source_pitch, *right = line + across.second * source_pitch;
        MINIDNN_UNROLL
        for (int c = 0; c < channels; ++c) {
          const float value = left[c * channel_step];
          arranged[j * pitch + c] = value + (right[c * channel_step] - value) * across.share;
        }
      }
    });
  }

  template <class Value>
  void normalise(const Value* x, float* y) const {
    const int64_t count = count_;
    const float *scale = scratch_.scale, *shift = scratch_.shift;
    const auto rule = [gain = view_.gain, offset = view_.offset](auto value, auto scale, auto shift) {
      return (value * scale + shift) * gain + offset;
    };
    for (int64_t i = 0; count < kLanes && i < count; ++i) y[i] = rule(float(x[i]), scale[i], shift[i]);
    for (int64_t i = 0; count >= kLanes && i < count; i += kLanes) {
      const int64_t at = std::min(i, count - kLanes);  // The last vector overlaps the one before.
      store(y + at, rule(load(x + at), load(scale + at), load(shift + at)));
    }
  }

  const Gather& op_;
  const GatherRows& scratch_;
  const int64_t count_, source_count_;  // In a row.
  const Source* image_;
  ImageView view_;
};

void blend(const float* other, float share, int64_t count, float* y) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(y + i, load(y + i) + (load(other + i) - load(y + i)) * share);
  for (; i < count; ++i) y[i] += (other[i] - y[i]) * share;
}

template <class Source>
void gather(const Gather& op, Range rows, float* memory) {
  const int64_t h = op.y.h, count = int64_t{op.y.w} * op.y.c;
  const GatherRows scratch(op, memory);
  for (int64_t place = rows.begin / h; place * h < rows.end; ++place) {
    const Range own = rows.within({place * h, (place + 1) * h});
    const Mix mix = mix_of(op.augment.mixup, op.stream, place, op.y.n);
    const AugmentedImage<Source> image(op, place, scratch);
    const auto partner = mix.share > 0 ? AugmentedImage<Source>(op, mix.partner, scratch) : image;
    for (int64_t row = own.begin; row < own.end; ++row) {
      float* y = op.y.data() + row * count;
      image.write_row(row - place * h, y);
      if (mix.share == 0) continue;
      partner.write_row(row - place * h, scratch.partners);
      blend(scratch.partners, mix.share, count, y);
    }
  }
}

}  // namespace

Kernel prepare(const Gather& op, Context& context) {
  const auto kernel = op.source.dtype == DType::u8 ? gather<uint8_t> : gather<float>;
  const Range rows{0, int64_t{op.y.n} * op.y.h};
  const int64_t tasks = context.tasks_for(rows.size(), int64_t{op.y.w} * op.y.c);
  context.reserve(&Worker::tile, GatherRows::kCount * GatherRows::floats_each(op));
  return {"gather", [&op, &context, kernel, rows, tasks] {
            context.for_each(
                tasks, [&](int64_t task, Worker& worker) { kernel(op, rows.part(task, tasks), worker.tile.data()); });
          }};
}

}  // namespace minidnn::cpu
