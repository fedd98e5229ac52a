// One job's memory for a program, and running the program's stages on one step.
#pragma once

#include "cursors.h"
#include "linear.h"

namespace fnrnn::FNRNN_ISA {

class Machine {
 public:
  // A block has at most `capacity` entries. `linears` has one for each product.
  Machine(const Problem& p, const Program& program, const Plan& plan, const Linear* linears,
          Index capacity, Arena& arena)
      : program_(&program),
        linears_(linears),
        tile_rows_(choose_tile_rows(program, plan)),
        tables_(make_tables(plan, capacity, arena)),
        cursors_(p, program, tables_, plan.group_rows, arena) {
    Reference* references = arena.take<Reference>(program.operands.size);
    operations_ = arena.take<Operation>(program.instructions.size);
    ends_ = arena.take<Ends>(program.products.size);
    Fetched* fetched = arena.take<Fetched>(program.tables.size);
    fetched_ = {fetched, 0};
    if (arena.measuring()) return;
    for (Index i = 0; i < program.operands.size; ++i) references[i] = find(program.operands[i]);
    for (Index i = 0; i < program.instructions.size; ++i) {
      const Instruction& op = program.instructions[i];
      const Signature& signature = kOperations[op.opcode];
      const Reference* operands = references + op.operands;
      const bool fills_lanes = !operands->spacing && signature.is_elementwise();
      operations_[i] = {signature.run, operands, fills_lanes ? kLanes : op.width, op.group,
                        op.stride};
    }
    for (Index i = 0; i < program.products.size; ++i) {
      const Product& m = program.products[i];
      if (linears[i].bands())
        ends_[i] = {find(p.backward ? m.y : m.x), find(p.backward ? m.dx : m.y)};
    }
    // Two steps on, since a step also reads the state that the next one kept.
    const Index positions = (program.reverse ? 2 : -2) * p.inner;
    for (Index i = 0; i < program.tables.size; ++i) {
      const Table& t = program.tables[i];
      const bool is_far = t.width >= kCacheLine && p.positions() * t.width > kCachedFloats;
      if (t.is_fetched && is_far && !t.is_half)
        fetched[fetched_.size++] = {tables_[i], t.width, positions * t.stride};
    }
  }

  const Program& program() const { return *program_; }
  const Cursors& cursors() const { return cursors_; }

  // Runs every stage on the `rows` entries from `entry` on. On odd steps a thread reads its weights
  // from the last to the first, so that it starts with those that are still in its cache.
  void run(Index entry, Index rows, bool is_odd, Team& team) const {
    Range products{0, program_->hoisted}, code{0, 0};
    for (const Stage& stage : program_->stages) {
      products = {products.end, stage.products};
      code = {code.end, stage.instructions};
      if (team.size() > 1) {
        share_stage(products, code, stage.units, entry, rows, is_odd, team);
        continue;
      }
      for (Index i = products.begin; i < products.end; ++i) multiply_alone(i, entry, rows, is_odd);
      execute(code, entry, {0, rows}, {}, 0);
    }
  }

  void multiply(Index product, Index entry, Index rows, Team& team, bool descends = false) const {
    const Linear& linear = linears_[product];
    if (!linear.bands()) return;
    team.split(
        linear.bands(), linear.band_cost(rows),
        [&](Range bands) { multiply(product, entry, rows, bands); }, descends, linear.grain());
  }

  Reference find(Operand operand) const {
    const Table& t = program_->tables[operand.table];
    const Index offset = t.gates > 1 ? operand.offset / t.width * kLanes : operand.offset;
    return {tables_[operand.table], t.kind <= kBlock ? -1 : 0, offset, t.gates};
  }

  // An operand's addresses in `count` entries. They are written to `room` unless a table has them.
  static OutRows rows_of(const Reference& operand, Index entry, Index count, float** room) {
    const OutRows rows = operand.table(entry);
    if (!operand.offset) return rows;
    for (Index i = 0; i < count; ++i) room[i] = rows[i] + operand.offset;
    return room;
  }

 private:
  // A tile's own rows take a third of an L1 cache, and leave room for what they are computed from.
  static constexpr Index kTileFloats = 3072, kMostTileRows = 16;
  static constexpr Index kCachedFloats = 32 << 10;  // A sequence that is still in L2.
  static constexpr Index kOperandCost = 6;          // For one element, in multiply-adds.

  struct Ends {
    Reference from, to;
  };

  struct Fetched {
    float** entries;
    Index width, distance;
  };

  static Index floats(const Table& t) {
    return std::max(t.gates * round_up(t.width, kLanes), kLanes);
  }

  static Index choose_tile_rows(const Program& program, const Plan& plan) {
    Index total = 1;
    for (const Table& t : program.tables) total += (t.kind == kTile || t.is_fetched) * floats(t);
    const Index most = std::clamp<Index>(kTileFloats / total, 1, kMostTileRows);
    return ceil_div(plan.group_rows, ceil_div(plan.group_rows, most));
  }

  float*** make_tables(const Plan& plan, Index capacity, Arena& arena) const {
    // Threads that divide a stage by rows cannot share a tile.
    bool shares_rows = false;
    for (const Stage& stage : program_->stages) shares_rows |= !stage.units;
    const Index tile = shares_rows && plan.splits_units && plan.threads > 1 ? 0 : tile_rows_;
    return arena.fill(program_->tables.size, [&](Index index) {
      const Table& t = program_->tables[index];
      if (t.is_half) return arena.take_rows(capacity, floats(t));
      if (t.kind < kBlock) return arena.take<float*>(capacity);
      const Index rows = t.kind == kBlock ? capacity : plan.group_rows;
      float** table =
          arena.take_rows(rows, floats(t), t.kind == kTile ? tile : t.kind == kConstant);
      if (table && t.kind == kConstant) write_constant(t, *table);
      return table;
    });
  }

  void write_constant(const Table& t, float* row) const {
    const auto filled = [](Index bits) { return Vec(Bits{} + static_cast<std::uint32_t>(bits)); };
    if (!t.gates) return store(row, filled(t.index));
    for (Index i = 0; i < t.width; ++i) row[i] = filled(program_->constants[t.index + i])[0];
  }

  void share_stage(Range products, Range code, Index units, Index entry, Index rows, bool is_odd,
                   Team& team) const {
    Index cost = 0;  // Of one row.
    for (Index i = code.begin; i < code.end; ++i) {
      const Instruction& op = program_->instructions[i];
      const Signature& signature = kOperations[op.opcode];
      const Index operands = signature.layouts ? 16 : signature.results + signature.arguments;
      cost += kOperandCost * operands * signature.elements(op);
    }
    if (!units) {
      for (Index i = products.begin; i < products.end; ++i) multiply(i, entry, rows, team, is_odd);
      return team.split(rows, cost, [&](Range share) { execute(code, entry, share, {}, 0); });
    }
    cost = cost / units * kPanel * rows;
    Index grain = 1;
    for (Index i = products.begin; i < products.end; ++i) {
      cost += linears_[i].band_cost(rows);
      grain = std::max(grain, linears_[i].grain());
    }
    team.split(
        ceil_div(units, kPanel), cost,
        [&](Range bands) {
          for (Index i = products.begin; i < products.end; ++i) multiply(i, entry, rows, bands);
          const Range band{bands.begin * kPanel, std::min(bands.end * kPanel, units)};
          execute(code, entry, {0, rows}, band, units);
        },
        is_odd, grain);
  }

  FNRNN_INLINE void multiply_alone(Index product, Index entry, Index rows, bool descends) const {
    const Index bands = linears_[product].bands(), parts = linears_[product].cached_parts();
    if (parts == 1 || !descends) return multiply(product, entry, rows, Range{0, bands});
    for (Index part = parts; part--;) multiply(product, entry, rows, share(bands, part, parts));
  }

  void multiply(Index product, Index entry, Index rows, Range bands) const {
    float *from[kMaxBlockRows], *to[kMaxBlockRows];
    linears_[product].apply(rows_of(ends_[product].from, entry, rows, from), rows, bands,
                            rows_of(ends_[product].to, entry, rows, to));
  }

  // Each instruction goes over a tile of rows, so that choosing it costs little, and its results
  // are still in L1 for the next. With `all_units`, it takes only these `units` of them.
  FNRNN_INLINE void execute(Range code, Index entry, Range rows, Range units,
                            Index all_units) const {
    for (Index first = rows.begin; code.size() && first < rows.end; first += tile_rows_) {
      const Range tile{first, std::min(first + tile_rows_, rows.end)};
      for (const Operation* op = operations_ + code.begin; op < operations_ + code.end; ++op) {
        op->run(*op, entry, tile, all_units ? units : Range{0, op->width});
      }
      if (code.begin == 0) fetch({entry + tile.begin, entry + tile.end}, units, all_units);
    }
  }

  // Going backward, the hardware does not fetch a sequence's next steps by itself.
  void fetch(Range entries, Range units, Index all_units) const {
    for (const Fetched& table : fetched_) {
      const Index period = all_units ? all_units : table.width;
      const Range part = all_units ? units : Range{0, table.width};
      for (Index n = entries.begin; n < entries.end; ++n) {
        // It may lie outside the sequence, which a prefetch does not mind.
        const auto row = reinterpret_cast<std::uintptr_t>(table.entries[n]) + 4 * table.distance;
        for (Index first = 0; first + period <= table.width; first += period) {
          for (Index j = part.begin; j < part.end; j += kCacheLine) {
            __builtin_prefetch(reinterpret_cast<const void*>(row + 4 * (first + j)), 0, 2);
            asm volatile("");  // GCC deletes a loop that only prefetches.
          }
        }
      }
    }
  }

  const Program* program_;
  const Linear* linears_;
  Index tile_rows_;
  float*** tables_;
  Cursors cursors_;
  Operation* operations_;
  Ends* ends_;
  Span<Fetched> fetched_;
};

}  // namespace fnrnn::FNRNN_ISA
