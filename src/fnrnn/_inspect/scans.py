"""A `Recurrent`, or a step for `scan`, as `explain` sees it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnrnn._base import checks, undocumented
from fnrnn._base.types import PyTree
from fnrnn._engine.masks import Masks
from fnrnn._engine.spans import StepFunction
from fnrnn._inspect.cell_calls import RecurrentCall, StepCall
from fnrnn._inspect.observed import check_concrete
from fnrnn._inspect.programs import Programs, Subject, place, size_in_bytes
from fnrnn._modules import recurrent
from fnrnn._modules.arguments import RecurrentArrays
from fnrnn._ops.route import Route
from fnrnn._ops.scan import ScanCall, prepare
from fnrnn._ops.scanning import ScanConfig
from fnrnn._tracing.equations import Equation
from fnrnn._tracing.primitives import CALLS, CHECKPOINTS, KERNELS
from fnrnn._tracing.step import TracedStep


def of_layer(call: RecurrentCall) -> Subject:
    """A call of a `Recurrent`."""
    variables, operands = call.operands.split()
    masks = operands.masks._replace(**_booleans(operands.masks.mask, operands.masks.resets))

    def run(scan: Callable[..., PyTree], x: PyTree, hx: PyTree, reset_state: PyTree) -> PyTree:
        arrays = RecurrentArrays(x, hx, masks._replace(reset_state=reset_state))
        return recurrent.run(call.cells, call.config, variables, arrays, scan)[:2]

    kinds = dict.fromkeys(call.each_cell(type))
    return _subject(
        str(call),
        [("cell", f"{kind.__name__}.__call__ at {place(kind.__call__)}") for kind in kinds],
        run,
        (operands.x, operands.hx, masks.reset_state),
        masks.time_first(call.time_axis),
    )


def of_cell(calls: list[StepCall]) -> Subject:
    """The calls that a model makes of a user's cell, as one `scan`."""
    first = calls[0]

    def step(state: PyTree, x: PyTree) -> PyTree:
        return first.cells.apply(0, lambda cell: cell(state, x), first.operands.variables)[0]

    steps = ((call.operands.x, *call.around) for call in calls)
    xs, mask, resets = jax.tree.map(lambda *arrays: np.stack(arrays), *steps)
    subject = of_step(step, xs, first.operands.before, mask=mask, resets=resets)
    kind = first.cells.apply(0, type, first.operands.variables)[0]
    rows = [
        ("cell", f"{kind.__name__}.__call__ at {place(kind.__call__)}"),
        ("loop", "the model's own; this is how fnrnn.scan would run its steps"),
    ]
    return subject._replace(title=first.kind, rows=[subject.rows[0], *rows, *subject.rows[2:]])


def of_step(f: StepFunction, xs: PyTree, init: PyTree, **options: Any) -> Subject:
    """The call `scan(f, init, xs, **options)`."""
    check_concrete("explain", xs, init, options)
    options = {"lengths": None, **options, **_booleans(options.get("mask"), options.get("resets"))}
    reset_state = options.pop("reset_state", None)

    def run(scan: Callable[..., PyTree], xs: PyTree, init: PyTree, reset_state: PyTree) -> PyTree:
        return scan(f, init, xs, reset_state=reset_state, **options)

    name = getattr(f, "__name__", type(f).__name__)
    lengths = None if options["lengths"] is None else checks.integers("lengths", options["lengths"])
    masks = Masks(lengths, options["mask"], options["resets"])
    return _subject(
        f"scan of {name}", [("function", place(f))], run, (xs, init, reset_state), masks
    )


def _booleans(mask: object, resets: object) -> dict[str, np.ndarray | None]:
    """Masks of floats would be taken for parameters."""
    given = {"mask": mask, "resets": resets}
    return {n: a if a is None else np.asarray(checks.flags(n, a), bool) for n, a in given.items()}


def _subject(
    title: str,
    rows: list[tuple[str, str]],
    run: Callable[..., PyTree],
    arguments: PyTree,
    masks: Masks,
) -> Subject:
    """Trace `run(scan, input, *states)`. The floats that it closes over are its parameters."""
    routes: list[Route] = []
    configs: list[ScanConfig] = []
    flops_per_step: list[int] = []

    def scan(*args: Any, **kwargs: Any) -> PyTree:
        call = prepare(*args, **kwargs)
        routes.append(call.route)
        flops_per_step.append(_flops_of_step(call))
        configs.append(call.config)
        return call.run()

    jaxpr = jax.make_jaxpr(lambda *arguments: run(scan, *arguments))(*arguments)
    count, config = len(jaxpr.consts), configs[0]
    operands = [*map(jnp.asarray, jaxpr.consts), *jax.tree.leaves(arguments)]

    def inference(operands: list[Array]) -> PyTree:
        results = undocumented.evaluate(jaxpr, operands[:count], *operands[count:])
        return list(_floats(results).values())

    def linearise(operands: list[Array]) -> PyTree:
        def of_floats(floats: dict[int, Array]) -> PyTree:
            return inference([floats.get(index, array) for index, array in enumerate(operands)])

        return jax.vjp(of_floats, _floats(operands))

    length = config.loop.length
    valid = masks.normalised(length).over_whole_batch().valid(length, 0)
    valid = np.ones((length, *config.batch), bool) if valid is None else np.asarray(valid)
    notes = [jax.typeof(leaf).str_short() for leaf in jax.tree.leaves(arguments[0])]
    if not valid.all():
        notes.append(f"{valid.sum():,} real steps of {valid.size:,}")
    if masks.resets is not None:
        notes.append("resets")
    accounts = dict.fromkeys(route.describe() for route in routes)
    return Subject(
        title=title,
        rows=[("input", ", ".join(notes) or "none"), *rows, *(("step", text) for text in accounts)],
        routes=routes,
        operands=operands,
        functions=Programs(inference, linearise),
        flops=sum(flops_per_step) * int(valid.sum()) // max(math.prod(config.batch), 1),
        checkpoint_every=config.checkpoint_every,
        parameter_bytes=sum(map(size_in_bytes, _floats(operands[:count]).values())),
    )


def _flops_of_step(call: ScanCall) -> int:
    init, xs, length = call.arrays.init, call.arrays.xs, call.config.loop.length
    x = jax.tree.map(lambda leaf: undocumented.one_step_of(leaf, length), xs)
    jaxpr = jax.make_jaxpr(call.f)(init, x).jaxpr
    step = TracedStep(jaxpr, len(jax.tree.leaves(init)), CALLS | CHECKPOINTS | KERNELS)
    return sum(map(_flops, step.equations))


def _flops(equation: Equation) -> int:
    if equation.name != "dot_general" or not equation.varies:
        return 0
    (summed, _), _ = equation.params["dimension_numbers"]
    left, result = equation.inputs[0].aval, equation.outputs[0].aval
    return 2 * result.size * math.prod(left.shape[axis] for axis in summed)


def _floats(arrays: list[Array]) -> dict[int, Array]:
    return {i: a for i, a in enumerate(arrays) if jnp.issubdtype(jax.typeof(a).dtype, jnp.inexact)}
