// A program as a list of kernels, run one after another on the thread pool.
#pragma once

#include <chrono>

#include "cpu/kernel.h"

namespace minidnn::cpu {

template <class Work>
double seconds_of(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// An executable whose profile is the median of several timed runs.
class TimedExecutable : public Executable {
 public:
  void run() final { run_timed(nullptr); }
  std::vector<OpProfile> profile(int repeats) final;

  // Adds each op's time to `seconds`, unless that is null.
  virtual void run_timed(double* seconds) = 0;
  virtual const std::vector<Kernel>& kernels() const = 0;
};

class KernelList : public TimedExecutable {
 public:
  KernelList(std::vector<Op> ops, Context& context);

  void run_timed(double* seconds) override;
  const std::vector<Kernel>& kernels() const override { return kernels_; }
  const std::vector<Op>& ops() const { return ops_; }

 private:
  const std::vector<Op> ops_;
  Context& context_;
  const std::vector<Kernel> kernels_;
};

}  // namespace minidnn::cpu
