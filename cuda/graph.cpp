// The graph is built node by node, not captured from streams. Its edges are then exactly the hazards between
// launches, so weight gradients run beside the rest of the backward pass, and no capture is ever open for
// another thread's allocation to break.
#include "cuda/graph.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

namespace minidnn::cuda {
namespace {

bool conflict(const Launch& first, const Launch& second) {
  for (const Access& a : first.accesses) {
    for (const Access& b : second.accesses) {
      if ((a.is_written || b.is_written) && overlap(a.tensor, b.tensor)) return true;
    }
  }
  return false;
}

// For each launch, the earlier ones that it must wait for, less those that it waits for through others.
std::vector<std::vector<size_t>> dependencies(const std::vector<Launch>& launches) {
  std::vector<std::vector<size_t>> direct(launches.size());
  std::vector<size_t> awaited_by(launches.size(), launches.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    for (size_t j = i; j-- > 0;) {
      if (awaited_by[j] != i) {
        if (!conflict(launches[j], launches[i])) continue;
        direct[i].push_back(j);
      }
      for (size_t earlier : direct[j]) awaited_by[earlier] = i;
    }
  }
  return direct;
}

// A launch's least traffic: each tensor read once, and written once.
size_t traffic(const Launch& launch) {
  size_t bytes = 0;
  for (auto access = launch.accesses.begin(); access != launch.accesses.end(); ++access) {
    const auto same = [&](const Access& other) { return other.tensor.data() == access->tensor.data(); };
    if (std::none_of(launch.accesses.begin(), access, same)) bytes += access->tensor.bytes();
  }
  return bytes;
}

// Writes a line of JSON for each launch. docs/cuda.md describes it.
void dump(const char* path, const std::vector<Launch>& launches, const std::vector<size_t>& op_ends,
          const std::vector<std::vector<size_t>>& edges) {
  std::ofstream file(path);
  for (size_t i = 0; i < launches.size(); ++i) {
    const Launch& launch = launches[i];
    file << "{\"op\": " << std::upper_bound(op_ends.begin(), op_ends.end(), i) - op_ends.begin();
    file << ", \"name\": \"" << launch.name << '"';
    file << ", \"blocks\": " << size_t{launch.shape.blocks.x} * launch.shape.blocks.y * launch.shape.blocks.z;
    file << ", \"bytes\": " << traffic(launch) << ", \"after\": [";
    for (size_t j = 0; j < edges[i].size(); ++j) file << (j ? ", " : "") << edges[i][j];
    file << "]}\n";
  }
  if (!file.flush()) throw std::runtime_error(std::string("cannot write ") + path + ", which MINIDNN_DUMP_GRAPH names");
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
  Graph(const Context& context, Tuning tuning, const std::vector<Op>& ops) : context_(context) {
    Recorder recorder(context, tuning);
    for (const Op& op : ops) {
      recorder.add(op);
      op_ends_.push_back(recorder.launches.size());
    }
    launches_ = std::move(recorder.launches);

    const auto edges = dependencies(launches_);
    if (const char* path = std::getenv("MINIDNN_DUMP_GRAPH"); path && *path) dump(path, launches_, op_ends_, edges);

    GraphBuilder builder(context);
    GraphBuilder::Nodes nodes;
    for (const auto& earlier : edges) {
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

  // Runs the launches in a chain with an event between ops. That is a graph too, or short kernels would be
  // timed by how fast the host can launch them.
  std::vector<OpProfile> profile(int repeats) override {
    context_.enter();
    std::vector<OpProfile> rows(op_ends_.size());
    std::vector<Owned<cudaEvent_t>> events{context_.new_event(cudaEventDefault)};
    GraphBuilder builder(context_);
    cudaGraphNode_t last = builder.add(events[0].get(), {});
    for (size_t op = 0, i = 0; op < rows.size(); ++op) {
      for (; i < op_ends_[op]; ++i) {
        last = builder.add(launches_[i], {last});
        rows[op].kernel += (rows[op].kernel.empty() ? "" : ", ") + launches_[i].name;
      }
      last = builder.add(events.emplace_back(context_.new_event(cudaEventDefault)).get(), {last});
    }
    const auto chain = builder.instantiate();

    std::vector<std::vector<float>> milliseconds(rows.size(), std::vector<float>(repeats));
    for (int repeat = 0; repeat < repeats; ++repeat) {
      MINIDNN_CHECK(cudaGraphLaunch(chain.get(), context_.stream()));
      MINIDNN_CHECK(cudaStreamSynchronize(context_.stream()));
      for (size_t op = 0; op < rows.size(); ++op) {
        MINIDNN_CHECK(cudaEventElapsedTime(&milliseconds[op][repeat], events[op].get(), events[op + 1].get()));
      }
    }
    for (size_t op = 0; op < rows.size(); ++op) {
      std::sort(milliseconds[op].begin(), milliseconds[op].end());
      rows[op].seconds = milliseconds[op][repeats / 2] * 1e-3;
    }
    return rows;
  }

 private:
  Context context_;
  std::vector<Launch> launches_;
  std::vector<size_t> op_ends_;
  Owned<cudaGraphExec_t> graph_;
};

}  // namespace

std::unique_ptr<Executable> compile_graph(const Context& context, Tuning tuning, const std::vector<Op>& ops) {
  return std::make_unique<Graph>(context, tuning, ops);
}

}  // namespace minidnn::cuda
