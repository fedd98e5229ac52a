#include "checks.h"

#include <algorithm>
#include <stdexcept>

namespace fnrnn {
namespace {

// Far past any memory, and low enough that no sum or product of sizes overflows.
constexpr Index kMaxWidth = Index{1} << 28, kMaxCount = 1 << 20, kMaxGates = 16;
constexpr double kMaxElements = 1e15;

[[noreturn]] __attribute__((noinline, cold)) void reject(const char* what) {
  fail(std::string("the program is invalid: ") + what);
}

inline void require(bool holds, const char* what) {
  if (!holds) reject(what);
}

bool within(Index value, Index low, Index high) { return low <= value && value <= high; }

class Reader {
 public:
  explicit Reader(Span<Index> words) : words_(words) {}

  template <class T>
  Span<T> take(Index count) {
    constexpr Index kWords = sizeof(T) / sizeof(Index);
    require(within(count, 0, std::min(words_.size / kWords, kMaxCount)), "it is cut short");
    const Span<T> taken{reinterpret_cast<const T*>(words_.data), count};
    words_ = {words_.data + count * kWords, words_.size - count * kWords};
    return taken;
  }

  Index next() { return take<Index>(1)[0]; }

  template <class T>
  void read(Span<T>& list) {
    list = take<T>(next());
  }

  bool is_done() const { return !words_.size; }

 private:
  Span<Index> words_;
};

enum Use { kRead, kWrite };

class Checker {
 public:
  Checker(const Problem& problem, const Program& program, Span<Signature> operations)
      : p_(problem), program_(program), operations_(operations) {}

  void check() {
    optional(p_.lengths, p_.rows(), kRead, Type::kInt32);
    optional(p_.mask, p_.positions(), kRead, Type::kBool);
    optional(program_.restarts, p_.positions(), kRead, Type::kBool);
    for (const Table& table : program_.tables) check(table);
    for (const State& state : program_.states) check(state);
    require(within(program_.hoisted, 0, program_.products.size), "too many products are hoisted");
    for (Index i = 0; i < program_.products.size; ++i) {
      check(program_.products[i], i < program_.hoisted);
    }
    for (const Instruction& instruction : program_.instructions) check(instruction);
    Stage previous{program_.hoisted, 0, 0};
    for (const Stage& stage : program_.stages) check(stage, std::exchange(previous, stage));
    require(previous.products == program_.products.size &&
                previous.instructions == program_.instructions.size,
            "something is in no stage");
  }

 private:
  // Adds to the memory that the pass may need.
  void count(double floats) {
    if ((total_ += floats * static_cast<double>(p_.members)) > kMaxElements)
      fail("the problem is too large");
  }

  const Buffer* find(Index index, Use use) const {
    require(index >= 0, "a buffer is missing");
    if (!p_.arguments) return nullptr;
    const Index total = static_cast<Index>(p_.arguments->size() + p_.results->size());
    require(index < total && p_.named(index).first != "scratch", "a buffer is missing");
    require(use == kRead || p_.is_result(index), "it writes to an argument");
    return &p_.named(index).second;
  }

  void buffer(Index index, Index size, Use use, Type type = Type::kFloat32) const {
    if (const Buffer* found = find(index, use))
      check_buffer(p_.named(index).first, *found, size, type);
  }

  void optional(Index index, Index size, Use use, Type type = Type::kFloat32) const {
    if (index != kNone) buffer(index, size, use, type);
  }

  void check(const Table& t) {
    require(within(t.kind, 0, kConstant) && within(t.width, 1, kMaxWidth) &&
                within(t.gates, t.kind < kBlock, t.kind < kBlock ? 1 : kMaxGates) &&
                (t.kind != kConstant || t.gates <= 1) && (t.gates || t.width == 1) &&
                within(t.is_half, 0, 1) && (!(t.is_fetched || t.is_half) || t.kind == kSequence),
            "a table is out of range");
    count(static_cast<double>(p_.positions()) * static_cast<double>(t.extent()));
    if (t.kind == kSequence) {
      require(within(t.stride, 1, kMaxWidth) && within(t.offset, 0, t.stride - t.width),
              "a table lies outside its sequence");
      count(static_cast<double>(p_.positions()) * static_cast<double>(t.stride));
      buffer(t.index, p_.positions() * t.stride, kRead,
             t.is_half ? Type::kBfloat16 : Type::kFloat32);
      require(!t.is_half || !p_.arguments || !p_.is_result(t.index), "a result is not float32");
    } else if (t.kind == kRow) {
      buffer(t.index, p_.rows() * t.width, kRead);
    } else if (t.kind < kBlock) {
      require(
          within(t.index, 0, program_.states.size - 1) && program_.states[t.index].width == t.width,
          "a table does not fit its state");
      const bool has_home = program_.states[t.index].home.table != kNone;
      require(p_.backward || t.kind == kBefore || (t.kind == kPassed && !has_home),
              "a table does not fit its state");
    } else if (t.kind == kConstant && t.gates) {
      require(within(t.index, 0, program_.constants.size - t.width), "a constant is missing");
    }
  }

  const Table& check(Operand operand, Index width, Use use) const {
    require(within(operand.table, 0, program_.tables.size - 1), "a table is missing");
    const Table& t = program_.tables[operand.table];
    const bool fits = t.gates ? within(operand.offset, 0, t.extent() - width) : !operand.offset;
    require(fits && (t.gates <= 1 || (width == t.width && operand.offset % width == 0)),
            "an operand lies outside its table");
    if (use == kRead) return t;
    require(t.kind != kBefore && t.kind != kCarried && t.kind != kConstant,
            "it writes to an input");
    if (t.kind <= kRow) find(t.index, kWrite);
    return t;
  }

  // An operand whose elements are neighbours.
  const Table& check_dense(Operand operand, Index width, Use use) const {
    const Table& t = check(operand, width, use);
    require(t.gates == 1 || (!t.gates && width == 1), "an operand is not dense");
    return t;
  }

  void check_layout(Operand operand, Layout layout, Index width, Use use) const {
    const bool is_side_by_side = layout.order == Layout::kSideBySide;
    const Table& t = check(operand, is_side_by_side ? width * layout.parts : width, use);
    bool fits = t.gates == 1;
    if (layout.order == Layout::kInterleaved) fits = t.gates == layout.parts && !operand.offset;
    if (layout.order == Layout::kConstantOnly) fits = t.kind == kConstant;
    if (layout.order == Layout::kPartOrConstant) fits = fits || t.kind == kConstant;
    require(fits, "an operand has the wrong layout");
  }

  void check(const State& s) {
    require(within(s.width, 1, kMaxWidth), "a state is out of range");
    count(static_cast<double>(p_.rows()) * static_cast<double>(s.width));
    const Index size = p_.rows() * s.width;
    buffer(s.initial, size, kRead);
    buffer(s.last, size, kWrite);
    optional(s.reset, size, kRead);
    optional(s.d_reset, size, kWrite);
    if (p_.backward || s.d_final != kNone) buffer(s.d_final, size, kRead);
    if (p_.backward || s.home.table != kNone) {
      const Table& home = check(s.home, s.width, kRead);
      require(home.kind == kSequence && !home.is_half, "a state's home is no sequence of floats");
    }
  }

  void check(const Product& m, bool is_hoisted) {
    require(within(m.outputs, 1, kMaxWidth) && within(m.inputs, 1, kMaxWidth) &&
                within(m.gates, 1, p_.backward ? 1 : kMaxGates) && m.outputs % m.gates == 0 &&
                within(m.first, 0, kMaxWidth * kMaxWidth) &&
                within(m.is_transposed, 0, m.d_bias == kNone) && within(m.is_bfloat16, 0, 1),
            "a product is out of range");
    if (m.entries) check_lookup(m);
    count(static_cast<double>(m.weights()));
    if (const Buffer* weight = find(m.weight, kRead)) {
      buffer(m.weight, std::max(weight->size, m.first + m.weights()), kRead, Type(p_.weight_type));
      optional(m.d_weight, weight->size, kWrite);
    }
    optional(m.bias, m.outputs, kRead);
    optional(m.d_bias, m.outputs, kWrite);
    const Table& y = check(m.y, m.outputs / m.gates, p_.backward ? kRead : kWrite);
    require(y.gates == m.gates && (m.gates == 1 || !m.y.offset),
            "a product does not fit its table");
    require(y.kind == kBlock || !(is_hoisted || p_.backward), "a product's result is not kept");
    if (!p_.backward || m.d_weight != kNone) {
      const Table& x = check_dense(m.x, m.inputs, kRead);
      require(x.kind <= kBlock || !(is_hoisted || p_.backward), "a product's operand is not kept");
    }
    if (p_.backward && (m.dx.table != kNone || !is_hoisted)) {
      const Table& dx = check_dense(m.dx, m.inputs, kWrite);
      require(dx.kind <= kBlock || !is_hoisted, "a product's gradient is not kept");
    }
  }

  void check_lookup(const Product& m) const {
    require(within(m.entries, 1, kMaxWidth) && m.outputs % m.inputs == 0 && m.gates == 1 &&
                !m.is_transposed && !m.is_bfloat16 && Type(p_.weight_type) == Type::kFloat32 &&
                m.bias == kNone && m.d_bias == kNone && m.dx.table == kNone,
            "a lookup is out of range");
  }

  void check(const Instruction& op) const {
    require(within(op.opcode, 0, operations_.size - 1), "an opcode is unknown");
    const Signature& signature = operations_[op.opcode];
    const Index count = signature.results + signature.arguments;
    require(within(op.width, 1, kMaxWidth) && within(op.group, 1, kMaxWidth) &&
                within(op.stride, 1, kMaxWidth) &&
                within(op.operands, 0, program_.operands.size - count),
            "an instruction is out of range");
    const Operand* operands = program_.operands.data + op.operands;
    const auto elements = [&](Index i) {
      if (signature.is_elementwise()) return op.width;
      require(op.elements<double>(signature.axes[i]) <= kMaxWidth, "an instruction is too wide");
      return op.elements(signature.axes[i]);
    };
    const bool is_uniform = !check(operands[0], elements(0), kWrite).gates;
    require(!is_uniform || op.width == 1, "a vector is written to a number");
    for (Index i = 0; i < count; ++i) {
      const Use use = i < signature.results ? kWrite : kRead;
      if (signature.layouts) {
        check_layout(operands[i], signature.layouts[i], op.width, use);
      } else if (signature.is_elementwise()) {
        // A number is computed in every lane, so it reads a whole vector of each operand.
        const bool is_number = !check(operands[i], op.width, use).gates;
        require(is_number == is_uniform || (is_number && use == kRead), "a number reads a vector");
      } else {
        check_dense(operands[i], elements(i), use);
      }
    }
  }

  void check(const Stage& stage, const Stage& previous) const {
    require(within(stage.products, previous.products, program_.products.size) &&
                within(stage.instructions, previous.instructions, program_.instructions.size) &&
                within(stage.units, 0, kMaxWidth) && stage.units != 1,
            "a stage is out of range");
    for (Index i = previous.products; stage.units && i < stage.products; ++i) {
      const Product& m = program_.products[i];
      require((p_.backward ? m.inputs : m.outputs / m.gates) == stage.units && !m.entries,
              "a stage is uneven");
    }
    for (Index i = previous.instructions; stage.units && i < stage.instructions; ++i) {
      const Instruction& op = program_.instructions[i];
      require(operations_[op.opcode].is_elementwise() && op.width == stage.units,
              "a stage is uneven");
    }
  }

  const Problem& p_;
  const Program& program_;
  Span<Signature> operations_;
  double total_ = 0;
};

}  // namespace

void fail(const std::string& message) { throw std::invalid_argument("fnrnn's kernel: " + message); }

void check_buffer(std::string_view name, const Buffer& buffer, Index size, Type type) {
  if (buffer.type != type) fail(std::string(name) + " has the wrong dtype");
  if (buffer.size == size) return;
  fail(std::string(name) + " must have " + std::to_string(size) + " elements, but has " +
       std::to_string(buffer.size));
}

Problem read_problem(Span<Index> words, Span<Signature> operations, Buffers* arguments,
                     Buffers* results) {
  Reader reader(words);
  Problem p{reader.take<Shape>(1)[0], {}, arguments, results};
  require(std::min({p.members, p.outer, p.steps, p.inner}) >= 1 && within(p.directions, 1, 2) &&
              within(p.threads, 1, kMaxThreads) && within(p.backward, 0, 1) &&
              within(p.weight_type, 0, Index(Type::kFloat16)),
          "its shape is out of range");
  const auto real = [](Index n) { return static_cast<double>(n); };
  if (real(p.members) * real(p.outer) * real(p.steps) * real(p.inner) > kMaxElements)
    fail("the problem is too large");
  if (arguments && p.members > 1) {
    require(within(p.shared, 0, static_cast<Index>(arguments->size())), "a result is shared");
    const auto divide = [&](auto& named) {
      auto& [name, buffer] = named;
      if (buffer.size % p.members) fail(std::string(name) + " does not divide among the members");
      buffer.size /= p.members;
    };
    std::for_each(arguments->begin() + p.shared, arguments->end(), divide);
    std::for_each(results->begin(), results->end(), divide);
  }
  for (Index d = 0; d < p.directions; ++d) {
    Program& program = p.direction[d];
    for (Index* field : {&program.reverse, &program.restarts, &program.hoisted}) {
      *field = reader.next();
    }
    reader.read(program.states);
    reader.read(program.tables);
    reader.read(program.products);
    reader.read(program.stages);
    reader.read(program.instructions);
    reader.read(program.operands);
    reader.read(program.constants);
    Checker(p, program, operations).check();
  }
  require(reader.is_done(), "it has words to spare");
  return p;
}

}  // namespace fnrnn
