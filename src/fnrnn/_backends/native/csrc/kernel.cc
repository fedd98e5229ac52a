#include "kernel.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <string>

#if defined(FNRNN_X86_VARIANTS)
#include <cpuid.h>
#endif

#include "checks.h"
#include "variant.h"

namespace fnrnn {

#define FNRNN_DECLARE(isa)       \
  namespace isa {                \
  extern const Variant kVariant; \
  }
FNRNN_DECLARE(avx512)
FNRNN_DECLARE(avx2)
FNRNN_DECLARE(FNRNN_BASELINE)
FNRNN_DECLARE(lanes16)

namespace {

#if defined(FNRNN_X86_VARIANTS)
// Older compilers cannot ask for it by name.
bool has_avx512_bf16() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax >> 5 & 1;
}
#endif

struct InstructionSet {
  const char* name;
  const Variant* variant;
  bool multiplies_pairs;

  Problem read(Span<Index> words, Buffers* arguments, Buffers* results) const {
    Problem problem = read_problem(words, variant->operations, arguments, results);
    problem.multiplies_pairs = multiplies_pairs;
    return problem;
  }
};

// The best first.
const std::vector<InstructionSet>& runnable() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
    const auto add = [&](const Variant& variant) {
      found.push_back({variant.name, &variant, false});
    };
    const auto add_with_pairs = [&](const Variant& variant) {
      if (variant.name_with_pairs) found.push_back({variant.name_with_pairs, &variant, true});
    };
#if defined(FNRNN_X86_VARIANTS)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                        __builtin_cpu_supports("avx512bw");
    if (avx2 && avx512) {
      // AMD's processors multiply pairs at twice the rate of floats. Recent Xeons are reported to
      // take twice as long for them.
      const bool is_amd = __builtin_cpu_is("amd");
      if (has_avx512_bf16() && is_amd) add_with_pairs(avx512::kVariant);
      add(avx512::kVariant);
      if (has_avx512_bf16() && !is_amd) add_with_pairs(avx512::kVariant);
    }
    if (avx2) add(avx2::kVariant);
#endif
    add(FNRNN_BASELINE::kVariant);
    add_with_pairs(FNRNN_BASELINE::kVariant);
#if defined(FNRNN_LANES16)
    add(lanes16::kVariant);
    add_with_pairs(lanes16::kVariant);
#endif
    return found;
  }();
  return sets;
}

const InstructionSet& find_set(std::string_view name) {
  for (const InstructionSet& set : runnable()) {
    if (set.name == name) return set;
  }
  fail("this processor does not run the instruction set " + std::string(name));
}

// Large results are often fresh from the system, and faulting them in 4 KB at a time can take as
// long as computing them. NumPy gives the same advice for its arrays.
void advise_huge_pages([[maybe_unused]] const Buffers& buffers) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 2 << 20;
  const Index page = sysconf(_SC_PAGESIZE);
  std::vector<Range> runs;
  for (const auto& [name, buffer] : buffers) {
    const auto address = reinterpret_cast<std::intptr_t>(buffer.data);
    if (buffer.bytes() >= kHugePage / 8) runs.push_back({address, address + buffer.bytes()});
  }
  std::sort(runs.begin(), runs.end(), [](Range a, Range b) { return a.begin < b.begin; });
  for (auto next = runs.begin(); next != runs.end();) {
    // XLA lays its temporaries side by side, and a huge page may lie across several.
    Range run = *next++;
    while (next != runs.end() && next->begin - run.end < page) run.end = next++->end;
    if (run.size() < kHugePage) continue;
    // Rounded inwards, since what lies around a buffer may not be ours.
    const Index first = round_up(run.begin, page), end = run.end / page * page;
    madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
  }
#endif
}

// The buffer of that name, if there is one.
const Buffer* find(const Buffers& buffers, std::string_view name) {
  for (const auto& named : buffers) {
    if (named.first == name) return &named.second;
  }
  return nullptr;
}

}  // namespace

std::vector<const char*> instruction_sets() {
  std::vector<const char*> names;
  for (const InstructionSet& set : runnable()) names.push_back(set.name);
  return names;
}

std::vector<const char*> operations() {
  std::vector<const char*> names;
  for (const Signature& signature : runnable()[0].variant->operations)
    names.push_back(signature.name);
  return names;
}

Index scratch_floats(std::string_view instruction_set, Span<Index> words) {
  const InstructionSet& set = find_set(instruction_set);
  return set.variant->scratch_floats(set.read(words, nullptr, nullptr));
}

void run_pass(Call& call, Span<Index> words) {
  const InstructionSet& set = find_set(call.instruction_set);
  advise_huge_pages(call.results);
  const Problem problem = set.read(words, &call.arguments, &call.results);
  const Buffer* scratch = find(call.results, "scratch");
  if (!scratch) fail("scratch is missing");
  const FlushSubnormals flush;
  set.variant->run(problem, *scratch, call.pool);
}

void run_gelu(const Call& call, bool tanh, Index threads) {
  const Variant& variant = *find_set(call.instruction_set).variant;
  const Buffer *x = find(call.arguments, "x"), *dy = find(call.arguments, "dy");
  const Buffer* result = find(call.results, "result");
  if (!x || !result) fail("x or the result is missing");
  if (threads < 1 || threads > kMaxThreads) fail("the number of threads is out of range");
  const Index size = x->size;
  const bool is_half = x->type == Type::kBfloat16;
  const Type type = is_half ? Type::kBfloat16 : Type::kFloat32;
  check_buffer("x", *x, size, type);
  check_buffer("result", *result, size, type);
  if (dy) check_buffer("dy", *dy, size, type);
  const GeluProblem problem{is_half ? Element::kBfloat16 : Element::kFloat32,
                            tanh,
                            size,
                            x->data,
                            dy ? dy->data : nullptr,
                            result->data};
  // A thread is worth waking for this many elements. Shares begin on whole pages, and an element
  // costs about as much as 32 multiply-adds.
  constexpr Index kLeastShare = 1 << 17, kPage = 2048;
  const FlushSubnormals flush;
  advise_huge_pages(call.results);
  Team team(std::clamp<Index>(size / kLeastShare, 1, threads), call.pool);
  team.split(ceil_div(size, kPage), 32 * kPage, [&](Range pages) {
    variant.gelu(problem, {pages.begin * kPage, std::min(pages.end * kPage, size)});
  });
}

}  // namespace fnrnn
