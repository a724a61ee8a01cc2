// Multiplies two matrices of small whole numbers with the back end's own GEMM core, and says whether the result is
// exact. test_emulator.py builds it against copies of the headers in which `planted(name)` switches on a bug.
#include <cstdio>
#include <string>

static std::string bug;
static bool planted(const char* name) { return bug == name; }

#include "cuda/conv.h"
#include "tests/emulator/emulator.h"

namespace minidnn::cuda {
namespace {

// No tile divides any of these, and the last step is in the stage that the sums overwrite.
constexpr int kM = 72, kN = 40, kK = 424;

struct Plain {
  using Totals = NoTotals;
  static constexpr bool kDeepA = true, kDeepB = false;

  Elements<Bf16> a, b;
  float* c;
  Extents extents;

  int span() const { return 1; }

  template <class Tile>
  struct Loader {
    using Left = MatrixCopies<Bf16, typename Tile::template A<kDeepA>>;
    using Right = MatrixCopies<Bf16, typename Tile::template B<kDeepB>>;
    static constexpr int kStep = Tile::kK, kCopies = Left::kCopies + Right::kCopies;

    Left left;
    Right right;
    int real = kK;

    void copy(int i, char* stage) const {
      if (i < Left::kCopies) return left.copy(i, stage, kK - real, real);
      right.copy(i - Left::kCopies, stage + Tile::kABytes, (kK - real) * kN, real);
    }
    void advance() { real -= kStep; }
    const char* a(const char* stage) const { return stage; }
  };

  template <class Tile>
  void accumulate(Tile& tile, const Block& block) const {
    run_steps<Plain>(tile, Loader<Tile>{{a, kK, block.top, kM}, {b, kN, block.left, kN}});
  }

  template <class Sums>
  void write(int row, int column, Sums sums, NoTotals&) const {
    store(c + row * kN + column, sums(0));
  }
};

float number(int seed, int index) { return float((index * 37 + index / 7 + seed) % 9 - 4); }

// Each in a heap block of its own, with no slack, for AddressSanitizer to guard.
Tensor matrix(DType dtype, int rows, int columns, int seed) {
  Tensor t{std::make_shared<Buffer>(), 0, dtype, 1, 1, rows, columns};
  t.buffer->data = new std::byte[t.bytes()];
  for (int i = 0; i < t.size() && dtype == DType::bf16; ++i) {
    t.data<uint16_t>()[i] = uint16_t(ptx::pack_bf16(number(seed, i), 0));
  }
  return t;
}

bool is_exact() {
  using Tile = std::tuple_element_t<4, Tiles<Bf16>>;
  const Tensor a = matrix(DType::bf16, kM, kK, 1), b = matrix(DType::bf16, kK, kN, 2),
               c = matrix(DType::f32, kM, kN, 0);
  const Product<Plain> product{
      {Elements<Bf16>(a), Elements<Bf16>(b), c.data(), {kM, kN, kK}}, 1, 1, nullptr, nullptr, {}};
  emulator::run_kernel([&] { gemm<Plain, Tile>(product); }, dim3(2), kTileThreads,
                       offer_of<Tile>(kK, false).shared_bytes);
  for (int i = 0; i < kM * kN; ++i) {
    float expected = 0;
    for (int k = 0; k < kK; ++k) expected += number(1, i / kN * kK + k) * number(2, k * kN + i % kN);
    if (c.data()[i] != expected) return false;
  }
  return true;
}

}  // namespace
}  // namespace minidnn::cuda

int main(int, char** arguments) {
  bug = arguments[1];
  try {
    std::puts(minidnn::cuda::is_exact() ? "exact" : "wrong result");
  } catch (const std::runtime_error& error) {
    std::puts(error.what());
  }
}
