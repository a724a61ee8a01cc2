// Activation functions for every device. To add one, write a functor and list it in MINIDNN_ACTIVATIONS.
//
// A functor is built from its one parameter, and has value(x) and slope(at). `at` is the output if
// kSlopeFromOutput, which saves keeping the input, and the input otherwise. A monotonic activation may be
// moved behind a max pool. Kernels apply it to padding channels too: where value(0) is not 0, the planner clears them.
#pragma once

#include "minidnn/math.h"

namespace minidnn {
namespace activations {

struct Identity {
  static constexpr const char* kName = "identity";
  static constexpr bool kMonotonic = true, kSlopeFromOutput = true;
  MINIDNN_INLINE explicit Identity(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return x;
  }
  template <class T>
  MINIDNN_INLINE T slope(T) const {
    return math::splat<T>(1);
  }
};

// arctan(x) / gamma
struct Arctan {
  static constexpr const char* kName = "arctan";
  static constexpr bool kMonotonic = true, kSlopeFromOutput = true;
  float gamma, scale;
  MINIDNN_INLINE explicit Arctan(float gamma) : gamma(gamma), scale(1 / gamma) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return math::atan(x) * scale;
  }
  template <class T>
  MINIDNN_INLINE T slope(T y) const {
    const T cosine = math::cos(y * gamma);  // 1 / (1 + tan^2) = cos^2
    return cosine * cosine * scale;
  }
};

struct ReLU {
  static constexpr const char* kName = "relu";
  static constexpr bool kMonotonic = true, kSlopeFromOutput = true;
  MINIDNN_INLINE explicit ReLU(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return math::at_least(x, T{});
  }
  template <class T>
  MINIDNN_INLINE T slope(T y) const {
    return y > 0.0f ? math::splat<T>(1) : T{};
  }
};

struct Tanh {
  static constexpr const char* kName = "tanh";
  static constexpr bool kMonotonic = true, kSlopeFromOutput = true;
  MINIDNN_INLINE explicit Tanh(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return math::tanh(x);
  }
  template <class T>
  MINIDNN_INLINE T slope(T y) const {
    return 1.0f - y * y;
  }
};

struct GELU {
  static constexpr const char* kName = "gelu";
  static constexpr bool kMonotonic = false, kSlopeFromOutput = false;
  MINIDNN_INLINE explicit GELU(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return x / math::normal_divisor(x);
  }
  template <class T>
  MINIDNN_INLINE T slope(T x) const {
    return 1.0f / math::normal_divisor(x) + x * math::normal_density(x);
  }
};

struct SiLU {
  static constexpr const char* kName = "silu";
  static constexpr bool kMonotonic = false, kSlopeFromOutput = false;
  MINIDNN_INLINE explicit SiLU(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return x / math::sigmoid_divisor(x);
  }
  template <class T>
  MINIDNN_INLINE T slope(T x) const {
    const T s = math::sigmoid(x);
    return s * (1.0f + x * (1.0f - s));
  }
};

struct Sigmoid {
  static constexpr const char* kName = "sigmoid";
  static constexpr bool kMonotonic = true, kSlopeFromOutput = true;
  MINIDNN_INLINE explicit Sigmoid(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return math::sigmoid(x);
  }
  template <class T>
  MINIDNN_INLINE T slope(T y) const {
    return y * (1.0f - y);
  }
};

// x / 6 + 1 / 2, held between 0 and 1.
struct HardSigmoid {
  static constexpr const char* kName = "hard_sigmoid";
  static constexpr bool kMonotonic = true, kSlopeFromOutput = true;
  MINIDNN_INLINE explicit HardSigmoid(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return math::at_most(math::at_least(x * (1.0f / 6) + 0.5f, T{}), math::splat<T>(1));
  }
  template <class T>
  MINIDNN_INLINE T slope(T y) const {
    return y * (1.0f - y) > 0.0f ? math::splat<T>(1.0f / 6) : T{};
  }
};

struct HardSwish {
  static constexpr const char* kName = "hard_swish";
  static constexpr bool kMonotonic = false, kSlopeFromOutput = false;
  MINIDNN_INLINE explicit HardSwish(float) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return x * HardSigmoid(0).value(x);
  }
  template <class T>
  MINIDNN_INLINE T slope(T x) const {
    const T outside = x > 0.0f ? math::splat<T>(1) : T{};
    return math::abs(x) <= 3.0f ? x * (1.0f / 3) + 0.5f : outside;
  }
};

// The slope below zero must not be negative, or neither property would hold.
struct LeakyReLU {
  static constexpr const char* kName = "leaky_relu";
  static constexpr bool kMonotonic = true, kSlopeFromOutput = true;
  float leak;
  MINIDNN_INLINE explicit LeakyReLU(float leak) : leak(leak) {}
  template <class T>
  MINIDNN_INLINE T value(T x) const {
    return x > 0.0f ? x : x * leak;
  }
  template <class T>
  MINIDNN_INLINE T slope(T y) const {
    return y > 0.0f ? math::splat<T>(1) : math::splat<T>(leak);
  }
};

}  // namespace activations

#define MINIDNN_ACTIVATIONS(X) \
  X(Identity) X(Arctan) X(ReLU) X(Tanh) X(GELU) X(SiLU) X(Sigmoid) X(HardSigmoid) X(HardSwish) X(LeakyReLU)

struct Activation {
#define MINIDNN_ENUMERATOR(Name) k##Name,
  enum Kind { MINIDNN_ACTIVATIONS(MINIDNN_ENUMERATOR) kKinds };
#undef MINIDNN_ENUMERATOR

  Kind kind = kIdentity;
  float parameter = 0;

  // Calls use(functor). Put the loop inside `use`, so that the choice is made once.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class Use>
  MINIDNN_INLINE void visit(Use&& use) const {
#define MINIDNN_CASE(Name) \
  if (kind == k##Name) return use(activations::Name(parameter));
    MINIDNN_ACTIVATIONS(MINIDNN_CASE)
#undef MINIDNN_CASE
  }
};

}  // namespace minidnn
