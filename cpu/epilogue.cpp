#include "cpu/epilogue.h"

namespace minidnn::cpu {

Finisher::Finisher(const Epilogue& epilogue, const Out& y)
    : out_(y.data()), addend_(epilogue.addend.data()), pre_(epilogue.pre.data()), activation_(epilogue.activation) {}

Finisher::Finisher(const GradEpilogue& epilogue, const Out& dx)
    : out_(dx.data()), addend_(epilogue.addend.data()), at_(epilogue.at.data()), activation_(epilogue.activation) {}

void Finisher::operator()(const Patch& patch) const {
  if (is_idle()) return;
  float *out = out_, *pre = pre_;
  const float *addend = addend_, *at = at_;
  activation_.visit([&](const auto f) {
    const auto finish_each = [&](const auto& value) __attribute__((always_inline)) {
      if (at) {
        patch.for_each_vector([=](int64_t i) { store(out + i, value(i) * f.slope(load(at + i))); });
      } else {
        patch.for_each_vector([=](int64_t i) {
          const Vec x = value(i);
          if (__builtin_expect(pre != nullptr, 0)) store(pre + i, x);
          store(out + i, f.value(x));
        });
      }
    };
    if (addend) {
      finish_each([=](int64_t i) { return load(out + i) + load(addend + i); });
    } else {
      finish_each([=](int64_t i) { return load(out + i); });
    }
  });
}

}  // namespace minidnn::cpu
