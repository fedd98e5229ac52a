// A product's weight where the caller keeps it, in float32 or a half type: packing it, and
// multiplying by it as it lies.
#pragma once

#include <type_traits>

#include "multiply.h"

namespace fnrnn::FNRNN_ISA {

// The result's columns are ordered [vector of units][gate][lane], so a range of units, with all of
// its gates, is a range of columns.
struct Columns {
  Index gates, units;

  Index size() const { return gates == 1 ? units : gates * round_up(units, kLanes); }

  // The weight's outputs that make vector `v`.
  Range outputs(Index v) const {
    const Index band = quotient(v, gates), unit = band * kLanes;
    const Index first = (v - band * gates) * units + unit;
    return {first, first + std::clamp<Index>(units - unit, 0, kLanes)};
  }
};

// With `has_units_last` it lies as (depth, outputs), and otherwise as (outputs, depth).
template <class T>
struct Weight : Columns {
  const T* data;
  Index depth;
  bool has_units_last;
  bool rounds;  // Whether a direct product rounds its rows, as one of pairs would.

  // The most rows that one pass over an unpacked weight serves.
  static constexpr int kRowsAtOnce = kTileSums / 4;

  template <Factors kFactors>
  void pack(Range panels, const Packed& to) const {
    if (has_units_last) {
      const auto vector = [&](Index v) { return outputs(v); };
      return pack_rows<kFactors>([&](Index k) { return row(k); }, depth, vector, panels, to);
    }
    for (Index p = panels.begin; p < panels.end; ++p) {
      to.for_each_block([&](Range block) { transpose<kFactors>(p, block, to.panel(block, p)); });
    }
  }

  // One block of one panel.
  __attribute__((noinline)) void pack(Index panel, Range block, float* out) const {
    if (!has_units_last) return transpose<kFloats>(panel, block, out);
    const Range halves[] = {outputs(2 * panel), outputs(2 * panel + 1)};
    for (Index k = block.begin; k < block.end; ++k) {
      for (const Range& half : halves)
        store(out, load(row(k) + half.begin, half.size())), out += kLanes;
    }
  }

  // c = x W, for the columns in `panels`, with no packing.
  __attribute__((noinline)) void multiply(InRows x, Index rows, Range panels,
                                          const Destination& c) const {
    const Tiling tiling(rows, ceil_div(rows, kRowsAtOnce));
    // One row's four sums would wait for the FMA's latency, so it takes eight. But the hardware
    // does not prefetch for eight short runs that lie side by side.
    const bool takes_eight = rows == 1 && depth >= 16 * kLanes;
    // With units first, each pass takes one gate, which is the order that the weight lies in.
    const Index passes = has_units_last ? 1 : gates, stride = has_units_last ? 4 : gates;
    for (Index pass = 0; pass < passes; ++pass) {
      for (Index v = 2 * panels.begin + pass; v < 2 * panels.end; v += stride) {
        const Range vectors{v, std::min(v + 4, 2 * panels.end)};
        for (Index t = 0, row = 0; t < tiling.count; row += tiling.rows(t++)) {
          const Destination destination{c.rows + row, c.add, c.bias};
          with_rows<kRowsAtOnce>(tiling.rows(t), [&](auto count) FNRNN_LAMBDA {
            if (has_units_last) return combine<count>(x + row, vectors, destination);
            if (takes_eight) return dot<1, std::min<Index>(8, kLanes)>(x + row, v, destination);
            dot<count, 4>(x + row, v, destination);
          });
        }
      }
    }
  }

 private:
  const T* row(Index k) const { return data + k * gates * units; }

  FNRNN_INLINE Vec operand(Vec x) const {
    return kHasPairs && std::is_same_v<T, Bfloat16> && rounds ? nearest_bfloat16(x) : x;
  }

  // 16 bytes of each of a vector's rows, which lie `stride` apart, as rows of a panel. With
  // kWidens, each pair of bfloat16 becomes two rows of floats.
  template <bool kWidens = false, class From>
  FNRNN_INLINE static void transpose_four(const From* from, Index stride, float* out) {
    Vec quads[4];
    FNRNN_UNROLL for (int i = 0; i < 4; ++i) quads[i] = load_quads(from + i * stride, stride);
    transpose_quads(quads);
    FNRNN_UNROLL for (int i = 0; i < 4; ++i) {
      if constexpr (kWidens) {
        store(out + 2 * i * kPanel, lower(quads[i]));
        store(out + (2 * i + 1) * kPanel, upper(quads[i]));
      } else {
        store(out + i * kPanel, quads[i]);
      }
    }
  }

  // One block of one panel, from a weight that has its units first.
  template <Factors kFactors>
  __attribute__((noinline)) void transpose(Index panel, Range block, float* out) const {
    for (int i = 0; i < 2; ++i)
      transpose<kFactors>(outputs(2 * panel + i), block, out + i * kLanes);
  }

  template <Factors kFactors>
  void transpose(Range band, Range block, float* out) const {
    constexpr Index kEach = kFactors == kPairs ? 2 : 1;  // The numbers in a packed element.
    const T* rows = data + (band.size() ? band.begin * depth : 0);
    Index k = block.begin;
    constexpr bool kWidens = std::is_same_v<T, Bfloat16> && kFactors == kFloats;
    if constexpr (kWidens || (sizeof(T) * kEach == 4 && !std::is_same_v<T, Float16>)) {
      constexpr Index kTaken = kWidens ? 8 : 4;
      const Index end = band.size() == kLanes ? std::min(block.end, depth / kEach) : 0;
      for (; k + kTaken <= end; k += kTaken, out += kTaken * kPanel) {
        transpose_four<kWidens>(rows + k * kEach, depth, out);
      }
    }
    // Other conversions and ragged edges go through a whole square.
    for (; k < block.end; k += kLanes, out += kLanes * kPanel) {
      alignas(64) float square[kLanes * kLanes], edge[4 * kPanel];
      const Index count = std::min(block.end - k, kLanes);
      const auto read = [&](const T* from) FNRNN_LAMBDA {
        return kFactors == kPairs ? load_pairs(from + 2 * k, depth - 2 * k) : load(from + k, count);
      };
      for (Index i = 0; i < kLanes; ++i) {
        store(square + i * kLanes, i < band.size() ? read(rows + i * depth) : Vec{});
      }
      for (Index j = 0; j < count; j += 4) {
        const bool fits = j + 4 <= count;
        transpose_four(square + j, kLanes, fits ? out + j * kPanel : edge);
        for (Index i = j; !fits && i < count; ++i)
          store(out + i * kPanel, load(edge + (i - j) * kPanel));
      }
    }
  }

  // Vector `v` of the result, kUnits at a time, from a weight that has its units first.
  template <int kRows, int kUnits>
  __attribute__((noinline)) void dot(InRows x, Index v, const Destination& c) const {
    const Range band = outputs(v);
    if (!band.size()) return;
    const Index whole = depth / kLanes * kLanes;
    const T *next = data + band.begin * depth, *last = data + (band.end - 1) * depth;
    Vec parts[kRows][kLanes / kUnits];
    for (int part = 0; part < kLanes / kUnits; ++part) {
      const T* w[kUnits];
      FNRNN_UNROLL for (int j = 0; j < kUnits; ++j) w[j] = next,
                                                    next = next == last ? last : next + depth;
      Vec sums[kRows][kUnits] = {};
      const auto accumulate = [&](Index k, Index lanes) FNRNN_LAMBDA {
        Vec inputs[kRows];
        FNRNN_UNROLL for (int i = 0; i < kRows; ++i) inputs[i] = operand(load(x[i] + k, lanes));
        FNRNN_UNROLL for (int j = 0; j < kUnits; ++j) {
          const Vec weights = load(w[j] + k, lanes);
          FNRNN_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] += inputs[i] * weights;
        }
      };
      // First, since it may call a function, and the sums would then live in memory.
      if (whole < depth) accumulate(whole, depth - whole);
      for (Index k = 0; k < whole; k += kLanes) accumulate(k, kLanes);
      FNRNN_UNROLL for (int i = 0; i < kRows; ++i) parts[i][part] = sum_each<1, kUnits>(sums[i]);
    }
    const Vec bias = c.bias ? load(c.bias + v * kLanes) : Vec{};
    for (int i = 0; i < kRows; ++i) {
      float* to = c.rows[i] + v * kLanes;
      const Vec total = sum_each<kUnits, kLanes / kUnits>(parts[i]) + bias;
      store(to, c.add ? total + load(to, band.size()) : total, band.size());
    }
  }

  // Up to four vectors of the result, from a weight that has its units last.
  template <int kRows>
  __attribute__((noinline)) void combine(InRows x, Range vectors, const Destination& c) const {
    Range from[4];
    Vec sums[kRows][4];
    bool is_whole = true;
    FNRNN_UNROLL for (int j = 0; j < 4; ++j) {
      const Index v = vectors.begin + j;
      from[j] = v < vectors.end && outputs(v).size() ? outputs(v) : Range{0, 0};
      is_whole &= from[j].size() == kLanes;
      const Vec bias = c.bias && from[j].size() ? load(c.bias + v * kLanes) : Vec{};
      FNRNN_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] = bias;
    }
    const auto accumulate = [&](bool whole) FNRNN_LAMBDA {
      for (Index k = 0; k < depth; ++k) {
        FNRNN_UNROLL for (int j = 0; j < 4; ++j) {
          const Vec weights = load(row(k) + from[j].begin, whole ? kLanes : from[j].size());
          FNRNN_UNROLL for (int i = 0; i < kRows; ++i) sums[i][j] +=
              operand(splat(x[i][k])) * weights;
        }
      }
    };
    is_whole ? accumulate(true) : accumulate(false);
    FNRNN_UNROLL for (int j = 0; j < 4; ++j) {
      FNRNN_UNROLL for (int i = 0; i < kRows; ++i) {
        if (!from[j].size()) continue;
        float* to = c.rows[i] + (vectors.begin + j) * kLanes;
        store(to, c.add ? sums[i][j] + load(to, from[j].size()) : sums[i][j], from[j].size());
      }
    }
  }
};

}  // namespace fnrnn::FNRNN_ISA
