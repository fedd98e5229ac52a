"""A program's step and its backward step as CUDA C++: the methods of `Step` in csrc."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fnrnn._backends.cuda.units import DeclinedError, UnitTranslator
from fnrnn._program.graph import Node, View, order
from fnrnn._program.program import Program, Views

_FUNCTIONS = "floor sqrt rsqrt cbrt exp expm1 log log1p tanh sin cos erf erfc rint"
_EXPRESSIONS = {
    **{name: f"{name}f({{}})" for name in _FUNCTIONS.split()},
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "max": "{0} > {1} || {0} != {0} ? {0} : {1}",  # Unlike `fmaxf`, it keeps a NaN.
    "min": "{0} < {1} || {0} != {0} ? {0} : {1}",
    "pow": "powf({}, {})",
    "rem": "fmodf({}, {})",
    "atan2": "atan2f({}, {})",
    "neg": "-{}",
    "abs": "fabsf({})",
    "sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "logistic": "logistic({})",
    "round_bfloat16": "nearest_bfloat16({})",
    "round_float16": "nearest_float16({})",
    "d_tanh": "{0} * (1 - {1} * {1})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "select": "{} != 0 ? {} : {}",
}


class StepSource(NamedTuple):
    """One pass's step.

    Attributes:
        sizes: The blocks of units in each of its arrays. `constants_read` counts the invariants and
            biases that it reads, which stay in registers.
        reads: The outputs and the sequences that are side by side in its `inputs`.
        gradients: For each matrix, the places of its product's gradient in `gradients`.
        totals: The places in `totals` of each matrix's bias, and then of each invariant.
    """

    text: str
    sizes: Mapping[str, int]
    reads: Sequence[tuple[str, int]]
    gradients: Sequence[Sequence[int]] = ()
    totals: Sequence[Sequence[int]] = ()


class Wanted(NamedTuple):
    """Which gradients a backward pass gives, besides those of the states."""

    weights: bool
    biases: bool
    sequences: tuple[bool, ...]
    invariants: tuple[bool, ...]


def recurrent(program: Program) -> int | None:
    """The matrix whose product cannot leave the loop, if there is one."""
    found = [index for index, matrix in enumerate(program.matrices) if matrix.source is None]
    if any(matrix.entries for matrix in program.matrices):
        raise DeclinedError("the kernel's products are dense, but the step looks up an embedding")
    if len(found) > 1:
        raise DeclinedError(
            f"the kernel has one product with the state in a step, but this has {len(found)}, "
            "as with proj_size"
        )
    if any(matrix.heads > 1 for matrix in program.matrices):
        raise DeclinedError("the kernel's products are dense, but the step has one with heads")
    return found[0] if found else None


def plain_sequences(program: Program) -> list[int]:
    """The sequences that a step reads as they are, and not through a product."""
    sources = {matrix.source for matrix in program.matrices}
    nodes = order((*program.after, *program.outputs))
    return sorted(n.detail for n in nodes if n.op == "sequence" and n.detail not in sources)


@lru_cache(maxsize=256)
def forward(program: Program, saves: bool, has_biases: bool) -> StepSource:
    """The step. Its `inputs` are the input's products, and then the plain sequences."""
    units, inner, reads = _units(program, False), recurrent(program), []
    for index, matrix in enumerate(program.matrices):
        floats = units.take("product" if index == inner else "inputs", matrix.outputs)
        if matrix.outputs % units.hidden:
            raise DeclinedError("the kernel's products give whole gates, but one gives one feature")
        if has_biases:
            pairs = zip(floats, units.take("biases", matrix.outputs), strict=True)
            floats = [units.graph.apply("add", *pair) for pair in pairs]
        units.give("product", index, floats)
        reads += [] if index == inner else [("product", index)]
    for index in plain_sequences(program):
        units.give("sequence", index, units.take("inputs", program.sequences[index]))
        reads.append(("sequence", index))
    results = {
        "after": units.blocks(program.after),
        "y": units.blocks(program.outputs),
        "saved": units.blocks(program.saved if saves else ()),
    }
    operand = units.blocks(_operand("product", inner, (*program.after, *program.outputs)))
    return StepSource(
        _take(results, operand, {"inputs": 0}), _sizes(units, results, operand), reads
    )


@lru_cache(maxsize=256)
def backward(
    program: Program, live: tuple[bool, ...], wanted: Wanted, dead_states: tuple[int, ...] = ()
) -> StepSource:
    """The backward step. Its `inputs` are the outputs and the plain sequences that it needs."""
    units, inner = _units(program, True), recurrent(program)
    step = program.backward(live, dead_states)
    products = [
        [view] if wanted.weights or (m.source is not None and wanted.sequences[m.source]) else []
        for m, view in zip(program.matrices, step.d_products, strict=True)
    ]
    sums = [[view] if wanted.biases else [] for view in step.d_products]
    sums += [
        [view] if wants else []
        for view, wants in zip(step.d_invariants, wanted.invariants, strict=True)
    ]
    sequences = [step.d_sequences[i] for i in plain_sequences(program) if wanted.sequences[i]]
    multiplied = [step.operands[inner]] if wanted.weights and inner is not None else []
    roots = [*step.d_after, *step.d_before, *sequences, *multiplied]
    roots += [view for views in (*products, *sums) for view in views]

    nodes, reads = order((*roots, *program.state_locations)), []
    for node in (node for node in nodes if node.op in ("output", "sequence")):
        units.give(node.op, node.detail, units.take("inputs", node.width))
        reads.append((node.op, node.detail))
    units.give("saved", 0, units.take("saved", program.saved_width))
    for index, view in enumerate(program.outputs):
        units.give("d_output", index, units.take("dy", view.width if live[index] else 0))
    for index, width in enumerate(program.states):
        units.give("d_state", index, units.take("d_after", width))
    transposed = _operand("transposed", inner, roots)
    if inner is not None and transposed:
        units.give("transposed", inner, units.take("product", program.matrices[inner].inputs))

    stored, gradients = _distinct([units.blocks(views) for views in products])
    summed, totals = _distinct([units.gradient(*views) if views else () for views in sums])
    results = {
        "d_before": units.blocks(step.d_before),
        "gradients": stored,
        "terms": summed,
        "d_inputs": tuple(one for view in sequences for one in units.gradient(view)),
        "multiplied": units.blocks(multiplied),
    }
    operand = units.blocks(transposed)
    sizes = _sizes(units, results, operand)
    inputs = sizes.get("inputs", 0)
    starts = {"inputs": 0, "saved": inputs, "dy": inputs + sizes["saved"]}
    recall = _statements(order(homes := units.blocks(program.state_locations)), starts)
    recall += _assignments({"before": homes})
    text = _method("__device__ inline void Step::recall(const float* slot)", recall)
    return StepSource(text + _take(results, operand, starts), sizes, reads, gradients, totals)


def _units(program: Program, is_backward: bool) -> UnitTranslator:
    """A translator that knows the states and the invariants."""
    hidden, *others = sorted(set(program.states))
    if others:
        raise DeclinedError(
            f"the kernel's states have one width, but these have {hidden} and {others[-1]}"
        )
    units = UnitTranslator(hidden, is_backward)
    for index, width in enumerate(program.states):
        units.give("state", index, units.take("before", width))
    for index, width in enumerate(program.invariants):
        units.give("invariant", index, units.take("invariants", width))
    return units


def _sizes(units: UnitTranslator, results: Mapping[str, Views], operand: Views) -> dict[str, int]:
    arrays = {**results, "operand": operand}
    nodes = order(one for floats in arrays.values() for one in floats)
    read = {"constants_read": sum(node.op in ("invariants", "biases") for node in nodes)}
    return units.sizes | read | {name: len(floats) for name, floats in arrays.items()}


def _operand(op: str, matrix: int | None, views: Sequence[View]) -> Views:
    """What the product with a matrix takes, or nothing if `views` do not need it."""
    return next((n.args for n in order(views) if (n.op, n.detail) == (op, matrix)), ())


def _distinct(groups: Sequence[Views]) -> tuple[Views, list[list[int]]]:
    """Each float once, and each group's places among them. Gates often share a gradient."""
    floats = tuple(dict.fromkeys(one for group in groups for one in group))
    return floats, [[floats.index(one) for one in group] for group in groups]


def _take(results: Mapping[str, Views], operand: Views, starts: Mapping[str, int]) -> str:
    """`Step::take`, with no more before the product than its operand needs."""
    early = order(operand)
    late = order((one for floats in results.values() for one in floats), lambda v: v.node in early)
    lines = ["Units<kOperand> operand;", *_statements(early, starts)]
    lines += _assignments({"operand": operand})
    lines += ["[[maybe_unused]] const auto product = multiply(operand);"]
    lines += _statements(late, starts) + _assignments(results)
    head = (
        "__device__ inline void Step::take([[maybe_unused]] const float* slot, Multiply multiply)"
    )
    return _method(f"template <class Multiply>\n{head}", lines)


def _statements(nodes: Sequence[Node], starts: Mapping[str, int]) -> list[str]:
    """A variable for each node. `starts` says where some of the arrays are in a slot."""

    def expression(node: Node) -> str:
        if node.op == "constant":
            return _number(node.detail)
        if node.op in starts:
            return f"slot[{starts[node.op] + node.detail} * kHidden]"
        if not node.args:
            return f"{node.op}[{node.detail}]"
        return _EXPRESSIONS[node.op].format(*(f"v{arg.node.number}" for arg in node.args))

    return [f"const float v{node.number} = {expression(node)};" for node in nodes]


def _assignments(arrays: Mapping[str, Views]) -> list[str]:
    return [
        f"{name}[{index}] = v{one.node.number};"
        for name, floats in arrays.items()
        for index, one in enumerate(floats)
    ]


def _method(head: str, lines: Sequence[str]) -> str:
    return "".join([f"{head} {{\n", *(f"  {line}\n" for line in lines), "}\n"])


def _number(value: float) -> str:
    """By its bits, since C++ has no literal for infinity."""
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return f"__uint_as_float({single.view(np.uint32):#x}u /* {single} */)"
