"""`find_nonfinite`: the first NaN or infinity of a run, in the order that it is computed."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from fnrnn._base.checks import is_float
from fnrnn._base.types import PyTree
from fnrnn._inspect import suspects, visits
from fnrnn._inspect.finding import Finding
from fnrnn._inspect.study import choose
from fnrnn._inspect.visits import Loss, ModelRun, Visit, check_loss, gathers_arguments
from fnrnn._ops.layers import Flags, Lengths


@gathers_arguments
def find_nonfinite(
    layer: Any,
    input: PyTree,
    hx: PyTree = None,
    *args: Any,
    at: str | None = None,
    lengths: Lengths = None,
    mask: Flags = None,
    resets: Flags = None,
    reset_state: PyTree = None,
    deterministic: bool | None = None,
    rngs: nnx.Rngs | nnx.RngStream | Array | None = None,
    loss: Loss | None = None,
    **kwargs: Any,
) -> Finding | None:
    """Name the first NaN or infinity in `layer(input, hx, ...)` or its gradients, or return None.

    The search follows the computation: layer by layer, the forward direction before the reverse,
    step by step, then the loss, then the backward pass from the top. Padding is ignored. An
    infinity counts even if a gate then squashes it.

    `layer` may be a whole model, as in `trace`. With no `at`, the search takes in all of its
    recurrent layers and cells, its output, and the gradients of its other parameters.

    `loss` gives a scalar from a model's output, or from a lone layer's `(output, state)`. The
    default sums them. The module is left as it was.

    >>> gru = fnrnn.GRU(3, 5, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((7, 4, 3)).at[5, 2, 0].set(jnp.nan)
    >>> finding = fnrnn.find_nonfinite(gru, x)
    >>> finding.source, finding.step, finding.row
    ('input', 5, 2)
    >>> fnrnn.find_nonfinite(gru, x, lengths=[7, 7, 5, 7]) is None
    True
    """
    run = visits.run(layer, at, check_loss(layer, loss, _total, _total))
    if at is not None or not run.visits:
        path = choose(layer, run, at)
        run = run._replace(
            visits=[v for v in run.visits if v.path == path], output=(), gradients={}
        )
    with jax.debug_nans(False), jax.debug_infs(False):
        return next(_search(run), None)


def _total(*results: PyTree) -> Array | float:
    """Has the gradient of a sum, but is 0, so that the loss itself cannot overflow."""
    leaves = filter(is_float, jax.tree.leaves(results))
    return sum(((a - jax.lax.stop_gradient(a)).sum().astype("float32") for a in leaves), 0.0)


def _search(run: ModelRun) -> Iterator[Finding]:
    taken, starts = Counter[str](), []
    for visit in run.visits:
        starts.append(taken[visit.path])
        taken[visit.path] += visit.calls[0].axes[0]
    placed = list(zip(run.visits, starts, strict=True))
    for visit, start in placed:
        yield from _in_visit(visit, start, map(suspects.forward, visit.calls))
    for leaf in filter(is_float, jax.tree.leaves(run.output)):
        yield from suspects.in_arrays({"output": leaf}, False)
    if not np.isfinite(run.loss):
        yield Finding("loss", False, float(run.loss), ())
    for visit, start in reversed(placed):
        yield from _in_visit(visit, start, map(suspects.backward, visit.calls, visit.d_results))
    yield from suspects.in_arrays(run.gradients or {}, True)


def _in_visit(visit: Visit, start: int, searches: Iterator[Iterator[Finding]]) -> Iterator[Finding]:
    """Steps count on from the earlier visits, and rows from the earlier members."""
    rows = visit.calls[0].valid.shape[1]
    for member, findings in enumerate(searches):
        for finding in findings:
            step = None if finding.step is None else start + finding.step
            row = None if finding.row is None else member * rows + finding.row
            yield replace(finding, step=step, row=row, path=visit.path)
