"""Every pair of operations, and every triple that could fuse, computes what its parts compute.

An expression is an operation and its arguments, each an expression or None for a fresh operand.
"""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from fnrnn._backends.native import ffi, fusions, passes, setup
from fnrnn._backends.native.code import NONE, Buffers
from fnrnn._engine.problem import Inputs, Layer
from fnrnn._program.elementwise import OPERATIONS
from fnrnn._program.graph import Graph
from fnrnn._program.program import Program
from tests.compiling import quickly
from tests.program.operations import arity
from tests.tracing.test_contractions import FORMS

WIDTH = 19
REDUCTIONS = {"sum": partial(jnp.sum, keepdims=True), "largest": partial(jnp.max, keepdims=True)}
FUNCTIONS = OPERATIONS | REDUCTIONS
# Those in the table, and those whose names, joined to another's, spell an instruction.
FUSING = sorted(
    {op for pair in fusions.FUSIONS for op in pair[:2] if op in OPERATIONS} | {"gelu", "d_gelu"}
)


def alone(op):
    return (op, *[None] * arity(FUNCTIONS[op]))


def around(op, inners):
    """`op`, with each of `inners` as each of its arguments."""
    return [
        (op, *(inner if index == side else None for index in range(arity(FUNCTIONS[op]))))
        for inner in inners
        for side in range(arity(FUNCTIONS[op]))
    ]


def pairs(outer):
    return around(outer, map(alone, OPERATIONS))


def triples(outer):
    singles = list(map(alone, FUSING))
    chains = around(outer, [pair for middle in FUSING for pair in around(middle, singles)])
    forks = [
        (outer, *two)
        for two in itertools.product(singles, repeat=2)
        if arity(FUNCTIONS[outer]) == 2
    ]
    return chains + forks


def fold(expression, apply, operand):
    if expression is None:
        return operand()
    op, *arguments = expression
    return apply(op, *(fold(argument, apply, operand) for argument in arguments))


def as_layer(expressions, operands):
    """A step with one wide state, whose output is the expressions side by side."""
    graph, starts = Graph(np.dtype("float32")), itertools.count(0, WIDTH)
    state = graph.leaf("state", 0, operands.size)

    def apply(op, *views):
        return graph.node(op, 1 if op in REDUCTIONS else WIDTH, *views)

    views = [fold(e, apply, lambda: graph.part(state, next(starts), WIDTH)) for e in expressions]
    program = Program("chains", graph, ([1], []), [], ((state,), (graph.concat(views),)), None)
    return Layer(program, (False,), time_axis=0)


def check(expressions):
    # Their sums and products are exact, so that no comparison or rounding falls the other way.
    grid = np.float32([n / 32 for n in range(-64, 65) if n])
    operands = np.random.default_rng(0).choice(grid, (5 * len(expressions), WIDTH))
    inputs = Inputs((np.zeros((1, 1, 1), np.float32),), (), ((operands.reshape(1, -1),),), ((),))
    forward = partial(ffi.forward, as_layer(expressions, operands), save=False)
    results, rows = np.ravel(quickly(forward)(inputs)[0].ys[0]), iter(np.float64(operands))
    with jax.enable_x64():
        for expression in expressions:
            exact = fold(expression, lambda op, *a: FUNCTIONS[op](*a), partial(next, rows))
            exact = exact.astype(np.float32)
            actual, results = np.split(results, [exact.size])
            np.testing.assert_allclose(actual, exact, 1e-4, 1e-5, err_msg=str(expression))
    assert not results.size


@pytest.mark.parametrize("outer", FUNCTIONS)
def test_every_pair(outer):
    check(pairs(outer))


@pytest.mark.parametrize("outer", [*FUSING, "sum"])
def test_every_triple(outer):
    check(triples(outer))


def test_they_reach_every_fusion():
    expressions = [e for outer in [*FUSING, "sum"] for e in pairs(outer) + triples(outer)]
    used = set()
    for start in range(0, len(expressions), 200):
        layer = as_layer(expressions[start : start + 200], np.zeros((1000, WIDTH)))
        stages = passes.forward(layer, 0, False).stages
        used |= {instruction.op for stage in stages for instruction in stage.instructions}
    assert used >= set(fusions.FUSIONS.values())


def test_the_table_has_every_fused_instruction_of_the_kernel():
    plain = {*FUNCTIONS, *FORMS, "copy", "repeat", "argmax", "reverse_cumsum", "take", "put"}
    own = {name for name in setup.opcodes() if not name.startswith(("gru_", "lstm_"))}
    assert own - plain == set(fusions.FUSIONS.values())


def test_a_fusion_by_name_would_be_found(monkeypatch):
    monkeypatch.setitem(fusions.FUSIONS, fusions.Pair("gelu", "tanh", 0), "gelu_tanh")
    with pytest.raises(AssertionError, match=r"\('tanh', \('gelu'"):
        check(pairs("tanh"))


def test_a_buffer_is_present_absent_or_a_mistake():
    buffers = Buffers(("weight_0_0", "state_0_0"), frozenset({"bias_0_0"}))
    assert [buffers.number(name) for name in ("state_0_0", "bias_0_0", None)] == [1, NONE, NONE]
    with pytest.raises(KeyError, match="'bais_0_0'"):
        buffers.number("bais_0_0")


def test_a_pass_that_mistypes_a_buffer_does_not_run(monkeypatch):
    names = passes._Pass._names

    def mistyped(self, index, *kinds):
        return names(self, index, *("bais" if kind == "bias" else kind for kind in kinds))

    monkeypatch.setattr(passes._Pass, "_names", mistyped)
    h = np.ones((2, 8), np.float32)
    with pytest.raises(KeyError, match="'bais_0_0'"):
        fnrnn.scan(lambda h, _: (h @ np.eye(8, dtype="f"), h), h, length=2, implementation="native")
