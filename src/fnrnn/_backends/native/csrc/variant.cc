// The kernel for one instruction set. The build compiles this file once for each.
#include "variant.h"

#include <iterator>

#include "checks.h"
#include "ensemble.h"
#include "gelu.h"

#define FNRNN_QUOTE(name) #name
#define FNRNN_NAME(name) FNRNN_QUOTE(name)

namespace fnrnn::FNRNN_ISA {
namespace {

Index scratch_floats(const Problem& problem) { return Ensemble(problem).scratch_floats(); }

void run(const Problem& problem, const Buffer& scratch, const Pool& pool) {
  const Ensemble ensemble(problem);
  check_buffer("scratch", scratch, ensemble.scratch_floats(), Type::kFloat32);
  ensemble.run(scratch.data, pool);
}

}  // namespace

#if defined(FNRNN_PAIRS)
constexpr const char* kNameWithPairs = FNRNN_NAME(FNRNN_PAIRS);
#else
constexpr const char* kNameWithPairs = nullptr;
#endif

extern const Variant kVariant;
const Variant kVariant = {FNRNN_NAME(FNRNN_ISA),
                          kNameWithPairs,
                          {kOperations, std::size(kOperations)},
                          scratch_floats,
                          run,
                          gelu};

}  // namespace fnrnn::FNRNN_ISA
