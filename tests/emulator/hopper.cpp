// Host twins of the instructions in cuda/ptx_hopper.h, and of the driver's tensor maps, after the PTX ISA.
//
// A box is garbage from the start of its copy until a thread waits for its barrier. A product reads shared memory only
// at the wait that covers it, so a stage that is given back too early gives a wrong result.
#include <array>
#include <map>

#include "cuda/ptx_hopper.h"
#include "tests/emulator/emulator.h"
#include "tests/emulator/fragments.h"

namespace emulator {
namespace {

constexpr int kLineBytes = 128, kBoxBytes = 64 * kLineBytes;

// The 16-byte chunks of a line are permuted by the line's number.
uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

struct Box {
  uint32_t to;
  std::vector<std::array<char, kLineBytes>> lines;
};

struct Product {
  float* sums[kWarp];
  int columns;
  uint32_t a, b;
  bool deep_a, deep_b;
  size_t group;
};

struct Products {
  std::vector<Product> waiting;
  size_t committed = 0, started[kWarp] = {};
};

std::map<const Barrier*, std::vector<Box>> boxes;
Products products[1024 / kWarp];
int meeting = 0;
unsigned meetings = 0;

void count_down(Barrier& barrier, int arrivals, int bytes) {
  barrier.missing -= arrivals, barrier.bytes -= bytes;
  if (barrier.missing == 0 && barrier.bytes == 0) barrier.parity ^= 1, barrier.missing = barrier.arrivals;
  note_progress();
}

// `place(line)` gives a line's coordinates on the map's other axes.
template <class Place>
void start_copy(void* to, const CUtensorMap& map, Barrier* barrier, int channel, Place place) {
  Box box{uint32_t(static_cast<char*>(to) - shared_memory()), {}};
  require(box.to % 1024 == 0 && is_shared(to, map.lines * kLineBytes), "a box is misaligned, or outside shared memory");
  require(channel >= 0 && channel % 8 == 0, "a box starts at a misaligned channel");
  std::memset(to, kGarbage, map.lines * kLineBytes);
  for (int line = 0; line < map.lines; ++line) {
    const std::array<int, 3> at = place(line);
    int64_t offset = 2 * channel, bytes = std::min<int64_t>(kLineBytes, 2 * (map.sizes[0] - channel));
    for (int axis = 1; axis < map.rank; ++axis) {
      if (at[axis - 1] < 0 || at[axis - 1] >= map.sizes[axis]) bytes = 0;
      offset += at[axis - 1] * map.pitches[axis];
    }
    box.lines.emplace_back();
    if (bytes > 0) std::memcpy(box.lines.back().data(), map.data + offset, bytes);
  }
  boxes[barrier].push_back(std::move(box));
  note_progress();
}

void land_boxes(Barrier* barrier) {
  const auto entry = boxes.find(barrier);
  if (entry == boxes.end()) return;
  for (const Box& box : entry->second) {
    const int bytes = int(box.lines.size()) * kLineBytes;
    for (int at = 0; at < bytes; at += 16) {
      std::memcpy(shared_memory() + swizzled(box.to + at), &box.lines[at / kLineBytes][at % kLineBytes], 16);
    }
    count_down(*barrier, 0, bytes);
  }
  boxes.erase(entry);
}

// Of an operand's row or column `at`.
float element(uint32_t start, bool deep, int at, int term) {
  const int offset = deep ? at * kLineBytes + 2 * term : at / 64 * kBoxBytes + term * kLineBytes + at % 64 * 2;
  return bf16_half(*reinterpret_cast<const uint16_t*>(shared_memory() + swizzled(start + offset)), 0);
}

// One warp's 16 rows. Checking each of these accesses would take most of a sanitized run's time.
__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) void finish(const Product& p, int warp) {
  float b[16][256], row[256];
  for (int term = 0; term < 16; ++term) {
    for (int n = 0; n < p.columns; ++n) b[term][n] = element(p.b, p.deep_b, n, term);
  }
  for (int m = 0; m < 16; ++m) {
    std::fill_n(row, p.columns, 0.0f);
    for (int term = 0; term < 16; ++term) {
      const float a = element(p.a, p.deep_a, warp % 4 * 16 + m, term);
      for (int n = 0; n < p.columns; ++n) row[n] += a * b[term][n];
    }
    for (int n = 0; n < p.columns; ++n) p.sums[m % 8 * 4 + n % 8 / 2][n / 8 * 4 + m / 8 * 2 + n % 2] += row[n];
  }
}

bool describe(CUtensorMap& map, int rank, void* data, const cuuint64_t* sizes, const cuuint64_t* pitches,
              int channels) {
  map = {static_cast<const char*>(data), {}, {2}, rank, 0, {}, {}, {}};
  bool valid = uintptr_t(data) % 16 == 0 && 2 * channels == kLineBytes;
  for (int axis = 0; axis < rank; ++axis) {
    map.sizes[axis] = sizes[axis];
    if (axis) map.pitches[axis] = pitches[axis - 1];
    valid = valid && sizes[axis] > 0 && (!axis || map.pitches[axis] % 16 == 0);
  }
  return valid;
}

}  // namespace

void reset_hopper() {
  boxes.clear();
  for (Products& warp : products) warp = {};
  meeting = 0;
}

bool has_boxes_in_flight() { return !boxes.empty(); }

void initialize(Barrier* barrier, int arrivals) {
  require(card.capability == 90, "an instruction of sm_90a ran on another card");
  *barrier = {0, uint8_t(arrivals), int16_t(arrivals), 0};
}

void arrive_expecting(Barrier* barrier, int bytes) { count_down(*barrier, 1, -bytes); }

void arrive_as_warp(Barrier* barrier, int line) {
  meet_warp([](void* const(&lanes)[kWarp]) { count_down(*static_cast<Barrier*>(lanes[0]), 1, 0); }, barrier, line);
}

void wait(Barrier* barrier, int parity) {
  while (barrier->parity == parity) {
    land_boxes(barrier);
    if (barrier->parity == parity) pass_turn();
  }
}

void meet(int threads) {
  const unsigned own = meetings;
  if (++meeting == threads) meeting = 0, ++meetings, note_progress();
  while (meetings == own) pass_turn();
}

void copy_box(void* to, const CUtensorMap& map, Barrier* barrier, int column, int row, int matrix) {
  require(map.rank == 3, "a tiled copy has a map of windows");
  start_copy(to, map, barrier, column, [&](int line) { return std::array{row + line, matrix, 0}; });
}

void copy_tap(void* to, const CUtensorMap& map, Barrier* barrier, int channel, int x, int y, int image, int tap_x,
              int tap_y) {
  require(map.rank == 4, "a copy of windows has a tiled map");
  require(x >= map.first[0] && x <= map.last[0] && y >= map.first[1] && y <= map.last[1], "a corner is out of bounds");
  require(uint32_t(tap_x | tap_y) < 256, "a tap is out of range");
  start_copy(to, map, barrier, channel, [&](int) {
    const std::array at{x + tap_x, y + tap_y, image};
    if ((x += map.steps[0]) > map.last[0]) x = map.first[0], y += map.steps[1];
    if (y > map.last[1]) y = map.first[1], ++image;
    return at;
  });
}

// The first lane to get here notes the product, and each adds its own sums.
void multiply_async(float* sums, int columns, uint32_t a, uint32_t b, bool deep_a, bool deep_b) {
  Products& warp = products[threadIdx.x / kWarp];
  const size_t lane = threadIdx.x % kWarp, number = warp.started[lane]++;
  if (number == warp.waiting.size()) warp.waiting.push_back({{}, columns, a, b, deep_a, deep_b, warp.committed});
  warp.waiting[number].sums[lane] = sums;
}

void commit_products() { products[threadIdx.x / kWarp].committed += threadIdx.x % kWarp == 0; }

void wait_products(size_t pending, int line) {
  const auto finish_groups = [](void* const(&lanes)[kWarp]) {
    Products& warp = products[threadIdx.x / kWarp];
    auto product = warp.waiting.begin();
    for (; product != warp.waiting.end() && product->group + *static_cast<size_t*>(lanes[0]) < warp.committed;
         ++product) {
      finish(*product, threadIdx.x / kWarp);
    }
    warp.waiting.erase(warp.waiting.begin(), product);
    std::fill_n(warp.started, kWarp, warp.waiting.size());
  };
  meet_warp(finish_groups, &pending, line);
}

}  // namespace emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                                const cuuint64_t* sizes, const cuuint64_t* pitches, const cuuint32_t* box,
                                const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  const bool valid = rank == 3 && emulator::describe(*map, rank, data, sizes, pitches, box[0]) && box[1] <= 256;
  map->lines = box[1];
  return valid && box[2] == 1 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                                 const cuuint64_t* sizes, const cuuint64_t* pitches, const int* first, const int* last,
                                 cuuint32_t channels, cuuint32_t lines, const cuuint32_t* steps, CUtensorMapInterleave,
                                 CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  bool valid = rank == 4 && emulator::describe(*map, rank, data, sizes, pitches, channels) && lines <= 1024;
  map->lines = lines;
  for (int axis = 0; axis < 2; ++axis) {
    map->first[axis] = first[axis];
    map->last[axis] = int(sizes[axis + 1]) - 1 + last[axis];
    map->steps[axis] = steps[axis + 1];
    valid = valid && int8_t(first[axis]) == first[axis] && int8_t(last[axis]) == last[axis] &&
            map->first[axis] <= map->last[axis] && steps[axis + 1] - 1 < 8;
  }
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, void*) {
  const std::string wanted = name;
  *function = wanted == "cuTensorMapEncodeTiled"    ? reinterpret_cast<void*>(cuTensorMapEncodeTiled)
              : wanted == "cuTensorMapEncodeIm2col" ? reinterpret_cast<void*>(cuTensorMapEncodeIm2col)
                                                    : nullptr;
  return cudaSuccess;
}
