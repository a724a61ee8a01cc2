// Host twins of the instructions in cuda/ptx.h.
#include "cuda/ptx.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/fragments.h"

namespace emulator {
namespace {

bool is_aligned(const void* pointer) { return uintptr_t(pointer) % 16 == 0; }

void require_bf16() { require(card.capability >= 80, "a bf16 instruction ran on a card before sm_80"); }

// A card would only be slower, but the swizzle exists to prevent this, and no result shows it.
template <bool kTranspose>
void load_without_conflicts(void* const (&lanes)[kWarp]) {
  unsigned banks[4] = {};
  for (int lane = 0; lane < kWarp; ++lane) {
    banks[lane / 8] |= 1 << uintptr_t(static_cast<LoadOperands*>(lanes[lane])->row) / 16 % 8;
  }
  expect((banks[0] & banks[1] & banks[2] & banks[3]) == 0xff, "ldmatrix has a bank conflict");
  load_fragments<kTranspose>(lanes);
}

struct ShuffleOperands {
  float given, taken;
  int mask;
};

void shuffle(void* const (&lanes)[kWarp]) {
  for (int lane = 0; lane < kWarp; ++lane) {
    ShuffleOperands& own = *static_cast<ShuffleOperands*>(lanes[lane]);
    own.taken = static_cast<ShuffleOperands*>(lanes[lane ^ own.mask])->given;
  }
}

}  // namespace

// The destination holds garbage from now on, and the data lands only at the wait that covers it.
void copy_async(void* to, const void* from, bool real) {
  require(is_aligned(to) && is_aligned(from), "cp.async has a misaligned address");
  require(is_shared(to, 16), "cp.async writes outside shared memory");
  std::memset(to, kGarbage, 16);
  Copies& copies = own_copies();
  copies.waiting.push_back({to, real ? from : nullptr, copies.committed});
}

void commit_copies() { ++own_copies().committed; }

void wait_copies(size_t pending) {
  Copies& copies = own_copies();
  auto copy = copies.waiting.begin();
  for (; copy != copies.waiting.end() && copy->group + pending < copies.committed; ++copy) {
    *static_cast<uint4*>(copy->to) = copy->from ? *static_cast<const uint4*>(copy->from) : uint4{};
  }
  copies.waiting.erase(copies.waiting.begin(), copy);
}

void load_matrices(uint32_t (&to)[4], const void* row, bool transpose, int line) {
  require(is_aligned(row), "ldmatrix has a misaligned address");
  require(is_shared(row, 16), "ldmatrix reads outside shared memory");
  LoadOperands operands{to, row};
  meet_warp(transpose ? load_without_conflicts<true> : load_without_conflicts<false>, &operands, line);
}

void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, int line) {
  require_bf16();
  MmaOperands operands{sums, a, {b0, b1}};
  meet_warp(multiply_fragments, &operands, line);
}

float shuffle_xor(float value, int mask, int line) {
  require(mask >= 0 && mask < kWarp, "a shuffle reaches outside its warp");
  ShuffleOperands operands{value, 0, mask};
  meet_warp(shuffle, &operands, line);
  return operands.taken;
}

uint32_t pack_bf16(float low, float high) {
  require_bf16();
  const auto round = [](float value) -> uint32_t {
    uint32_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

}  // namespace emulator
