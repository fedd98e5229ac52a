"""`gradient_flow`: how much of a loss's gradient reaches the state at each step."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from fnrnn import _checks
from fnrnn._inspect import plots
from fnrnn._inspect.call import Call, freeze, pass_name, position
from fnrnn._inspect.recording import Loss, check_loss, differentiate, record
from fnrnn._inspect.report import Page, Report


class GradientFlow(Report):
    """The norm of the gradient at each step of one call. `fnrnn.gradient_flow` makes it."""

    def __init__(self, call: Call, loss: Loss) -> None:
        self._call = call
        self._states = call.config.layout.cell.states
        steps = differentiate(call, record(call)[0], loss).steps
        # One (parts of the state, T, B) array for each layer and direction.
        self._norms = [
            np.where(call.valid, [_norm(part, axis=-1) for part in step.after], 0) for step in steps
        ]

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
            state: `"h"`, or for an LSTM `"c"`. None takes the norm over the whole state.
        """
        norms = self._norms[self._call.locate(layer, reverse)]
        if row is not None:
            norms = norms[..., [position("row", row, norms.shape[-1])]]
        if state is not None:
            norms = norms[[self._states.index(_checks.choice("state", state, self._states))]]
        return _norm(_norm(norms, axis=0), axis=-1)

    def plot(self, ax: Any = None, *, row: int | None = None, state: str | None = None) -> Any:
        """Draw `norm` for each layer and direction, on `ax` if given, and return the figure.

        The axis is logarithmic, so a curve has gaps where the gradient is 0, NaN or infinite.
        """
        curves = {
            pass_name(*where): self.norm(*where, row=row, state=state)
            for where in self._call.passes
        }
        title = self._call.kind + ("" if row is None else f", row {row}")
        return plots.log_curves(
            title, f"norm of the gradient of {state or 'the state'}", curves, ax
        )

    def _page(self) -> Page:
        lengths = self._call.valid.sum(axis=0)
        (real,) = np.nonzero(lengths)
        rows, finite = [], True
        for (layer, reverse), parts in zip(self._call.passes, self._norms, strict=True):
            norms = _norm(parts, axis=0)
            finite &= np.isfinite(norms).all()
            first, last = norms[0, real], norms[lengths[real] - 1, real]
            columns = (_norm(by_row, axis=0) for by_row in (first, last, norms.max(axis=0)))
            rows.append([pass_name(layer, reverse), *(f"{value:.3g}" for value in columns)])
        return Page(
            f"Gradient norms in {self._call}",
            rows,
            ["", "first step", "last step", "peak"],
            "" if finite else "Some gradients are NaN or infinite: find_nonfinite names the first.",
        )


def gradient_flow(
    layer: Any,
    input: Any,
    hx: Any = None,
    *,
    lengths: Any = None,
    resets: Any = None,
    deterministic: bool | None = None,
    rngs: Any = None,
    loss: Loss | None = None,
) -> GradientFlow:
    """Measure the gradient that reaches each step's state in `layer(input, hx, ...)`.

    `loss(output, state)` takes what the layer returns and gives a scalar. The default sums the top
    layer's final `h`, so the gradient enters where each direction ends and must travel from there.
    The layer is left as it was.

    >>> rnn = fnrnn.RNN(3, 5, rngs=nnx.Rngs(0))
    >>> norm = fnrnn.gradient_flow(rnn, jnp.ones((50, 4, 3))).norm()
    >>> norm.shape, bool(norm[0] < 1e-6 * norm[-1])
    ((50,), True)
    """
    call = freeze("gradient_flow", layer, input, hx, lengths, resets, deterministic, rngs)
    directions = len(call.config.layout.directions)
    return GradientFlow(call, check_loss(loss, partial(_final_h, directions)))


def _final_h(directions: int, output: Any, state: Any) -> Array:
    return jax.tree.leaves(state)[0][-directions:].sum()


def _norm(values: np.ndarray, axis: int) -> np.ndarray:
    """Without squares, which would underflow or overflow long before the gradient does."""
    with np.errstate(over="ignore"):
        return np.hypot.reduce(values.astype(np.float64), axis=axis, initial=0)
