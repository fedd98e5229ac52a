// Reading and adding to the entries of a table, at indices that a step has computed.
#pragma once

#include <algorithm>

#include "simd.h"

namespace fnrnn::FNRNN_ISA {

// An index is data, so no check of the program can bound it. Any float gives an entry, even NaN.
FNRNN_INLINE Index entry_at(float index, Index entries) {
  constexpr float kPastAnyTable = 1 << 30;
  return index > 0 ? std::min(static_cast<Index>(std::min(index, kPastAnyTable)), entries - 1) : 0;
}

// The table has `entries` of `size` floats each, and there are `count` indices.
inline void take_entries(float* to, const float* table, const float* indices, Index count,
                         Index entries, Index size) {
  for (Index i = 0; size == 1 && i < count; ++i) to[i] = table[entry_at(indices[i], entries)];
  for (Index i = 0; size > 1 && i < count; ++i, to += size) {
    const float* from = table + entry_at(indices[i], entries) * size;
    for_each_vector({0, size},
                    [&](Index j, Index n) FNRNN_LAMBDA { store(to + j, load(from + j, n), n); });
  }
}

inline void add_to_entries(float* table, const float* values, const float* indices, Index count,
                           Index entries, Index size) {
  for (Index i = 0; size == 1 && i < count; ++i) table[entry_at(indices[i], entries)] += values[i];
  for (Index i = 0; size > 1 && i < count; ++i, values += size) {
    float* to = table + entry_at(indices[i], entries) * size;
    for_each_vector({0, size}, [&](Index j, Index n) FNRNN_LAMBDA {
      store(to + j, load(to + j, n) + load(values + j, n), n);
    });
  }
}

}  // namespace fnrnn::FNRNN_ISA
