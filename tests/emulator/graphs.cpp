// Graphs, and the limits on a launch. Later nodes run as early as their edges allow, so a missing edge
// gives a wrong result. There is no stream capture: code that tried it would not compile.
#include <deque>
#include <map>
#include <set>

#include "tests/emulator/emulator.h"

using namespace emulator;

struct CUgraphNode_st {
  size_t number;
  std::vector<size_t> after;
  std::function<void()> launch;
  cudaEvent_t event;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};

struct CUgraphExec_st {
  std::vector<CUgraphNode_st> order;
};

namespace {

struct Kernel {
  Binder bind;
  size_t shared_limit = 48 << 10;
};

// Of the graph built last.
int longest_chain = 0;
std::string grids;
int carveout = -1;

// Attributes hold for one device.
std::map<std::pair<int, void*>, Kernel> kernels;

cudaGraphNode_t add_node(cudaGraph_t graph, const cudaGraphNode_t* after, size_t count, std::function<void()> launch,
                         cudaEvent_t event) {
  std::set<size_t> numbers;
  for (size_t i = 0; i < count; ++i) {
    const size_t number = after[i]->number;
    expect(number < graph->nodes.size() && &graph->nodes[number] == after[i], "a dependency is in another graph");
    expect(numbers.insert(number).second, "a dependency is listed twice");
  }
  graph->nodes.push_back({graph->nodes.size(), {numbers.begin(), numbers.end()}, std::move(launch), event});
  return &graph->nodes.back();
}

}  // namespace

EMULATOR_EXPORT int emulator_longest_chain() { return longest_chain; }

EMULATOR_EXPORT int emulator_carveout() { return carveout; }

// A line for each kernel: its blocks across and down, and the threads in each.
EMULATOR_EXPORT const char* emulator_grids() { return grids.c_str(); }

cudaError_t emulator::set_attribute(void* kernel, Binder bind, cudaFuncAttribute attribute, int value) {
  return call([&] {
    Kernel& entry = kernels[{current_device(), kernel}];
    entry.bind = bind;
    if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) {
      expect(value >= 0 && size_t(value) <= shared_memory_limit(), "more shared memory than the card has");
      entry.shared_limit = value;
    } else {
      expect(value >= -1 && value <= 100, "the carveout is not a percentage");
      carveout = value;
    }
  });
}

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned) {
  return call([&] { *graph = new CUgraph_st, grids.clear(); });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return call([&] { delete graph; });
}

cudaError_t cudaGraphAddKernelNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* after, size_t count,
                                   const cudaKernelNodeParams* parameters) {
  return call([&] {
    const dim3 grid = parameters->gridDim, block = parameters->blockDim;
    const size_t shared = parameters->sharedMemBytes;
    const auto kernel = kernels.find({current_device(), parameters->func});
    expect(kernel != kernels.end(), "the kernel has no attributes on this device");
    expect(grid.x - 1 < 0x7fffffff && grid.y - 1 < 65535 && grid.z - 1 < 65535, "the grid is empty or too large");
    expect(block.x - 1 < 1024 && block.y * block.z == 1, "a block is not a row of 1 to 1024 threads");
    expect(shared <= kernel->second.shared_limit, "more shared memory than the kernel has opted in to");
    grids += std::to_string(grid.x) + ' ' + std::to_string(grid.y) + ' ' + std::to_string(block.x) + '\n';
    const auto body = kernel->second.bind(parameters->func, parameters->kernelParams[0]);
    *node = add_node(graph, after, count, [=] { run_kernel(body, grid, block.x, shared); }, nullptr);
  });
}

cudaError_t cudaGraphAddEventRecordNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* after,
                                        size_t count, cudaEvent_t event) {
  return call([&] { *node = add_node(graph, after, count, nullptr, event); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return call([&] {
    *executable = new CUgraphExec_st;
    // Starting from the last node, each runs as soon as all that it needs has run.
    std::vector<int> chain(graph->nodes.size());  // The longest that ends at each node, once it is placed.
    longest_chain = 0;
    const std::function<void(size_t)> place = [&](size_t number) {
      if (chain[number]) return;
      const CUgraphNode_st& node = graph->nodes[number];
      std::for_each(node.after.rbegin(), node.after.rend(), place);
      for (size_t earlier : node.after) chain[number] = std::max(chain[number], chain[earlier]);
      longest_chain = std::max(longest_chain, ++chain[number]);
      (*executable)->order.push_back(node);
    };
    for (size_t number = chain.size(); number-- > 0;) place(number);
  });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return call([&] { delete executable; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return call([&] {
    for (const CUgraphNode_st& node : executable->order) {
      if (dry_runs && !node.event) continue;
      enqueue(stream, node.event ? record(node.event, stream) : node.launch);
    }
  });
}
