// gemm in scaled 16-bit integers, a stretch of the depth at a time: quantize.h has the arithmetic.
#include "cpu/int16_gemm.h"

namespace minidnn::cpu {
namespace {

constexpr int kMostRows = 480;     // Of the left operand's pairs, which stay in L2, beside...
constexpr int kMostColumns = 256;  // ...this many of a right operand that is quantized here.

// The parts of Worker::packing.
struct Packing {
  static constexpr int kPairs = kScaledDepth / 2;
  float left[kMostRows * kPairsStride], left_scales[kMostRows];
  float right[kPairs * staggered(kMostColumns + kLanes)], right_scales[kMostColumns + kLanes];
  float panel[kScaledDepth * kMaxPanelVectors * kLanes];  // In fp32, on its way from a transposed operand.
};
static_assert(sizeof(Packing) <= kPackingFloats * sizeof(float));

class Int16Product {
 public:
  Int16Product(const Product& p, const Share& share, Worker& worker)
      : p_(p), share_(share), worker_(worker), packing_(*worker.packing.data<Packing>()), form_{p.depth, p.columns} {}

  void run() const {
    const int64_t row_parts = ceil_div(share_.rows.size(), kMostRows);
    const int64_t band = p_.right.layout == Right::kQuantized ? share_.panels.size()
                         : p_.right.layout == Right::kPlain   ? kMostColumns / (kPanelVectors * kLanes)
                                                              : 1;
    for (int64_t part = 0; part < row_parts; ++part) {
      const Range rows = share_.rows.part(part, row_parts, kPanelRows);
      for (int64_t index = 0; index < form_.stretches(); ++index) {
        const Stretch stretch = form_.stretch(index);
        const Left left = quantize_left(rows, stretch.depth);
        for (int64_t panel = share_.panels.begin; panel < share_.panels.end; panel += band) {
          multiply_band(left, rows, share_.panels.within({panel, panel + band}), stretch);
        }
      }
    }
  }

 private:
  Left quantize_left(Range rows, Range depth) const {
    const Left from = p_.left.from(rows.begin, depth.begin);
    const bool transposed = from.layout == Left::kTransposed;
    const Quantized to{packing_.left, transposed ? staggered(rows.size()) : kPairsStride, packing_.left_scales};
    if (transposed) {
      quantize_columns(from.data, from.stride, depth.size(), rows.size(), to);
    } else {
      quantize_rows(from.data, from.stride, rows.size(), depth.size(), to);
    }
    return {to.pairs, to.stride, from.layout};
  }

  Quantized quantize_right(Range depth, Range columns) const {
    Right from{packing_.panel, columns.size()};
    if (p_.right.layout == Right::kTransposed) {
      pack_panel(p_.right, depth, columns, packing_.panel, columns.size());
    } else {
      from = p_.right.piece(p_.depth, depth, columns);
    }
    const Quantized to{packing_.right, staggered(columns.size()), packing_.right_scales};
    quantize_columns(from.data, from.stride, depth.size(), columns.size(), to);
    return to;
  }

  // A panel of an operand that came quantized. Asks for the one that follows it meanwhile.
  Quantized given_right(int64_t panel, const Stretch& stretch) const {
    float* data = const_cast<float*>(p_.right.data);
    const bool last = panel + 1 == share_.panels.end;
    if (!last || stretch.depth.end < p_.depth) {
      const Stretch next = last ? form_.stretch(stretch.index + 1) : stretch;
      const Range columns = panel_columns(p_.columns, last ? share_.panels.begin : panel + 1);
      worker_.lookahead.expect_operand(form_.piece(data, next, columns).scales, next.rows() * columns.size());
    }
    return form_.piece(data, stretch, panel_columns(p_.columns, panel));
  }

  void multiply_band(Left left, Range rows, Range panels, const Stretch& stretch) const {
    const bool given = p_.right.layout == Right::kQuantized;
    const Range band = Share{rows, panels}.columns(p_.columns);
    const Quantized own = given ? Quantized{} : quantize_right(stretch.depth, band);
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      const Range columns = panel_columns(p_.columns, panel);
      const Quantized right = given ? given_right(panel, stretch) : own.from_column(columns.begin - band.begin);
      const Operands operands{
          int(pairs_in(stretch.depth.size())), left, right.pairs, right.stride, packing_.left_scales, right.scales};
      multiply_panel(p_, share_, operands, rows, columns, stretch.depth, worker_.lookahead);
    }
  }

  const Product& p_;
  const Share& share_;
  Worker& worker_;
  Packing& packing_;
  const QuantizedForm form_;
};

}  // namespace

void int16_gemm(const Product& product, const Share& share, Worker& worker) {
  Int16Product(product, share, worker).run();
}

}  // namespace minidnn::cpu
