// How a problem is divided among threads and caches. It depends on the shape alone, so the same
// call always sums in the same order.
#pragma once

#include <algorithm>

#include "multiply.h"
#include "operations.h"
#include "team.h"

namespace fnrnn::FNRNN_ISA {

constexpr Index kMaxGroupRows = 64;
constexpr Index kMaxBlockRows = 256;

// What one row's step amounts to.
struct Work {
  Index in_step = 0, in_input = 0;  // The weights of the products in the loop, and out of it.
  Index in_block = 0;               // The multiply-adds that a block of steps takes at once.
  Index gradients = 0;              // The weights whose gradients are wanted.
  Index gates = 0;                  // The width of the products' results.
  Index units = 0, widest = 0;      // The most of a product in the loop, and of any operand.
  Index block_floats = 0;
  Index rowwise = 0;  // In multiply-adds.

  Work(const Program& program, bool backward) {
    Index step_gates = 0, index = 0;
    for (const Product& product : program.products) {
      const bool is_hoisted = index++ < program.hoisted;
      const Index size = product.outputs * (product.entries ? 1 : product.inputs);
      const Index wanted = product.d_weight != kNone;
      (is_hoisted ? in_input : in_step) += size;
      (is_hoisted ? gates : step_gates) += product.outputs;
      in_block += size * (wanted + (is_hoisted && (!backward || product.dx.table != kNone)));
      gradients += product.weights() * wanted;
      widest = std::max(widest, product.inputs);
      const Index width = backward ? product.inputs : product.outputs / product.gates;
      if (!is_hoisted) units = std::max(units, width);
    }
    for (const Table& table : program.tables)
      block_floats += (table.kind == kBlock || table.is_half) * table.extent();
    gates = std::max({gates, step_gates, Index{1}});
    // A gate's activation costs about as much as 32 multiply-adds.
    for (const Instruction& op : program.instructions) {
      rowwise += 6 * kOperations[op.opcode].elements(op);
    }
    rowwise = std::max(rowwise, 32 * round_up(gates, kLanes));
  }
};

// A *job* is one direction of one slice of the batch. Either each thread runs a job of its own,
// and nothing is shared until the end, or there is one slice and the threads split each step's
// hidden units. That costs a hand-over per step, but each thread reads only its part of the
// weights.
//
// A job takes a *group* of rows through all of their steps. Products that do not depend on the
// previous step are done for a *block* of several steps at once.
struct Plan {
  Index threads, slices;
  bool splits_units;
  Index group_rows, block_rows;
  // The weights take more memory than the gates of all steps. So the forward pass keeps no packed
  // copy of the input's. The backward pass keeps the gate gradients to the end, and meanwhile packs
  // the weights where their own gradients will go.
  bool has_few_rows, defers_blocks;

  bool waits_for_weights;  // A step takes as long as its weights take to arrive.

  // How many threads are worth waking for `count` such problems.
  static Index useful_threads(const Problem& shape, Index count) {
    // Waking a thread, and setting up a problem, take about as long as so many multiply-adds.
    constexpr Index kLeastThreadCost = 2 << 20, kSetUpCost = 64 << 10;
    const Work work(shape.direction[0], shape.backward);
    // The weights' first fetch costs as much as 8 rows. In floating point, as the count for a huge
    // problem can exceed 64 bits.
    const double cost = static_cast<double>(work.in_step + work.in_input + work.rowwise) *
                        shape.directions *
                        static_cast<double>(std::max<Index>(shape.rows(), 3) * shape.steps + 8) *
                        (shape.backward ? 2 : 1);
    const double threads = (cost + kSetUpCost) * static_cast<double>(count) / kLeastThreadCost;
    return static_cast<Index>(std::clamp<double>(threads, 1, shape.threads));
  }

  explicit Plan(const Problem& shape) : threads(useful_threads(shape, 1)) {
    // Weights of this many floats stay in an L2 cache. From the next, even an L3 may not hold a
    // gradient for each thread.
    constexpr Index kCachedWeights = 128 << 10, kLargeWeights = 1 << 20;
    constexpr Index kSpareFloats = 1 << 20;
    // With this many rows, a thread hides the time of fetching weights that are not cached.
    constexpr Index kRowsToHideFetching = 4;

    const Work work(shape.direction[0], shape.backward);
    const Index rows = shape.rows(), recurrent = work.in_step, weights = recurrent + work.in_input;
    const bool large = weights > kLargeWeights;
    const Index all_gates = shape.positions() * work.gates;
    has_few_rows = large && 2 * all_gates < weights;
    // Each block reads the input's weights, and going backward rewrites the weights' gradients.
    const bool wants_long_blocks = shape.backward ? large : has_few_rows;
    const Index wanted_rows = wants_long_blocks ? kMaxBlockRows : shape.backward ? 128 : 96;

    // A job has a block's gates, and going backward its own gradients of the weights. The jobs
    // past a direction's first may take the memory of all steps' gates, and kSpareFloats more.
    const Index block_floats = std::max(work.block_floats, 2 * work.gates);
    const Index job_floats =
        wanted_rows * (block_floats + shape.backward * work.widest) + work.gradients;
    const Index most_slices = 1 + (all_gates + kSpareFloats / shape.directions) / job_floats;
    slices = std::clamp<Index>(threads / shape.directions, 1, std::min(rows, most_slices));
    // How many threads each way of dividing the work can keep busy.
    const Index by_rows = std::min(threads, jobs(shape));
    const Index step_tasks =
        std::clamp<Index>(rows, 3, kMaxGroupRows) * recurrent / Team::kLeastTaskCost;
    const Index by_units = std::min({threads, ceil_div(work.units, kPanel), step_tasks});
    const bool fetches = recurrent > kCachedWeights && rows < slices * kRowsToHideFetching;
    const bool shares_weights = slices > 1 && (fetches || large) && 2 * by_units > by_rows;
    splits_units = by_rows == 1 || 3 * by_units > 4 * by_rows || shares_weights;
    if (splits_units) {
      slices = 1;
      // A thread that has no share in a step works on the blocks alone, and waits meanwhile. It is
      // worth having only while the blocks take at least as long as the steps.
      const Index stepping = std::max<Index>(by_units, 1), in_step = recurrent + work.rowwise;
      threads = std::clamp(stepping * work.in_block / in_step, stepping, threads);
    } else {
      threads = by_rows;
    }

    const Index slice_rows = ceil_div(rows, slices);
    group_rows = ceil_div(slice_rows, ceil_div(slice_rows, kMaxGroupRows));
    block_rows = group_rows * std::clamp<Index>(wanted_rows / group_rows, 1, shape.steps);
    defers_blocks = has_few_rows && work.gradients && slices == 1;
    waits_for_weights = recurrent > kCachedWeights && group_rows < kRowsToHideFetching;
  }

  Index jobs(const Shape& shape) const { return slices * shape.directions; }

  // Calls `job(index, team)` for every job.
  template <class Job>
  void run_jobs(const Shape& shape, Team& team, const Job& job) const {
    const Index count = jobs(shape), parts = splits_units ? 1 : std::min(count, team.size());
    team.run(parts, [&](Index part) {
      Team alone;
      for (Index i = part; i < count; i += parts) job(i, splits_units ? team : alone);
    });
  }
};

}  // namespace fnrnn::FNRNN_ISA
