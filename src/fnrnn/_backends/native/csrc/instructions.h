// Running one instruction on a few rows.
#pragma once

#include <utility>

#include "program.h"
#include "wide.h"

namespace fnrnn::FNRNN_ISA {

// Calls `compute(result, arguments)` on up to kWidest vectors of each operand at a time.
template <int kArguments, int kWidest, class Compute>
FNRNN_INLINE void elementwise(const Operation& op, Index entry, Range rows, Range units,
                              const Compute& compute) {
  constexpr int kCount = 1 + kArguments;
  // Copied, since the compiler cannot tell that writing a row leaves them alone.
  float* const* tables[kCount];
  Index offsets[kCount], strides[kCount];
  FNRNN_UNROLL for (int k = 0; k < kCount; ++k) {
    const Reference& operand = op.operands[k];
    tables[k] = operand.table(entry);
    offsets[k] = operand.offset + units.begin * operand.spacing;
    strides[k] = operand.spacing * kLanes;
  }
  const Index width = units.size();
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* at[kCount];
    FNRNN_UNROLL for (int k = 0; k < kCount; ++k) at[k] = tables[k][row] + offsets[k];
    for_each_place<kWidest>({0, width}, [&](auto place) FNRNN_LAMBDA {
      using V = typename decltype(place)::Value;
      V values[kCount];
      FNRNN_UNROLL for (int k = 1; k < kCount; ++k) {
        FNRNN_UNROLL for (int i = 0; i < kParts<V>; ++i, at[k] += strides[k]) {
          values[k].part[i] = load(at[k], place.lanes);
        }
      }
      compute(values, values + 1);
      FNRNN_UNROLL for (int i = 0; i < kParts<V>; ++i, at[0] += strides[0]) {
        store(at[0], values[0].part[i], place.lanes);
      }
    });
  }
}

FNRNN_INLINE float* row_of(const Reference& operand, Index entry, Index row) {
  return operand.table(entry)[row] + operand.offset;
}

}  // namespace fnrnn::FNRNN_ISA
