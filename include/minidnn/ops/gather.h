// Building a batch from a data set.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

// See augment.h for what each field does.
struct Augment {
  float flip = 0;
  int shift = 0, cutout = 0;
  float brightness = 0, contrast = 0;
  float crop = 0, mixup = 0;
  MINIDNN_FIELDS(Augment, flip, shift, cutout, brightness, contrast, crop, mixup)
};

// y[i] = augment(source[sample i] * scale + shift). A source with one channel is repeated across
// `channels`; y's channels past that are zero. Without a stream, only `augment.flip` = 1 applies.
struct Gather {
  DataSet source;  // u8 or f32 [samples, h, w, channels or 1].
  Batch batch;
  int channels = 0;
  Tensor scale, shift;  // [1, 1, 1, y.c]
  Augment augment;
  Stream stream;
  // A hint, on a program's first op: every op treats each sample alone, and only the last one's outputs will be read.
  bool predicts = false;
  Out y;  // y.c is a multiple of Traits::input_channel_multiple.
  MINIDNN_OP(Gather, source, batch, channels, scale, shift, augment, stream, predicts, y)

  void check() const {
    MINIDNN_REQUIRE(is_input(y) && channels >= 1 && channels <= y.c);
    MINIDNN_REQUIRE(source && (source.dtype == DType::u8 || source.dtype == DType::f32));
    MINIDNN_REQUIRE(source.h == y.h && source.w == y.w && (source.c == channels || source.c == 1));
    MINIDNN_REQUIRE(is_vector(scale, y.c) && is_vector(shift, y.c));
    MINIDNN_REQUIRE(augment.shift >= 0 && augment.shift <= kMaxExtent);
    MINIDNN_REQUIRE(augment.cutout >= 0 && augment.cutout <= kMaxExtent);
    MINIDNN_REQUIRE(augment.crop >= 0 && augment.crop <= 1 && augment.mixup >= 0);
    MINIDNN_REQUIRE(!stream.clock || is_clock(stream.clock));
    batch.check(y.n);
  }
};

}  // namespace minidnn
