// Multi-head self-attention among the pixels of each sample, which are its tokens. Neither pass stores the scores.
//
// With C = heads * head_size, a token's channels in qkv are C queries, C keys and C values with nothing between them,
// and then padding; head i has channels [i * head_size, (i + 1) * head_size) of each. So a head need not start on a
// vector's boundary. Both ops write zeros to their output's padding. They have no epilogue, because a convolution
// lies on either side.
#pragma once

#include "minidnn/op_parts.h"

namespace minidnn {

constexpr int kMaxHeadSize = 256;

inline void check_attention(const Tensor& qkv, int heads, int head_size, const Tensor& y, const Tensor& log_sum) {
  MINIDNN_REQUIRE(heads >= 1 && head_size >= 1 && head_size <= kMaxHeadSize);
  MINIDNN_REQUIRE(is_activation(qkv) && qkv.c >= 3 * int64_t{heads} * head_size);
  MINIDNN_REQUIRE(is_activation(y) && y.c >= heads * head_size && y.n == qkv.n && y.h == qkv.h && y.w == qkv.w);
  MINIDNN_REQUIRE(!log_sum || has_shape(log_sum, DType::f32, y.n, 1, heads, y.h * y.w));
}

// For each head, y = softmax(scores) v, where scores = q k^T / sqrt(head_size).
struct AttentionForward {
  Tensor qkv;
  int heads = 0, head_size = 0;
  Out log_sum;  // Optional; f32 [n, 1, heads, tokens]: the natural log of each query's sum of exp(score).
  Out y;
  MINIDNN_OP(AttentionForward, qkv, heads, head_size, log_sum, y)

  void check() const { check_attention(qkv, heads, head_size, y, log_sum); }
};

// Computes the scores again, and their softmax from log_sum.
struct AttentionBackward {
  Tensor qkv;
  int heads = 0, head_size = 0;
  Tensor log_sum, y, dy;
  Out dqkv;
  MINIDNN_OP(AttentionBackward, qkv, heads, head_size, log_sum, y, dy, dqkv)

  void check() const {
    check_attention(qkv, heads, head_size, y, log_sum);
    MINIDNN_REQUIRE(log_sum && like(dy, y) && like(dqkv, qkv));
  }
};

}  // namespace minidnn
