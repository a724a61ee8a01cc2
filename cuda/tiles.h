// The part of a matrix product that one block holds: its operands in shared memory, and its sums in registers.
//
// A block of four warps computes kM x kN sums, kK terms a step. An operand is "deep" if memory runs along its
// terms, as in a row-major A, and otherwise runs along the rows or columns of the result.
#pragma once

#include <tuple>

#include "cuda/view.h"

namespace minidnn::cuda {

constexpr int kTileThreads = 128;

// How A reaches the multiplications. B always comes in panels.
enum class Feed {
  kPanels,  // Copied for each step.
  kHalo,    // Copied once for the nine taps of a 3x3 filter: see halo.h.
  kThin,    // Loaded straight into registers, without its padding channels: see first_layer.h.
};

// One step of one operand in shared memory, as rows of 16-byte chunks. Chunks are permuted within their row so
// that the same chunk of 8 neighbouring rows covers all banks, as do the first 4 chunks of 2 rows.
template <class T, int kExtent, int kDepth, bool kIsDeep>
struct Panel {
  static constexpr bool kDeep = kIsDeep;
  static constexpr int kRows = kDeep ? kExtent : kDepth, kRowBytes = (kDeep ? kDepth : kExtent) * sizeof(T);
  static constexpr int kChunks = kRowBytes / 16, kChunkLength = 16 / sizeof(T);
  static_assert(kChunks == 4 || kChunks % 8 == 0);

  // Where a chunk is, in bytes.
  MINIDNN_DEVICE static uint32_t offset(unsigned row, unsigned chunk) {
    const unsigned key = row / 2 % 4 + (kChunks == 4 ? 0 : row % 2 * 4);
    return row * kRowBytes + (chunk ^ key) * 16;
  }
};

// The chunks of a panel that lie a multiple of 8 rows and of kStep chunks from a first one. The permutation repeats
// every 8 of both, so they need only a few registers, and the rest is an instruction's constant offset.
template <class P, int kStep>
class Lattice {
 public:
  MINIDNN_DEVICE Lattice(unsigned row, unsigned chunk) {
    MINIDNN_UNROLL
    for (int i = 0; i < kCount; ++i) offsets_[i] = ptx::kept(P::offset(row, chunk + i * kStep));
  }

  MINIDNN_DEVICE uint32_t offset(int rows, int chunks) const {
    return offsets_[chunks % 8 / kStep] + rows * P::kRowBytes + chunks / 8 * 128;
  }

 private:
  static constexpr int kCount = ceil_div(P::kChunks < 8 ? P::kChunks : 8, kStep);
  uint32_t offsets_[kCount];
};

// How a block's threads share the copying of a panel. kLanes of them take neighbouring chunks of a row, and each
// thread fills kRows rows of kColumns chunks.
template <class P, int kLanes = P::kChunks>
class Filling {
  static constexpr int kRowStep = kTileThreads / kLanes;
  static_assert(kTileThreads % kLanes == 0 && kRowStep % 8 == 0 && P::kRows % kRowStep == 0 &&
                P::kChunks % kLanes == 0);

 public:
  static constexpr int kRows = P::kRows / kRowStep, kColumns = P::kChunks / kLanes;

  MINIDNN_DEVICE Filling() : chunks_(row(0), threadIdx.x % kLanes) {}

  MINIDNN_DEVICE static int row(int i) { return threadIdx.x / kLanes + i * kRowStep; }
  // In elements.
  MINIDNN_DEVICE static int column(int j = 0) { return (threadIdx.x % kLanes + j * kLanes) * P::kChunkLength; }
  MINIDNN_DEVICE char* operator()(char* panel, int i, int j = 0) const {
    return panel + chunks_.offset(i * kRowStep, j * kLanes);
  }

 private:
  Lattice<P, kLanes> chunks_;
};

// Calls copy(i) for the share of kCopies copies that falls to one of a step's turns.
template <int kCopies, class Copy>
MINIDNN_DEVICE void take_turn(int turn, int turns, Copy copy) {
  MINIDNN_UNROLL
  for (int i = 0; i < kCopies; ++i) {
    if (i * turns / kCopies == turn) copy(i);
  }
}

template <class T, int M, int N, int K, int Stages, int Resident, Feed F>
struct TileBase {
  using Element = T;
  static constexpr Feed kFeed = F;
  static constexpr int kM = M, kN = N, kK = K, kStages = Stages, kResident = Resident;
  // A stage holds A's panel, if it has one, and then B's.
  static constexpr int kABytes = F == Feed::kPanels ? M * K * sizeof(T) : 0, kStageBytes = kABytes + N * K * sizeof(T);
  // The sums leave through shared memory as rows of floats. The padding spreads a warp's rows over the banks.
  static constexpr int kPitch = N + 8, kSumBytes = M * kPitch * sizeof(float);
  static_assert(Stages >= 3, "a step's last copy needs a whole further step to land");

  template <bool kDeep>
  using A = Panel<T, M, K, kDeep>;
  template <bool kDeep>
  using B = Panel<T, N, K, kDeep>;
};

// bf16 on tensor cores. The warps form a grid with WarpsN columns.
//
// A step is several slices of 16 terms. Each slice is multiplied while the next one's fragments are fetched, from
// one step into the next too, so tensor cores have work as soon as a barrier opens.
template <int M, int N, int K, int Stages, int Resident, int WarpsN, Feed F = Feed::kPanels>
class MmaTile : public TileBase<Bf16, M, N, K, Stages, Resident, F> {
  static constexpr int kWarpM = M * WarpsN / 4, kWarpN = N / WarpsN, kSlices = K / 16;
  static_assert(kSlices % 2 == 0);

  // ptxas idles for three instructions between a slice's fetches and its copies, which a short step does only once.
  static constexpr int kCopyingSlices = kWarpM * kWarpN * K < 64 * 64 * 32 ? 1 : kSlices;

  // Rows of K values that shared memory and L1 move for A in a step, with the warps' reads.
  static constexpr int kRowsOfA = F == Feed::kPanels ? 2 * M + 4 * kWarpM
                                  : F == Feed::kHalo ? M / 3 + 4 * kWarpM
                                                     : 8 * kWarpM;

 public:
  static constexpr int kFragments = kWarpM / 16;  // Of A, in a warp's slice.
  // Shared memory moves 128 bytes a clock, and mma.sync does about 1400 multiply-adds.
  static constexpr int kStepClocks = std::max((kRowsOfA + N + 4 * kWarpN) * K * 2 / 128, (M * N * K) / 1400);

  MINIDNN_DEVICE static unsigned lane() { return threadIdx.x % 32; }
  MINIDNN_DEVICE static unsigned top() { return threadIdx.x / 32 / WarpsN * kWarpM; }

  // Where a lane points ldmatrix, for the fragments of one operand.
  template <class P>
  class Reader {
   public:
    // The lane's 8x8 matrix of the first fragment starts at row or column `at` of the result, and at term k.
    MINIDNN_DEVICE Reader(unsigned at, unsigned k)
        : chunks_((P::kDeep ? at : k) + lane() % 8, (P::kDeep ? k : at) / 8) {}

    MINIDNN_DEVICE void fetch(uint32_t (&to)[4], const char* panel, int i, int k) const {
      const uint32_t offset = P::kDeep ? chunks_.offset(16 * i, k / 8) : chunks_.offset(k, 2 * i);
      ptx::load_matrices<!P::kDeep>(to, panel + offset);
    }

   private:
    Lattice<P, 2> chunks_;
  };

  template <class A, class B>
  struct Readers {
    Reader<A> a{top() + lane() / 8 % 2 * 8, lane() / 16 * 8};
    Reader<B> b{left() + lane() / 16 * 8, lane() / 8 % 2 * 8};
  };

  // `a` is A's panel, or a function (to, i, k) that fetches the warp's i-th fragment at term k. Between the
  // multiplications it calls start_copies(turn, turns), for turns from 0 to at least turns - 1.
  template <class A, class B, class Source, class StartCopies>
  MINIDNN_DEVICE void multiply(const Readers<A, B>& readers, Source a, const char* b, StartCopies start_copies) {
    MINIDNN_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      Slice& next = slices_[slice % 2];
      MINIDNN_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        if constexpr (F == Feed::kPanels) {
          readers.a.fetch(next.a[i], a, i, 16 * slice);
        } else {
          a(next.a[i], i, 16 * slice);
        }
      }
      MINIDNN_UNROLL
      for (int j = 0; j < kWarpN / 16; ++j) readers.b.fetch(next.b[j], b, j, 16 * slice);
      MINIDNN_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        add(slices_[1 - slice % 2], i);
        start_copies(slice * kFragments + i, kCopyingSlices * kFragments);
      }
    }
  }

  // Multiplies the slice that the last step left.
  MINIDNN_DEVICE void finish() {
    MINIDNN_UNROLL
    for (int i = 0; i < kFragments; ++i) add(slices_[1], i);
  }

  template <class A, class B>
  MINIDNN_DEVICE void store(float* rows) const {
    constexpr int kPitch = MmaTile::kPitch;
    float* corner = rows + (top() + lane() / 4) * kPitch + left() + lane() % 4 * 2;
    MINIDNN_UNROLL
    for (int i = 0; i < kFragments; ++i) {
      MINIDNN_UNROLL
      for (int j = 0; j < kWarpN / 8; ++j) {
        *reinterpret_cast<float2*>(corner + 16 * i * kPitch + 8 * j) = {sums_[i][j][0], sums_[i][j][1]};
        *reinterpret_cast<float2*>(corner + (16 * i + 8) * kPitch + 8 * j) = {sums_[i][j][2], sums_[i][j][3]};
      }
    }
  }

 private:
  struct Slice {
    uint32_t a[kFragments][4], b[kWarpN / 16][4];
  };

  MINIDNN_DEVICE static unsigned left() { return threadIdx.x / 32 % WarpsN * kWarpN; }

  MINIDNN_DEVICE void add(const Slice& slice, int i) {
    MINIDNN_UNROLL
    for (int j = 0; j < kWarpN / 8; ++j) {
      ptx::mma(sums_[i][j], slice.a[i], slice.b[j / 2][j % 2 * 2], slice.b[j / 2][j % 2 * 2 + 1]);
    }
  }

  float sums_[kFragments][kWarpN / 8][4] = {};
  Slice slices_[2] = {};  // The first step begins by multiplying zeros.
};

// fp32 on the ordinary cores. The threads form a 16 x 8 grid, and each takes four terms at a time.
template <int M, int N, int Resident>
class FmaTile : public TileBase<float, M, N, 16, 3, Resident, Feed::kPanels> {
  static constexpr int kDown = 16, kAcross = 8, kRows = M / kDown, kColumns = N / kAcross;

 public:
  // 128 multiply-adds a clock, and each warp's 16-byte loads at two clocks each.
  static constexpr int kStepClocks = M * N * 16 / 128 + 16 * 2 * (kRows + kColumns);

  template <class A, class B>
  struct Readers {};

  template <class A, class B, class StartCopies>
  MINIDNN_DEVICE void multiply(Readers<A, B>, const char* a_panel, const char* b_panel, StartCopies start_copies) {
    start_copies(0, 1);  // All at once, since before sm_80 each turn would wait for its loads.
    MINIDNN_UNROLL
    for (int k = 0; k < FmaTile::kK; k += 4) {
      float a[4][kRows], b[4][kColumns];
      fetch<A, kDown>(a, a_panel, threadIdx.x / kAcross, k);
      fetch<B, kAcross>(b, b_panel, threadIdx.x % kAcross, k);
      MINIDNN_UNROLL
      for (int term = 0; term < 4; ++term) {
        MINIDNN_UNROLL
        for (int i = 0; i < kRows; ++i) {
          MINIDNN_UNROLL
          for (int j = 0; j < kColumns; ++j) sums_[i][j] += a[term][i] * b[term][j];
        }
      }
    }
  }

  MINIDNN_DEVICE void finish() {}

  template <class A, class B>
  MINIDNN_DEVICE void store(float* rows) const {
    MINIDNN_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* row = rows + owned<A, kDown>(threadIdx.x / kAcross, i) * FmaTile::kPitch;
      MINIDNN_UNROLL
      for (int j = 0; j < kColumns; ++j) row[owned<B, kAcross>(threadIdx.x % kAcross, j)] = sums_[i][j];
    }
  }

 private:
  // The i-th row or column of a thread, chosen so that neighbouring threads read different banks.
  template <class P, int kThreads>
  MINIDNN_DEVICE static int owned(int thread, int i) {
    return P::kDeep ? i * kThreads + thread : (i / 4 * kThreads + thread) * 4 + i % 4;
  }

  template <class P, int kThreads, int kCount>
  MINIDNN_DEVICE static void fetch(float (&to)[4][kCount], const char* panel, int thread, int k) {
    MINIDNN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if constexpr (P::kDeep) {
        const float4 v =
            *reinterpret_cast<const float4*>(panel + P::offset(thread, k / 4) + i * kThreads * P::kRowBytes);
        to[0][i] = v.x, to[1][i] = v.y, to[2][i] = v.z, to[3][i] = v.w;
      } else {
        const float4 v = *reinterpret_cast<const float4*>(panel + P::offset(k + i % 4, thread) + i / 4 * kThreads * 16);
        float* four = &to[i % 4][i / 4 * 4];
        four[0] = v.x, four[1] = v.y, four[2] = v.z, four[3] = v.w;
      }
    }
  }

  float sums_[kRows][kColumns] = {};
};

// The tiles of a pass, in the order of the "tile" option: those that all passes have, then its own. `Resident`
// blocks of each fit the registers, and 164 KB of shared memory; the rule counts fewer on a card with less. fp32
// tiles stay under the 48 KB that every card has.
template <class T, class... Own>
using Tiles = std::conditional_t<
    std::is_same_v<T, Bf16>,
    std::tuple<MmaTile<256, 64, 32, 3, 2, 1>, MmaTile<128, 128, 32, 4, 2, 2>, MmaTile<128, 64, 64, 3, 2, 2>,
               MmaTile<128, 32, 32, 4, 3, 1>, MmaTile<64, 64, 64, 3, 3, 2>, MmaTile<64, 32, 64, 4, 3, 2>, Own...>,
    std::tuple<FmaTile<128, 64, 2>, FmaTile<128, 32, 3>, FmaTile<64, 32, 4>>>;

// How many tiles the pass with the most has.
template <class T>
constexpr int kMostTiles = std::is_same_v<T, Bf16> ? 11 : 3;

}  // namespace minidnn::cuda
