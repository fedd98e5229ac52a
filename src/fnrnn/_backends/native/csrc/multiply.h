// The matrix product that does nearly all of the kernel's arithmetic.
#pragma once

#include <algorithm>
#include <type_traits>

#include "pairs.h"

namespace fnrnn::FNRNN_ISA {

// A panel is two vectors of columns, and a tile is a few rows of one or more panels. The tile's
// sums fill three quarters of the registers; at least eight are needed to hide the FMA's latency.
constexpr Index kPanel = 2 * kLanes;
constexpr int kTileSums = kRegisters * 3 / 4;
// With 32 registers, six rows of two panels take fewer instructions for each FMA than eight rows of
// one, which would keep a four-wide decoder full.
constexpr int kTileRows = 6, kNarrowTileRows = kRegisters == 32 ? 8 : 6;
constexpr Index kTilePanels = kTileSums / kTileRows / 2;
// A panel of this depth fills half of a 32 KB L1 cache at AVX2's width.
constexpr Index kMaxDepth = 256;
constexpr Index kResidentFloats = 4096;

// The right operand, (depth, columns), stored as [depth block][panel][k][column in panel]. A
// product reads it once from front to back. Columns past the last are zero. If it holds pairs, its
// depth counts those.
struct Packed {
  float* data;
  Index depth, columns;
  // The first blocks, down to this depth, may lie in memory that is borrowed, and not at `data`.
  float* borrowed = nullptr;
  Index borrowed_depth = 0;

  Index panels() const { return ceil_div(columns, kPanel); }
  Index floats() const { return (depth - borrowed_depth) * panels() * kPanel; }  // At `data`.

  // Puts as many blocks as fit in the memory of an unpacked (depth, columns) matrix.
  void borrow(float* matrix) {
    if (!columns) return;
    const Index fitting = depth * columns / (panels() * kPanel);
    borrowed = matrix;
    borrowed_depth = fitting == depth ? depth : fitting / block_depth() * block_depth();
  }

  Index block_depth() const {
    return depth <= kMaxDepth ? depth : round_up(ceil_div(depth, ceil_div(depth, kMaxDepth)), 4);
  }
  float* panel(Range block, Index index) const {
    const bool is_borrowed = block.begin < borrowed_depth;
    const Index first = is_borrowed ? block.begin : block.begin - borrowed_depth;
    return (is_borrowed ? borrowed : data) + (first * panels() + index * block.size()) * kPanel;
  }
  template <class Visit>
  FNRNN_INLINE void for_each_block(const Visit& visit) const {
    const Index size = block_depth();
    for (Index k = 0; k < depth; k += size) visit(Range{k, std::min(k + size, depth)});
  }
};

// Rows are reached through tables of pointers, so that they can stay where they are in the
// caller's arrays, in any order.
using InRows = const float* const*;
using OutRows = float* const*;

struct Destination {
  OutRows rows;
  bool add = false;             // To what the rows hold.
  const float* bias = nullptr;  // Padded to whole panels.
};

// What the tiles of one depth block share.
struct Sweep {
  Range block;
  const float* first_panel;
  Index columns;
  bool add;
  const float* bias;
};

// kRows x kVectors of the product. Meanwhile it prefetches from `ahead`, `pace` bytes for each k.
template <Factors kFactors, int kStride, int kRows, int kVectors>
FNRNN_INLINE void tile(InRows a, const Sweep& s, Index panel, OutRows c, const char* ahead,
                       Index pace) {
  const Index depth = s.block.size(), column = panel * kPanel, left = s.columns - column;
  const float* b = s.first_panel + panel * depth * kPanel;
  const float* rows[kRows];
  Vec sums[kRows][kVectors];
  FNRNN_UNROLL for (int i = 0; i < kRows; ++i) {
    rows[i] = a[i] + s.block.begin * kStride;
    __builtin_prefetch(c[i] + column, 1);
    FNRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
      sums[i][v] = s.bias ? load(s.bias + column + v * kLanes) : Vec{};
    }
  }
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k, b += kPanel, ahead += pace) {
    if constexpr (kVectors <= 2 * kTilePanels) __builtin_prefetch(ahead, 0, 2);
    // The tile's shorter side is the one that waits in registers.
    FNRNN_UNROLL for (int n = 0; n < kRows * kVectors; ++n) {
      const int i = kRows < kVectors ? n % kRows : n / kVectors;
      const int v = kRows < kVectors ? n / kRows : n % kVectors;
      const Vec weights = load(b + v / 2 * depth * kPanel + v % 2 * kLanes);
      if constexpr (kFactors == kPairs) {
        sums[i][v] = add_pair_products(sums[i][v], rows[i] + k * kStride, weights);
      } else {
        sums[i][v] += splat(rows[i][k * kStride]) * weights;
      }
    }
  }
  const auto write = [&](Index count, bool add) FNRNN_LAMBDA {
    FNRNN_UNROLL for (int i = 0; i < kRows; ++i) {
      FNRNN_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* to = c[i] + column + v * kLanes;
        const Index lanes = count - v * kLanes;
        store(to, add ? sums[i][v] + load(to, lanes) : sums[i][v], lanes);
      }
    }
  };
  if (left < kVectors * kLanes) return write(left, s.add);
  s.add ? write(kVectors * kLanes, true) : write(kVectors * kLanes, false);
}

// kRows rows across `panels`, in the widest tiles that fit.
template <Factors kFactors, int kStride, int kRows,
          int kPanels = (kTileSums / kRows >= 8 ? 4 : kTileSums / kRows / 2)>
void sweep(InRows a, const Sweep& s, Range panels, OutRows c, const char* ahead, Index pace) {
  for (; panels.size() >= kPanels; panels.begin += kPanels) {
    if constexpr (kPanels == 1) {
      const bool is_half_empty = s.columns - panels.begin * kPanel <= kLanes;
      if (is_half_empty) return tile<kFactors, kStride, kRows, 1>(a, s, panels.begin, c, ahead, 0);
    }
    tile<kFactors, kStride, kRows, 2 * kPanels>(a, s, panels.begin, c, ahead, pace * kPanels);
    ahead += pace * s.block.size() * kPanels;
  }
  if constexpr (kPanels > 1) {
    if (panels.size())
      sweep<kFactors, kStride, kRows, (kPanels + 1) / 2>(a, s, panels, c, ahead, pace);
  }
}

// Calls `visit` with `rows`, which is at most kMost, as a constant.
template <int kMost, class Visit>
FNRNN_INLINE void with_rows(Index rows, const Visit& visit) {
  if (rows == kMost) return visit(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_rows<kMost - 1>(rows, visit);
}

// Rows, divided evenly among tiles.
struct Tiling {
  Index count, least, taller;

  Tiling(Index rows, Index tiles)
      : count(tiles), least(quotient(rows, tiles)), taller(rows - least * tiles) {}
  Index rows(Index tile) const { return least + (tile < taller); }
};

// c = a b, for the columns in `panels`, where element k of row i is `a[i][k * kStride]`.
template <Factors kFactors = kFloats, int kStride = 1>
void multiply(InRows a, Index rows, const Packed& b, Range panels, const Destination& c) {
  const bool is_narrow = panels.size() < kTilePanels;
  const Tiling tiling(rows,
                      is_narrow ? ceil_div(rows, kNarrowTileRows) : ceil_div(rows, kTileRows));
  const Index tiles = tiling.count;
  const Index pace = quotient(kPanel * sizeof(float), tiles);
  b.for_each_block([&](Range block) {
    const bool first = block.begin == 0;
    const Sweep s{block, b.panel(block, 0), b.columns, c.add || !first, first ? c.bias : nullptr};
    // A group of panels stays in L1 while every row passes over it, and the row tiles share the
    // work of fetching the next group.
    const Index floats = block.size() * kPanel;
    const Index group = tiles == 1 ? panels.size()
                        : is_narrow
                            ? std::max<Index>(quotient(kResidentFloats, floats), 1)
                            : round_up(quotient(kResidentFloats - 1, floats) + 1, kTilePanels);
    for (Index p = panels.begin; p < panels.end; p += group) {
      const Range some{p, std::min(p + group, panels.end)};
      const Index next = tiles == 1 ? p + 1 : some.end;
      auto ahead = reinterpret_cast<const char*>(s.first_panel + next * floats);
      for (Index t = 0, row = 0; t < tiles; ++t) {
        const Index count = tiling.rows(t);
        with_rows<kNarrowTileRows>(count, [&](auto fixed) FNRNN_LAMBDA {
          sweep<kFactors, kStride, fixed>(a + row, s, some, c.rows + row, ahead, pace);
        });
        ahead += pace * block.size() * some.size();
        row += count;
      }
    }
  });
}

inline bool is_one_sweep(Index rows, const Packed& b) {
  return rows <= kTileRows && b.depth <= kMaxDepth && !b.borrowed;
}

// The same if it `is_one_sweep`. To plan a tiny product would take longer than to compute it.
FNRNN_INLINE void multiply_few(InRows a, Index rows, const Packed& b, Range panels,
                               const Destination& c) {
  const Sweep s{{0, b.depth}, b.data, b.columns, c.add, c.bias};
  const auto ahead = reinterpret_cast<const char*>(b.data + (panels.begin + 1) * b.depth * kPanel);
  with_rows<kTileRows>(rows, [&](auto fixed) FNRNN_LAMBDA {
    constexpr Index kPace = kPanel * sizeof(float);
    if (panels.size() == 1) return sweep<kFloats, 1, fixed, 1>(a, s, panels, c.rows, ahead, kPace);
    sweep<kFloats, 1, fixed>(a, s, panels, c.rows, ahead, kPace);
  });
}

// `multiply` for a `b` that holds pairs, and rows of `depth` floats, which it rounds to pairs.
// Not inlined, since its frame would weigh on every small step.
template <Factors kFactors = kPairs>
__attribute__((noinline)) void multiply_rounded(InRows a, Index rows, Index depth, const Packed& b,
                                                Range panels, const Destination& c) {
  constexpr Index kRowsAtOnce = 64, kRowFloats = kMaxDepth + kCacheLine;
  alignas(64) float pairs[kRowsAtOnce * kRowFloats];
  const float* rounded[kRowsAtOnce];
  const Index parts = ceil_div(rows, kRowsAtOnce);
  b.for_each_block([&](Range block) {
    const bool first = block.begin == 0;
    const Packed slab{b.panel(block, 0), block.size(), b.columns};
    for (Index part = 0; part < parts; ++part) {
      const Range some = share(rows, part, parts);
      for (Index i = 0; i < some.size(); ++i) {
        float* to = pairs + i * kRowFloats;
        rounded[i] = to;
        for (Index k = block.begin; k < block.end; k += kLanes, to += kLanes) {
          store(to, load_pairs(a[some.begin + i] + 2 * k, depth - 2 * k));
        }
      }
      multiply<kFactors>(rounded, some.size(), slab, panels,
                         {c.rows + some.begin, c.add || !first, first ? c.bias : nullptr});
    }
  });
}

// Packs `panels` of the matrix of `depth` rows, whose row k starts at `row(k)`. Vector v of a
// packed row is the elements `vector(v)` of that row.
template <Factors kFactors, class Row, class Vector>
void pack_rows(const Row& row, Index depth, const Vector& vector, Range panels, const Packed& to) {
  const auto read = [&](Index k, Range part) FNRNN_LAMBDA {
    return along_depth<kFactors>(
        k, depth, [&](Index i) FNRNN_LAMBDA { return load(row(i) + part.begin, part.size()); });
  };
  // Sixteen rows at a time keep both the reads and the writes sequential enough to prefetch.
  constexpr Index kRowsAtOnce = 16;
  to.for_each_block([&](Range block) {
    for (Index first = block.begin; first < block.end; first += kRowsAtOnce) {
      const Index last = std::min(first + kRowsAtOnce, block.end);
      for (Index p = panels.begin; p < panels.end; ++p) {
        const Range low = vector(2 * p), high = vector(2 * p + 1);
        float* out = to.panel(block, p) + (first - block.begin) * kPanel;
        for (Index k = first; k < last; ++k, out += kPanel) {
          store(out, read(k, low));
          store(out + kLanes, read(k, high));
        }
      }
    }
  });
}

// What a product of `rows` rows costs per panel. Under a few rows, reading `b` takes the time.
inline Index panel_cost(Index rows, Index depth) {
  return std::max<Index>(rows, 3) * depth * kPanel;
}

}  // namespace fnrnn::FNRNN_ISA
