// The CPU as a Device: its memory, its programs and its peak rates.
#include <algorithm>
#include <cstring>
#include <fstream>
#include <stdexcept>

#include "cpu/gemm.h"
#include "cpu/int16.h"
#include "cpu/kernel_list.h"
#include "cpu/lowering.h"
#include "cpu/prediction.h"
#include "minidnn/random.h"

namespace minidnn::cpu {
namespace {

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.rfind("model name", 0) == 0 && colon != line.npos) return line.substr(colon + 2);
  }
  return "CPU";
}

int checked_threads(const Options& options) {
  const int threads = option(options, "threads", 1);
  if (threads < 1 || threads > 4096) throw std::invalid_argument("the number of threads is out of range");
  return threads;
}

class CpuDevice : public Device {
 public:
  explicit CpuDevice(const Options& options) : context_(options) {
    const int threads = context_.threads();
    traits.description = processor_name() + ", " MINIDNN_INSTRUCTION_SET ", " + std::to_string(threads) +
                         (threads == 1 ? " thread" : " threads");
    traits.is_host = true;
    traits.threads = threads;
    traits.bf16 = context_.bf16;
    traits.channel_multiple = std::max(kLanes, kDropoutGroup);
  }

  std::shared_ptr<Buffer> allocate(size_t bytes) override { return host_buffer(bytes); }
  size_t free_memory() override { return available_memory(); }
  void write(const Tensor& to, const void* from) override { memmove(to.data(), from, to.bytes()); }
  void read(const Tensor& from, void* to) override { memmove(to, from.data(), from.bytes()); }
  void synchronize() override {}

  bool fuses_pool(const Window& window, int, int, int in, int) override { return !pool_rules_out_winograd(window, in); }

  std::unique_ptr<Executable> compile(const std::vector<Op>& ops) override {
    if (auto prediction = compile_prediction(ops, context_)) return prediction;
    return std::make_unique<KernelList>(ops, context_);
  }

  // Measured: our own matrix product on operands in L1, and a sum of two arrays that fit in no cache.
  // int16 is taken to be twice as fast.
  Peak peak() override {
    constexpr int kRows = 24, kDepth = 128, kColumns = kPanelVectors * kLanes, kProducts = 4000;
    constexpr int64_t kFloats = 16 << 20;
    Pages arrays;
    arrays.reserve_floats(2 * kFloats);
    context_.reserve(&Worker::block, (kRows + kDepth) * (kDepth + kColumns));
    context_.pool.start();
    const FlushDenormals flush;
    const auto multiply = [](int64_t, Worker& worker) {
      float *a = worker.block.data(), *b = a + kRows * kDepth, *c = b + kDepth * kColumns;
      std::fill(a, c, 1.0f);
      const Product product{kRows, kColumns, kDepth, {a, kDepth}, Right::packed(b), {c, kColumns}};
      for (int i = 0; i < kProducts; ++i) gemm(product, worker);
    };
    const auto stream = [&](Range r) {
      add(arrays.data() + r.begin * kLanes, r.size() * kLanes, arrays.data() + kFloats + r.begin * kLanes);
    };
    std::fill_n(arrays.data(), 2 * kFloats, 1.0f);
    const double flops = 2.0 * kRows * kDepth * kColumns * kProducts * context_.threads();
    const double bytes = 3.0 * kFloats * sizeof(float);
    Peak best;
    for (int round = 0; round < 7; ++round) {
      best.flops = std::max(best.flops, flops / seconds_of([&] { context_.for_each(context_.threads(), multiply); }));
      best.bytes_per_second = std::max(
          best.bytes_per_second, bytes / seconds_of([&] { context_.for_ranges(kFloats / kLanes, kLanes, stream); }));
    }
    if (context_.bf16) best.flops *= 2;
    return best;
  }

 private:
  Context context_;
};

}  // namespace

Context::Context(const Options& options)
    : options(options),
      bf16(option(options, "bf16", 0) && int16_runs() && option(options, "int16", int16_is_faster())),
      pool(checked_threads(options)),
      workers(pool.size()) {
  try {
    reserve(&Worker::packing, kPackingFloats);
  } catch (const OutOfMemory&) {
    throw OutOfMemory("there is no memory for " + std::to_string(threads()) + " threads; set `threads` lower");
  }
}

Context& Context::alone(int thread) {
  if (threads() == 1) return *this;
  alone_.resize(threads());
  if (!alone_[thread]) {
    Options own = options;
    own["threads"] = 1;
    alone_[thread] = std::make_unique<Context>(own);
    alone_[thread]->kept_filters = kept_filters;
  }
  return *alone_[thread];
}

}  // namespace minidnn::cpu

void minidnn_open(const minidnn::Options& options, std::shared_ptr<minidnn::Device>& device) {
  device = std::make_shared<minidnn::cpu::CpuDevice>(options);
}
