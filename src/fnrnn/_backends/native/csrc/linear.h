// One product of a program: going forward `x W' + bias`, and going backward `dy W`.
#pragma once

#include "arena.h"
#include "entries.h"
#include "plan.h"
#include "weight.h"

namespace fnrnn::FNRNN_ISA {

// Ranges count bands, each one panel's width of units with all of their gates.
class Linear {
 public:
  Linear(const Problem& p, const Plan& plan, const Product& m, bool is_hoisted, Arena& arena)
      : columns_{m.gates, !p.backward           ? m.outputs / m.gates
                          : m.dx.table == kNone ? 0
                                                : m.inputs},
        depth_(p.backward ? m.outputs : m.inputs),
        rounds_(p.rounds(m)),
        packed_{nullptr, rounds_ ? ceil_div(depth_, 2) : depth_, columns_.size()},
        weight_(p.data(m.weight)),
        first_(m.first),
        type_(Type(p.weight_type)),
        raw_bias_(p.backward ? nullptr : p.floats(m.bias)),
        has_units_last_(p.backward != m.is_transposed),
        adds_(m.adds),
        entries_(m.entries),
        reading_(choose_reading(p, plan, is_hoisted)) {
    constexpr Index kPartFloats = 64 << 10;
    cached_parts_ = std::max<Index>(std::min(packed_.floats() / kPartFloats, bands() / grain()), 1);
    if (reading_ == kPacked && plan.defers_blocks && m.d_weight != kNone) {
      packed_.borrow(p.floats(m.d_weight, m.first));
    }
    if (reading_ == kPacked) packed_.data = arena.take(packed_.floats());
    if (!p.backward && m.bias != kNone) bias_ = arena.take(packed_.panels() * kPanel);
  }

  // A lookup is too little work to divide.
  Index bands() const { return reading_ == kLookup ? 1 : ceil_div(columns_.units, kPanel); }
  Index band_cost(Index rows) const { return columns_.gates * panel_cost(rows, packed_.depth); }
  // The fewest bands that are worth a task. Each task reads all of `x`, and may have to round it.
  Index grain() const { return ceil_div(rounds_ ? 8 : 4, columns_.gates); }
  // Into how many parts to cut it, so that an L2 cache holds a few of them.
  Index cached_parts() const { return cached_parts_; }
  Index preparing_cost() const { return reading_ == kPacked ? band_cost(8) : 0; }

  // Must have covered a band before `apply` does.
  void prepare(Range bands) const {
    const Range panels = panels_of(bands);
    for (Index v = 2 * panels.begin; bias_ && v < 2 * panels.end; ++v) {
      const Range band = columns_.outputs(v);
      store(bias_ + v * kLanes, band.size() ? load(raw_bias_ + band.begin, band.size()) : Vec{});
    }
    if (reading_ != kPacked) return;
    with_weight([&](const auto& w) {
      if constexpr (kHasPairs) {
        if (rounds_) return w.template pack<kPairs>(panels, packed_);
      }
      w.template pack<kFloats>(panels, packed_);
    });
  }

  FNRNN_INLINE void apply(InRows x, Index rows, Range bands, OutRows out) const {
    const Range panels = panels_of(bands);
    if (reading_ == kPacked && !rounds_ && is_one_sweep(rows, packed_))
      return multiply_few(x, rows, packed_, panels, {out, adds_, bias_});
    apply_to_panels(x, rows, panels, out);
  }

 private:
  // From a packed copy, from a panel at a time that is packed in L1, as the weight lies, or
  // only the entries that are asked for.
  enum Reading { kPacked, kStreamed, kDirect, kLookup };

  void apply_to_panels(InRows x, Index rows, Range panels, OutRows out) const {
    if (reading_ == kLookup) return look_up(x, rows, out);
    if constexpr (kHasPairs) {
      if (reading_ == kPacked && rounds_)
        return multiply_rounded(x, rows, depth_, packed_, panels, {out, adds_, bias_});
    }
    if (reading_ == kPacked) return multiply(x, rows, packed_, panels, {out, adds_, bias_});
    if (reading_ == kStreamed) return stream(x, rows, panels, out);
    with_weight([&](const auto& w) { w.multiply(x, rows, panels, {out, adds_, bias_}); });
  }

  Reading choose_reading(const Problem& p, const Plan& plan, bool is_hoisted) const {
    if (entries_ && !p.backward) return kLookup;
    // With units first, each direct sum ends in a horizontal addition. For a few rows, or a great
    // depth, that costs less than packing.
    constexpr Index kDepthPerDirectRow = 7;
    // With units last, each direct pass over the weight fetches it in strides.
    constexpr Index kMostDirectRows = 2 * Weight<float>::kRowsAtOnce;
    const Index most = has_units_last_ ? kMostDirectRows : depth_ / kDepthPerDirectRow;
    if (p.positions() <= most) return kDirect;
    if (rounds_) return kPacked;  // Pairs take no more room than the weight.
    // One step of one group does not pay for packing, while the strides stay near the L2 cache.
    constexpr Index kMostStridedFloats = 192 << 10;
    const bool is_half = type_ != Type::kFloat32;
    const bool is_used_once = p.steps == 1 && p.rows() <= kMaxGroupRows;
    const bool is_near = packed_.floats() <= kMostStridedFloats;
    if (has_units_last_ && !is_half && is_used_once && is_near) return kDirect;
    // A packed copy would be twice as large as a half type.
    if (!is_hoisted && is_half && !has_units_last_ && plan.waits_for_weights) return kDirect;
    return is_hoisted && plan.has_few_rows && !p.backward ? kStreamed : kPacked;
  }

  template <class Visit>
  FNRNN_INLINE void with_weight(const Visit& visit) const {
    const auto as = [&](auto element) FNRNN_LAMBDA {
      using T = decltype(element);
      const T* data = static_cast<const T*>(weight_) + first_;
      visit(Weight<T>{columns_, data, depth_, has_units_last_, rounds_});
    };
    type_ == Type::kFloat32    ? as(float{})
    : type_ == Type::kBfloat16 ? as(Bfloat16{})
                               : as(Float16{});
  }

  Range panels_of(Range bands) const {
    return {bands.begin * columns_.gates, std::min(bands.end * columns_.gates, packed_.panels())};
  }

  void look_up(InRows indices, Index rows, OutRows out) const {
    const Index count = depth_, size = columns_.units / count;
    const float* table = static_cast<const float*>(weight_) + first_;
    for (Index i = 0; i < rows; ++i) take_entries(out[i], table, indices[i], count, entries_, size);
  }

  // Not inlined, since its frame would weigh on every small step.
  __attribute__((noinline)) void stream(InRows x, Index rows, Range panels, OutRows out) const {
    alignas(64) float panel[kMaxDepth * kPanel];
    const float* from[kMaxBlockRows];
    float* to[kMaxBlockRows];
    packed_.for_each_block([&](Range block) {
      for (Index i = 0; i < rows; ++i) from[i] = x[i] + block.begin;
      for (Index p = panels.begin; p < panels.end; ++p) {
        with_weight([&](const auto& w) { w.pack(p, block, panel); });
        for (Index i = 0; i < rows; ++i) to[i] = out[i] + p * kPanel;
        const Packed one{panel, block.size(), std::min(kPanel, packed_.columns - p * kPanel)};
        const bool adds = block.begin > 0;
        multiply(from, rows, one, {0, 1},
                 {to, adds, adds || !bias_ ? nullptr : bias_ + p * kPanel});
      }
    });
  }

  Columns columns_;
  Index depth_;
  bool rounds_;  // Whether it multiplies pairs of bfloat16.
  Packed packed_;
  const void* weight_;
  Index first_;
  Type type_;
  const float* raw_bias_;
  float* bias_ = nullptr;
  bool has_units_last_, adds_;
  Index entries_;
  Reading reading_;
  Index cached_parts_;
};

}  // namespace fnrnn::FNRNN_ISA
