// The backward pass. It visits the steps in reverse, and takes the gradients of the inputs and the
// weights from each block of the products' gradients while that is still in cache.
#pragma once

#include "pass.h"
#include "weight_gradient.h"

namespace fnrnn::FNRNN_ISA {

class Backward : Pass {
 public:
  Backward(const Problem& problem, const Plan& division, Arena& arena)
      : Pass(problem, division, arena) {
    sums_ = arena.fill(plan.jobs(p), [&](Index job) { return make_sums(job, arena); });
  }

  void run(const Pool& pool) const {
    Team team(plan.threads, pool);
    prepare(team);
    plan.run_jobs(p, team, [&](Index index, Team& members) {
      Job job{*this, machines[index], sums_[index], members};
      batch.for_each_group(p, plan, index, [&](const Group& group) { job.run(group); });
      job.finish_pending();
      for (const WeightGradient& gradient : job.sums.gradients) {
        if (!job.has_gradients) gradient.clear();
      }
    });
    sum_jobs(team);
  }

 private:
  struct Sums {
    Span<WeightGradient> gradients;  // For each product.
    float* packing;                  // For the rows that a weight's gradient multiplies.
  };

  // A direction's first slice writes the results, and the others keep sums of their own.
  Sums make_sums(Index job, Arena& arena) const {
    const Span<Product>& products = p.direction[job / plan.slices].products;
    Index widest = 0;
    const auto place = [&](Index buffer, Index first, Index size) {
      return buffer != kNone && job % plan.slices ? arena.take(size) : p.floats(buffer, first);
    };
    const WeightGradient* gradients = arena.fill(products.size, [&](Index i) {
      const Product& m = products[i];
      const WeightGradient gradient{place(m.d_weight, m.first, m.weights()),
                                    place(m.d_bias, 0, m.outputs),
                                    m.outputs,
                                    m.inputs,
                                    m.is_transposed != 0,
                                    p.rounds(m),
                                    m.entries};
      if (m.d_weight != kNone) widest = std::max(widest, m.is_transposed ? m.outputs : m.inputs);
      return gradient;
    });
    return {{gradients, products.size}, arena.take(plan.block_rows * round_up(widest, kPanel))};
  }

  static void add(float* total, const float* part, Range range) {
    for_each_vector(range, [&](Index i, Index lanes) FNRNN_LAMBDA {
      store(total + i, load(total + i, lanes) + load(part + i, lanes), lanes);
    });
  }

  // Adds up what the jobs kept apart, in a fixed order.
  void sum_jobs(Team& team) const {
    const auto add_all = [&](float* total, const float* part, Index size) {
      if (total) team.split(size, 8, [&](Range range) { add(total, part, range); });
    };
    for (Index job = 0; job < plan.jobs(p); ++job) {
      for (Index i = 0; job % plan.slices && i < sums_[job].gradients.size; ++i) {
        const WeightGradient& total = sums_[job - job % plan.slices].gradients[i];
        const WeightGradient& part = sums_[job].gradients[i];
        add_all(total.weight, part.weight, total.weights());
        add_all(total.bias, part.bias, total.outputs);
      }
    }
  }

  struct Job {
    const Pass& pass;
    const Machine& machine;
    const Sums& sums;
    Team& team;
    bool has_gradients = false;
    Index pending = 0;  // The entries whose products are still to be taken.

    void run(const Group& group) {
      const Cursors& cursors = machine.cursors();
      cursors.clear(group);
      for (Index step = group.steps() - 1; step >= 0;) step = run_block(group, step);
      for (const StateMemory& s : cursors.states()) {
        for (Index i = 0; i < group.size; ++i) {
          std::copy_n(cursors.d_after(s, group, i, -1), s.width, s.of(group.rows[i], s.last));
        }
      }
    }

    // Runs as many steps from `first` down as fit in a block, and returns the next.
    Index run_block(const Group& group, Index first) {
      if (pending + group.rows_at(first) > pass.capacity) finish_pending();
      Index end = first, room = std::min(pass.capacity - pending, kMaxBlockRows);
      while (end >= 0 && (room -= group.rows_at(end)) >= 0) --end;
      machine.cursors().enter(group, first, first - end, -1, pending);
      for (Index step = first; step > end; --step) {
        const Index rows = group.rows_at(step);
        machine.run(pending, rows, step % 2, team);
        pending += rows;
        if (machine.program().restarts != kNone) add_to_resets(group, step, rows);
      }
      return end;
    }

    void add_to_resets(const Group& group, Index step, Index rows) const {
      for (const StateMemory& s : machine.cursors().states()) {
        for (Index i = 0; s.d_reset && i < rows; ++i) {
          if (!machine.cursors().restarts(group, i, step)) continue;
          add(s.of(group.rows[i], s.d_reset), s.passed[step & 1][i], {0, s.width});
        }
      }
    }

    // Takes the pending entries' share of the inputs' gradients, and then of the weights', which
    // may overwrite the packed weights.
    void finish_pending() {
      const Program& program = machine.program();
      const Index blocks = ceil_div(pending, pass.plan.block_rows);
      for (Index block = 0; block < blocks; ++block) {
        const Range rows = share(pending, block, blocks);
        for (Index i = 0; i < program.hoisted; ++i)
          machine.multiply(i, rows.begin, rows.size(), team);
      }
      for (Index block = 0; block < blocks; ++block, has_gradients = true) {
        const Range rows = share(pending, block, blocks);
        for (Index i = 0; i < program.products.size; ++i) {
          const Product& m = program.products[i];
          float *dy[kMaxBlockRows], *x[kMaxBlockRows];
          const auto rows_of = [&](Operand operand, float** room) {
            return Machine::rows_of(machine.find(operand), rows.begin, rows.size(), room);
          };
          sums.gradients[i].accumulate(rows_of(m.y, dy), m.d_weight == kNone ? x : rows_of(m.x, x),
                                       rows.size(), has_gradients, sums.packing, team);
        }
      }
      pending = 0;
    }
  };

  const Sums* sums_;
};

}  // namespace fnrnn::FNRNN_ISA
