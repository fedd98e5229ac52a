// Several vectors that go through each operation together.
//
// An activation is one long chain of dependent instructions, and a core looks too few instructions
// ahead to overlap many of them. Interleaved in the source, they fill its pipelines.
#pragma once

#include <type_traits>

#include "simd.h"

namespace fnrnn::FNRNN_ISA {

template <int kCount>
struct Wide {
  Vec part[kCount];

  Wide() = default;
  // By whole vectors. GCC would copy the struct in halves, which stalls the next load of a vector.
  FNRNN_INLINE Wide(const Wide& other) { *this = other; }
  FNRNN_INLINE Wide& operator=(const Wide& other) {
    FNRNN_UNROLL for (int i = 0; i < kCount; ++i) part[i] = other.part[i];
    return *this;
  }
};

template <class V>
constexpr int kParts = 0;
template <int kCount>
constexpr int kParts<Wide<kCount>> = kCount;

template <int kCount>
FNRNN_INLINE Vec part_of(const Wide<kCount>& wide, int i) {
  return wide.part[i];
}
FNRNN_INLINE Vec part_of(float value, int) { return splat(value); }

// The wide value whose part i is `make(i)`.
template <int kCount, class Make>
FNRNN_INLINE Wide<kCount> from_parts(const Make& make) {
  Wide<kCount> result;
  FNRNN_UNROLL for (int i = 0; i < kCount; ++i) result.part[i] = make(i);
  return result;
}

#define FNRNN_EACH_PART(count, ...) \
  from_parts<count>([&](int i) FNRNN_LAMBDA { return __VA_ARGS__; })

#define FNRNN_OPERATOR(op)                                          \
  template <class A, class B, int kCount = kParts<A> | kParts<B>,   \
            class = std::enable_if_t<kCount != 0>>                  \
  FNRNN_INLINE Wide<kCount> operator op(const A& a, const B& b) {   \
    return FNRNN_EACH_PART(kCount, part_of(a, i) op part_of(b, i)); \
  }
FNRNN_OPERATOR(+)
FNRNN_OPERATOR(-)
FNRNN_OPERATOR(*)
FNRNN_OPERATOR(/)
#undef FNRNN_OPERATOR

template <int kCount>
FNRNN_INLINE Wide<kCount> at_least(const Wide<kCount>& x, float low) {
  return FNRNN_EACH_PART(kCount, at_least(x.part[i], low));
}

template <int kCount>
FNRNN_INLINE Wide<kCount> at_most(const Wide<kCount>& x, float high) {
  return FNRNN_EACH_PART(kCount, at_most(x.part[i], high));
}

template <class V>
FNRNN_INLINE V clamp(const V& x, float low, float high) {
  return at_most(at_least(x, low), high);
}

// A place in a row: kCount vectors from `index` on, of which each has `lanes` elements.
template <int kCount>
struct Place {
  using Value = Wide<kCount>;
  Index index, lanes;

  // With `spacing`, the row has that many vectors for each one of ours.
  template <class T>
  FNRNN_INLINE Value read(const T* row, Index spacing = 1) const {
    return FNRNN_EACH_PART(kCount, load(row + (index + i * kLanes) * spacing, lanes));
  }

  template <class T>
  FNRNN_INLINE void write(T* row, const Value& value) const {
    FNRNN_UNROLL for (int i = 0; i < kCount; ++i)
        store(row + index + i * kLanes, value.part[i], lanes);
  }
};

// Calls `visit(place)` on places that cover `range`, the widest first.
template <int kCount, class Visit>
FNRNN_INLINE void for_each_place(Range range, const Visit& visit) {
  if constexpr (kCount == 1) {
    for_each_vector(range, [&](Index i, Index lanes) FNRNN_LAMBDA { visit(Place<1>{i, lanes}); });
  } else {
    for (; range.size() >= kCount * kLanes; range.begin += kCount * kLanes) {
      visit(Place<kCount>{range.begin, kLanes});
    }
    for_each_place<kCount / 2>(range, visit);
  }
}

}  // namespace fnrnn::FNRNN_ISA
