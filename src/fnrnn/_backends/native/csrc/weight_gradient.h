// The gradient of `y = x W' + bias` with respect to W and the bias, one block of rows at a time.
#pragma once

#include "entries.h"
#include "multiply.h"
#include "plan.h"
#include "team.h"

namespace fnrnn::FNRNN_ISA {

// So many of dW's rows are taken at once: whole vectors, and whole tiles.
constexpr int kStrip = kLanes == 16 ? 48 : 24;

struct WeightGradient {
  float *weight, *bias;  // Either may be null, if nobody wants it.
  Index outputs, inputs;
  bool is_transposed;  // Then it has no bias.
  bool rounds;         // Whether it multiplies pairs of bfloat16.
  Index entries = 0;   // Those of a lookup's table.

  Index weights() const { return entries ? entries * (outputs / inputs) : outputs * inputs; }

  void clear() const {
    if (weight) std::fill_n(weight, weights(), 0.0f);
    if (bias) std::fill_n(bias, outputs, 0.0f);
  }

  // Adds the gradient from `rows` rows, or with `add` false, starts from it.
  void accumulate(InRows dy, InRows x, Index rows, bool add, float* packing, Team& team) const {
    if (is_transposed) {
      return WeightGradient{weight, nullptr, inputs, outputs, false, rounds}.accumulate(
          x, dy, rows, add, packing, team);
    }
    if (!weight && !bias) return;
    if (entries) return add_to_table(dy, x, rows, add);
    if constexpr (kHasPairs) {
      if (rounds) return add_products<kPairs>(dy, x, rows, add, packing, team);
    }
    add_products<kFloats>(dy, x, rows, add, packing, team);
  }

 private:
  template <Factors kFactors>
  void add_products(InRows dy, InRows x, Index rows, bool add, float* packing, Team& team) const {
    const Packed packed{packing, kFactors == kPairs ? ceil_div(rows, 2) : rows, inputs};
    if (weight) {
      const auto vector = [&](Index v) { return Range{v * kLanes, inputs}; };
      team.split(packed.panels(), panel_cost(8, rows), [&](Range panels) {
        pack_rows<kFactors>([&](Index k) { return x[k]; }, rows, vector, panels, packed);
      });
    }
    team.split(ceil_div(outputs, kStrip), kStrip * rows * inputs, [&](Range strips) {
      for (Index s = strips.begin; s < strips.end; ++s) {
        run_strip<kFactors>(dy, rows, packed, s * kStrip, add);
      }
    });
  }

  void add_to_table(InRows dy, InRows indices, Index rows, bool add) const {
    if (!add) clear();
    for (Index i = 0; i < rows; ++i) {
      add_to_entries(weight, dy[i], indices[i], inputs, entries, outputs / inputs);
    }
  }

  template <Factors kFactors>
  void run_strip(InRows dy, Index rows, const Packed& x, Index first, bool add) const {
    const Index count = std::min<Index>(outputs - first, kStrip);
    alignas(64) float strip[kMaxBlockRows * kStrip];
    Vec totals[kStrip / kLanes] = {};
    const auto gather = [&](Index size) FNRNN_LAMBDA {
      for (Index k = 0; k < x.depth; ++k) {
        FNRNN_UNROLL for (int v = 0; v < kStrip / kLanes; ++v) {
          const auto read = [&](Index row) FNRNN_LAMBDA {
            const Vec part = load(dy[row] + first + v * kLanes, size - v * kLanes);
            totals[v] += part;
            return part;
          };
          store(strip + k * kStrip + v * kLanes, along_depth<kFactors>(k, rows, read));
        }
      }
    };
    count == kStrip ? gather(kStrip) : gather(count);
    for (Index j = 0; bias && j < count; j += kLanes) {
      float* to = bias + first + j;
      store(to, totals[j / kLanes] + (add ? load(to, count - j) : Vec{}), count - j);
    }
    if (!weight) return;
    const float* columns[kStrip];
    float* out[kStrip];
    for (Index j = 0; j < count; ++j)
      columns[j] = strip + j, out[j] = weight + (first + j) * inputs;
    multiply<kFactors, kStrip>(columns, count, x, {0, x.panels()}, {out, add});
  }
};

}  // namespace fnrnn::FNRNN_ISA
