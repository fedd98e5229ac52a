// The order in which rows and steps are visited, and where each lies in memory.
#pragma once

#include <algorithm>

#include "arena.h"
#include "plan.h"

namespace fnrnn::FNRNN_ISA {

struct Row {
  Index index;   // In a state.
  Index origin;  // The position of its time 0 in a sequence.
  Index length;
};

// Rows, longest first, as one direction sees them. Step s of a row is its time s going forward and
// its time `length - 1 - s` in reverse. Either way, the rows that have a step s come first, and
// padding is never computed.
struct Group {
  const Row* rows;
  Index size;
  Index time_stride;
  bool reverse;

  Index steps() const { return rows[0].length; }

  Index rows_at(Index step) const {
    if (step < rows[size - 1].length) return size;
    return std::partition_point(rows, rows + size, [=](Row r) { return step < r.length; }) - rows;
  }

  Index position(Index i, Index step) const {
    return rows[i].origin + (reverse ? rows[i].length - 1 - step : step) * time_stride;
  }

  // Calls `visit(position)` for each padded step.
  template <class Visit>
  void for_each_padding(Index total_steps, const Visit& visit) const {
    for (Index t = rows[size - 1].length; t < total_steps; ++t) {
      for (Index i = rows_at(t); i < size; ++i) visit(rows[i].origin + t * time_stride);
    }
  }
};

class Batch {
 public:
  Batch(const Shape& shape, Arena& arena)
      : rows_(arena.take<Row>(shape.rows())),
        sorted_(arena.take<Row>(shape.rows())),
        zeros_(arena.take(std::max(shape.hidden_size, shape.width()))) {}

  // With lengths, the rows are sorted and dealt out like cards, so the slices get equal work.
  void arrange(const Problem& p, const Plan& plan) const {
    std::fill_n(zeros_, std::max(p.hidden_size, p.width()), 0.0f);
    Row* rows = p.lengths ? sorted_ : rows_;
    for (Index r = 0; r < p.rows(); ++r) {
      const Index length = p.lengths ? std::clamp<Index>(p.lengths[r], 0, p.steps) : p.steps;
      rows[r] = {r, r / p.inner * p.steps * p.inner + r % p.inner, length};
    }
    if (!p.lengths) return;
    std::sort(rows, rows + p.rows(), [](const Row& a, const Row& b) {
      return a.length != b.length ? a.length > b.length : a.index < b.index;
    });
    for (Index round = 0, next = 0; next < p.rows(); ++round) {
      for (Index turn = 0; turn < plan.slices; ++turn) {
        const Range slice = share(p.rows(), round % 2 ? plan.slices - 1 - turn : turn, plan.slices);
        if (round < slice.size()) rows_[slice.begin + round] = sorted_[next++];
      }
    }
  }

  template <class Visit>
  void for_each_group(const Problem& p, const Plan& plan, Index job, const Visit& visit) const {
    const Range slice = share(p.rows(), job % plan.slices, plan.slices);
    const bool reverse = p.direction[job / plan.slices].reverse;
    for (Index first = slice.begin; first < slice.end; first += plan.group_rows) {
      visit(Group{rows_ + first, std::min(plan.group_rows, slice.end - first), p.inner, reverse});
    }
  }

  const float* zeros() const { return zeros_; }

 private:
  Row *rows_, *sorted_;
  float* zeros_;
};

// One direction's part of the arrays that both passes use.
template <class Cell>
struct View {
  const Problem& p;
  const Direction& direction;
  Index y_offset;
  const float* zeros;

  View(const Problem& problem, Index d, const Batch& batch)
      : p(problem), direction(p.direction[d]), y_offset(d * p.width()), zeros(batch.zeros()) {}

  Index y_index(Index position) const { return position * p.directions * p.width() + y_offset; }
  float* y(Index position) const { return p.y + y_index(position); }

  // With a projection, h before it follows the cell's own saved values.
  Index saved_width() const { return (Cell::kSaved + (p.proj_size > 0)) * p.hidden_size; }
  float* saved(Index position, Index value = 0) const {
    return direction.saved + position * saved_width() + value * p.hidden_size;
  }

  bool restarts(Index position) const { return direction.restarts && direction.restarts[position]; }

  const float* h_before(const Group& group, Index i, Index step) const {
    if (restarts(group.position(i, step))) return zeros;
    if (step == 0) return direction.initial.h + group.rows[i].index * p.width();
    return y(group.position(i, step - 1));
  }
};

}  // namespace fnrnn::FNRNN_ISA
