// The graph is built node by node, not captured from streams. Its edges are then exactly the hazards between
// launches, so weight gradients run beside the rest of the backward pass, and no capture is ever open for
// another thread's allocation to break.
#include "cuda/graph.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "cuda/fusion.h"
#include "cuda/hazards.h"

namespace minidnn::cuda {
namespace {

// A launch's least traffic: each tensor read once, and written once.
size_t traffic(const Launch& launch) {
  size_t bytes = 0;
  for (auto access = launch.accesses.begin(); access != launch.accesses.end(); ++access) {
    const auto same = [&](const Access& other) { return other.tensor.data() == access->tensor.data(); };
    if (std::none_of(launch.accesses.begin(), access, same)) bytes += access->tensor.bytes();
  }
  return bytes;
}

class GraphBuilder {
 public:
  using Nodes = std::vector<cudaGraphNode_t>;

  explicit GraphBuilder(const Context& context) : context_(context) {
    cudaGraph_t graph;
    MINIDNN_CHECK(cudaGraphCreate(&graph, 0));
    graph_ = context.own(graph, cudaGraphDestroy);
  }

  cudaGraphNode_t add(const Launch& launch, const Nodes& after) {
    void* arguments[] = {launch.argument.get()};
    cudaKernelNodeParams parameters{};
    parameters.func = launch.kernel;
    parameters.gridDim = launch.shape.blocks;
    parameters.blockDim = dim3(launch.shape.threads);
    parameters.sharedMemBytes = unsigned(launch.shape.shared_bytes);
    parameters.kernelParams = arguments;
    cudaGraphNode_t node;
    MINIDNN_CHECK(cudaGraphAddKernelNode(&node, graph_.get(), after.data(), after.size(), &parameters));
    return node;
  }

  cudaGraphNode_t add(cudaEvent_t event, const Nodes& after) {
    cudaGraphNode_t node;
    MINIDNN_CHECK(cudaGraphAddEventRecordNode(&node, graph_.get(), after.data(), after.size(), event));
    return node;
  }

  Owned<cudaGraphExec_t> instantiate() const {
    cudaGraphExec_t executable;
    MINIDNN_CHECK(cudaGraphInstantiateWithFlags(&executable, graph_.get(), 0));
    return context_.own(executable, cudaGraphExecDestroy);
  }

 private:
  const Context& context_;
  Owned<cudaGraph_t> graph_;
};

class Graph : public Executable {
 public:
  Graph(const Context& context, Tuning tuning, const std::vector<Op>& ops) : context_(context), op_count_(ops.size()) {
    Recorder recorder(context, tuning);
    const std::vector<size_t> ends = record_program(recorder, ops);
    launches_ = std::move(recorder.launches);
    for (size_t op = 0; op < ops.size(); ++op) owners_.resize(ends[op], op);
    edges_ = dependencies(launches_);
    dump({});

    GraphBuilder builder(context);
    GraphBuilder::Nodes nodes;
    for (const auto& earlier : edges_) {
      GraphBuilder::Nodes after;
      for (size_t j : earlier) after.push_back(nodes[j]);
      nodes.push_back(builder.add(launches_[nodes.size()], after));
    }
    if (!nodes.empty()) graph_ = builder.instantiate();
  }

  void run() override {
    context_.enter();
    if (graph_) MINIDNN_CHECK(cudaGraphLaunch(graph_.get(), context_.stream()));
  }

  // An op's time is that of its launches. One that runs inside an earlier op's kernel has none.
  std::vector<OpProfile> profile(int repeats) override {
    context_.enter();
    const std::vector<double> seconds = time_launches(repeats);
    dump(seconds);
    std::vector<OpProfile> rows(op_count_);
    for (size_t i = 0; i < launches_.size(); ++i) {
      OpProfile& row = rows[owners_[i]];
      row.kernel += (row.kernel.empty() ? "" : ", ") + launches_[i].name;
      row.seconds += seconds[i];
    }
    for (OpProfile& row : rows) {
      if (row.kernel.empty()) row.kernel = "fused above";
    }
    return rows;
  }

 private:
  // Runs the launches in a chain with events between them. That is a graph too, or short kernels would be timed by
  // how fast the host can launch them. Returns the medians.
  std::vector<double> time_launches(int repeats) const {
    std::vector<Owned<cudaEvent_t>> events{context_.new_event(cudaEventDefault)};
    GraphBuilder builder(context_);
    cudaGraphNode_t last = builder.add(events[0].get(), {});
    for (const Launch& launch : launches_) {
      last = builder.add(launch, {last});
      last = builder.add(events.emplace_back(context_.new_event(cudaEventDefault)).get(), {last});
    }
    const auto chain = builder.instantiate();

    std::vector<std::vector<float>> milliseconds(launches_.size(), std::vector<float>(repeats));
    for (int repeat = 0; repeat < repeats; ++repeat) {
      MINIDNN_CHECK(cudaGraphLaunch(chain.get(), context_.stream()));
      MINIDNN_CHECK(cudaStreamSynchronize(context_.stream()));
      for (size_t i = 0; i < launches_.size(); ++i) {
        MINIDNN_CHECK(cudaEventElapsedTime(&milliseconds[i][repeat], events[i].get(), events[i + 1].get()));
      }
    }
    std::vector<double> medians;
    for (std::vector<float>& times : milliseconds) {
      std::sort(times.begin(), times.end());
      medians.push_back(times[repeats / 2] * 1e-3);
    }
    return medians;
  }

  // Writes a line of JSON for each launch, if the environment asks: see docs/cuda.md.
  void dump(const std::vector<double>& seconds) const {
    const char* path = std::getenv("MINIDNN_DUMP_GRAPH");
    if (!path || !*path) return;
    std::ofstream file(path);
    for (size_t i = 0; i < launches_.size(); ++i) {
      const Launch& launch = launches_[i];
      const dim3 blocks = launch.shape.blocks;
      file << "{\"op\": " << owners_[i] << ", \"name\": \"" << launch.name << '"';
      file << ", \"blocks\": " << size_t{blocks.x} * blocks.y * blocks.z << ", \"bytes\": " << traffic(launch);
      if (!seconds.empty()) file << ", \"seconds\": " << seconds[i];
      file << ", \"after\": [";
      for (size_t j = 0; j < edges_[i].size(); ++j) file << (j ? ", " : "") << edges_[i][j];
      file << "]}\n";
    }
    if (!file.flush())
      throw std::runtime_error(std::string("cannot write ") + path + ", which MINIDNN_DUMP_GRAPH names");
  }

  Context context_;
  size_t op_count_;
  std::vector<Launch> launches_;
  std::vector<size_t> owners_;              // The op that each launch starts with.
  std::vector<std::vector<size_t>> edges_;  // The launches that each waits for.
  Owned<cudaGraphExec_t> graph_;
};

}  // namespace

std::unique_ptr<Executable> compile_graph(const Context& context, Tuning tuning, const std::vector<Op>& ops) {
  return std::make_unique<Graph>(context, tuning, ops);
}

}  // namespace minidnn::cuda
