// One pass, as the kernel is given it. code.py writes these structs, field by field.
//
// A *buffer* is a number, which counts the call's arguments and then its results.
#pragma once

#include <algorithm>

#include "problem.h"

namespace fnrnn {

constexpr Index kNone = -1;
constexpr Index kMaxThreads = 4096;

template <class T>
struct Span {
  const T* data;
  Index size;

  const T* begin() const { return data; }
  const T* end() const { return data + size; }
  const T& operator[](Index i) const { return data[i]; }
};

// Where a table's rows lie. Up to kBlock, a table has an *entry* for each row of each step of a
// block. From kStep on it has one for each row, which every step uses again.
enum Kind : Index {
  kSequence,  // At the step's position in buffer `index`, whose rows are `stride` wide.
  kRow,       // In buffer `index`. One that is a result starts as zeros.
  kBefore,    // State `index` before the step.
  kCarried,   // Going backward, the gradient of state `index` after the step.
  kPassed,    // For the next step: a state that has no home, or a state's gradient.
  kBlock,     // These three are scratch, that lasts for a block,
  kStep,      // for a step,
  kTile,      // or for a few rows' turn in one stage.
  kConstant,  // The float whose bits are `index`, or with a gate the `constants` from `index` on.
};

struct Table {
  Index kind, width;
  // With 0, it is one number in every lane of a vector. Above 1, it has that many parts of `width`
  // each, which take turns by whole vectors.
  Index gates;
  Index index, stride, offset;
  Index is_fetched;  // Whether earlier steps' rows are worth fetching early.
  // Whether it is an argument's sequence in bfloat16. A block's rows are then widened into scratch.
  Index is_half;

  Index extent() const { return gates * width; }
};

struct Operand {
  Index table, offset;
};

struct State {
  Index width;
  Index initial, reset;  // With no `reset`, it restarts from zeros.
  Operand home;          // The sequence that keeps it, if one does.
  Index d_final;
  Index last, d_reset;  // `last` gets the final state, or the initial one's gradient.
};

// Going forward, `y = x W' + bias`. Going backward, `y` is that product's gradient, and gives
// whichever of `dx`, `d_weight` and `d_bias` there are. W starts at element `first` of `weight`.
//
// With `entries`, it is a lookup: W is a table of so many, and `y` is those that `x` numbers.
struct Product {
  Index outputs, inputs, gates, entries;
  Index is_transposed;  // Whether W and its gradient lie as (inputs, outputs).
  Index is_bfloat16;    // Whether both factors may be rounded to that.
  Index adds;           // Whether `dx` is added to.
  Index weight, first, bias, d_weight, d_bias;
  Operand x, y, dx;

  Index weights() const { return entries ? entries * (outputs / inputs) : outputs * inputs; }
};

// Which of an instruction's three sizes an operand has as its axes, in that order.
enum Axes : unsigned {
  kWidth = 1,
  kGroup = 2,
  kStride = 4,
  kWidthGroup = kWidth | kGroup,
  kWidthStride = kWidth | kStride,
  kGroupStride = kGroup | kStride,
  kAllAxes = kWidth | kGroup | kStride,
};

// Its operands, results first, begin at `operands`. An elementwise one has only a `width`.
struct Instruction {
  Index opcode, width, group, stride, operands;

  template <class Number = Index>
  Number elements(Axes axes) const {
    return Number(axes & kWidth ? width : 1) * Number(axes & kGroup ? group : 1) *
           Number(axes & kStride ? stride : 1);
  }
};

// Products, and then instructions, from those of the stage before up to these. If it has `units`,
// everything in it is that wide and elementwise, so a thread can take a band of them through all.
struct Stage {
  Index products, instructions, units;
};

// One direction. The first `hoisted` products are taken for a whole block, and are in no stage.
struct Program {
  Index reverse, restarts, hoisted;
  Span<State> states;
  Span<Table> tables;
  Span<Product> products;
  Span<Stage> stages;
  Span<Instruction> instructions;
  Span<Operand> operands;
  Span<Index> constants;  // The bits of floats.
};

// A sequence is laid out as (outer, steps, inner, features) and a state as (outer, inner,
// features). That covers time-major input, batch-first input and mapped axes with no copy.
struct Shape {
  Index members;  // A buffer holds so many problems, one after another.
  Index outer, steps, inner;
  Index shared;  // But so many arguments, from the first, serve them all.
  Index directions, threads, backward, weight_type;
  Index lengths, mask;

  Index rows() const { return outer * inner; }
  Index positions() const { return rows() * steps; }
};

struct Problem : Shape {
  Program direction[2];
  // The first member's. Null while the scratch buffer is being measured.
  const Buffers *arguments, *results;
  Index member = 0;
  bool multiplies_pairs = false;  // Whether the instruction set does, for bfloat16.

  bool rounds(const Product& m) const { return multiplies_pairs && m.is_bfloat16; }
  bool is_result(Index buffer) const { return buffer >= static_cast<Index>(arguments->size()); }
  const auto& named(Index buffer) const {
    return is_result(buffer) ? (*results)[buffer - arguments->size()] : (*arguments)[buffer];
  }
  void* data(Index buffer) const {
    if (buffer == kNone || !arguments) return nullptr;
    const Buffer& first = named(buffer).second;
    return static_cast<char*>(first.data) + (buffer < shared ? 0 : member * first.bytes());
  }
  float* floats(Index buffer, Index first = 0) const {
    float* all = static_cast<float*>(data(buffer));
    return all ? all + first : nullptr;
  }
};

// An operand, with its table's address looked up.
struct Reference {
  float* const* rows;
  Index entry_mask;  // All ones if the table has entries for a block.
  Index offset, spacing;

  float* const* table(Index entry) const { return rows + (entry & entry_mask); }
};

// An instruction, ready to run on some `rows` of the step whose first entry is `entry`.
struct Operation {
  void (*run)(const Operation&, Index entry, Range rows, Range units);
  const Reference* operands;
  Index width, group, stride;
};

// How an operand of a whole cell's instruction lies. A *part* has the instruction's width.
struct Layout {
  enum Order { kSideBySide, kInterleaved, kConstantOnly, kPartOrConstant } order;
  Index parts;
};

struct Signature {
  const char* name;
  Index results, arguments;
  decltype(Operation::run) run;
  const Layout* layouts = nullptr;  // One for each operand, if they are not all alike.
  Axes axes[4] = {};                // Those of each operand, if it is not elementwise.

  bool is_elementwise() const { return !axes[0]; }

  // Those of the largest operand.
  Index elements(const Instruction& op) const {
    Index most = op.width;
    for (const Axes of_operand : axes) most = std::max(most, op.elements(of_operand));
    return most;
  }
};

}  // namespace fnrnn
