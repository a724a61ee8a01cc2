// The main loop for 3x3 filters of stride 1, forward and for the data gradient. A block copies the pixels under its
// rows' windows once for all nine taps, 32 channels at a time, and each tap reads them at a shift.
//
// Think of the images as one stack, each with the border that its windows reach, and number its pixels in memory
// order. The windows of a tile's rows lie within one run of those numbers, and each number of the run has a "slot"
// of 64 bytes in shared memory. Every lane gives ldmatrix its own row's address, so borders cost no multiplications.
//
// The chunks of a slot are permuted by a key, from 0 to 7, that rises by 1 from row to row of the product, across
// borders too; under a pool, by 1 along a line and by 4 to the next. A tap adds the same to all keys, and a key is odd
// exactly where its number is. So the 8 rows of any matrix cover all banks.
#pragma once

#include "cuda/conv.h"

namespace minidnn::cuda {

template <int M, int N, int WarpsN>
using HaloTile = MmaTile<M, N, 32, 3, 2, WarpsN, Feed::kHalo>;

// The tiles of a pass that has halo tiles.
template <class T, class... Own>
using TilesWithHalo = Tiles<T, HaloTile<256, 64, 1>, HaloTile<128, 128, 2>, HaloTile<256, 32, 1>, Own...>;

class Halo {
  static constexpr int kChannels = 32, kSlotBytes = 64, kSlotsAtOnce = kTileThreads / 4;

  // Shared memory holds B's stages, two buffers of so many slots, and a table with each slot's source. With only
  // 32 channels there is nothing to copy ahead, and the two buffers count as one.
  template <class Tile>
  static constexpr int kSlots = Tile::kM == 256 ? 512 : 384;
  // Of copies, that fill a third of a buffer.
  template <class Tile>
  static constexpr int kRounds = ceil_div(kSlots<Tile>, 3 * kSlotsAtOnce);
  static constexpr uint32_t kZeros = 0u - kChannels;  // The entry of a slot outside the images.

 public:
  // The row at (y, x) reads `source` from (y - top, x - left) on.
  Halo(const Tensor& source, const Pixels& pixels, int top, int left)
      : source_(source),
        images_(source.n),
        pixels_(pixels),
        stack_{side(pixels.raster.h) + 2, side(pixels.raster.w) + 2},
        top_(top),
        left_(left),
        line_key_(pixels.pooled ? 4 : pixels.raster.w.value()),
        image_key_(pixels.pooled ? 0 : pixels.raster.h.value() * line_key_) {}

  template <class Tile>
  std::optional<Offer> offer(const Window& window, int rows) const {
    if (window.h != 3 || window.w != 3 || window.stride != 1 || source_.c % kChannels) return {};
    // The keys of a pool's 8 rows differ only if their two windows are neighbours.
    if (pixels_.pooled && pixels_.raster.w.value() % 2) return {};
    if (double(images_ + Tile::kM) * stack_.h.value() * stack_.w.value() > 1 << 30) return {};
    const int channels = source_.c, room = channels == kChannels ? 2 * kSlots<Tile> : kSlots<Tile>;
    for (int top = 0; top < rows; top += Tile::kM) {
      if (slots_needed(top, Tile::kM) > room) return {};
    }
    const int entries = 6 * kRounds<Tile> * kSlotsAtOnce;
    return offer_of<Tile>(9 * channels, false, 2 * kSlots<Tile> * kSlotBytes + entries * sizeof(uint32_t));
  }

  // `filters` are B's MatrixCopies, and origin(tap, channel) is where those terms start in them.
  template <class Problem, class Tile, class Filters, class Origin>
  MINIDNN_DEVICE void run(Tile& tile, int top, const Filters& filters, Origin origin) const {
    static_assert(Tile::kK == kChannels && Tile::kStages == 3, "a stage for each tap of a filter's line");
    constexpr int kAhead = 2, kBufferBytes = kSlots<Tile> * kSlotBytes;
    constexpr int kRounds = Halo::kRounds<Tile>;
    char* const ring = ptx::shared_memory();
    char* const buffers = ring + Tile::kStages * Tile::kStageBytes;
    uint32_t* const table = reinterpret_cast<uint32_t*>(buffers + 2 * kBufferBytes);
    const int first = number(pixels_(top)), count = slots_needed(top, Tile::kM), channels = source_.c;

    MINIDNN_ROLLED
    for (int slot = threadIdx.x; slot < count; slot += kTileThreads) table[slot] = entry(first + slot);
    __syncthreads();  // Each thread copies slots whose entries other warps wrote.

    // Four threads share a slot. Each fills a fixed chunk of it, from where the key says. This copies kRounds slots of
    // each thread from `skipped` on. Those from `limit` on are left alone, whatever their entries hold.
    const uint32_t own_chunk = ptx::kept(threadIdx.x % 4 * kGroup);
    const auto copy_slots = [&](int skipped, int buffer, int channel, int limit) {
      const int slot = ptx::kept(skipped + threadIdx.x / 4), left = ptx::kept(limit - slot);
      char* const to = buffers + ptx::kept(buffer + skipped * kSlotBytes + threadIdx.x * 16);
      uint32_t entries[kRounds];
      MINIDNN_UNROLL
      for (int i = 0; i < kRounds; ++i) entries[i] = table[slot + i * kSlotsAtOnce];
      MINIDNN_UNROLL
      for (int i = 0; i < kRounds; ++i) {
        const void* from = source_.data + (channel + (entries[i] ^ own_chunk));
        ptx::copy_async<false>(to + i * kSlotsAtOnce * kSlotBytes, from, entries[i] < kZeros, i * kSlotsAtOnce < left);
      }
    };
    const auto copy_filter = [&](int i, int line, int tap, int channel) {
      filters.copy(i, ring + tap * Tile::kStageBytes, origin(3 * line + tap, channel),
                   channel < channels ? kChannels : 0);
    };

    MINIDNN_ROLLED
    for (int skipped = 0; skipped < count; skipped += kRounds * kSlotsAtOnce) copy_slots(skipped, 0, 0, count);
    MINIDNN_UNROLL
    for (int tap = 0; tap < kAhead; ++tap) {
      take_turn<Filters::kCopies>(0, 1, [&](int i) { copy_filter(i, 0, tap, 0); });
      ptx::commit_copies();
    }

    // This lane's row of each fragment, as ldmatrix wants them. Rows 16 apart have the same key, or under a pool one
    // that differs by 4, which swaps the halves of a slot.
    const int row = top + Tile::top() + Tile::lane() % 16;
    const unsigned row_key = ptx::kept(key(pixels_(row)));
    uint32_t rows[Tile::kFragments];
    MINIDNN_UNROLL
    for (int i = 0; i < Tile::kFragments; ++i) {
      const Place p = pixels_(row + 16 * i);
      const unsigned chunk = Tile::lane() / 16 + (key(p) - row_key) / 4 % 2 * 2;
      rows[i] = ptx::kept((number(p) - first) * kSlotBytes + chunk * 16);
    }

    using B = typename Tile::template B<Problem::kDeepB>;
    const typename Tile::template Readers<B, B> readers{};
    int line = 0, channel = 0, reading = 0;
    MINIDNN_ROLLED
    while (channel < channels) {
      const int next_line = line == 2 ? 0 : line + 1, next_channel = line == 2 ? channel + kChannels : channel;
      const int limit = channel + kChannels < channels ? count : 0;
      const uint32_t shift = reading + line * stack_.w.value() * kSlotBytes;
      MINIDNN_UNROLL
      for (int tap = 0; tap < 3; ++tap) {
        ptx::wait_copies<kAhead - 1>();
        __syncthreads();  // Other warps' copies for this tap must have landed, and their reads of the last one ended.
        const unsigned swap = (row_key + line * line_key_ + tap) / 2 % 4 * 16;
        const auto fetch = [&](uint32_t (&to)[4], int i, int k) {
          ptx::load_matrices<false>(to, buffers + ((rows[i] + shift) ^ swap ^ 2 * k) + tap * kSlotBytes);
        };
        const auto start_copies = [&](int turn, int turns) {
          take_turn<Filters::kCopies>(turn, turns, [&](int i) {
            tap == 0 ? copy_filter(i, line, kAhead, channel) : copy_filter(i, next_line, tap - 1, next_channel);
          });
          // A third of the next channels' slots. After a later tap of the last line, they would not be waited for.
          if (tap == 0 && turn == 0) {
            copy_slots(line * kRounds * kSlotsAtOnce, kBufferBytes - reading, channel + kChannels, limit);
          }
        };
        tile.multiply(readers, fetch, ring + tap * Tile::kStageBytes, start_copies);
        ptx::commit_copies();
      }
      if (line == 2) reading = kBufferBytes - reading;
      line = next_line;
      channel = next_channel;
    }
  }

 private:
  int side(const Divisor& extent) const { return extent.value() * (pixels_.pooled ? 2 : 1); }

  MINIDNN_INLINE int number(const Place& p) const {
    return (p.image * stack_.h.value() + p.y) * stack_.w.value() + p.x;
  }
  MINIDNN_DEVICE unsigned key(const Place& p) const { return p.image * image_key_ + p.y * line_key_ + p.x; }

  // Rows past the last image have slots too, of zeros.
  MINIDNN_INLINE int slots_needed(int top, int rows) const {
    return number(pixels_(top + rows - 1)) - number(pixels_(top)) + 2 * stack_.w.value() + 3;
  }

  // A pixel's offset in the source, or kZeros. It is a multiple of 32 but for the two bits that permute its chunks.
  MINIDNN_DEVICE uint32_t entry(int number) const {
    const Place p = stack_(number);
    const Point point = source_.point(p.image, p.y - top_, p.x - left_, 0);
    return (p.image < images_ && source_.contains(point) ? point.offset : kZeros) + key(p) / 2 % 4 * kGroup;
  }

  Images<Bf16> source_;
  int images_;
  Pixels pixels_;
  Raster stack_;
  int top_, left_;
  unsigned line_key_, image_key_;
};

}  // namespace minidnn::cuda
