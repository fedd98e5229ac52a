"""A `Recurrent`, or a step for `scan`, as `explain` sees it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnrnn import _checks, _recurrent, _undocumented
from fnrnn._backends import hoisting
from fnrnn._inspect.cell_calls import RecurrentCall, StepCall
from fnrnn._inspect.observed import check_concrete
from fnrnn._inspect.programs import Programs, Subject, place, size_in_bytes
from fnrnn._ops.scan import Call, prepare
from fnrnn._program.equations import Equation
from fnrnn._program.graph import Node, order
from fnrnn._program.primitives import CALLS, CHECKPOINTS, KERNELS
from fnrnn._program.program import Program
from fnrnn._program.step import Step


class _Direction(NamedTuple):
    """One scan: its program or why it has none, that in words, and the products of a step."""

    route: Program | str
    account: str
    flops: int


def of_layer(call: RecurrentCall) -> Subject:
    """A call of a `Recurrent`."""
    variables, operands = call.operands.split()
    operands = operands._replace(**_booleans(operands.mask, operands.resets))

    def run(scan: Callable[..., Any], x: Any, hx: Any, reset_state: Any) -> Any:
        own = operands._replace(x=x, hx=hx, reset_state=reset_state)
        return _recurrent.run(call.cells, call.config, variables, own, scan)[:2]

    kinds = dict.fromkeys(call.each_cell(type))
    return _subject(
        str(call),
        [("cell", f"{kind.__name__}.__call__ at {place(kind.__call__)}") for kind in kinds],
        run,
        (operands.x, operands.hx, operands.reset_state),
        {
            "lengths": operands.lengths,
            "mask": jax.tree.map(lambda a: np.moveaxis(a, call.time_axis, 0), operands.mask),
            "resets": operands.resets,
        },
    )


def of_cell(calls: list[StepCall]) -> Subject:
    """The calls that a model makes of a user's cell, as one `scan`."""
    first = calls[0]

    def step(state: Any, x: Any) -> Any:
        return first.cells.apply(0, lambda cell: cell(state, x), first.operands.variables)[0]

    steps = ((call.operands.x, *call.around) for call in calls)
    xs, mask, resets = jax.tree.map(lambda *own: np.stack(own), *steps)
    subject = of_step(step, xs, first.operands.before, mask=mask, resets=resets)
    kind = first.cells.apply(0, type, first.operands.variables)[0]
    rows = [
        ("cell", f"{kind.__name__}.__call__ at {place(kind.__call__)}"),
        ("loop", "the model's own; this is how fnrnn.scan would run its steps"),
    ]
    return subject._replace(title=first.kind, rows=[subject.rows[0], *rows, *subject.rows[2:]])


def of_step(f: Callable[..., Any], xs: Any, init: Any, **options: Any) -> Subject:
    """The call `scan(f, init, xs, **options)`."""
    check_concrete("explain", xs, init, options)
    options = {"lengths": None, **options, **_booleans(options.get("mask"), options.get("resets"))}
    reset_state = options.pop("reset_state", None)

    def run(scan: Callable[..., Any], xs: Any, init: Any, reset_state: Any) -> Any:
        return scan(f, init, xs, reset_state=reset_state, **options)

    name = getattr(f, "__name__", type(f).__name__)
    return _subject(
        f"scan of {name}", [("function", place(f))], run, (xs, init, reset_state), options
    )


def _booleans(mask: Any, resets: Any) -> dict[str, Any]:
    """Masks of floats would be taken for parameters."""
    given = {"mask": mask, "resets": resets}
    return {n: a if a is None else np.asarray(_checks.flags(n, a), bool) for n, a in given.items()}


def _subject(
    title: str, rows: list[tuple[str, str]], run: Callable[..., Any], arguments: Any, masks: Any
) -> Subject:
    """Trace `run(scan, input, *states)`. The floats that it closes over are its parameters."""
    directions, configs = [], []

    def scan(*args: Any, **kwargs: Any) -> Any:
        call = prepare(*args, **kwargs)
        directions.append(_direction(call))
        configs.append(call.config)
        return call.run()

    jaxpr = jax.make_jaxpr(lambda *arguments: run(scan, *arguments))(*arguments)
    count, config = len(jaxpr.consts), configs[0]
    operands = [*map(jnp.asarray, jaxpr.consts), *jax.tree.leaves(arguments)]

    def inference(operands: list[Any]) -> Any:
        results = _undocumented.evaluate(jaxpr, operands[:count], *operands[count:])
        return list(_floats(results).values())

    def linearise(operands: list[Any]) -> Any:
        def of_floats(own: dict[int, Any]) -> Any:
            return inference([own.get(index, array) for index, array in enumerate(operands)])

        return jax.vjp(of_floats, _floats(operands))

    valid = _valid(config.loop.length, config.batch, masks["lengths"], masks["mask"])
    notes = [jax.typeof(leaf).str_short() for leaf in jax.tree.leaves(arguments[0])]
    notes += [f"{valid.sum():,} real steps of {valid.size:,}"] * (not valid.all())
    notes += ["resets"] * (masks["resets"] is not None)
    accounts = dict.fromkeys(direction.account for direction in directions if direction.account)
    flops = sum(direction.flops for direction in directions) * int(valid.sum())
    return Subject(
        title,
        [("input", ", ".join(notes) or "none"), *rows, *(("step", text) for text in accounts)],
        config.implementation,
        [direction.route for direction in directions],
        None,
        operands,
        Programs(inference, linearise),
        flops // max(math.prod(config.batch), 1),
        config.checkpoint_every,
        sum(map(size_in_bytes, _floats(operands[:count]).values())),
    )


def _direction(call: Call) -> _Direction:
    (init, xs), length = call.operands[:2], call.config.loop.length
    x = jax.tree.map(lambda leaf: _undocumented.one_step_of(leaf, length), xs)
    step = Step(
        jax.make_jaxpr(call.f)(init, x).jaxpr,
        len(jax.tree.leaves(init)),
        CALLS | CHECKPOINTS | KERNELS,
    )
    flops = sum(map(_flops, step.equations))
    if isinstance(call.traced, str):
        return _Direction(call.traced, "lax.scan, with nothing moved", flops)
    route = call.traced.route(call.config)
    if not isinstance(route, str):
        return _Direction(route.program, _describe(route.program), flops)
    if not call.traced.hoists(call.config):
        return _Direction(route, "lax.scan, with nothing moved", flops)
    early, late = map(len, hoisting.moved(call.traced.step(CALLS), length))
    moved = [_counted(early, "input product")] * bool(early)
    moved += [_counted(late, "weight gradient")] * bool(late)
    return _Direction(
        route, f"a loop, with {' and '.join(moved) or 'no product'} taken out in training", flops
    )


def _describe(program: Program) -> str:
    """Its products, as inputs→outputs. A stage's wait for those of the stage before."""
    stages: dict[Node, int] = {}
    for node in order((*program.after, *program.outputs)):
        is_inside = node.op == "product" and program.matrices[node.detail].source is None
        stages[node] = is_inside + max((stages[arg.node] for arg in node.args), default=0)
    shapes = ", ".join(
        f"{matrix.inputs}→{matrix.outputs}"
        + f" by {matrix.heads} heads" * (matrix.heads > 1)
        + " of the input" * (matrix.source is not None)
        for matrix in program.matrices
    )
    products = _counted(len(program.matrices), "product") + f" ({shapes})" * bool(shapes)
    return (
        f"a program of {products} in {_counted(max(1, *stages.values()), 'stage')}, which saves "
        f"{program.saved_width * program.graph.dtype.itemsize:,} B for each row and step"
    )


def _flops(equation: Equation) -> int:
    if equation.name != "dot_general" or not equation.varies:
        return 0
    (summed, _), _ = equation.params["dimension_numbers"]
    left, result = equation.inputs[0].aval, equation.outputs[0].aval
    return 2 * result.size * math.prod(left.shape[axis] for axis in summed)


def _valid(length: int, batch: tuple[int, ...], lengths: Any, mask: Any) -> np.ndarray:
    """The real steps, transposed, so that masks that lack the last axes of the batch broadcast."""
    valid = np.ones((*batch[::-1], length), bool)
    if lengths is not None:
        valid &= np.arange(length) < np.asarray(lengths).T[..., None]
    return valid if mask is None else valid & np.asarray(mask, bool).T


def _floats(arrays: list[Any]) -> dict[int, Any]:
    return {i: a for i, a in enumerate(arrays) if jnp.issubdtype(jax.typeof(a).dtype, jnp.inexact)}


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
