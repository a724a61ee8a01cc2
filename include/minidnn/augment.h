// The random changes made to one training image, the same on every device.
//
//   flip        the probability of mirroring it left to right
//   shift       moves it by up to this many pixels each way and crops it; what is uncovered is 0, the mean
//   cutout      the side of a square, centred on any pixel, that is set to 0
//   contrast    multiplies the normalised values by a factor within this much of 1
//   brightness  then adds up to this much either way, in standard deviations
#pragma once

#include "minidnn/ops/gather.h"
#include "minidnn/random.h"

namespace minidnn {

class ImageView {
 public:
  float gain = 1, offset = 0;  // For the normalised value of a pixel that has a source.

  // The view that draws nothing: the image itself, or its mirror image if augment.flip is 1.
  MINIDNN_INLINE ImageView(const Augment& augment, int h, int w) : h_(h), w_(w), flip_(augment.flip >= 1) {}

  MINIDNN_INLINE void draw(const Augment& augment, uint64_t key, uint32_t step, uint32_t place) {
    const Random128 a = philox(key, 0, 0, place, step), b = philox(key, 1, 0, place, step);
    flip_ = unit(a.word[0]) < augment.flip;
    down_ = below(a.word[1], 2 * augment.shift + 1) - augment.shift;
    right_ = below(a.word[2], 2 * augment.shift + 1) - augment.shift;
    cut_top_ = below(b.word[0], h_) - augment.cutout / 2;
    cut_left_ = below(b.word[1], w_) - augment.cutout / 2;
    cut_ = augment.cutout;
    gain = 1 + augment.contrast * (2 * unit(b.word[2]) - 1);
    offset = augment.brightness * (2 * unit(b.word[3]) - 1);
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
  MINIDNN_INLINE static float unit(uint32_t word) { return float(word >> 8) * 0x1p-24f; }
  MINIDNN_INLINE static int below(uint32_t word, int limit) { return int(uint64_t{word} * uint32_t(limit) >> 32); }

  int h_, w_;
  bool flip_;
  int down_ = 0, right_ = 0, cut_top_ = 0, cut_left_ = 0, cut_ = 0;
};

}  // namespace minidnn
