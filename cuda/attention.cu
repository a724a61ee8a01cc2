// Multi-head attention that keeps the scores in registers (Dao, Fu, Ermon, Rudra and Ré, 2022): on tensor cores in
// bf16, and on the ordinary ones in fp32. attention_tiles.h has the layouts.
//
// Forward, a block owns queries, and rescales its sums whenever a row's largest score grows. Backward is two kernels
// that each compute the scores again: one owns queries, and the other keys and values. One kernel could do with five
// products instead of their seven, but its blocks would have to add to the same gradients in whatever order they ran.
#include "cuda/attention_tiles.h"

namespace minidnn::cuda {
namespace attention {
namespace {

constexpr float kLog2E = 1.44269504f;

enum Part { kQueries, kKeys, kValues };

// A block's share: a band of the results, for kOwned tokens of one head.
struct Share {
  int image, head, top, band;
};

struct Heads {
  int images, tokens, size;
  Divisor count, tiles, bands;
  float scale;  // Of the scores.

  Heads(const Tensor& qkv, int count, int size)
      : images(qkv.n),
        tokens(qkv.h * qkv.w),
        size(size),
        count(count),
        tiles(ceil_div(tokens, kOwned)),
        bands(ceil_div(size, kBand)),
        scale(1 / std::sqrt(float(size))) {}

  // Blocks that stream the same tokens are neighbours, and so find them in L2.
  Shape shape(size_t shared_bytes) const {
    return {dim3(images * count.value() * tiles.value() * bands.value()), kThreads, shared_bytes};
  }
  MINIDNN_DEVICE Share share() const {
    const auto [place, band] = bands.divide(blockIdx.x);
    const auto [matrix, tile] = tiles.divide(place);
    const auto [image, head] = count.divide(matrix);
    return {image, head, tile * kOwned, band};
  }

  // Where the block's head starts, in a table that has `length` entries for each.
  MINIDNN_DEVICE int64_t row(const Share& s, int length) const {
    return (int64_t{s.image} * count.value() + s.head) * length;
  }
};

// A tensor whose tokens each hold all heads of one part or of three, and then padding.
template <class T>
struct Tokens {
  T* data;
  int pitch;

  Tokens(const Tensor& tensor) : data(tensor.data<T>()), pitch(tensor.c) {}

  MINIDNN_DEVICE Matrix<T> head(const Heads& heads, const Share& s, Part part = kQueries) const {
    const int channel = (part * heads.count.value() + s.head) * heads.size;
    return {data, unsigned(s.image * heads.tokens * pitch + channel), pitch, heads.tokens, heads.size};
  }

  // Stores a block's results through `tile`. The whole block must call it.
  MINIDNN_DEVICE void write(const Heads& heads, const Share& s, Part part, const Tile<T, kOwned>& tile,
                            const Sums<kBand>& sums, float upper, float lower) const {
    __syncthreads();  // The sums overwrite rows that other threads may still be reading.
    tile.put(sums, upper, lower);
    __syncthreads();  // Each thread stores sums that other warps put.
    tile.drain(head(heads, s, part).from(s.top, s.band));
  }

  MINIDNN_DEVICE void clear_padding(const Heads& heads, const Share& s, int parts) const {
    const int token = s.top + threadIdx.x;
    if (s.head != 0 || s.band != 0 || threadIdx.x >= kOwned || token >= heads.tokens) return;
    MINIDNN_ROLLED
    for (int channel = parts * heads.count.value() * heads.size; channel < pitch; ++channel) {
      data[(s.image * heads.tokens + token) * pitch + channel] = T{};
    }
  }
};

// Over the four lanes that share a row.
MINIDNN_DEVICE float row_sum(float v) {
  v += ptx::shuffle_xor(v, 1);
  return v + ptx::shuffle_xor(v, 2);
}
MINIDNN_DEVICE float row_max(float v) {
  v = fmaxf(v, ptx::shuffle_xor(v, 1));
  return fmaxf(v, ptx::shuffle_xor(v, 2));
}

// Keeps the zeros that fill up the last tile of keys out of the softmax.
template <int kRows>
MINIDNN_DEVICE void keep_first(int keys, Sums<kRows>& scores) {
  if (keys >= kRows) return;
  for_each_sum<kRows>([&](int j, int e) { scores[j][e] = column_of(j, e) < keys ? scores[j][e] : -INFINITY; });
}

// The tokens that pass in one step: what the registers hold, and in fp32 what shared memory does.
template <class T>
constexpr int kForwardStep = std::is_same_v<T, Bf16> ? 64 : 32;
constexpr int kBackwardStep = 32;
template <class T>
using ForwardPipeline = Pipeline<T, 1, kForwardStep<T>>;
template <class T>
using BackwardPipeline = Pipeline<T, 2, kBackwardStep>;

template <class T>
constexpr bool kIsMissing = std::is_same_v<T, Bf16> && !ptx::kHasBf16;

template <class T>
struct Args {
  Heads heads;
  Tokens<const T> qkv;
  float* log_sum;
  Tokens<T> y;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3) attention_forward(const Args<T> a) {
  if (kIsMissing<T>) return __trap();
  constexpr int kStep = kForwardStep<T>;
  const Heads& heads = a.heads;
  const Share s = heads.share();
  const ForwardPipeline<T> tiles{{a.qkv.head(heads, s).from(s.top, 0)},
                                 {a.qkv.head(heads, s, kKeys), a.qkv.head(heads, s, kValues)},
                                 heads.bands.value(),
                                 s.band};
  const bool has_tokens = s.top + warp_top() < heads.tokens;  // Other warps only copy.
  const float scale = heads.scale * kLog2E;                   // Powers of two take one instruction.

  Sums<kBand> y = {};
  float largest[2] = {-INFINITY, -INFINITY}, total[2] = {};
  MINIDNN_ROLLED
  for (int top = 0; top < heads.tokens; top += kStep) {
    Sums<kStep> p = {};
    tiles.for_each_band(top, [&] {
      if (has_tokens) add_dots<kStep>(p, tiles.own(0), tiles.passing(top, 0));
    });
    if (!has_tokens) continue;
    keep_first<kStep>(heads.tokens - top, p);

    float best[2] = {-INFINITY, -INFINITY}, shrink[2];
    for_each_sum<kStep>([&](int j, int e) { best[e / 2] = fmaxf(best[e / 2], p[j][e]); });
    MINIDNN_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float before = largest[i];
      largest[i] = fmaxf(before, row_max(best[i]) * scale);
      shrink[i] = ptx::exp2(before - largest[i]);
      total[i] *= shrink[i];
    }
    for_each_sum<kStep>([&](int j, int e) {
      p[j][e] = ptx::exp2(p[j][e] * scale - largest[e / 2]);
      total[e / 2] += p[j][e];
    });
    for_each_sum<kBand>([&](int j, int e) { y[j][e] *= shrink[e / 2]; });
    add_weighted<kStep>(y, p, tiles.passing(top, 1));
  }

  MINIDNN_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int token = s.top + row_of(2 * i);
    total[i] = row_sum(total[i]);
    if (a.log_sum && s.band == 0 && lane() % 4 == 0 && token < heads.tokens) {
      a.log_sum[heads.row(s, heads.tokens) + token] = largest[i] / kLog2E + logf(total[i]);
    }
  }
  a.y.write(heads, s, kQueries, tiles.own(0), y, 1 / total[0], 1 / total[1]);
  a.y.clear_padding(heads, s, 1);
}

// What the backward pass needs of a query: p = 2^(its scaled score - log2_sum), and dscore = p * (dy . v - mean_slope).
struct alignas(8) Query {
  float log2_sum, mean_slope;
};

template <class T>
struct GradArgs {
  Heads heads;
  Tokens<const T> qkv, y, dy;
  const float* log_sum;
  Query* queries;  // [images, heads, whole tiles of tokens]: from the first kernel to the second.
  Tokens<T> dqkv;

  MINIDNN_DEVICE Query* queries_of(const Share& s) const {
    return queries + heads.row(s, heads.tiles.value() * kOwned);
  }
};

MINIDNN_DEVICE float to_float(float value) { return value; }
MINIDNN_DEVICE float to_float(Bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

// The mean slope is y . dy. A token past the last gets a p of 0. The whole warp must call it.
template <class T>
MINIDNN_DEVICE Query describe_query(const GradArgs<T>& a, const Share& s, int token) {
  const bool real = token < a.heads.tokens;
  const Matrix<const T> y = a.y.head(a.heads, s).from(real ? token : 0, 0);
  const Matrix<const T> dy = a.dy.head(a.heads, s).from(real ? token : 0, 0);
  float dot = 0;
  if (y.is_aligned()) {
    MINIDNN_ROLLED
    for (int column = lane() % 4 * kGroup; column < y.columns; column += 4 * kGroup) {
      const Group u = load_packed(y.at(0, column), 0).unpack(), v = load_packed(dy.at(0, column), 0).unpack();
      MINIDNN_UNROLL
      for (int j = 0; j < kGroup; ++j) dot += u[j] * v[j];
    }
  } else {
    MINIDNN_ROLLED
    for (int column = lane() % 4; column < y.columns; column += 4)
      dot += to_float(*y.at(0, column)) * to_float(*dy.at(0, column));
  }
  return {real ? a.log_sum[a.heads.row(s, a.heads.tokens) + token] * kLog2E : INFINITY, row_sum(dot)};
}

// The scores, and the products of dy and v, of the block's own tokens with those from `top` on.
template <class T>
MINIDNN_DEVICE void add_both_dots(const BackwardPipeline<T>& tiles, int top, bool has_tokens,
                                  Sums<kBackwardStep>& scores, Sums<kBackwardStep>& slopes) {
  tiles.for_each_band(top, [&] {
    if (!has_tokens) return;
    add_dots<kBackwardStep>(scores, tiles.own(0), tiles.passing(top, 0));
    add_dots<kBackwardStep>(slopes, tiles.own(1), tiles.passing(top, 1));
  });
}

template <class T>
__global__ void __launch_bounds__(kThreads, 3) attention_query_gradient(const GradArgs<T> a) {
  if (kIsMissing<T>) return __trap();
  const Heads& heads = a.heads;
  const Share s = heads.share();
  const BackwardPipeline<T> tiles{{a.qkv.head(heads, s).from(s.top, 0), a.dy.head(heads, s).from(s.top, 0)},
                                  {a.qkv.head(heads, s, kKeys), a.qkv.head(heads, s, kValues)},
                                  heads.bands.value(),
                                  s.band};
  const bool has_tokens = s.top + warp_top() < heads.tokens;
  const float scale = heads.scale * kLog2E;

  Query queries[2];
  MINIDNN_UNROLL
  for (int i = 0; i < 2; ++i) {
    const int token = s.top + row_of(2 * i);
    queries[i] = describe_query(a, s, token);
    if (s.band == 0 && lane() % 4 == 0) a.queries_of(s)[token] = queries[i];
  }

  Sums<kBand> dq = {};
  MINIDNN_ROLLED
  for (int top = 0; top < heads.tokens; top += kBackwardStep) {
    Sums<kBackwardStep> scores = {}, slopes = {};
    add_both_dots(tiles, top, has_tokens, scores, slopes);
    if (!has_tokens) continue;
    keep_first<kBackwardStep>(heads.tokens - top, scores);
    for_each_sum<kBackwardStep>([&](int j, int e) {
      const Query& query = queries[e / 2];
      slopes[j][e] = ptx::exp2(scores[j][e] * scale - query.log2_sum) * (slopes[j][e] - query.mean_slope);
    });
    add_weighted<kBackwardStep>(dq, slopes, tiles.passing(top, 0));
  }
  a.dqkv.write(heads, s, kQueries, tiles.own(0), dq, heads.scale, heads.scale);
  a.dqkv.clear_padding(heads, s, 3);
}

// Here the scores are transposed: a row for each key.
template <class T>
__global__ void __launch_bounds__(kThreads, std::is_same_v<T, Bf16> ? 3 : 2)
    attention_key_gradient(const GradArgs<T> a) {
  if (kIsMissing<T>) return __trap();
  const Heads& heads = a.heads;
  const Share s = heads.share();
  const BackwardPipeline<T> tiles{
      {a.qkv.head(heads, s, kKeys).from(s.top, 0), a.qkv.head(heads, s, kValues).from(s.top, 0)},
      {a.qkv.head(heads, s), a.dy.head(heads, s)},
      heads.bands.value(),
      s.band};
  const bool has_tokens = s.top + warp_top() < heads.tokens;
  const float scale = heads.scale * kLog2E;

  Sums<kBand> dk = {}, dv = {};
  MINIDNN_ROLLED
  for (int top = 0; top < heads.tokens; top += kBackwardStep) {
    Sums<kBackwardStep> p = {}, slopes = {};
    add_both_dots(tiles, top, has_tokens, p, slopes);
    if (!has_tokens) continue;
    const Query* const queries = a.queries_of(s) + top + column_of(0, 0);
    for_each_sum<kBackwardStep>([&](int j, int e) {
      const Query query = queries[8 * j + e % 2];
      p[j][e] = ptx::exp2(p[j][e] * scale - query.log2_sum);
      slopes[j][e] = p[j][e] * (slopes[j][e] - query.mean_slope);
    });
    add_weighted<kBackwardStep>(dv, p, tiles.passing(top, 1));
    add_weighted<kBackwardStep>(dk, slopes, tiles.passing(top, 0));
  }
  a.dqkv.write(heads, s, kKeys, tiles.own(0), dk, heads.scale, heads.scale);
  a.dqkv.write(heads, s, kValues, tiles.own(1), dv, 1, 1);
}

template <class T>
void record_forward(Recorder& recorder, const AttentionForward& op) {
  const Heads heads(op.qkv, op.heads, op.head_size);
  recorder.launch("attention", attention_forward<T>, heads.shape(ForwardPipeline<T>::kSharedBytes),
                  {heads, op.qkv, op.log_sum.data(), op.y});
}

template <class T>
void record_backward(Recorder& recorder, const AttentionBackward& op) {
  const Heads heads(op.qkv, op.heads, op.head_size);
  const Out queries = recorder.scratch(DType::u8, op.qkv.n, op.heads, heads.tiles.value() * kOwned, sizeof(Query));
  const GradArgs<T> args{heads, op.qkv, op.y, op.dy, op.log_sum.data(), queries.data<Query>(), op.dqkv};
  const Shape shape = heads.shape(BackwardPipeline<T>::kSharedBytes);
  recorder.launch("dq", attention_query_gradient<T>, shape, args);
  recorder.launch("dk and dv", attention_key_gradient<T>, shape, args);
}

}  // namespace
}  // namespace attention

void record(Recorder& recorder, const AttentionForward& op) {
  if (op.qkv.dtype == DType::bf16) {
    attention::record_forward<Bf16>(recorder, op);
  } else {
    attention::record_forward<float>(recorder, op);
  }
}

void record(Recorder& recorder, const AttentionBackward& op) {
  if (op.qkv.dtype == DType::bf16) {
    attention::record_backward<Bf16>(recorder, op);
  } else {
    attention::record_backward<float>(recorder, op);
  }
}

}  // namespace minidnn::cuda
