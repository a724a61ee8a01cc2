#include "cpu/epilogue.h"

namespace minidnn::cpu {

Finisher::Finisher(const Epilogue& epilogue, const Out& y)
    : out_(y.data()), addend_(epilogue.addend.data()), pre_(epilogue.pre.data()), activation_(epilogue.activation) {}

Finisher::Finisher(const GradEpilogue& epilogue, const Out& dx)
    : out_(dx.data()), addend_(epilogue.addend.data()), at_(epilogue.at.data()), activation_(epilogue.activation) {}

void Finisher::fetch(Patch patch) const {
  for (const float* tensor : std::array<const float*, 3>{out_, addend_, at_ ? at_ : pre_}) {
    if (tensor) patch.for_each_vector([=](int64_t i) { fetch_to_l2(tensor + i); });
  }
}

void Finisher::operator()(Patch patch) const {
  float *out = out_, *pre = pre_;
  const float *addend = addend_, *at = at_;
  if (addend) patch.for_each_vector([=](int64_t i) { store(out + i, load(out + i) + load(addend + i)); });
  if (pre) patch.for_each_vector([=](int64_t i) { store(pre + i, load(out + i)); });
  if (activation_.kind == Activation::kIdentity) return;
  activation_.visit([&](const auto f) {
    if (at) {
      patch.for_each_vector([=](int64_t i) { store(out + i, load(out + i) * f.slope(load(at + i))); });
    } else {
      patch.for_each_vector([=](int64_t i) { store(out + i, f.value(load(out + i))); });
    }
  });
}

}  // namespace minidnn::cpu
