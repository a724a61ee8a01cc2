// Turns ops into a list of kernel launches, each with the tensors that it touches. graph.cpp runs the list.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "cuda/context.h"
#include "minidnn/ops.h"

namespace minidnn::cuda {

struct Access {
  Tensor tensor;
  bool is_written;
};

template <class AnyOp>
std::vector<Access> accesses_of(const AnyOp& op) {
  std::vector<Access> accesses;
  for_each_tensor(op, [&](const Tensor& tensor, bool is_written) { accesses.push_back({tensor, is_written}); });
  return accesses;
}

// Whether the order of two pieces of work matters.
bool conflict(const std::vector<Access>& first, const std::vector<Access>& second);

struct Shape {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
};

struct Launch {
  std::string name;
  void* kernel;
  Shape shape;
  std::shared_ptr<void> argument;  // Every kernel takes one struct.
  std::vector<Access> accesses;    // These also keep the buffers alive.
};

// What decides how ops become kernels, besides their shapes.
struct Tuning {
  int multiprocessors;
  int shared_capacity;  // Bytes of shared memory that a multiprocessor can have.
  int shared_reserved;  // Of those, what the driver takes for each block.
  bool copies_async;    // Whether the card's code has cp.async.
  int tile = -1;        // Forces one of the tiles, for tests and tuning.
  int split = 0;        // Forces the number of parts that each sum is split into.
  bool fuse = true;     // Whether neighbouring ops may share a kernel.

  // Asking for no more leaves convolutions an L1 cache for their inputs. It is the same for all kernels, so that
  // any two can share a multiprocessor.
  int shared_budget() const { return std::min(164 << 10, shared_capacity); }
  // The driver rounds this up to a size that the card has.
  int carveout_percent() const { return 100 * shared_budget() / shared_capacity; }
};

class Recorder {
 public:
  Recorder(const Context& context, Tuning tuning) : tuning(tuning), context_(context) {}

  // Records the launches of an op, which may be one of the back end's own. They run in order, and each counts as
  // touching all of the op's tensors. An op may add other ops instead, which then run side by side where their
  // tensors allow.
  template <class AnyOp>
  auto add(const AnyOp& op) {
    accesses_ = accesses_of(op);
    if constexpr (std::is_same_v<AnyOp, Op>) {
      std::visit([&](const auto& concrete) { record(*this, concrete); }, op);
    } else {
      return record(*this, op);
    }
  }

  // Memory for the current op, with no set contents. The fourth request from now may be given the same.
  Out scratch(DType dtype, int n, int h, int w, int c);
  // The same, but never given again: for a weight gradient, which nothing but the update may wait for.
  Out private_scratch(DType dtype, int n, int h, int w, int c);

  // Says that the current op's further launches do not read this input.
  void done_with(const Tensor& input);

  template <class Argument>
  void launch(std::string name, void (*kernel)(Argument), Shape shape, const Argument& argument) {
    // The limit is the kernel's, and so holds for all its launches.
    MINIDNN_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                       tuning.shared_capacity - tuning.shared_reserved));
    MINIDNN_CHECK(
        cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, tuning.carveout_percent()));
    launches.push_back(
        {std::move(name), reinterpret_cast<void*>(kernel), shape, std::make_shared<Argument>(argument), accesses_});
  }

  const Tuning tuning;
  std::vector<Launch> launches;

 private:
  const Context& context_;
  std::vector<Access> accesses_;
  // Used in turn, so that memory does not grow with depth and yet neighbouring ops do not wait for each other.
  std::array<std::shared_ptr<Buffer>, 4> scratch_;
  size_t scratch_uses_ = 0;
};

#define MINIDNN_DECLARE(Name) void record(Recorder& recorder, const Name& op);
MINIDNN_OPS(MINIDNN_DECLARE)
#undef MINIDNN_DECLARE

}  // namespace minidnn::cuda
