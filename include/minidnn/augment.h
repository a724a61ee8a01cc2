// The random changes made to one training image, the same on every device. In order:
//
//   crop        the least share of its area that a random box has, which is then stretched to the whole image
//   flip        the probability of mirroring it left to right
//   shift       moves it by up to this many pixels each way and crops it; what is uncovered is 0, the mean
//   cutout      the side of a square, centred on any pixel, that is set to 0
//   contrast    multiplies the normalised values by a factor within this much of 1
//   brightness  then adds up to this much either way, in standard deviations
//   mixup       blends it with another image of the batch, each changed as above: see Mix
#pragma once

#include <cmath>

#include "minidnn/ops/gather.h"
#include "minidnn/random.h"

namespace minidnn {

// From 0 up to 1.
MINIDNN_INLINE float unit_draw(uint32_t word) { return float(word >> 8) * 0x1p-24f; }

// What mixup makes of one row of a batch: (1 - share) * its own sample + share * its partner's.
//
// Rows 2k and 2k + 1 are partners, so ranks with even shares of a batch mix as one device would; an odd row out stays
// as it is. The share is u^(1 / alpha) / 2 for a uniform u. That needs no rejection loop, and is the smaller side of
// the usual Beta(alpha, alpha) draw for alpha = 1, and close to it below.
struct Mix {
  int partner;
  float share = 0;

  // The mix that leaves a row alone.
  MINIDNN_INLINE explicit Mix(int row) : partner(row) {}

  MINIDNN_INLINE Mix(float alpha, uint64_t key, uint32_t step, uint32_t first, int row, int rows) : partner(row) {
    if (alpha == 0 || (row ^ 1) >= rows) return;
    partner = row ^ 1;
    share = 0.5f * powf(unit_draw(philox(key, 0, 0, first + row, step).word[3]), 1 / alpha);
  }
};

// One axis of a resized crop, for bilinear interpolation.
class CropAxis {
 public:
  // A pixel of the crop is (1 - share) * the image's pixel `first` + share * its pixel `second`.
  struct Tap {
    int first, second;
    float share;
  };

  MINIDNN_INLINE CropAxis() {}
  // `length` is the crop's share of the image's extent, and `place` runs from 0 at one edge to 1 at the other.
  MINIDNN_INLINE CropAxis(int extent, float length, float place)
      : last_(extent - 1), step_(length), origin_(extent * (1 - length) * place + 0.5f * length - 0.5f) {}

  MINIDNN_INLINE Tap operator()(int index) const {
    const float at = math::at_most(math::at_least(origin_ + step_ * index, 0.0f), float(last_));
    const int first = math::at_most(int(at), last_);  // Above 2^24, last_ may have been rounded up.
    return {first, math::at_most(first + 1, last_), at - first};
  }

 private:
  int last_ = 0;
  float step_ = 1, origin_ = 0;
};

class ImageView {
 public:
  float gain = 1, offset = 0;  // For the normalised value of a pixel that has a source.
  bool cropped = false;        // If so, the source's rows and columns below are those of the crop...
  CropAxis rows, columns;      // ...and these find them in the image.

  // The view that draws nothing: the image itself, or its mirror image if augment.flip is 1.
  MINIDNN_INLINE ImageView(const Augment& augment, int h, int w) : h_(h), w_(w), flip_(augment.flip >= 1) {}

  MINIDNN_INLINE void draw(const Augment& augment, uint64_t key, uint32_t step, uint32_t place) {
    const Random128 a = philox(key, 0, 0, place, step), b = philox(key, 1, 0, place, step);
    flip_ = unit_draw(a.word[0]) < augment.flip;
    down_ = below(a.word[1], 2 * augment.shift + 1) - augment.shift;
    right_ = below(a.word[2], 2 * augment.shift + 1) - augment.shift;
    cut_top_ = below(b.word[0], h_) - augment.cutout / 2;
    cut_left_ = below(b.word[1], w_) - augment.cutout / 2;
    cut_ = augment.cutout;
    gain = 1 + augment.contrast * (2 * unit_draw(b.word[2]) - 1);
    offset = augment.brightness * (2 * unit_draw(b.word[3]) - 1);
    if (augment.crop > 0) draw_crop(augment.crop, philox(key, 2, 0, place, step));
  }

  struct Columns {
    int begin, end;  // They may overhang the image.
    MINIDNN_INLINE bool has(int j) const { return begin <= j && j < end; }
  };

  // In row i of the output: the columns that have a source, and those that are cut out.
  MINIDNN_INLINE Columns shown(int i) const {
    return {right_, right_ + (unsigned(source_row(i)) < unsigned(h_) ? w_ : 0)};
  }
  MINIDNN_INLINE Columns cut(int i) const {
    return {cut_left_, cut_left_ + (unsigned(i - cut_top_) < unsigned(cut_) ? cut_ : 0)};
  }

  MINIDNN_INLINE bool mirrored() const { return flip_; }
  MINIDNN_INLINE int source_row(int i) const { return i - down_; }
  MINIDNN_INLINE int source_column(int j) const { return flip_ ? w_ - 1 - (j - right_) : j - right_; }

  // The source pixel (row * w + column) shown at output pixel (i, j), or -1 where the output is 0.
  MINIDNN_INLINE int source(int i, int j) const {
    return shown(i).has(j) && !cut(i).has(j) ? source_row(i) * w_ + source_column(j) : -1;
  }

 private:
  // The area is uniform, and the box's shape log-uniform from 3/4 to 4/3 of the image's. A side that would overhang
  // is cut to fit, and the other grows to keep the area.
  MINIDNN_INLINE void draw_crop(float least, const Random128& draws) {
    constexpr float kLogMostStretch = 0.287682072f;  // log(4 / 3)
    const float area = least + (1 - least) * unit_draw(draws.word[0]);
    const float stretch = math::exp(kLogMostStretch * (2 * unit_draw(draws.word[1]) - 1));
    const float width = math::at_most(math::at_least(sqrtf(area * stretch), area), 1.0f);
    cropped = true;
    rows = CropAxis(h_, area / width, unit_draw(draws.word[2]));
    columns = CropAxis(w_, width, unit_draw(draws.word[3]));
  }

  MINIDNN_INLINE static int below(uint32_t word, int limit) { return int(uint64_t{word} * uint32_t(limit) >> 32); }

  int h_, w_;
  bool flip_;
  int down_ = 0, right_ = 0, cut_top_ = 0, cut_left_ = 0, cut_ = 0;
};

}  // namespace minidnn
