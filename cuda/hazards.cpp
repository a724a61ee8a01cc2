#include "cuda/hazards.h"

#include <map>
#include <optional>

namespace minidnn::cuda {
namespace {

constexpr size_t kFarthestSearch = 2048;  // Edges to launches further back are kept, needed or not.

// Who last used each stretch of one buffer.
class BufferUses {
 public:
  // Adds the launches that this access must wait for.
  void find_hazards(const Access& access, std::vector<size_t>& hazards) {
    for_each_stretch(access.tensor, [&](const Uses& uses) {
      if (uses.writer) hazards.push_back(*uses.writer);
      if (access.is_written) hazards.insert(hazards.end(), uses.readers.begin(), uses.readers.end());
    });
  }

  void note(const Access& access, size_t launch) {
    const Tensor& tensor = access.tensor;
    if (!access.is_written) return for_each_stretch(tensor, [&](Uses& uses) { uses.readers.push_back(launch); });
    const auto first = split_at(tensor.offset), end = split_at(tensor.offset + tensor.bytes());
    first->second = {launch, {}};
    stretches_.erase(std::next(first), end);
  }

 private:
  struct Uses {
    std::optional<size_t> writer;
    std::vector<size_t> readers;  // Since that write.
  };
  using Stretches = std::map<size_t, Uses>;  // By their first byte. Each ends where the next begins.

  Stretches::iterator split_at(size_t offset) {
    const auto holder = std::prev(stretches_.upper_bound(offset));
    return stretches_.try_emplace(holder, offset, holder->second);
  }

  template <class Use>
  void for_each_stretch(const Tensor& tensor, Use use) {
    const auto end = split_at(tensor.offset + tensor.bytes());
    for (auto stretch = split_at(tensor.offset); stretch != end; ++stretch) use(stretch->second);
  }

  Stretches stretches_{{0, Uses{}}};
};

}  // namespace

std::vector<std::vector<size_t>> dependencies(const std::vector<Launch>& launches) {
  std::map<const Buffer*, BufferUses> buffers;
  std::vector<std::vector<size_t>> direct(launches.size());
  std::vector<size_t> awaited_by(launches.size(), launches.size());
  for (size_t i = 0; i < launches.size(); ++i) {
    std::vector<size_t> hazards;
    for (const Access& access : launches[i].accesses) buffers[access.tensor.buffer.get()].find_hazards(access, hazards);
    for (const Access& access : launches[i].accesses) buffers[access.tensor.buffer.get()].note(access, i);
    std::sort(hazards.rbegin(), hazards.rend());

    size_t searched = i;  // What the launches from here on wait for is marked.
    for (size_t hazard : hazards) {
      while (searched > hazard + 1 && i - searched < kFarthestSearch) {
        if (awaited_by[--searched] != i) continue;
        for (size_t earlier : direct[searched]) awaited_by[earlier] = i;
      }
      if (awaited_by[hazard] != i) direct[i].push_back(hazard);
      awaited_by[hazard] = i;
    }
  }
  return direct;
}

}  // namespace minidnn::cuda
