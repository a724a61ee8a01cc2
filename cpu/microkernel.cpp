#include "cpu/microkernel.h"

#include "cpu/int16.h"

namespace minidnn::cpu {
namespace {

// Steps through the depth between two turns at prefetching: about 24 cycles of a full panel's work.
constexpr int kTurn = kPanelVectors == 4 ? 2 : 4;

struct Fp32Sums {
  using Sum = Vec;
  static constexpr bool kScaled = false;
  static constexpr int kProducts = 1;  // In each lane, at each step.

  MINIDNN_INLINE static Sum add_product(Sum sum, Vec a, Vec b) { return sum + a * b; }
};

struct Int16Sums {
  using Sum = IntVec;
  static constexpr bool kScaled = true;
  static constexpr int kProducts = 2;

  MINIDNN_INLINE static Sum add_product(Sum sum, Vec a, Vec b) { return dot_pairs(sum, IntVec(a), IntVec(b)); }
};

// Keeps the compiler from deriving, and then spilling, an address for each line.
template <class T>
MINIDNN_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// One tile's sums, in registers.
template <class Sums, Left::Layout kLayout, int kVectors, int kRows>
class Tile {
 public:
  // For the strip's first rows.
  MINIDNN_INLINE explicit Tile(const Strip& s)
      : s_(s), a_(s.a.data), b_(s.b), index_(s.a.depth), a_stride_(s.a.stride), b_stride_(s.b_stride) {
    MINIDNN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (kLayout == Left::kIndexed) indexed_rows_[i] = a_ + s.a.rows[i];
      MINIDNN_UNROLL
      for (int j = 0; j < kVectors; ++j) sums_[i][j] = typename Sums::Sum{};
    }
  }

  // Goes through the depth, and meanwhile asks for a few lines at each turn.
  MINIDNN_INLINE void multiply(Lookahead& lookahead, int later_step) {
    const int turns = unsigned(s_.depth) / kTurn;
    Wanted::Walk soon = lookahead.soon.take(turns, 2 * kLineBytes), later = lookahead.later.take(turns, later_step);
    const ptrdiff_t* wanted = s_.wanted;
    const auto fetch_row = [&, corner = reinterpret_cast<const std::byte*>(s_.c)]() __attribute__((always_inline)) {
      MINIDNN_UNROLL
      for (size_t at = 0; at < kVectors * sizeof(Vec); at += kLineBytes) fetch_to_l2(corner + *wanted + at);
      wanted += *wanted != 0;
    };
    for (int turn = turns; turn > 0; --turn, soon.at += soon.step, later.at += later.step) {
      fetch_row();
      MINIDNN_UNROLL
      for (int k = 0; k < kTurn; ++k) {
        if (k % (kTurn / 2) == 0) fetch_to_l2(soon.at + k / (kTurn / 2) * kLineBytes);
        step();
      }
      fetch_to_l2(later.at);
      fetch_to_l2(later.at + later.step / 2);
    }
#pragma GCC unroll 1
    for (int k = s_.depth - turns * kTurn; k > 0; --k) step();
    while (*wanted) fetch_row();
  }

  MINIDNN_INLINE void write() const {
    float* c = s_.c;
    const float *addend = s_.addend, *row_scales = s_.a_scales;
    const ptrdiff_t c_stride = s_.c_stride, addend_stride = s_.addend_stride;
    const Vec floor = splat(s_.floor);
    Vec column_scales[kVectors];
    MINIDNN_UNROLL
    for (int j = 0; j < kVectors; ++j) column_scales[j] = Sums::kScaled ? load(s_.b_scales + j * kLanes) : splat(1);
    MINIDNN_UNROLL
    for (int i = 0; i < kRows; ++i, c = opaque(c + c_stride), addend = opaque(addend + addend_stride)) {
      const float row_scale = Sums::kScaled ? row_scales[i] : 1;
      MINIDNN_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        // One scale after the other: their product could underflow where the result does not.
        const Vec sum = __builtin_convertvector(sums_[i][j], Vec) * column_scales[j];
        store(c + j * kLanes, math::at_least(sum * row_scale + load(addend + j * kLanes), floor));
      }
    }
  }

 private:
  MINIDNN_INLINE float left(int row) const {
    if (kLayout == Left::kIndexed) return indexed_rows_[row][*index_];
    if (kLayout == Left::kTransposed) return a_[row];
    return a_[row * (Sums::kScaled ? kPairsStride : a_stride_)];
  }

  MINIDNN_INLINE void step() {
    Vec right[kVectors];
    MINIDNN_UNROLL
    for (int j = 0; j < kVectors; ++j) right[j] = load(b_ + j * kLanes);
    MINIDNN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec broadcast = splat(left(i));
      MINIDNN_UNROLL
      for (int j = 0; j < kVectors; ++j) sums_[i][j] = Sums::add_product(sums_[i][j], broadcast, right[j]);
    }
    a_ += kLayout == Left::kTransposed ? a_stride_ : 1;
    index_ += kLayout == Left::kIndexed;
    b_ += b_stride_;
  }

  const Strip& s_;
  const float *a_, *b_, *indexed_rows_[kRows];
  const int32_t* index_;
  const ptrdiff_t a_stride_, b_stride_;
  typename Sums::Sum sums_[kRows][kVectors];
};

template <class Sums, Left::Layout kLayout, int kVectors, int kRows>
void microkernel(Strip& strip, int tiles, Lookahead& lookahead) {
  constexpr int kTurnProducts = kTurn * kRows * kVectors * kLanes * Sums::kProducts;
  const int later_step = std::min<float>(lookahead.pace * kTurnProducts + 1, 2 * kLineBytes);
  const int most_unfinished = aliases(strip.c_stride) ? kRows : 48;  // Rows, which must stay in L1.
  for (int unfinished = 0; tiles > 0; --tiles) {
    Strip& s = *opaque(&strip);
    Tile<Sums, kLayout, kVectors, kRows> tile(s);
    tile.multiply(lookahead, later_step);
    tile.write();
    if (kLayout == Left::kIndexed) s.a.rows += kRows;
    if (kLayout != Left::kIndexed) s.a.data += kLayout == Left::kPlain ? kRows * s.a.stride : kRows;
    if (Sums::kScaled) s.a_scales += kRows;
    s.addend += kRows * s.addend_stride;
    s.c += kRows * s.c_stride;
    if (s.finisher && ((unfinished += kRows) >= most_unfinished || tiles == 1)) {
      (*s.finisher)({s.c - s.finisher->output() - unfinished * s.c_stride, unfinished, kVectors * kLanes, s.c_stride});
      unfinished = 0;
    }
  }
}

// Counts down from the largest tile to the one asked for.
template <class Sums, Left::Layout kLayout, int kVectors = kMaxPanelVectors, int kRows = tile_rows(kVectors)>
Microkernel with_shape(int vectors, int rows) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return with_shape<Sums, kLayout, kVectors - 1>(vectors, rows);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return with_shape<Sums, kLayout, kVectors, kRows - 1>(vectors, rows);
  }
  return microkernel<Sums, kLayout, kVectors, kRows>;
}

}  // namespace

Microkernel microkernel_for(const Strip& strip, int rows) {
  const Left::Layout layout = strip.a.layout;
  if constexpr (kInt16Built) {
    if (strip.a_scales && layout == Left::kPlain) return with_shape<Int16Sums, Left::kPlain>(strip.vectors, rows);
    if (strip.a_scales) return with_shape<Int16Sums, Left::kTransposed>(strip.vectors, rows);
  }
  if (layout == Left::kPlain) return with_shape<Fp32Sums, Left::kPlain>(strip.vectors, rows);
  if (layout == Left::kTransposed) return with_shape<Fp32Sums, Left::kTransposed>(strip.vectors, rows);
  return with_shape<Fp32Sums, Left::kIndexed>(strip.vectors, rows);
}

}  // namespace minidnn::cpu
