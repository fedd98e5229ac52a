"""Choosing which values the forward pass saves, and which the backward pass recomputes."""

from collections import defaultdict
from collections.abc import Iterable

from fnrnn._program.elementwise import COMPARISONS
from fnrnn._program.graph import Node, View, order

_SLOW = ("product", "sum", "largest", "argmax", "sum_across", "largest_across", "argmax_across")
# These round nothing, so a result is exactly as large as one of the operands.
_EXACT = (
    *("concat", "repeat", "tile", "take", "largest", "largest_across"),
    *("max", "min", "select", "neg", "abs"),
)


def choose(roots: list[View], forward: set[Node], kept: list[View]) -> list[View]:
    """What to save of `forward`, besides what is `kept`, so that `roots` can be computed.

    What takes less memory to recompute is recomputed.
    """
    backward = order(roots, lambda view: view.node in forward)
    wanted: dict[Node, list[View]] = defaultdict(list)
    for view in (*roots, *(arg for node in backward for arg in node.args)):
        if view.node in forward:
            wanted[view.node].append(view)
    saved: list[View] = []
    # What must be saved to recompute each node, or None if it must not be recomputed.
    lacks: dict[Node, list[View] | None] = {}

    def unsaved(views: Iterable[View]) -> list[View]:
        return [v for v in dict.fromkeys(views) if not any(k.holds(v) for k in (*kept, *saved))]

    def missing(view: View) -> list[View]:
        lack = lacks[view.node]
        if lack is not None and sum(v.width for v in unsaved(lack)) < view.width:
            return unsaved(lack) if unsaved([view]) else []
        return unsaved([view])

    tied = _tied(order(roots))
    for node in order(views[0] for views in wanted.values()):
        is_fixed = node.op in _SLOW or (node in tied and node.args)
        lacks[node] = None if is_fixed else [view for arg in node.args for view in missing(arg)]
        for view in sorted(wanted[node], key=lambda view: -view.width):
            saved += missing(view)
    return saved


def _tied(nodes: list[Node]) -> set[Node]:
    """The nodes that are compared with themselves, as in `x == max(x)`.

    Recomputed, one may be fused in another way and so rounded differently, and the tie is lost.
    """
    origins: dict[Node, set[Node]] = {}
    tied: set[Node] = set()
    for node in nodes:
        of_args = [origins[arg.node] for arg in node.args]
        origins[node] = set().union(*of_args) if node.op in _EXACT else {node}
        if node.op in COMPARISONS:
            tied |= of_args[0] & of_args[1]
    return tied
