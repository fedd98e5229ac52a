// exp, sigmoid and tanh, each within a few units in the last place. NaN passes through all three.
#pragma once

#include "wide.h"

namespace fnrnn::FNRNN_ISA {

// exp(x) = scale (1 + fraction), where scale is a power of two.
template <class V>
struct Exponential {
  V scale, fraction;
};

// For |x| up to 88. At -88 the scale is exactly 0.
template <class V>
FNRNN_INLINE Exponential<V> exponential(const V& x) {
  constexpr float kLog2E = 1.44269504f, kLn2 = 0.693147181f;
  // Adding 1.5 * 2^23 rounds to an integer, held in the low bits. 127 is the exponent's bias.
  constexpr float kRounder = 12582912.0f + 127;
  const V rounded = x * kLog2E + kRounder;
  const V r = x - (rounded - kRounder) * kLn2;
  // A minimax fit of expm1(r) on |r| <= ln(2) / 2, with a relative error of 1.4e-8.
  const V high = 0.0416672004f + r * (0.00836654141f + r * 0.0013882526f);
  const V curve = 0.499999982f + r * (0.166665435f + r * high);
  return {FNRNN_EACH_PART(kParts<V>, Vec(Bits(rounded.part[i]) << 23)), r + r * r * curve};
}

constexpr float kExpLimit = 88;

template <class V>
FNRNN_INLINE V exp_of_negative(const V& x) {
  const auto [scale, fraction] = exponential(at_least(x, -kExpLimit));
  return scale * fraction + scale;
}

template <class V>
FNRNN_INLINE V sigmoid(const V& x) {
  const auto [scale, fraction] = exponential(clamp(0 - x, -kExpLimit, kExpLimit));
  return 1 / (scale * fraction + (scale + 1));
}

// Through expm1, which keeps the relative accuracy near 0 that 2 sigmoid(2x) - 1 loses.
template <class V>
FNRNN_INLINE V tanh(const V& x) {
  constexpr float kSaturated = 20;  // From here the quotient is exactly 1 or -1.
  const auto [scale, fraction] = exponential(clamp(x + x, -kSaturated, kSaturated));
  const V expm1 = scale * fraction + (scale - 1);
  return expm1 / (expm1 + 2);
}

}  // namespace fnrnn::FNRNN_ISA
