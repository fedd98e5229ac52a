"""Why a step's recurrence is no program: each leaf or line at fault, and a rewrite if one is known.

The translation stops at its first obstacle, but a user would have to remove them all. So each state
is judged here, and then each equation.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fnrnn._program.graph import Graph
from fnrnn._tracing import components
from fnrnn._tracing.batches import Batch
from fnrnn._tracing.equations import UnsupportedError, Value, needed
from fnrnn._tracing.step import TracedStep
from fnrnn._tracing.translation import Obstacles

_BY_ROW = "If each row reads its own, use jnp.take_along_axis or jnp.put_along_axis."
_REWRITES = {
    "while": "If the number of turns has a bound, use lax.fori_loop with that number.",
    "gather": _BY_ROW,
    "scatter": _BY_ROW,
}


class Cause(NamedTuple):
    """One reason why a step does not run in a kernel.

    Attributes:
        what: It completes "the kernel cannot run", and names the leaf or the line.
        rewrite: A change that removes it, or None if none is known.
    """

    what: str
    rewrite: str | None = None


def of_whole_step(step: TracedStep) -> str | None:
    """Why no part of a step can be a program, if none can."""
    if not step.states:
        return "a step with no state"
    arguments = (*step.states, *step.xs)
    values = (*arguments, *(v for e in step.equations for v in (*e.inputs, *e.outputs)))
    if not all(hasattr(value.aval, "shape") for value in values):
        return "values that are no arrays"
    if not all(isinstance(size, int) for value in values for size in value.aval.shape):
        return "arrays of symbolic size"
    if any(value.varies and _is_partial_sum(value) for value in values):
        return "arrays that are reduced or unreduced over a mesh"
    return None


def of_recurrence(
    step: TracedStep,
    names: Sequence[str],
    core: Sequence[int],
    batch: Batch,
    dtype: np.dtype,
    found: Obstacles,
) -> list[Cause]:
    """Every cause that lies on the way to the states at the places `core`."""
    equations = needed(step.after[place] for place in core)
    errors = [error for error in found.errors if error.equation in equations]
    # One line of the user's may fail in several operations.
    by_line = {error.line: error for error in reversed(errors)}
    unheld = [place for place in core if step.states[place] in found.states]
    causes = [_of_state(names[place], step.states[place], batch, dtype) for place in unheld]
    causes += [of_error(error) for error in errors if by_line[error.line] is error]
    moved = (p for p in core if not found.can_give(step.after[p], step.states[p]))
    return causes or [Cause(f"{names[p]}, whose rows the step exchanges") for p in moved]


def of_error(error: UnsupportedError) -> Cause:
    equation = error.equation
    if equation is None:
        return Cause(str(error))
    is_advised = equation.name == "while" or "across the rows" in str(error)
    return Cause(str(error), _REWRITES.get(equation.name) if is_advised else None)


def _of_state(name: str, state: Value, batch: Batch, dtype: np.dtype) -> Cause:
    found, shape = state.aval.dtype, state.aval.shape
    if not state.aval.size:
        return Cause(f"{name}, which has no elements")
    if components.can_hold(Graph(dtype), found):
        return Cause(f"{name}, whose shape {shape} lacks the batch, {batch.shape}")
    if jnp.issubdtype(found, jnp.inexact):
        return Cause(f"{name}, whose dtype is {found} and not {dtype}", f"Hold it in {dtype}.")
    return Cause(f"{name}, whose dtype is {found}, and which depends on the other states")


def _is_partial_sum(value: Value) -> bool:
    """Whether each device holds a term of it, or will hold one of its gradient."""
    spec = getattr(getattr(value.aval, "sharding", None), "spec", None)
    return spec is not None and bool(spec.unreduced or spec.reduced)
