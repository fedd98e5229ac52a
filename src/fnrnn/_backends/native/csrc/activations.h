// exp, sigmoid and tanh, each within a few units in the last place. NaN passes through all three.
#pragma once

#include "simd.h"

namespace fnrnn::FNRNN_ISA {

// exp(x) = scale (1 + fraction), where scale is a power of two.
struct Exponential {
  Vec scale, fraction;
};

// For |x| up to 88. At -88 the scale is exactly 0.
FNRNN_INLINE Exponential exponential(Vec x) {
  constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
  // Adding 1.5 * 2^23 rounds to an integer, held in the low bits. 127 is the exponent's bias.
  constexpr float kRounder = 12582912.0f + 127;
  const Vec rounded = x * kLog2E + kRounder;
  const Vec r = x - (rounded - kRounder) * kLn2, square = r * r;
  // A minimax fit of expm1(r) on |r| <= ln(2) / 2, with a relative error of 1.4e-8.
  const Vec high = 0.0416672004f + r * 0.00836654141f + square * 0.0013882526f;
  const Vec curve = 0.499999982f + r * 0.166665435f + square * high;
  return {Vec(Bits(rounded) << 23), r + square * curve};
}

constexpr float kExpLimit = 88;

FNRNN_INLINE Vec exp_of_negative(Vec x) {
  const auto [scale, fraction] = exponential(at_least(x, -kExpLimit));
  return scale * fraction + scale;
}

FNRNN_INLINE Vec sigmoid(Vec x) {
  const auto [scale, fraction] = exponential(clamp(-x, -kExpLimit, kExpLimit));
  return 1 / (scale * fraction + (scale + 1));
}

// Through expm1, which keeps the relative accuracy near 0 that 2 sigmoid(2x) - 1 loses.
FNRNN_INLINE Vec tanh(Vec x) {
  constexpr float kSaturated = 20;  // From here the quotient is exactly 1 or -1.
  const auto [scale, fraction] = exponential(clamp(x + x, -kSaturated, kSaturated));
  const Vec expm1 = scale * fraction + (scale - 1);
  return expm1 / (expm1 + 2);
}

}  // namespace fnrnn::FNRNN_ISA
