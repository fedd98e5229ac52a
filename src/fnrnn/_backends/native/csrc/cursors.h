// Where each row of a step finds its inputs, its results and its states.
#pragma once

#include "batch.h"

namespace fnrnn::FNRNN_ISA {

// A `State`, with its buffers looked up.
struct StateMemory {
  Index width;
  float *initial, *reset, *d_final, *last, *d_reset;
  float* home;  // At position 0, or null.
  Index stride;
  OutRows passed[2];  // Steps take turns at these.

  float* of(const Row& row, float* buffer) const { return buffer + row.index * width; }
};

class Cursors {
 public:
  // `tables` has the entries of each of the program's tables.
  Cursors(const Problem& p, const Program& program, float** const* tables, Index rows, Arena& arena)
      : steps_(p.steps), restarts_(static_cast<const std::uint8_t*>(p.data(program.restarts))) {
    Index widest = 0;
    states_.size = program.states.size;
    states_.data = arena.fill(states_.size, [&](Index index) {
      const State& s = program.states[index];
      const Table* home = s.home.table == kNone ? nullptr : &program.tables[s.home.table];
      const Index passed = p.backward || !home ? rows : 0;
      widest = std::max(widest, s.width);
      return StateMemory{s.width,
                         p.floats(s.initial),
                         p.floats(s.reset),
                         p.floats(s.d_final),
                         p.floats(s.last),
                         p.floats(s.d_reset),
                         home ? p.floats(home->index, home->offset + s.home.offset) : nullptr,
                         home ? home->stride : 0,
                         {arena.take_rows(passed, s.width), arena.take_rows(passed, s.width)}};
    });
    zeros_ = arena.take(widest);
    Cursor* cursors = arena.take<Cursor>(program.tables.size);
    cursors_ = {cursors, 0};
    if (arena.measuring()) return;
    std::fill_n(zeros_, widest, 0.0f);
    for (Index index = 0; index < program.tables.size; ++index) {
      const Table& t = program.tables[index];
      if (t.kind >= kBlock) continue;
      Cursor& c = cursors[cursors_.size++] = {&t, tables[index], nullptr, nullptr, nullptr, false};
      if (t.kind > kRow) c.state = &states_[t.index];
      if (t.kind > kRow) continue;
      if (t.is_half) {
        c.halves = static_cast<const Bfloat16*>(p.data(t.index)) + t.offset;
        continue;
      }
      c.first = p.floats(t.index, t.kind == kSequence ? t.offset : 0);
      c.is_result = p.is_result(t.index);
    }
  }

  const Span<StateMemory>& states() const { return states_; }

  bool restarts(const Group& group, Index i, Index step) const {
    return restarts_ && restarts_[group.position(i, step)];
  }

  // A state after `step`, or with -1 the initial one.
  FNRNN_INLINE static float* after(const StateMemory& s, const Group& group, Index i, Index step) {
    if (step < 0) return s.of(group.rows[i], s.initial);
    return s.home ? s.home + group.position(i, step) * s.stride : s.passed[step & 1][i];
  }

  // The gradient of `after`.
  FNRNN_INLINE float* d_after(const StateMemory& s, const Group& group, Index i, Index step) const {
    if (step + 1 == group.rows[i].length) return s.of(group.rows[i], s.d_final);
    return restarts(group, i, step + 1) ? zeros_ : s.passed[(step + 1) & 1][i];
  }

  // Points the entries from `entry` on at the rows of these steps, in the order that they are met.
  // One table at a time, as that is a short and even loop even for a single row.
  void enter(const Group& group, Index step, Index count, Index increment, Index entry) const {
    struct Visit {
      Index i, step, position;
    } visits[kMaxBlockRows];
    Index size = 0;
    for (; count--; step += increment) {
      for (Index i = 0, rows = group.rows_at(step); i < rows; ++i) {
        visits[size++] = {i, step, group.position(i, step)};
      }
    }
    for (const Cursor& c : cursors_) {
      const auto fill = [&](const auto& address) FNRNN_LAMBDA {
        float** const entries = c.entries + entry;
        for (Index n = 0; n < size; ++n) entries[n] = address(visits[n]);
      };
      const Kind kind = Kind(c.table->kind);
      if (c.halves) {
        for (Index n = 0; n < size; ++n) {
          widen(c.entries[entry + n], c.halves + visits[n].position * c.table->stride,
                c.table->width);
        }
      } else if (kind == kSequence) {
        fill([first = c.first, stride = c.table->stride](Visit v) {
          return first + v.position * stride;
        });
      } else if (kind == kRow) {
        fill([&, first = c.first, width = c.table->width](Visit v) {
          return first + group.rows[v.i].index * width;
        });
      } else if (kind == kBefore) {
        fill([group, s = *c.state, this](Visit v) {
          if (!restarts_ || !restarts_[v.position]) return after(s, group, v.i, v.step - 1);
          return s.reset ? s.of(group.rows[v.i], s.reset) : zeros_;
        });
      } else if (kind == kCarried) {
        fill([group, s = *c.state, this](Visit v) { return d_after(s, group, v.i, v.step); });
      } else {
        fill([s = *c.state](Visit v) { return s.passed[v.step & 1][v.i]; });
      }
    }
  }

  // Zeroes the results that no step writes, or that steps add to.
  void clear(const Group& group) const {
    const auto clear_rows = [&](float* buffer, Index width) {
      for (Index i = 0; i < group.size; ++i)
        std::fill_n(buffer + group.rows[i].index * width, width, 0.0f);
    };
    for (const StateMemory& s : states_) {
      if (s.d_reset) clear_rows(s.d_reset, s.width);
    }
    for (const Cursor& c : cursors_) {
      const Table& t = *c.table;
      if (c.is_result && t.kind == kRow) clear_rows(c.first, t.width);
      if (!c.is_result || t.kind == kRow) continue;
      group.for_each_padding(steps_,
                             [&](Index n) { std::fill_n(c.first + n * t.stride, t.width, 0.0f); });
    }
  }

 private:
  // `to` has room for whole vectors.
  static void widen(float* to, const Bfloat16* from, Index count) {
    for_each_vector({0, count}, [&](Index i, Index lanes)
                                    FNRNN_LAMBDA { store(to + i, load(from + i, lanes)); });
  }

  struct Cursor {
    const Table* table;
    float** entries;
    const StateMemory* state;
    float* first;
    const Bfloat16* halves;  // In place of `first`.
    bool is_result;
  };

  Index steps_;
  const std::uint8_t* restarts_;
  Span<StateMemory> states_;
  Span<Cursor> cursors_;
  float* zeros_;
};

}  // namespace fnrnn::FNRNN_ISA
