"""`gradient_flow`: how much of a loss's gradient reaches the state at each step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from fnrnn._base import checks
from fnrnn._base.checks import is_float
from fnrnn._base.types import PyTree
from fnrnn._inspect import plots
from fnrnn._inspect.observed import Observed, pass_name, position
from fnrnn._inspect.report import Page, Report
from fnrnn._inspect.study import Study
from fnrnn._inspect.visits import Loss, check_loss, gathers_arguments
from fnrnn._ops.layers import Flags, Lengths

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class GradientFlow(Report):
    """The norm of the gradient at each step of one run. `fnrnn.gradient_flow` makes it."""

    def __init__(self, study: Study) -> None:
        def norms(call: Observed, d_results: PyTree) -> list[dict[str, np.ndarray]]:
            return [
                {
                    name: np.where(call.valid, _norm(part, axis=-1), 0)
                    for name, part in gradients.items()
                }
                for gradients in call.gradients(d_results)
            ]

        self._study, self._valid, self._resets = study, study.valid, study.resets
        found = study.join(norms)
        self._states = tuple(found[0])
        # One (parts of the state, T, B) array for each layer and direction.
        self._norms = [np.stack(list(parts.values())) for parts in found]

    def norm(
        self,
        layer: int = 0,
        reverse: bool = False,
        *,
        row: int | None = None,
        state: str | None = None,
    ) -> np.ndarray:
        """(T,): the Euclidean norm of the gradient of the state that each step leaves.

        Steps are in the input's order in both directions, and padding adds nothing.

        Args:
            layer: Which layer.
            reverse: Which direction.
            row: One row of the batch. None takes the norm over all of them.
            state: One part of it, as `Trace.names` has them. None takes the norm over all.
        """
        norms = self._norms[self._study.locate(layer, reverse)]
        if row is not None:
            norms = norms[..., [position("row", row, norms.shape[-1])]]
        if state is not None:
            norms = norms[[self._states.index(checks.choice("state", state, self._states))]]
        return _norm(_norm(norms, axis=0), axis=-1)

    def plot(
        self,
        ax: Axes | None = None,
        *,
        row: int | None = None,
        state: str | None = None,
        labels: Sequence[object] | None = None,
    ) -> Figure:
        """Draw `norm` for each layer and direction, on `ax` if given, and return the figure.

        The axis is logarithmic, so zeros are marked at its foot, and NaN and infinity at its top.
        Masked steps and padding are grey, and a dashed line marks each reset. `labels` has a label
        for each step, such as its token.
        """
        call = self._study.call
        curves = {pass_name(*w): self.norm(*w, row=row, state=state) for w in call.passes}
        rows = slice(None) if row is None else [row]
        steps = plots.timeline(self._valid[:, rows], self._resets[:, rows], labels)
        title = self._study.title(call.kind) + ("" if row is None else f", row {row}")
        label = f"norm of the gradient of {state or 'the state'}"
        return plots.log_curves(title, label, curves, steps, ax)

    def _page(self) -> Page:
        valid, (real,) = self._valid, np.nonzero(self._valid.any(axis=0))
        ends = valid.argmax(axis=0)[real], len(valid) - 1 - valid[::-1].argmax(axis=0)[real]
        rows, finite = [], True
        for where, parts in zip(self._study.call.passes, self._norms, strict=True):
            norms = _norm(parts, axis=0)
            finite &= np.isfinite(norms).all()
            by_row = (*(norms[end, real] for end in ends), norms.max(axis=0))
            zeros = f"{(valid & (norms == 0)).sum():,} of {valid.sum():,}"
            rows.append([pass_name(*where), *(f"{_norm(each, 0):.3g}" for each in by_row), zeros])
        return Page(
            f"Gradient norms in {self._study.title(self._study.call)}",
            rows,
            ["", "first step", "last step", "peak", "steps with none"],
            "" if finite else "Some gradients are NaN or infinite: find_nonfinite names the first.",
        )


@gathers_arguments
def gradient_flow(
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
) -> GradientFlow:
    """Measure the gradient that reaches each step's state in `layer(input, hx, ...)`.

    `layer` may be a whole model, with `at` as in `trace`. `loss(output)` then takes the model's
    output and gives a scalar, and the default sums that output's floats.

    For a lone layer it is `loss(output, state)`. The default sums the top layer's final `h`, or a
    `Recurrent`'s whole final state, so the gradient enters where each direction ends and must
    travel from there. The module is left as it was.

    >>> rnn = fnrnn.RNN(3, 5, rngs=nnx.Rngs(0))
    >>> norm = fnrnn.gradient_flow(rnn, jnp.ones((50, 4, 3))).norm()
    >>> norm.shape, bool(norm[0] < 1e-6 * norm[-1])
    ((50,), True)
    """
    directions = 2 if getattr(layer.model, "bidirectional", False) else 1

    def final(output: PyTree, state: PyTree) -> Array | float:
        is_stack = hasattr(layer.model, "num_layers")
        return _total(jax.tree.leaves(state)[0][-directions:] if is_stack else state)

    return GradientFlow(Study(layer, at, check_loss(layer, loss, final, _total)))


def _total(output: PyTree) -> Array | float:
    return sum((leaf.sum() for leaf in jax.tree.leaves(output) if is_float(leaf)), 0.0)


def _norm(values: np.ndarray, axis: int) -> np.ndarray:
    """Without squares, which would underflow or overflow long before the gradient does."""
    with np.errstate(over="ignore"):
        return np.hypot.reduce(values.astype(np.float64), axis=axis, initial=0)
