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

// A user's own function, as up to kPieces polynomials. Its rows, of kPieces values each, are the pieces' lower edges in
// rising order, their origins, and the coefficients of each power of x - origin.
struct Table {
  static constexpr const char* kName = "table";
  static constexpr bool kMonotonic = false, kSlopeFromOutput = false;
  static constexpr int kPieces = 32, kDegree = 4, kRows = kDegree + 3;
  const float* rows;

  template <class T>
  MINIDNN_INLINE T value(T x) const {
    const auto piece = find(x);
    const T d = x - at<T>(1, piece);
    return (((at<T>(6, piece) * d + at<T>(5, piece)) * d + at<T>(4, piece)) * d + at<T>(3, piece)) * d +
           at<T>(2, piece);
  }
  template <class T>
  MINIDNN_INLINE T slope(T x) const {
    const auto piece = find(x);
    const T d = x - at<T>(1, piece);
    return ((4.0f * at<T>(6, piece) * d + 3.0f * at<T>(5, piece)) * d + 2.0f * at<T>(4, piece)) * d + at<T>(3, piece);
  }

 private:
  template <class T>
  MINIDNN_INLINE T at(int row, math::Bits<T> piece) const {
    return math::pick_of_32<T>(rows + row * kPieces, piece);
  }
  // By bisection. An edge belongs to the piece below it.
  template <class T>
  MINIDNN_INLINE math::Bits<T> find(T x) const {
    math::Bits<T> piece{};
#ifdef __CUDA_ARCH__
#pragma unroll 1  // Every epilogue has this code eight times over.
#elif !defined(__CUDACC__)
#pragma GCC unroll 5
#endif
    for (int step = kPieces / 2; step; step /= 2) piece = x > at<T>(0, piece + step) ? piece + step : piece;
    return piece;
  }
};

}  // namespace activations

#define MINIDNN_ACTIVATIONS(X) \
  X(Identity) X(Arctan) X(ReLU) X(Tanh) X(GELU) X(SiLU) X(Sigmoid) X(HardSigmoid) X(HardSwish) X(LeakyReLU)

struct Activation {
#define MINIDNN_ENUMERATOR(Name) k##Name,
  enum Kind { MINIDNN_ACTIVATIONS(MINIDNN_ENUMERATOR) kTable };
#undef MINIDNN_ENUMERATOR

  Kind kind = kIdentity;
  float parameter = 0;
  const float* table = nullptr;  // The data of its epilogue's `table`.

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
    use(activations::Table{table});
  }
};

}  // namespace minidnn
