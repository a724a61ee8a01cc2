// The CUDA back end's Device. Options: "index", "bf16", and Tuning's "multiprocessors", "tile", "split" and "fuse".
#include <algorithm>
#include <stdexcept>

#include "cuda/graph.h"
#include "cuda/transfer.h"
#include "cuda/values.h"

namespace minidnn::cuda {
namespace {

// Never launched: asking for its attributes tells which of this library's code, if any, the card can run.
__global__ void probe() {}

// Whether the library has neither machine code for the card nor PTX that its driver can compile.
bool is_wrong_build(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
         status == cudaErrorUnsupportedPtxVersion || status == cudaErrorJitCompilerNotFound;
}

// Dense operations a clock on one multiprocessor, by compute capability. GeForce cards reach half the bf16 figure.
int flops_per_clock(int capability, bool bf16) {
  if (!bf16) return capability <= 80 && capability != 61 ? 128 : 256;
  if (capability == 80) return 2048;
  if (capability == 90) return 4096;
  return capability / 10 == 10 ? 8192 : 1024;
}

class CudaDevice : public Device {
 public:
  explicit CudaDevice(const Options& options) : context_(option(options, "index", 0)), transfers_(context_) {
    cudaDeviceProp card;
    MINIDNN_CHECK(cudaGetDeviceProperties(&card, option(options, "index", 0)));
    capability_ = 10 * card.major + card.minor;
    traits.description = std::string(card.name) + " (sm_" + std::to_string(capability_) + ")";

    cudaFuncAttributes code;
    const cudaError_t status = cudaFuncGetAttributes(&code, probe);
    if (is_wrong_build(status)) {
      throw std::runtime_error("this build cannot run on " + traits.description + ": " + cudaGetErrorString(status) +
                               "; install minidnn again with CUDAARCHS=native and an nvcc that supports the card");
    }
    check(status, "cudaFuncGetAttributes");  // It loads the code onto the card, which fails if the card is full.
    const bool has_sm80_code = code.ptxVersion >= 80;
    multiprocessors_ = card.multiProcessorCount;
    tuning_ = {std::max(option(options, "multiprocessors", multiprocessors_), 1),
               int(card.sharedMemPerMultiprocessor),
               int(card.reservedSharedMemPerBlock),
               has_sm80_code,
               option(options, "tile", -1),
               option(options, "split", 0),
               option(options, "fuse", 1) != 0};
    traits.bf16 = option(options, "bf16", 0) && has_sm80_code;
    traits.activation_type = traits.bf16 ? DType::bf16 : DType::f32;
    traits.channel_multiple = traits.input_channel_multiple = kGroup;
  }

  std::shared_ptr<Buffer> allocate(size_t bytes) override {
    context_.enter();
    return context_.allocate(bytes);
  }

  size_t free_memory() override {
    context_.enter();
    size_t free, total;
    MINIDNN_CHECK(cudaMemGetInfo(&free, &total));
    return free - std::min(free, transfers_.unclaimed_bytes());
  }

  void write(const Tensor& to, const void* from) override {
    context_.enter();
    transfers_.write(to.data<std::byte>(), static_cast<const std::byte*>(from), to.bytes());
  }

  void read(const Tensor& from, void* to) override {
    context_.enter();
    transfers_.read(static_cast<std::byte*>(to), from.data<std::byte>(), from.bytes());
  }

  void synchronize() override {
    context_.enter();
    MINIDNN_CHECK(cudaStreamSynchronize(context_.stream()));
  }

  bool fuses_pool(const Window&, int, int, int, int) override { return true; }

  std::unique_ptr<Executable> compile(const std::vector<Op>& ops) override {
    context_.enter();
    return compile_graph(context_, tuning_, ops);
  }

  Peak peak() override {
    context_.enter();
    const double hertz = 1e3 * context_.attribute(cudaDevAttrClockRate);
    const double beats = 2e3 * context_.attribute(cudaDevAttrMemoryClockRate);  // Two a clock.
    return {hertz * multiprocessors_ * flops_per_clock(capability_, traits.bf16),
            beats * context_.attribute(cudaDevAttrGlobalMemoryBusWidth) / 8};
  }

 private:
  Context context_;
  Transfers transfers_;
  int capability_, multiprocessors_;
  Tuning tuning_;
};

}  // namespace
}  // namespace minidnn::cuda

void minidnn_open(const minidnn::Options& options, std::shared_ptr<minidnn::Device>& device) {
  device = std::make_shared<minidnn::cuda::CudaDevice>(options);
}
