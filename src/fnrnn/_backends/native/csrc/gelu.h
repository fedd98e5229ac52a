// GELU and its gradient. The formulas are those of fnrnn/_gelu.py.
#pragma once

#include <algorithm>

#include "activations.h"

namespace fnrnn::FNRNN_ISA {

// p(-|x|), from which p(x) follows by symmetry, and p'(x).
struct Distribution {
  Vec tail, density;
};

FNRNN_INLINE Distribution normal_distribution(Vec magnitude) {
  constexpr float kNormalPeak = 0.398942280f;
  // A minimax fit of tail / (t exp(-x^2 / 2)) in t, with a relative error of 1.3e-7 up to 13.3,
  // where the exponential reaches 0.
  constexpr float kFit[] = {0.119625169f,  0.120816844f, 0.0995233615f, 0.129842451f,
                            -0.056094086f, 0.208962675f, -0.15871252f,  0.0360360456f};
  const Vec t = 1 / (1 + 0.3f * magnitude), square = t * t;
  const Vec low = kFit[0] + t * kFit[1] + square * (kFit[2] + t * kFit[3]);
  const Vec high = kFit[4] + t * kFit[5] + square * (kFit[6] + t * kFit[7]);
  const Vec bell = exp_of_negative(-0.5f * magnitude * magnitude);
  return {(low + square * square * high) * t * bell, kNormalPeak * bell};
}

FNRNN_INLINE Distribution tanh_distribution(Vec magnitude) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;
  const Vec square = magnitude * magnitude;
  const Vec odds = exp_of_negative(magnitude * (-kLinear - kCubic * square));
  const Vec larger = 1 / (1 + odds), tail = odds * larger;
  return {tail, tail * larger * (kLinear + 3 * kCubic * square)};
}

template <bool kTanh, bool kGradient>
FNRNN_INLINE Vec gelu_vector(Vec x, Vec dy) {
  constexpr float kSaturation = 40;  // The tail is 0 here, and must not meet an infinity.
  const Vec magnitude = at_most(Vec(Bits(x) & 0x7fffffff), kSaturation);
  const auto [tail, density] = kTanh ? tanh_distribution(magnitude) : normal_distribution(magnitude);
  if (!kGradient) return at_least(x, 0) - magnitude * tail;
  const Vec slope_below = tail - magnitude * density;
  return dy * (x < 0 ? slope_below : 1 - slope_below);
}

template <bool kTanh, bool kGradient, class T>
void gelu_range(const GeluProblem& problem, Range range) {
  const T *x = static_cast<const T*>(problem.x), *dy = static_cast<const T*>(problem.dy);
  T* result = static_cast<T*>(problem.result);
  for_each_vector(range, [&](Index i, Index lanes) __attribute__((always_inline)) {
    const Vec factor = kGradient ? load(dy + i, lanes) : Vec{};
    store(result + i, gelu_vector<kTanh, kGradient>(load(x + i, lanes), factor), lanes);
  });
}

template <class T>
void gelu_of(const GeluProblem& p, Range range) {
  if (p.tanh) return p.dy ? gelu_range<true, true, T>(p, range) : gelu_range<true, false, T>(p, range);
  p.dy ? gelu_range<false, true, T>(p, range) : gelu_range<false, false, T>(p, range);
}

inline void gelu(const GeluProblem& p, Range range) {
  p.element == Element::kBfloat16 ? gelu_of<Bfloat16>(p, range) : gelu_of<float>(p, range);
}

}  // namespace fnrnn::FNRNN_ISA
