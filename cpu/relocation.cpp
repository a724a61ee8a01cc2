#include "cpu/relocation.h"

#include <map>
#include <set>

#include "cpu/gemm.h"

namespace minidnn::cpu {

std::optional<Relocation> Relocation::of(const std::vector<Op>& ops) {
  const Gather* gather = ops.empty() ? nullptr : std::get_if<Gather>(&ops[0]);
  if (!gather || !gather->predicts || gather->stream.clock) return std::nullopt;
  Relocation r;
  r.ops_ = ops;
  r.samples_ = gather->y.n;
  std::set<const Buffer*> written;
  for (const Op& op : ops) {
    for_each_tensor(op, [&](const Tensor& tensor, bool is_written) {
      if (is_written) written.insert(tensor.buffer.get());
    });
  }

  bool regular = true;
  std::map<const std::byte*, size_t> latest;  // The value that starts at each address.
  for (size_t time = 0; time < ops.size(); ++time) {
    for_each_tensor(ops[time], [&](const Tensor& tensor, bool is_written) {
      if (!written.count(tensor.buffer.get())) {
        if (time > 0) r.weight_bytes_ += tensor.bytes();
        return r.uses_.push_back(kConstant);
      }
      const int64_t sample_bytes = tensor.bytes() / tensor.n;
      if (is_written) {
        latest[tensor.data<std::byte>()] = r.values_.size();
        r.values_.push_back({sample_bytes, time, time});
      }
      const auto found = latest.find(tensor.data<std::byte>());
      regular &=
          tensor.n == r.samples_ && found != latest.end() && r.values_[found->second].sample_bytes == sample_bytes;
      if (!regular) return;
      r.values_[found->second].last_read = time;
      r.uses_.push_back(found->second);
    });
  }
  return regular ? std::optional(std::move(r)) : std::nullopt;
}

int64_t Relocation::written_bytes() const {
  int64_t total = 0;
  for (const Value& value : values_) total += value.sample_bytes;
  return total;
}

// Values take turns in slots. The largest choose first, so a slot is as large as its first value.
std::vector<int64_t> Relocation::place(int samples, bool by_size) const {
  struct Slot {
    int64_t offset, sample_bytes;
    std::map<size_t, size_t> lives;  // From each tenant's last read to its birth.
  };
  std::multimap<int64_t, size_t, std::greater<>> largest_first;
  for (size_t i = 0; i < values_.size(); ++i) largest_first.emplace(values_[i].sample_bytes, i);

  std::vector<Slot> slots;
  std::vector<int64_t> offsets(values_.size() + 1);
  for (const auto& entry : largest_first) {
    const Value& value = values_[entry.second];
    auto slot = std::find_if(slots.begin(), slots.end(), [&](const Slot& candidate) {
      const auto next = candidate.lives.lower_bound(value.born);
      const bool is_free = next == candidate.lives.end() || next->second > value.last_read;
      return is_free && (!by_size || candidate.sample_bytes == value.sample_bytes);
    });
    if (slot == slots.end()) {
      slot = slots.insert(slot, {offsets.back(), value.sample_bytes, {}});
      offsets.back() += staggered(ceil_div(value.sample_bytes * samples, sizeof(float))) * sizeof(float);
    }
    slot->lives[value.last_read] = value.born;
    offsets[entry.second] = slot->offset;
  }
  return offsets;
}

std::vector<Op> Relocation::moved(int samples, bool by_size, bool results_too) const {
  const std::vector<int64_t> offsets = place(samples, by_size);
  const std::shared_ptr<Buffer> memory = host_buffer(offsets.back());
  std::vector<Op> ops = ops_;
  auto use = uses_.begin();
  for (Op& op : ops) {
    for_each_tensor(op, [&](const Tensor& field, bool) {
      const size_t value = *use++;
      if (value == kConstant || (!results_too && values_[value].born + 1 == ops.size())) return;
      Tensor& tensor = const_cast<Tensor&>(field);
      tensor.buffer = memory;
      tensor.offset = offsets[value];
      tensor.n = samples;
    });
  }
  return ops;
}

std::vector<Op> Relocation::for_one_thread(int samples) const { return moved(samples, false, true); }

std::vector<Op> Relocation::for_all_threads() const {
  // It takes several times the memory, which is of no use once the caches cannot hold it.
  constexpr int64_t kMostBytes = 64 << 20;
  return place(samples_, true).back() <= kMostBytes ? moved(samples_, true, false) : ops_;
}

}  // namespace minidnn::cpu
