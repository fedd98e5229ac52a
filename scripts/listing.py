"""Print what a step becomes, stage by stage: `python scripts/listing.py`.

It prints the step that docs/architecture.md follows. Give `listings` another step to see that one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnrnn._backends.native import passes
from fnrnn._backends.native.code import Code, Kind, Operand, Table
from fnrnn._engine.problem import Layer
from fnrnn._ops.scan import prepare
from fnrnn._program.graph import View, order


def listings(step: Callable[..., Any], init: Any, xs: Any) -> dict[str, str]:
    """The step's jaxpr, both passes of its program, and the CPU kernel's forward instructions."""
    route = prepare(step, init, xs, implementation="native").route
    route.check()
    program = route.program
    backward = program.backward(live=(True,) * len(program.outputs))
    layer = Layer(program, reverse=(False,), time_axis=0)
    return {
        "jaxpr": str(jax.make_jaxpr(step)(init, jax.tree.map(lambda x: x[0], xs))),
        "forward": _graph({"after": program.after, "outputs": program.outputs}),
        "backward": _graph({"d_before": backward.d_before, "d_products": backward.d_products}),
        "instructions": _instructions(passes.forward(layer, 0, False)),
    }


def _graph(results: Mapping[str, Sequence[View]]) -> str:
    nodes = order(view for views in results.values() for view in views)

    def name(view: View) -> str:
        part = "" if view.is_whole else f"[{view.start}:{view.stop}]"
        return f"v{nodes.index(view.node)}{part}"

    lines = []
    for node in nodes:
        detail = "" if node.detail is None else f" {node.detail}"
        arguments = f"({', '.join(map(name, node.args))})" if node.args else ""
        lines.append(f"{name(node.whole)}: {node.width} = {node.op}{detail}{arguments}")
    lines += [f"{label}: {', '.join(map(name, views))}" for label, views in results.items()]
    return "\n".join(lines)


def _instructions(code: Code) -> str:
    scratch: dict[Table, str] = {}

    def name(operand: Operand) -> str:
        table = operand.table
        if isinstance(table.index, str):
            text = table.index
        elif table.kind in (Kind.BLOCK, Kind.STEP, Kind.TILE):
            text = scratch.setdefault(table, f"{table.kind.name.lower()}_{len(scratch)}")
        else:
            text = f"{table.kind.name.lower()}_{table.index}"
        return f"{text}+{operand.offset}" if operand.offset else text

    def products(some: Sequence[Any]) -> list[str]:
        return [f"  {name(product.y)} = {name(product.x)} × {product.weight}" for product in some]

    lines = ["for a block of steps at once:", *products(code.hoisted)]
    for number, stage in enumerate(code.stages):
        lines += [f"in each step, stage {number}:", *products(stage.products)]
        for instruction in stage.instructions:
            writes, reads = (
                ", ".join(name(operand) for operand, _ in side)
                for side in (instruction.writes, instruction.reads)
            )
            lines.append(f"  {writes} = {instruction.op}({reads})")
    return "\n".join(lines)


def example() -> dict[str, str]:
    w, u, b = jnp.ones((3, 8)), jnp.ones((8, 8)), jnp.ones((1, 8))

    def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = jnp.tanh(x @ w + h @ u + b)
        return h, h

    return listings(step, jnp.zeros((4, 8)), jnp.ones((100, 4, 3)))


if __name__ == "__main__":
    for title, text in example().items():
        print(f"== {title}\n{text}\n")
