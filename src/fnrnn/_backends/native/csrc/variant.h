// What the kernel offers for one instruction set.
#pragma once

#include "program.h"
#include "team.h"

namespace fnrnn {

struct Variant {
  const char* name;
  const char* name_with_pairs;  // Under this name, if it has one, it multiplies pairs of bfloat16.
  Span<Signature> operations;
  Index (*scratch_floats)(const Problem&);
  void (*run)(const Problem&, const Buffer& scratch, const Pool&);
  void (*gelu)(const GeluProblem&, Range);
};

}  // namespace fnrnn
