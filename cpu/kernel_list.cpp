#include "cpu/kernel_list.h"

#include "cpu/program.h"

namespace minidnn::cpu {

std::vector<OpProfile> TimedExecutable::profile(int repeats) {
  std::vector<std::vector<double>> runs(repeats, std::vector<double>(kernels().size()));
  for (auto& seconds : runs) run_timed(seconds.data());
  std::vector<OpProfile> rows;
  for (size_t i = 0; i < kernels().size(); ++i) {
    const auto quicker = [i](const auto& a, const auto& b) { return a[i] < b[i]; };
    std::nth_element(runs.begin(), runs.begin() + repeats / 2, runs.end(), quicker);
    rows.push_back({kernels()[i].name, runs[repeats / 2][i]});
  }
  return rows;
}

KernelList::KernelList(std::vector<Op> ops, Context& context)
    : ops_(std::move(ops)), context_(context), kernels_(prepare_all(ops_, context)) {}

void KernelList::run_timed(double* seconds) {
  context_.pool.start();
  const FlushDenormals flush;
  for (const Kernel& kernel : kernels_) {
    if (seconds) {
      *seconds++ += seconds_of(kernel.run);
    } else {
      kernel.run();
    }
  }
}

}  // namespace minidnn::cpu
