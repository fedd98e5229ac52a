// Two bfloat16 in the place of one float, as a processor's bfloat16 product reads its factors.
//
// A *pair* holds two neighbours along a product's depth, with the first in its low half. Pairs are
// kept in `float` memory and in `Vec`s, but only `add_pair_products` may compute on them.
#pragma once

#include <algorithm>

#include "simd.h"

namespace fnrnn::FNRNN_ISA {

enum Factors { kFloats, kPairs };

// The upper and the lower bfloat16 of each lane, as floats.
FNRNN_INLINE Vec upper(Vec pairs) { return Vec(Bits(pairs) & 0xffff0000); }
FNRNN_INLINE Vec lower(Vec pairs) { return Vec(Bits(pairs) << 16); }

// To the nearest bfloat16, ties to even. A NaN gets a bit that its upper half keeps.
FNRNN_INLINE Vec nearest_bfloat16(Vec x) {
  constexpr std::uint32_t kQuiet = 0x00400000;
  return upper(Vec(x != x ? Bits(x) | kQuiet : Bits(x) + 0x7fff + (Bits(x) >> 16 & 1)));
}

FNRNN_INLINE Vec paired(Vec first, Vec second) {
  return Vec(Bits(nearest_bfloat16(first)) >> 16 | Bits(nearest_bfloat16(second)));
}

template <int... kLane>
FNRNN_INLINE Vec paired_neighbours(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#if defined(FNRNN_AVX512_BF16)
  return Vec(_mm512_cvtne2ps_pbh(b, a));
#else
  return paired(shuffled<(2 * kLane)...>(a, b), shuffled<(2 * kLane + 1)...>(a, b));
#endif
}

// A vector of pairs from `count` numbers, or from two vectors of them if that is fewer.
template <class T>
FNRNN_INLINE Vec load_pairs(const T* from, Index count) {
  const Vec second = count > kLanes ? load(from + kLanes, count - kLanes) : Vec{};
  return paired_neighbours(load(from, count), second, std::make_integer_sequence<int, kLanes>());
}

// Adds to each sum the products of the pair at `a` with that lane's pair in `b`.
FNRNN_INLINE Vec add_pair_products(Vec sums, const float* a, Vec b) {
  std::uint32_t bits;
  std::memcpy(&bits, a, sizeof bits);
  const Vec spread = Vec(Bits{} + bits);
#if defined(FNRNN_AVX512_BF16)
  return _mm512_dpbf16_ps(sums, __m512bh(spread), __m512bh(b));
#else
  // In the instruction's order. Each product is exact, so this gives its bits.
  return (sums + upper(spread) * upper(b)) + lower(spread) * lower(b);
#endif
}

// Rows `2 k` and `2 k + 1` of `depth` as pairs, or with kFloats just row k. `read` gives a row.
template <Factors kFactors, class Read>
FNRNN_INLINE Vec along_depth(Index k, Index depth, const Read& read) {
  if constexpr (kFactors == kFloats) return read(k);
  const Vec first = read(2 * k);
  return paired(first, 2 * k + 1 < depth ? read(2 * k + 1) : Vec{});
}

}  // namespace fnrnn::FNRNN_ISA
