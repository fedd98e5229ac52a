"""Reverse mode on a graph: from the gradients of a step's results to those of all its nodes.

The nodes are visited from the last to the first. By its turn, every reader of a node has left it a
*share* of its gradient. A reader may have read only a part of the node, such as one gate, so each
share has a start and a width. The shares are added stretch by stretch, and the total is handed back
to the node's arguments by that operation's rule.

The rules make new nodes in the same graph, so the backward pass is itself a program. They may read
any value of the forward pass, and `_program.saving` later decides which of those to save. Most
elementwise rules are JAX's own, traced on scalars, so ties and kinks are as in JAX. A function with
a custom derivative uses the user's rule, which `custom` has traced.

A node that no share reaches has no gradient, which is not the same as zeros: a zero would be
multiplied by the node's slope, and that may be infinite or NaN.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from fnrnn._program.elementwise import FLAT, OPERATIONS, ROUNDINGS
from fnrnn._program.graph import Graph, Node, Stride, View, order
from fnrnn._tracing import rowwise

# The operations that have their slope as one instruction, which reads the result or the argument.
_SLOPES_FROM_RESULT = {"logistic": "d_logistic", "tanh": "d_tanh"}
_SLOPES_FROM_ARGUMENT = {"gelu": "d_gelu", "gelu_tanh": "d_gelu_tanh"}
# Their slopes at zero. The newest JAX's rules for these cast bits, which no kernel does.
_ERROR_FUNCTIONS = {"erf": 2 / math.sqrt(math.pi), "erfc": -2 / math.sqrt(math.pi)}
_SPREADS_OF_LARGEST = {"largest": "repeat", "largest_across": "tile"}
_TRANSPOSED_PAIRS = {
    "sum": "repeat",
    "sum_across": "tile",
    "cumsum": "reverse_cumsum",
    "take": "put",
}
# The operations that are linear in their first operand, each with its transpose.
_TRANSPOSES = {
    "product": "transposed",
    **_TRANSPOSED_PAIRS,
    **{second: first for first, second in _TRANSPOSED_PAIRS.items()},
}


def gradients(graph: Graph, seeds: Sequence[tuple[View, View | None]]) -> dict[Node, View]:
    """Each node's gradient, given those of some views.

    One that is absent is left out, and never multiplied: its factor may be infinite or NaN.
    """
    shares: dict[Node, list[tuple[int, View]]] = defaultdict(list)

    def add(view: View, gradient: View | None) -> None:
        if gradient and not gradient.equals(0) and view.node.op != "constant":
            shares[view.node].append((view.start, gradient))

    for seed in seeds:
        add(*seed)
    totals = {}
    for node in reversed(order(view for view, _ in seeds)):
        if shares[node]:
            totals[node] = _total(graph, node.width, shares[node])
            for pair in zip(node.args, _pull_back(graph, node, totals[node]), strict=True):
                add(*pair)
    return totals


def _total(graph: Graph, width: int, shares: list[tuple[int, View]]) -> View:
    """The sum of gradients that each cover a stretch of `width` elements, from their starts."""
    cuts = {0, width}
    for start, view in shares:
        cuts.update(itertools.accumulate((part.width for part in view.parts), initial=start))
    parts = []
    for low, high in itertools.pairwise(sorted(cuts)):
        total = graph.constant(0, high - low)
        for start, view in shares:
            if start <= low and high <= start + view.width:
                total = graph.apply("add", total, graph.part(view, low - start, high - low))
        parts.append(total)
    return graph.concat(parts)


def _pull_back(graph: Graph, node: Node, g: View) -> Sequence[View | None]:
    op, args = node.op, node.args
    if op in FLAT or not args:
        return [None] * len(args)
    if op in OPERATIONS:
        return _elementwise(graph, node, g)
    if op == "concat":
        starts = itertools.accumulate((arg.width for arg in args), initial=0)
        return [graph.part(g, start, arg.width) for start, arg in zip(starts, args, strict=False)]
    if op == "custom":
        return [None, *_by_custom_rule(graph, node, g)]
    if op in _SPREADS_OF_LARGEST:
        return [_to_the_largest(graph, node, g)]
    x, *indices = args
    return [graph.node(_TRANSPOSES[op], x.width, g, *indices, detail=node.detail)] + [None] * len(
        indices
    )


def _to_the_largest(graph: Graph, node: Node, g: View) -> View:
    """Equal elements share the gradient."""
    (x,), spread, stride = node.args, _SPREADS_OF_LARGEST[node.op], node.detail
    # Not the node itself: XLA may compute `x` once for that and once to save, and round the two
    # apart.
    again = graph.node(node.op, node.width, x, detail=Stride(stride.size if stride else 1, True))
    hits = graph.apply("eq", x, graph.node(spread, x.width, again, detail=stride))
    share = graph.apply("div", g, graph.node(_TRANSPOSES[spread], node.width, hits, detail=stride))
    return graph.apply("mul", graph.node(spread, x.width, share, detail=stride), hits)


def _by_custom_rule(graph: Graph, node: Node, g: View) -> list[View]:
    """The gradients of a function's arguments. Some of its results may have none."""
    given = {"argument": node.args[1:], "cotangent": [g]}
    absent: set[Node] = set()

    def replacement(view: View) -> View | None:
        if view.node in absent:
            return graph.constant(0, view.width)
        if view.node.op in given:
            return graph.part(given[view.node.op][view.node.detail], view.start, view.width)
        return None

    for inner in order(node.detail.gradients):
        zeros = [(replacement(arg) or arg).equals(0) for arg in inner.args]
        if inner.op == "mul":
            is_absent = any(zeros)
        elif inner.op == "select":
            is_absent = all(zeros[1:])
        elif inner.op in ("add", "sub", "concat"):
            is_absent = all(zeros)
        else:
            is_absent = inner.op in ("div", "neg", "d_tanh", *_TRANSPOSES, *ROUNDINGS.values())
            is_absent = is_absent and zeros[0]
        if is_absent:
            absent.add(inner)
    return graph.rebuild(node.detail.gradients, replacement)


def _elementwise(graph: Graph, node: Node, g: View) -> Sequence[View | None]:
    op, args = node.op, node.args
    if op == "add":
        return g, g
    if op in ROUNDINGS.values():
        return [g]
    if op == "select":
        zero = graph.constant(0, g.width)
        return None, *(graph.apply(op, args[0], *pair) for pair in ((g, zero), (zero, g)))
    if op in ("max", "min"):
        return rowwise.inline(graph, _to_the_greater, g, *args)[:: 1 if op == "max" else -1]
    if op == "mul" and args[0] == args[1]:
        return graph.apply(op, g, graph.apply("add", *args)), None
    if op in _SLOPES_FROM_RESULT:
        return [graph.apply(_SLOPES_FROM_RESULT[op], g, node.whole)]
    if op in _SLOPES_FROM_ARGUMENT:
        return [graph.apply(_SLOPES_FROM_ARGUMENT[op], g, *args)]
    return rowwise.inline(graph, _rule(op), g, *args)


def _to_the_greater(g: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """JAX's rule for a maximum, without comparing an operand with the result."""
    tie = jnp.where(a == b, 0.5 * g, 0)
    return jnp.where(a > b, g, tie), jnp.where(b > a, g, tie)


@functools.cache
def _rule(op: str) -> Callable[..., tuple[Array, ...]]:
    if op in _ERROR_FUNCTIONS:
        return lambda g, x: (_ERROR_FUNCTIONS[op] * (g * jnp.exp(-(x * x))),)
    return lambda g, *args: jax.vjp(OPERATIONS[op], *args)[1](g)
