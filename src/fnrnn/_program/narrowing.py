"""Cutting an elementwise node into the parts that are read of it.

A bias added to all gates at once becomes one addition for each gate. A step then works on one width
throughout, which lets the kernel fuse its operations and divide its units among threads.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fnrnn._program.elementwise import OPERATIONS
from fnrnn._program.graph import Graph, Node, View, order


def narrowed(graph: Graph, views: Sequence[View], details: Mapping[Node, int]) -> list[View]:
    """`views`, computed by such nodes in a new `graph`. Some nodes get new `details` there."""
    nodes = order(views)
    read: dict[Node, list[View]] = defaultdict(list)
    for view in views:
        read[view.node].append(view)
    pieces: dict[Node, list[View]] = {}
    for node in reversed(nodes):
        pieces[node] = _merged(read[node]) if node.op in OPERATIONS else [node.whole]
        for arg in (arg for piece in pieces[node] for arg in _arguments(piece)):
            read[arg.node].append(arg)
    made: dict[View, View] = {}

    def find(view: View) -> View:
        piece = next(piece for piece in pieces[view.node] if piece.holds(view))
        return graph.part(made[piece], view.start - piece.start, view.width)

    for piece in (piece for node in nodes for piece in pieces[node]):
        args = map(find, _arguments(piece))
        detail = details.get(piece.node, piece.node.detail)
        made[piece] = graph.node(piece.node.op, piece.width, *args, detail=detail)
    return list(map(find, views))


def _arguments(piece: View) -> Sequence[View]:
    if piece.is_whole:
        return piece.node.args
    return [View(arg.node, arg.start + piece.start, piece.width) for arg in piece.node.args]


def _merged(views: list[View]) -> list[View]:
    """The views of one node, with those that overlap made one."""
    merged: list[View] = []
    for view in sorted(views, key=lambda view: view.start):
        if merged and view.start < merged[-1].stop:
            last = merged.pop()
            view = last._replace(width=max(last.stop, view.stop) - last.start)
        merged.append(view)
    return merged
