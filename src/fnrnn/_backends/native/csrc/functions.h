// The elementary functions that the built-in cells do not need, on one vector. They treat zeros,
// infinities and NaN as C's do.
#pragma once

#include <cmath>
#include <limits>

#include "gelu.h"

namespace fnrnn::FNRNN_ISA {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::uint32_t kSignBit = 0x80000000;

FNRNN_INLINE Wide<1> wide(Vec x) {
  return from_parts<1>([&](int) FNRNN_LAMBDA { return x; });
}

FNRNN_INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & ~kSignBit); }
FNRNN_INLINE Vec with_sign(Vec size, Vec of) { return Vec(Bits(size) | (Bits(of) & kSignBit)); }
FNRNN_INLINE Vec maximum(Vec a, Vec b) { return (a > b) | (a != a) ? a : b; }
FNRNN_INLINE Vec minimum(Vec a, Vec b) { return (a < b) | (a != a) ? a : b; }

template <int kCount>
FNRNN_INLINE Wide<kCount> maximum(const Wide<kCount>& a, const Wide<kCount>& b) {
  return FNRNN_EACH_PART(kCount, maximum(a.part[i], b.part[i]));
}

// For what is rare enough to leave to the C library.
template <class Function, class... Vectors>
FNRNN_INLINE Vec by_lane(const Function& function, Vectors... x) {
  Vec y;
  for (Index i = 0; i < kLanes; ++i) y[i] = function(x[i]...);
  return y;
}

// To the nearest integer, ties to even. From 2^23 on, every float is one.
FNRNN_INLINE Vec nearest(Vec x) {
  constexpr float kWhole = 1 << 23;
  return magnitude(x) < kWhole ? with_sign((magnitude(x) + kWhole) - kWhole, x) : x;
}

// To the nearest float16. Adding 2^13 times a number's power of two leaves it 10 bits after that.
FNRNN_INLINE Vec nearest_float16(Vec x) {
  constexpr float kLeastNormal = 0x1p-14f, kOverflow = 65520;
  const Vec size = magnitude(x);
  const Vec shift = Vec(Bits(at_least(size, kLeastNormal)) & 0x7f800000) * 0x1p13f;
  return with_sign(size >= kOverflow ? splat(kInfinity) : magnitude((size + shift) - shift), x);
}

// Past kExpLimit, the last stretch to overflow is reached as e exp(x - 1).
template <class V>
FNRNN_INLINE V exp(const V& x) {
  constexpr int kCount = kParts<V>;
  const V shift = FNRNN_EACH_PART(kCount, x.part[i] > kExpLimit ? splat(1) : Vec{});
  const auto [scale, fraction] = exponential(clamp(x - shift, -kExpLimit, kExpLimit));
  return (scale * fraction + scale) * (1 + shift * 1.71828183f);
}

FNRNN_INLINE Vec expm1(Vec x) {
  const auto [scale, fraction] = exponential(wide(at_least(x, -kExpLimit)));
  return x > 20 ? exp(wide(x)).part[0] : (scale * fraction + (scale - 1)).part[0];
}

// x = 2^e m, with m within a factor sqrt(2) of 1, and log(m) = 2 atanh(s) by its series.
FNRNN_INLINE Vec log(Vec x) {
  using Integers = std::int32_t __attribute__((vector_size(4 * kLanes)));
  constexpr std::uint32_t kSqrtHalf = 0x3f3504f3;
  const Integers e = Integers(Bits(x) - kSqrtHalf) >> 23;
  const Vec m = Vec(Bits(x) - (Bits(e) << 23)), s = (m - 1) / (m + 1), z = s * s;
  const Vec series = z * (2.0f / 3 + z * (2.0f / 5 + z * (2.0f / 7 + z * (2.0f / 9))));
  const Vec y = __builtin_convertvector(e, Vec) * 0.693147181f + (s * series + 2 * s);
  const Vec special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(NAN) : x;
  return (x > 0) & (x < kInfinity) ? y : special;
}

// The second term restores what rounding 1 + x lost.
FNRNN_INLINE Vec log1p(Vec x) {
  const Vec u = 1 + x;
  return log(u) + ((u > 0) & (u < kInfinity) ? (x - (u - 1)) / u : Vec{});
}

// sin(x), or cos(x) as the sine a quarter turn on.
template <bool kCosine>
FNRNN_INLINE Vec sine(Vec x) {
  // Pi in parts short enough that their multiples are exact, up to this size of x.
  constexpr float kPi[] = {3.140625f, 9.67502593994140625e-4f, 1.50995799e-7f}, kLargest = 4096;
  if (!(across_lanes(magnitude(x), [](Vec a, Vec b) { return maximum(a, b); })[0] < kLargest)) {
    return by_lane([](float a) { return kCosine ? std::cos(a) : std::sin(a); }, x);
  }
  constexpr float kShift = kCosine ? 0.5f : 0, kRounder = 12582912;
  const Vec rounded = (x * 0.318309886f + kShift) + kRounder, turns = (rounded - kRounder) - kShift;
  const Vec r = ((x - turns * kPi[0]) - turns * kPi[1]) - turns * kPi[2], z = r * r;
  Vec series = splat(1);
  FNRNN_UNROLL for (int n = 13; n > 1; n -= 2) series = 1 - z * (1.0f / (n * (n - 1))) * series;
  return Vec(Bits(r * series) ^ Bits(rounded) << 31);
}

FNRNN_INLINE Vec erfc(Vec x) {
  const Vec tail =
      2 * normal_distribution(wide(at_most(magnitude(x), 40) * 1.41421356f)).tail.part[0];
  return x < 0 ? 2 - tail : tail;
}

// Near 0, where 1 - erfc would cancel, by its series.
FNRNN_INLINE Vec erf(Vec x) {
  Vec series = splat(1.0f / 15);
  FNRNN_UNROLL for (int n = 7; n > 0; --n) series =
      1.0f / (2 * n - 1) - x * x * (1.0f / n) * series;
  return magnitude(x) < 0.7f ? 1.12837917f * x * series : with_sign(1 - erfc(magnitude(x)), x);
}

}  // namespace fnrnn::FNRNN_ISA
