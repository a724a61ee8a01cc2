// What the kernels share: threads, scratch space, and the function that makes each op ready to run.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "cpu/lookahead.h"
#include "cpu/memory.h"
#include "cpu/range.h"
#include "cpu/simd.h"
#include "cpu/threads.h"
#include "minidnn/device.h"

namespace minidnn::cpu {

// One thread's scratch space.
struct alignas(128) Worker {
  Lookahead lookahead;
  Pages packing;  // gemm's.
  Pages tile;     // For the tile or row in hand.
  Pages block;    // For the block that is being multiplied.
};

class KeptFilter;
// By the weights' address, and what else tells one lowering of them from another.
using KeptFilters = std::map<std::pair<const float*, std::vector<int>>, std::weak_ptr<KeptFilter>>;

class Context {
 public:
  explicit Context(const Options& options);

  int threads() const { return pool.size(); }

  // A context of one thread, for kernels that this one of the pool's threads runs by itself.
  Context& alone(int thread);

  // Scratch space is reserved while preparing and may move until then, so take its address when running.
  void reserve(Pages Worker::* space, size_t floats) {
    for (Worker& worker : workers) (worker.*space).reserve_floats(floats);
  }

  // Calls task(index, worker) for each index below `tasks`, in parallel.
  template <class Task>
  void for_each(int64_t tasks, const Task& task) {
    pool.for_each(tasks, [&](int64_t index, int thread) { task(index, workers[thread]); });
  }

  // How many tasks to make of `items` that each touch `floats` values: enough to even out the threads' loads,
  // and none so short that handing it over costs more than doing it.
  int64_t tasks_for(int64_t items, int64_t floats) const {
    const int64_t most = std::min<int64_t>({items, items * floats / 4096, threads() == 1 ? 1 : 8 * threads()});
    return most > threads() ? most / threads() * threads() : std::max<int64_t>(most, 1);
  }

  // Calls task(range) for parts of [0, items), in parallel.
  template <class Task>
  void for_ranges(int64_t items, int64_t floats_each, const Task& task) {
    const int64_t tasks = tasks_for(items, floats_each);
    for_each(tasks, [&](int64_t index, Worker&) { task(Range{0, items}.part(index, tasks)); });
  }

  const Options options;
  const bool bf16;  // The fast precision was asked for, and pays here. Its products are in int16: see quantize.h.
  ThreadPool pool;
  std::vector<Worker> workers;
  Pages shared;     // Scratch space for all threads together.
  Pages norm_sums;  // Apart, since they pass from one op to the next.
  std::shared_ptr<KeptFilters> kept_filters = std::make_shared<KeptFilters>();

 private:
  std::vector<std::unique_ptr<Context>> alone_;
};

struct Kernel {
  std::string name;
  std::function<void()> run;
};

// The op and the context outlive the kernel.
#define MINIDNN_DECLARE(Name) Kernel prepare(const Name& op, Context& context);
MINIDNN_OPS(MINIDNN_DECLARE)
#undef MINIDNN_DECLARE

inline uint32_t current_step(const Tensor& clock) { return clock.data<uint32_t>()[kStep]; }

// The row of a per-step table that the clock points at.
template <class T>
T* current_row(const Tensor& table, const Tensor& clock) {
  return table.data<T>() + int64_t{clock.data<uint32_t>()[kCursor] % table.n} * table.c;
}

// Which of a data set's samples is in this row of the batch.
inline int64_t sample_in(const Batch& batch, int64_t row, const Tensor& data) {
  return current_row<uint32_t>(batch.order, batch.clock)[row] % data.n;
}

}  // namespace minidnn::cpu
