#include "cpu/prediction.h"

#include "cpu/kernel_list.h"
#include "cpu/relocation.h"

namespace minidnn::cpu {
namespace {

// How many samples a thread should take at a time, or 0 if the threads should share each op.
int64_t samples_at_once(const Relocation& program, const Context& context) {
  constexpr int64_t kCacheBytes = 24 << 20, kMostSharers = 8;  // The last level's.
  const int64_t samples = program.samples(), threads = context.threads();
  // With fewer, reading the weights again and again would cost more than the activations' traffic.
  const int64_t fewest = std::max<int64_t>(ceil_div(program.weight_bytes(), program.written_bytes()), 1);
  if (samples < fewest * threads) return 0;
  const int64_t most = std::max(fewest, kCacheBytes / std::min(threads, kMostSharers) / program.footprint());
  // The last group is filled up with repeats, and some threads may get one group fewer. Keep that waste small.
  const auto waste = [&](int64_t size) { return double(round_up(samples, size * threads)) / samples; };
  int64_t best = ceil_div(samples, round_up(ceil_div(samples, most), threads));
  for (int64_t size = best - 1; size >= ceil_div(fewest, 2) && waste(best) > 1.03; --size) {
    if (waste(size) < waste(best)) best = size;
  }
  return waste(best) <= 1.15 ? best : 0;
}

std::vector<Tensor> results_of(const Op& op) {
  std::vector<Tensor> results;
  for_each_tensor(op, [&](const Tensor& tensor, bool is_written) {
    if (is_written) results.push_back(tensor);
  });
  return results;
}

class ThreadsApart : public TimedExecutable {
 public:
  ThreadsApart(const std::vector<Op>& ops, const Relocation& program, int group, Context& context)
      : context_(context),
        batch_(std::get<Gather>(ops.front()).batch),
        results_(results_of(ops.back())),
        samples_(program.samples()),
        group_(group) {
    for (int thread = 0; thread < context.threads(); ++thread) {
      std::vector<Op> own = program.for_one_thread(group);
      std::get<Gather>(own.front()).batch.order = {
          host_buffer(group * sizeof(uint32_t)), 0, DType::i32, 1, 1, 1, group};
      lists_.push_back(std::make_unique<KernelList>(std::move(own), context.alone(thread)));
    }
  }

  const std::vector<Kernel>& kernels() const override { return lists_[0]->kernels(); }

  // An op's time is the mean of the threads'.
  void run_timed(double* seconds) override {
    const size_t ops = kernels().size();
    std::vector<double> each(seconds ? lists_.size() * ops : 0);
    context_.pool.start();
    context_.pool.for_each(ceil_div(samples_, group_), [&](int64_t index, int thread) {
      const Range rows = Range{0, samples_}.within({index * group_, (index + 1) * group_});
      run_group(*lists_[thread], rows, seconds ? &each[thread * ops] : nullptr);
    });
    for (size_t i = 0; i < each.size(); ++i) seconds[i % ops] += each[i] / lists_.size();
  }

 private:
  void run_group(KernelList& list, Range rows, double* seconds) const {
    const uint32_t* order = current_row<uint32_t>(batch_.order, batch_.clock);
    uint32_t* own_order = std::get<Gather>(list.ops().front()).batch.order.data<uint32_t>();
    for (int64_t i = 0; i < group_; ++i) own_order[i] = order[std::min(rows.begin + i, rows.end - 1)];
    list.run_timed(seconds);
    auto result = results_.begin();
    for_each_tensor(list.ops().back(), [&](const Tensor& own, bool is_written) {
      if (!is_written) return;
      const size_t bytes = own.bytes() / own.n;
      memcpy(result++->data<std::byte>() + rows.begin * bytes, own.data(), rows.size() * bytes);
    });
  }

  Context& context_;
  const Batch batch_;
  const std::vector<Tensor> results_;
  const int64_t samples_, group_;
  std::vector<std::unique_ptr<KernelList>> lists_;  // One for each thread.
};

}  // namespace

std::unique_ptr<Executable> compile_prediction(const std::vector<Op>& ops, Context& context) {
  const std::optional<Relocation> program = Relocation::of(ops);
  if (!program) return nullptr;
  const int group = std::min(option(context.options, "group", samples_at_once(*program, context)), program->samples());
  if (group > 0) return std::make_unique<ThreadsApart>(ops, *program, group, context);
  return std::make_unique<KernelList>(context.threads() > 1 ? program->for_all_threads() : ops, context);
}

}  // namespace minidnn::cpu
