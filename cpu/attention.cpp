// Multi-head attention, one head and one strip of queries at a time. A head's q, k and v are first copied out and
// padded to whole vectors, which suits gemm whatever the head's size. A strip's scores are kept transposed, as
// [keys][queries], so that the softmax runs down the rows and never across a vector's lanes. Forward, threads share
// the strips. Backward they share the heads, since every strip adds to all the gradients of its keys and values.
#include <cmath>

#include "cpu/gemm.h"
#include "cpu/sums.h"

namespace minidnn::cpu {
namespace {

constexpr int kMostQueries = 144;  // In a strip: enough to repay packing k and v, while its scores stay in L2.
constexpr int kRowsAhead = 12;

// What all of an op's tasks share.
struct AttentionShape {
  int64_t tokens, head_size, channels;
  int64_t width;  // Of a head's copy.
  int64_t strips, score_stride;
  float scale;
  bool bf16;

  template <class AttentionOp>
  AttentionShape(const AttentionOp& op, const Context& context)
      : tokens(int64_t{op.qkv.h} * op.qkv.w),
        head_size(op.head_size),
        channels(op.heads * op.head_size),
        width(round_up(head_size, kLanes)),
        strips(ceil_div(tokens, kMostQueries)),
        score_stride(staggered(std::min<int64_t>(tokens, kMostQueries))),
        scale(1 / std::sqrt(float(head_size))),
        bf16(context.bf16) {}

  Range strip(int64_t index) const { return Range{0, tokens}.part(index, strips, kLanes); }
  int64_t copy_floats() const { return round_up(tokens, kLanes) * width; }
  int64_t score_floats() const { return tokens * score_stride; }
};

// One head of one sample, and the products on it. Its matrices lie in a worker's scratch space.
class Head {
 public:
  enum Part { kQueries, kKeys, kValues };  // An output and its gradient have only the first.

  Head(const AttentionShape& shape, int64_t sample, int64_t head, Worker& worker)
      : s_(shape), sample_(sample), head_(head), worker_(worker), free_(worker.block.data()) {}

  float* new_copy() { return std::exchange(free_, free_ + s_.copy_floats()); }
  float* new_scores() { return std::exchange(free_, free_ + s_.score_floats()); }

  // A copy of these tokens, with zeros to fill whole vectors both ways.
  const float* read(const Tensor& from, Part part, Range tokens) {
    const int64_t width = s_.width, size = s_.head_size, pitch = from.c;
    float *copy = new_copy(), *to = copy;
    const float* row = find(from, part, tokens.begin);
    for (int64_t i = 0; i < tokens.size(); ++i, row += pitch, to += width) {
      // Rows lie a page or more apart, which the processor does not foresee.
      for (int j = 0; j < size; j += kLineFloats) fetch_to_l2(row + kRowsAhead * pitch + j);
      for (int j = 0; j < width; j += kLanes) store(to + j, first_lanes(load(row + j), size - j));
    }
    clear(to, (round_up(tokens.size(), kLanes) - tokens.size()) * width);
    return copy;
  }

  // Writes row i of a copy times factor(i). Beside it lies another head's, so nothing may overhang.
  template <class Factor>
  void write(const float* from, const Out& out, Part part, Range tokens, const Factor& factor) const {
    const int64_t size = s_.head_size, pitch = out.c;
    float* to = find(out, part, tokens.begin);
    for (int64_t i = 0; i < tokens.size(); ++i, from += s_.width, to += pitch) {
      const float by = factor(i);
      int j = 0;
      for (; j + kLanes <= size; j += kLanes) store(to + j, load(from + j) * by);
      for (; j < size; ++j) to[j] = from[j] * by;
    }
  }

  // Clears the channels of these tokens from `used` on, if this is the first head.
  void clear_padding(const Out& out, int64_t used, Range tokens) const {
    for (int64_t i = tokens.begin; head_ == 0 && used < out.c && i < tokens.end; ++i) {
      std::fill_n(find(out, kQueries, i) + used, out.c - used, 0.0f);
    }
  }

  // scores[key][query] = by_key[key] . by_query[query]
  void dot_products(const float* by_key, const float* by_query, int64_t queries, float* scores) const {
    const Right right{by_query, s_.width, Right::kTransposed};
    multiply({s_.tokens, round_up(queries, kLanes), s_.width, {by_key, s_.width}, right, {scores, s_.score_stride}});
  }

  // by_query[query] = the sum of scores[key][query] * by_key[key]
  void sum_over_keys(const float* scores, const float* by_key, int64_t queries, float* by_query) const {
    const Left left{scores, s_.score_stride, Left::kTransposed};
    multiply({queries, s_.width, s_.tokens, left, {by_key, s_.width}, {by_query, s_.width}});
  }

  // by_key[key] (+)= the sum of scores[key][query] * by_query[query]
  void sum_over_queries(const float* scores, const float* by_query, Range queries, float* by_key) const {
    const Result result{by_key, s_.width, queries.begin > 0};
    multiply({s_.tokens, s_.width, queries.size(), {scores, s_.score_stride}, {by_query, s_.width}, result});
  }

 private:
  float* find(const Tensor& tensor, Part part, int64_t token) const {
    return tensor.data() + (sample_ * s_.tokens + token) * tensor.c + part * s_.channels + head_ * s_.head_size;
  }

  void multiply(Product product) const {
    product.bf16 = s_.bf16;
    gemm(product, worker_);
  }

  const AttentionShape& s_;
  int64_t sample_, head_;
  Worker& worker_;
  float* free_;
};

// Turns one vector of queries' scores into exp((score - largest) * scale).
struct Exponentials {
  Vec largest, total{};

  Exponentials(float* scores, int64_t keys, int64_t stride, float scale) {
    Vec top = load(scores), sum{};
    for (int64_t key = 1; key < keys; ++key) top = math::at_least(top, load(scores + key * stride));
    for (int64_t key = 0; key < keys; ++key) {
      const Vec weight = math::exp2((load(scores + key * stride) - top) * (scale * math::kLog2E));
      store(scores + key * stride, weight);
      sum += weight;
    }
    largest = top;
    total = sum;
  }
};

constexpr int kForwardCopies = 4;

void attention_forward(const AttentionForward& op, const AttentionShape& s, int64_t task, Worker& worker) {
  const int64_t index = task / s.strips;
  const Range queries = s.strip(task % s.strips), all{0, s.tokens};
  Head head(s, index / op.heads, index % op.heads, worker);
  const float* q = head.read(op.qkv, Head::kQueries, queries);
  const float* k = head.read(op.qkv, Head::kKeys, all);
  float *scores = head.new_scores(), *y = head.new_copy();
  float largest[kMostQueries], totals[kMostQueries];

  head.dot_products(k, q, queries.size(), scores);
  for (int i = 0; i < queries.size(); i += kLanes) {
    const Exponentials exponentials(scores + i, s.tokens, s.score_stride, s.scale);
    store(largest + i, exponentials.largest);
    store(totals + i, exponentials.total);
  }
  head.sum_over_keys(scores, head.read(op.qkv, Head::kValues, all), queries.size(), y);

  head.write(y, op.y, Head::kQueries, queries, [&](int64_t i) { return 1 / totals[i]; });
  head.clear_padding(op.y, s.channels, queries);
  for (int i = 0; op.log_sum && i < queries.size(); ++i) {
    op.log_sum.data()[index * s.tokens + queries.begin + i] = largest[i] * s.scale + std::log(totals[i]);
  }
}

constexpr int kBackwardCopies = 8;

// With p the softmax and dp = dy v^T, the scores' gradient is p * (dp - dy . y).
void attention_backward(const AttentionBackward& op, const AttentionShape& s, int64_t index, Worker& worker) {
  const Range all{0, s.tokens};
  const float scale = s.scale;
  Head head(s, index / op.heads, index % op.heads, worker);
  const float* q = head.read(op.qkv, Head::kQueries, all);
  const float *k = head.read(op.qkv, Head::kKeys, all), *v = head.read(op.qkv, Head::kValues, all);
  const float *y = head.read(op.y, Head::kQueries, all), *dy = head.read(op.dy, Head::kQueries, all);
  float *dq = head.new_copy(), *dk = head.new_copy(), *dv = head.new_copy();
  float *p = head.new_scores(), *dp = head.new_scores();

  for (int64_t strip = 0; strip < s.strips; ++strip) {
    const Range queries = s.strip(strip);
    const int64_t first = queries.begin * s.width, count = queries.size(), stride = s.score_stride;
    float log_sums[kMostQueries] = {}, offsets[kMostQueries] = {};
    std::copy_n(op.log_sum.data() + index * s.tokens + queries.begin, count, log_sums);
    for (int64_t i = 0, row = first; i < count; ++i, row += s.width) {
      Vec products{};
      for (int64_t j = row; j < row + s.width; j += kLanes) products += load(dy + j) * load(y + j);
      offsets[i] = lane_sum(products)[0];
    }

    head.dot_products(k, q + first, count, p);
    head.dot_products(v, dy + first, count, dp);
    for (int64_t row = 0, end = s.score_floats(); row < end; row += stride) {
      for (int i = 0; i < count; i += kLanes) {
        const Vec weight = math::exp(load(p + row + i) * scale - load(log_sums + i));
        store(p + row + i, weight);
        store(dp + row + i, weight * (load(dp + row + i) - load(offsets + i)));
      }
    }
    head.sum_over_queries(p, dy + first, queries, dv);
    head.sum_over_queries(dp, q + first, queries, dk);
    head.sum_over_keys(dp, k, count, dq + first);
  }

  const auto scaled = [&](int64_t) { return scale; };
  head.write(dq, op.dqkv, Head::kQueries, all, scaled);
  head.write(dk, op.dqkv, Head::kKeys, all, scaled);
  head.write(dv, op.dqkv, Head::kValues, all, [](int64_t) { return 1.0f; });
  head.clear_padding(op.dqkv, 3 * s.channels, all);
}

}  // namespace

Kernel prepare(const AttentionForward& op, Context& context) {
  const AttentionShape shape(op, context);
  context.reserve(&Worker::block, kForwardCopies * shape.copy_floats() + shape.score_floats());
  return {"attention", [&op, &context, shape] {
            context.for_each(int64_t{op.qkv.n} * op.heads * shape.strips,
                             [&](int64_t task, Worker& worker) { attention_forward(op, shape, task, worker); });
          }};
}

Kernel prepare(const AttentionBackward& op, Context& context) {
  const AttentionShape shape(op, context);
  context.reserve(&Worker::block, kBackwardCopies * shape.copy_floats() + 2 * shape.score_floats());
  return {"attention", [&op, &context, shape] {
            context.for_each(int64_t{op.qkv.n} * op.heads,
                             [&](int64_t task, Worker& worker) { attention_backward(op, shape, task, worker); });
          }};
}

}  // namespace minidnn::cpu
