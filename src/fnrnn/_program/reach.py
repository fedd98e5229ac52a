"""What each result of a program depends on, over any number of steps.

A gradient that no result with a gradient reaches is absent, and a result that no mapped operand
reaches is not mapped. JAX knows both of a `lax.scan`, and programs rely on that.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fnrnn._program.elementwise import FLAT
from fnrnn._program.graph import View, order


@dataclass(frozen=True)
class ProgramInput:
    """One of a program's arrays. Its `kind` is "state", "sequence", "invariant" or "product"."""

    kind: str
    index: int


def reached(views: Iterable[View], after: Sequence[View], by_gradients: bool) -> set[View]:
    """All that `views` are computed from, in this step and in earlier ones.

    Args:
        views: Values of one step.
        after: The new states.
        by_gradients: Whether to follow only the paths that a gradient takes.
    """
    found: set[View] = set()
    waiting = list(views)
    while waiting:
        view = waiting.pop()
        if view in found:
            continue
        found.add(view)
        if view.node.op == "state":
            waiting.append(after[view.node.detail])
        else:
            waiting += _differentiated(view) if by_gradients else view.node.args
    return found


def operands_among(views: Iterable[View]) -> frozenset[ProgramInput]:
    """The arrays that these views read directly."""
    kinds = ("state", "sequence", "invariant", "product")
    return frozenset(ProgramInput(v.node.op, v.node.detail) for v in views if v.node.op in kinds)


def _differentiated(view: View) -> Sequence[View]:
    """The arguments that get a gradient from this part of a node's result."""
    node = view.node
    if node.op in FLAT:
        return ()
    if node.op == "select":
        return node.args[1:]
    if node.op == "custom":
        pairs = zip(node.args[1:], node.detail.gradients, strict=True)
        return [argument for argument, gradient in pairs if _follows_from(gradient, view)]
    return node.args


def _follows_from(gradient: View, result: View) -> bool:
    """Whether a custom derivative gives `gradient` when only this result has one."""
    views = [gradient, *(arg for node in order([gradient]) for arg in node.args)]
    read = [view for view in views if view.node.op == "cotangent"]
    if not read:
        return not gradient.equals(0)
    return any(view.start < result.stop and result.start < view.stop for view in read)
