// The vector type. Only this file and pairs.h know one instruction set from another.
//
// The build compiles variant.cc once per set, with FNRNN_ISA as its namespace and FNRNN_LANES
// floats to a vector. With FNRNN_PAIRS, it also has the products of pairs.h, under that name.
#pragma once

#include <cstring>
#include <utility>

#include "problem.h"

#if FNRNN_LANES == 16 && defined(__AVX512F__)
#define FNRNN_AVX512 1
#elif FNRNN_LANES == 8 && defined(__AVX2__)
#define FNRNN_AVX2 1
#endif
#if defined(FNRNN_AVX512) && defined(__AVX512BF16__)
#define FNRNN_AVX512_BF16 1
#endif
#if defined(FNRNN_AVX512) || defined(FNRNN_AVX2)
#include <immintrin.h>
#endif

#define FNRNN_INLINE inline __attribute__((always_inline))
#define FNRNN_LAMBDA __attribute__((always_inline))
// Loops over a register tile must unroll, or the tile would live in memory.
#define FNRNN_UNROLL _Pragma("GCC unroll 24")

namespace fnrnn::FNRNN_ISA {

constexpr Index kLanes = FNRNN_LANES;
constexpr Index kCacheLine = 16;  // In floats.
#if FNRNN_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
#if defined(FNRNN_PAIRS)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = std::uint32_t __attribute__((vector_size(4 * kLanes)));

FNRNN_INLINE Vec splat(float value) { return value - Vec{}; }

FNRNN_INLINE Vec load(const float* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

FNRNN_INLINE void store(float* to, Vec v) {
  // Through a float type rather than memcpy, so that the store cannot alias pointers and sizes.
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));
  *reinterpret_cast<Unaligned*>(to) = v;
}

#if defined(FNRNN_AVX2)
FNRNN_INLINE __m256i first_lanes(Index count) {
  const __m256i lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(static_cast<int>(count)), lanes);
}
#endif

// Loads `count` floats, or a whole vector if that is fewer. The other lanes are zero.
FNRNN_INLINE Vec load(const float* from, Index count) {
  if (count >= kLanes) return load(from);
  if (count <= 0) return Vec{};
#if defined(FNRNN_AVX512)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1u << count) - 1), from);
#elif defined(FNRNN_AVX2)
  return _mm256_maskload_ps(from, first_lanes(count));
#else
  float lanes[kLanes] = {};
  for (Index i = 0; i < count; ++i) lanes[i] = from[i];
  return load(lanes);
#endif
}

// Stores `count` floats, or a whole vector if that is fewer.
FNRNN_INLINE void store(float* to, Vec v, Index count) {
  if (count >= kLanes) return store(to, v);
  if (count <= 0) return;
#if defined(FNRNN_AVX512)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), v);
#elif defined(FNRNN_AVX2)
  // In pieces, since AMD's processors take some twenty cycles for a masked store.
  __m128 rest = _mm256_castps256_ps128(v);
  if (count & 4) _mm_storeu_ps(to, rest), rest = _mm256_extractf128_ps(v, 1), to += 4;
  if (count & 2) to[0] = rest[0], to[1] = rest[1], rest = _mm_movehl_ps(rest, rest), to += 2;
  if (count & 1) *to = rest[0];
#else
  for (Index i = 0; i < count; ++i) to[i] = v[i];
#endif
}

enum class Bfloat16 : std::uint16_t {};  // The upper half of a float's bits.
enum class Float16 : std::uint16_t {};
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));

__attribute__((noinline)) inline Halves load_few_halves(const void* from, Index count) {
  Halves halves = {};
  if (count > 0) std::memcpy(&halves, from, 2 * count);
  return halves;
}

FNRNN_INLINE Halves load_halves(const void* from, Index count) {
  typedef std::uint16_t Unaligned __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));
  return count >= kLanes ? Halves(*static_cast<const Unaligned*>(from))
                         : load_few_halves(from, count);
}

FNRNN_INLINE Bits zero_extended(Halves halves) {
#if defined(FNRNN_AVX512)
  return Bits(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(halves)));
#elif defined(FNRNN_AVX2)
  return Bits(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

FNRNN_INLINE Vec load(const Bfloat16* from, Index count) {
  return Vec(zero_extended(load_halves(from, count)) << 16);
}

FNRNN_INLINE Vec load(const Float16* from, Index count) {
  const Halves halves = load_halves(from, count);
#if defined(FNRNN_AVX512)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves));
#elif defined(FNRNN_AVX2)
  return _mm256_cvtph_ps(__m128i(halves));
#else
  // The exponent's bias grows by 112, and twice that makes 31 into 255. A subnormal number is read
  // with the least exponent, less the leading 1 that this gives it.
  constexpr std::uint32_t kBias = 112 << 23, kOne = 1 << 23;
  const Bits bits = zero_extended(halves), size = bits & 0x7fff, normal = (size << 13) + kBias;
  const Bits small = Bits(Vec(normal + kOne) - 0x1p-14f);
  return Vec((size < 0x400     ? small
              : size >= 0x7c00 ? normal + kBias
                               : normal) |
             (bits & 0x8000) << 16);
#endif
}

// Rounds to the nearest, ties to even. A NaN that came from a bfloat16 or from arithmetic has no
// low bits to carry from, so it stays one.
FNRNN_INLINE void store(Bfloat16* to, Vec v, Index count) {
  const Bits rounded = (Bits(v) + 0x7fff + (Bits(v) >> 16 & 1)) >> 16;
#if defined(FNRNN_AVX512)
  const auto halves = _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(rounded));
#elif defined(FNRNN_AVX2)
  const __m256i wide = __m256i(rounded);
  const auto halves =
      _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
#else
  const auto halves = __builtin_convertvector(rounded, Halves);
#endif
  std::memcpy(to, &halves, count * sizeof(Bfloat16));
}

// Calls `visit(index, lanes)` for each vector of `range`. Only a last, partial one pays for masks.
template <class Visit>
FNRNN_INLINE void for_each_vector(Range range, const Visit& visit) {
  Index i = range.begin;
  for (; i + kLanes <= range.end; i += kLanes) visit(i, kLanes);
  if (i < range.end) visit(i, range.end - i);
}

// The bounds let NaN through: x86's minimum and maximum return their second operand for it.
FNRNN_INLINE Vec at_least(Vec x, float low) {
#if defined(FNRNN_AVX512)
  return _mm512_maskz_max_ps(0xffff, splat(low), x);
#elif defined(FNRNN_AVX2)
  return _mm256_max_ps(splat(low), x);
#else
  return low > x ? splat(low) : x;
#endif
}

FNRNN_INLINE Vec at_most(Vec x, float high) {
#if defined(FNRNN_AVX512)
  return _mm512_maskz_min_ps(0xffff, splat(high), x);
#elif defined(FNRNN_AVX2)
  return _mm256_min_ps(splat(high), x);
#else
  return high < x ? splat(high) : x;
#endif
}

FNRNN_INLINE Vec square_root(Vec x) {
#if defined(FNRNN_AVX512)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(FNRNN_AVX2)
  return _mm256_sqrt_ps(x);
#else
  for (Index i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// These lanes of `a` and `b` side by side.
template <int... kSource>
FNRNN_INLINE Vec shuffled(Vec a, Vec b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Bits{kSource...});
#endif
}

// Lane i of the result is lane `i XOR kBit` of `v`.
template <int kBit, int... kLane>
FNRNN_INLINE Vec exchanged(Vec v, std::integer_sequence<int, kLane...>) {
  return shuffled<(kLane ^ kBit)...>(v, v);
}

// All lanes combined, in every lane.
template <int kBit = kLanes / 2, class Combine>
FNRNN_INLINE Vec across_lanes(Vec v, const Combine& combine) {
  v = combine(v, exchanged<kBit>(v, std::make_integer_sequence<int, kLanes>()));
  if constexpr (kBit > 1) v = across_lanes<kBit / 2>(v, combine);
  return v;
}

// Quad q of the result is the 16 bytes at `from + 4 q stride`.
template <class T>
FNRNN_INLINE Vec load_quads(const T* from, Index stride) {
  using Quad = float __attribute__((vector_size(16)));
  const auto quad = [&](Index q) FNRNN_LAMBDA {
    Quad floats;
    std::memcpy(&floats, from + 4 * q * stride, sizeof floats);
    return floats;
  };
#if defined(FNRNN_AVX2)
  return _mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1);
#elif defined(FNRNN_AVX512)
  __m512 v = _mm512_insertf32x4(_mm512_setzero_ps(), quad(0), 0);
  v = _mm512_insertf32x4(v, quad(1), 1);
  v = _mm512_insertf32x4(v, quad(2), 2);
  return _mm512_insertf32x4(v, quad(3), 3);
#else
  Quad quads[kLanes / 4];
  for (Index q = 0; q < kLanes / 4; ++q) quads[q] = quad(q);
  Vec v;
  std::memcpy(&v, quads, sizeof v);
  return v;
#endif
}

// Within each quad, alternates the elements of `a` and `b` from element `kFrom` on.
template <int kFrom, int... kLane>
FNRNN_INLINE Vec interleave(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return shuffled<(kLane / 4 * 4 + kFrom + kLane % 4 / 2 + kLane % 2 * kLanes)...>(a, b);
}

// Transposes the 4 x 4 matrix that each quad of the four vectors forms.
FNRNN_INLINE void transpose_quads(Vec (&v)[4]) {
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  FNRNN_UNROLL for (int round = 0; round < 2; ++round) {
    const Vec a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = interleave<0>(a, c, kAll);
    v[1] = interleave<2>(a, c, kAll);
    v[2] = interleave<0>(b, d, kAll);
    v[3] = interleave<2>(b, d, kAll);
  }
}

// Adds each lane to its partner across kBit. Lanes without that bit get `a`'s sums, the rest `b`'s.
template <int kBit, int... kLane>
FNRNN_INLINE Vec sum_pairs(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return shuffled<(kLane + (kLane & kBit ? kLanes : 0))...>(a, b) +
         shuffled<((kLane ^ kBit) + (kLane & kBit ? kLanes : 0))...>(a, b);
}

// Folds kCount vectors into one, whose lanes take them in turn, kBit lanes at a time. With kBit 1
// and a vector for each lane, lane i is the sum of vector i.
template <int kBit, int kCount>
FNRNN_INLINE Vec sum_each(const Vec* v) {
  if constexpr (kCount == 1) {
    return *v;
  } else {
    constexpr int kHalf = kCount / 2;
    return sum_pairs<kBit * kHalf>(sum_each<kBit, kHalf>(v), sum_each<kBit, kHalf>(v + kHalf),
                                   std::make_integer_sequence<int, kLanes>());
  }
}

}  // namespace fnrnn::FNRNN_ISA
