// The instructions that are not elementwise. Each sees a row as an array of shape (width, group,
// stride), of which an operand has some axes. `Axes` in program.h says which.
#pragma once

#include "entries.h"
#include "functions.h"
#include "instructions.h"

namespace fnrnn::FNRNN_ISA {

// One row of an operand, as it lies or spread along the axis that it lacks.
template <Axes kAxes>
struct Spread {
  const float* data;
  Index group, stride;

  Spread(const Operation& op, int operand, Index entry, Index row)
      : data(row_of(op.operands[operand], entry, row)), group(op.group), stride(op.stride) {}

  template <int kCount>
  FNRNN_INLINE Wide<kCount> read(Index i, Index g, Place<kCount> place) const {
    if constexpr (kAxes == kWidthGroup) {
      const Vec value = splat(data[i * group + g]);
      return from_parts<kCount>([&](int) FNRNN_LAMBDA { return value; });
    } else {
      return place.read(data + (kAxes == kAllAxes ? i * group + g : i) * stride);
    }
  }
};

// Calls `visit(result, operands...)` for each row.
template <Axes... kAxes, class Visit, int... kOperand>
FNRNN_INLINE void with_spread(const Operation& op, Index entry, Range rows, const Visit& visit,
                              std::integer_sequence<int, kOperand...>) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    visit(row_of(op.operands[0], entry, row), Spread<kAxes>(op, 1 + kOperand, entry, row)...);
  }
}

template <Axes... kAxes, class Visit>
FNRNN_INLINE void with_spread(const Operation& op, Index entry, Range rows, const Visit& visit) {
  with_spread<kAxes...>(op, entry, rows, visit,
                        std::make_integer_sequence<int, sizeof...(kAxes)>());
}

// An elementwise function whose result has all axes.
template <Axes... kAxes, class Compute>
FNRNN_INLINE void spreading(const Operation& op, Index entry, Range rows, const Compute& compute) {
  const Index width = op.width, group = op.group, stride = op.stride;
  with_spread<kAxes...>(op, entry, rows, [&](float* result, auto... operands) FNRNN_LAMBDA {
    // Where a group is a few vectors, choosing their places anew in each would take the time.
    const auto by_vectors = [&](auto place) FNRNN_LAMBDA {
      for (Index i = 0; i < width; ++i) {
        for (Index g = 0; g < group; ++g) {
          place.write(result + (i * group + g) * stride, compute(operands.read(i, g, place)...));
        }
      }
    };
    if (stride < 8 * kLanes) return for_each_place<4>({0, stride}, by_vectors);
    for (Index i = 0; i < width; ++i) {
      for (Index g = 0; g < group; ++g, result += stride) {
        for_each_place<4>({0, stride}, [&](auto place) FNRNN_LAMBDA {
          place.write(result, compute(operands.read(i, g, place)...));
        });
      }
    }
  });
}

// Combines the operands' product along the group axis.
template <Axes... kAxes, class Combine>
FNRNN_INLINE void across_groups(const Operation& op, Index entry, Range rows,
                                const Combine& combine) {
  const Index width = op.width, group = op.group, stride = op.stride;
  with_spread<kAxes...>(op, entry, rows, [&](float* result, auto... operands) FNRNN_LAMBDA {
    for (Index i = 0; i < width; ++i, result += stride) {
      for_each_place<8>({0, stride}, [&](auto place) FNRNN_LAMBDA {
        auto total = (operands.read(i, 0, place) * ...);
        for (Index g = 1; g < group; ++g)
          total = combine(total, (operands.read(i, g, place) * ...));
        place.write(result, total);
      });
    }
  });
}

// The sums of `count` runs of `size` elements, where `term(run, place)` gives some of those. A
// vector's worth of runs goes together, so that they share the additions across lanes.
template <class Term>
FNRNN_INLINE void sum_runs(float* result, Index count, Index size, const Term& term) {
  const auto sum = [&](Index first, Index last) FNRNN_LAMBDA {
    Vec totals[kLanes] = {};
    for_each_place<1>({0, size}, [&](auto place) FNRNN_LAMBDA {
      FNRNN_UNROLL for (int k = 0; k < kLanes; ++k) {
        totals[k] += term(first + std::min<Index>(k, last), place).part[0];
      }
    });
    store(result + first, sum_each<1, kLanes>(totals), last + 1);
  };
  for_each_vector({0, count}, [&](Index first, Index runs) FNRNN_LAMBDA { sum(first, runs - 1); });
}

// Sums the operands' product along the stride axis.
template <Axes... kAxes>
void along_strides(const Operation& op, Index entry, Range rows, Range) {
  const Index width = op.width, group = op.group, stride = op.stride;
  with_spread<kAxes...>(op, entry, rows, [&](float* result, auto... operands) FNRNN_LAMBDA {
    for (Index i = 0; i < width; ++i) {
      sum_runs(result + i * group, group, stride, [&](Index g, auto place) FNRNN_LAMBDA {
        return (operands.read(i, g, place) * ...);
      });
    }
  });
}

FNRNN_INLINE Vec lane_numbers() {
  Vec lanes;
  FNRNN_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = i;
  return lanes;
}

// `size` terms combined, in every lane. `read(i, count)` gives those from the i-th on.
template <class Read, class Combine>
FNRNN_INLINE Vec combined(Index size, float neutral, const Read& read, const Combine& combine) {
  const Index whole = size / kLanes * kLanes;
  Vec total = splat(neutral);
  Index i = 0;
  if (whole >= 4 * kLanes) {
    Vec totals[4] = {total, total, total, total};
    for (; i + 4 * kLanes <= whole; i += 4 * kLanes) {
      FNRNN_UNROLL for (int k = 0; k < 4; ++k) {
        totals[k] = combine(totals[k], read(i + k * kLanes, kLanes));
      }
    }
    total = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3]));
  }
  for (; i < whole; i += kLanes) total = combine(total, read(i, kLanes));
  if (i < size) {
    const auto is_real = lane_numbers() < static_cast<float>(size - whole);
    total = combine(total, is_real ? read(i, size - i) : splat(neutral));
  }
  return across_lanes(total, combine);
}

// Gives each group's number from `reduce(a, b)`, which gets that group of the first and the last
// operand.
template <int kArguments, class Reduce>
FNRNN_INLINE void reduction(const Operation& op, Index entry, Range rows, const Reduce& reduce) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* result = row_of(op.operands[0], entry, row);
    const float* a = row_of(op.operands[1], entry, row);
    const float* b = row_of(op.operands[kArguments], entry, row);
    for (Index i = 0; i < op.width; ++i, a += op.group, b += op.group) {
      const Vec total = reduce(a, b);
      op.operands[0].spacing ? void(result[i] = total[0]) : store(result, total);
    }
  }
}

// The sum of each group of the product of kArguments operands.
template <int kArguments>
void sum(const Operation& op, Index entry, Range rows, Range) {
  const Index size = op.group;
  for (; 2 * op.width > kLanes && rows.size(); ++rows.begin) {
    const float* a = row_of(op.operands[1], entry, rows.begin);
    const float* b = row_of(op.operands[kArguments], entry, rows.begin);
    const auto term = [&](Index i, auto place) FNRNN_LAMBDA {
      const auto first = place.read(a + i * size);
      return kArguments == 1 ? first : first * place.read(b + i * size);
    };
    sum_runs(row_of(op.operands[0], entry, rows.begin), op.width, size, term);
  }
  reduction<kArguments>(op, entry, rows, [&](const float* a, const float* b) FNRNN_LAMBDA {
    const auto read = [&](Index i, Index count) FNRNN_LAMBDA {
      return kArguments == 1 ? load(a + i, count) : load(a + i, count) * load(b + i, count);
    };
    return combined(size, 0, read, [](Vec x, Vec y) FNRNN_LAMBDA { return x + y; });
  });
}

FNRNN_INLINE Vec largest_of(const float* a, Index size) {
  const auto read = [&](Index i, Index count) FNRNN_LAMBDA { return load(a + i, count); };
  return combined(size, -kInfinity, read, [](Vec x, Vec y) FNRNN_LAMBDA { return maximum(x, y); });
}

inline void largest(const Operation& op, Index entry, Range rows, Range) {
  reduction<1>(op, entry, rows,
               [&](const float* a, const float*) FNRNN_LAMBDA { return largest_of(a, op.group); });
}

// The first place of the largest element, where NaN counts as the largest of all.
inline void argmax(const Operation& op, Index entry, Range rows, Range) {
  reduction<1>(op, entry, rows, [&](const float* a, const float*) FNRNN_LAMBDA {
    const Vec top = largest_of(a, op.group);
    const auto place = [&](Index i, Index count) FNRNN_LAMBDA {
      const Vec x = load(a + i, count);
      return (x == top) | (x != x) ? lane_numbers() + static_cast<float>(i) : splat(kInfinity);
    };
    return combined(op.group, kInfinity, place,
                    [](Vec x, Vec y) FNRNN_LAMBDA { return x < y ? x : y; });
  });
}

// The same along the group axis.
inline void argmax_across(const Operation& op, Index entry, Range rows, Range) {
  with_spread<kAllAxes>(op, entry, rows, [&](float* result, auto operand) FNRNN_LAMBDA {
    for (Index i = 0; i < op.width; ++i, result += op.stride) {
      for_each_place<1>({0, op.stride}, [&](auto place) FNRNN_LAMBDA {
        Vec top = splat(-kInfinity), where = {};
        for (Index g = 0; g < op.group; ++g) {
          const Vec x = operand.read(i, g, place).part[0];
          where = ~(x <= top) & (top == top) ? splat(static_cast<float>(g)) : where;
          top = maximum(top, x);
        }
        place.write(result, wide(where));
      });
    }
  });
}

inline void repeat(const Operation& op, Index entry, Range rows, Range) {
  const Index size = op.operands[0].spacing ? op.group : kLanes;
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* result = row_of(op.operands[0], entry, row);
    const float* values = row_of(op.operands[1], entry, row);
    for (Index group = 0; group < op.width; ++group, result += size) {
      const Vec value = splat(values[group]);
      for_each_vector({0, size},
                      [&](Index i, Index n) FNRNN_LAMBDA { store(result + i, value, n); });
    }
  }
}

// Each lane, plus all before it, or with kReverse all after it.
template <bool kReverse, int kShift = 1, int... kLane>
FNRNN_INLINE Vec running_sums(Vec v, std::integer_sequence<int, kLane...> lanes) {
  constexpr int kBy = kReverse ? kShift : -kShift;
  v += shuffled<(kLane + kBy >= 0 && kLane + kBy < kLanes ? kLane + kBy : kLanes)...>(v, Vec{});
  if constexpr (2 * kShift < kLanes) v = running_sums<kReverse, 2 * kShift>(v, lanes);
  return v;
}

template <bool kReverse>
void cumsum(const Operation& op, Index entry, Range rows, Range) {
  const Index size = op.group, vectors = ceil_div(size, kLanes);
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* result = row_of(op.operands[0], entry, row);
    const float* terms = row_of(op.operands[1], entry, row);
    for (Index i = 0; i < op.width; ++i, result += size, terms += size) {
      float total = 0;
      for (Index v = 0; v < vectors; ++v) {
        const Index first = (kReverse ? vectors - 1 - v : v) * kLanes;
        const Vec sums = total + running_sums<kReverse>(load(terms + first, size - first),
                                                        std::make_integer_sequence<int, kLanes>());
        store(result + first, sums, size - first);
        total = sums[kReverse ? 0 : kLanes - 1];
      }
    }
  }
}

// For each index, that entry of a table.
inline void take(const Operation& op, Index entry, Range rows, Range) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    take_entries(row_of(op.operands[0], entry, row), row_of(op.operands[1], entry, row),
                 row_of(op.operands[2], entry, row), op.width, op.group, op.stride);
  }
}

// A table of zeros, to which each value is added at its index.
inline void put(const Operation& op, Index entry, Range rows, Range) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* table = row_of(op.operands[0], entry, row);
    std::fill_n(table, op.group * op.stride, 0.0f);
    add_to_entries(table, row_of(op.operands[1], entry, row), row_of(op.operands[2], entry, row),
                   op.width, op.group, op.stride);
  }
}

}  // namespace fnrnn::FNRNN_ISA
