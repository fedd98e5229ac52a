"""`find_nonfinite`: the first NaN or infinity of a call, in the order that it is computed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from fnrnn._backends.reference import Probes, Step
from fnrnn._inspect.call import Call, freeze
from fnrnn._inspect.recording import Gradients, Loss, check_loss, differentiate, record
from fnrnn._inspect.report import Page, Report


@dataclass(frozen=True, repr=False)
class Finding(Report):
    """Where a NaN or infinity first appears. A field is None where it does not apply.

    Attributes:
        source: `"input"`, `"state"`, a parameter's name such as `"weight_hh_l1"`, a gate that
            overflowed such as `"gate z"`, `"output"`, `"dropout"` or `"loss"`.
        backward: Whether it is in the gradient of `source`, after a finite forward pass.
        value: `nan`, `inf` or `-inf`.
        index: Its place in the parameter, or else its feature or unit.
        layer: The layer.
        reverse: Whether it is in the reverse direction.
        step: The step, counted in the input's order. For a parameter, the first step to read it.
        row: The row of the batch. An unbatched call has only row 0.
    """

    source: str
    backward: bool
    value: float
    index: tuple[int, ...]
    layer: int | None = None
    reverse: bool | None = None
    step: int | None = None
    row: int | None = None

    def _page(self) -> Page:
        is_gate = self.source.startswith("gate")
        subject = self.source if is_gate or "_" in self.source else f"the {self.source}"
        if self.backward:
            title = f"The gradient of {subject} is the first to hold {self.value}"
        elif is_gate or self.source in ("output", "dropout"):
            title = f"An overflow in {subject} gives {self.value}"
        else:
            title = f"The first {self.value} comes from {subject}"
        fields = {
            "pass": "backward" if self.backward else "forward",
            "layer": self.layer,
            "direction": {True: "reverse", False: "forward", None: None}[self.reverse],
            "step": self.step,
            "row": self.row,
            "index": list(self.index) or None,
        }
        return Page(title, [[name, str(v)] for name, v in fields.items() if v is not None])


class _Suspect(NamedTuple):
    """A sequence of shape (T, B, width), or a parameter, which every step reads whole."""

    source: str
    values: Any


def find_nonfinite(
    layer: Any,
    input: Any,
    hx: Any = None,
    *,
    lengths: Any = None,
    resets: Any = None,
    deterministic: bool | None = None,
    rngs: Any = None,
    loss: Loss | None = None,
) -> Finding | None:
    """Name the first NaN or infinity in `layer(input, hx, ...)` or its gradients, or return None.

    The search follows the computation: layer by layer, the forward direction before the reverse,
    step by step, then the loss, then the backward pass from the top. Padding is ignored. An
    infinity counts even if a gate then squashes it.

    `loss(output, state)` takes what the layer returns and gives a scalar. The default sums both.
    The layer is left as it was.

    >>> gru = fnrnn.GRU(3, 5, rngs=nnx.Rngs(0))
    >>> x = jnp.ones((7, 4, 3)).at[5, 2, 0].set(jnp.nan)
    >>> finding = fnrnn.find_nonfinite(gru, x)
    >>> finding.source, finding.step, finding.row
    ('input', 5, 2)
    >>> fnrnn.find_nonfinite(gru, x, lengths=[7, 7, 5, 7]) is None
    True
    """
    call = freeze("find_nonfinite", layer, input, hx, lengths, resets, deterministic, rngs)
    loss = check_loss(loss, _total)
    results, steps = record(call)
    if finding := next(_forward(call, steps, results[1]), None):
        return finding
    return next(_backward(call, differentiate(call, results, loss)), None)


def _total(output: Any, state: Any) -> Any:
    """Has the gradient of a sum, but is 0, so that the loss itself cannot overflow."""
    leaves = jax.tree.leaves((output, state))
    return sum((leaf - jax.lax.stop_gradient(leaf)).sum().astype("float32") for leaf in leaves)


def _forward(call: Call, steps: list[Step], final: Any) -> Iterator[Finding]:
    gates = call.config.layout.cell.gates
    for number, ((layer, reverse), step) in enumerate(zip(call.passes, steps, strict=True)):
        params = _own(call, call.operands.params, layer, reverse)
        suspects = [
            # The layer below has been found finite, so only dropout's scaling can have overflowed.
            _Suspect("dropout" if layer else "input", step.x),
            *(_Suspect("state", part) for part in step.before),
            *(_Suspect(name, _rounded(call, value)) for name, value in params.items()),
            *_by_gate(gates, step.a, step.u),
            *(_Suspect(f"gate {name}", step.values[name]) for name in gates),
            _Suspect("output", _rounded(call, step.after[0])),
        ]
        yield from _in_steps(call, suspects, layer, reverse, backward=False)
        # A row of length 0 takes no step, and returns its initial state.
        yield from _in_state(call, final, number, "state", backward=False)


def _backward(call: Call, gradients: Gradients) -> Iterator[Finding]:
    d_output, d_final = gradients.results
    top = call.config.layout.num_layers - 1
    if not np.isfinite(gradients.loss):
        yield Finding("loss", False, float(gradients.loss), ())
    halves = np.split(_time_first(call, d_output), len(call.config.layout.directions), axis=-1)
    for reverse, half in zip(call.config.layout.directions, halves, strict=True):
        yield from _in_steps(call, [_Suspect("loss", half)], top, reverse, backward=True)
    for number in range(len(call.passes)):
        yield from _in_state(call, d_final, number, "loss", backward=True)
    for number in sorted(range(len(call.passes)), key=lambda n: -call.passes[n][0]):
        yield from _backward_pass(call, gradients, number)
    # The directions' shares are finite, but their sum may not be.
    d_input = _Suspect("input", _time_first(call, gradients.operands.x))
    yield from _in_steps(call, [d_input], 0, False, backward=True)


def _backward_pass(call: Call, gradients: Gradients, number: int) -> Iterator[Finding]:
    layer, reverse = call.passes[number]
    d: Probes = gradients.steps[number]
    suspects = [
        *(_Suspect("state", part) for part in d.after),
        *_by_gate(call.config.layout.cell.gates, _rounded(call, d.a), _rounded(call, d.u)),
        _Suspect("input", _rounded(call, d.x)),
    ]
    yield from _in_steps(call, suspects, layer, reverse, backward=True)
    yield from _in_state(call, gradients.operands.hx or (), number, "state", backward=True)
    for name, values in _own(call, gradients.operands.params, layer, reverse).items():
        if (index := _first(~np.isfinite(values))) is not None:
            yield Finding(name, True, float(values[index]), index, layer, reverse)


def _in_steps(
    call: Call, suspects: list[_Suspect], layer: int, reverse: bool, backward: bool
) -> Iterator[Finding]:
    """The earliest real step at which any suspect is bad, and at that step the first suspect."""
    bad = np.stack(
        [
            call.valid & ~np.isfinite(values).all(axis=-1 if values.ndim == 3 else None)
            for _, values in suspects
        ],
        axis=1,
    )
    order = np.arange(len(bad))[:: -1 if reverse != backward else 1]
    if (found := _first(bad[order])) is None:
        return
    step, (source, values), row = int(order[found[0]]), suspects[found[1]], found[2]
    values = values[step, row] if values.ndim == 3 else values
    index = _first(~np.isfinite(values)) or ()
    yield Finding(source, backward, float(values[index]), index, layer, reverse, step, row)


def _in_state(
    call: Call, state: Any, number: int, source: str, backward: bool
) -> Iterator[Finding]:
    for part in state:
        rows = np.atleast_2d(np.asarray(part)[number])
        if (found := _first(~np.isfinite(rows))) is not None:
            value, (row, unit) = float(rows[found]), found
            yield Finding(source, backward, value, (unit,), *call.passes[number], None, row)


def _by_gate(gates: tuple[str, ...], *joined: Any) -> Iterator[_Suspect]:
    parts = [np.split(values, len(gates), axis=-1) for values in joined]
    for name, *own in zip(gates, *parts, strict=True):
        yield from (_Suspect(f"gate {name}", values) for values in own)


def _own(call: Call, params: Mapping[str, Any], layer: int, reverse: bool) -> dict[str, np.ndarray]:
    """The entries of `params` that belong to one layer and direction."""
    layout = call.config.layout
    names = (layout.name(kind, layer, reverse) for kind in layout.layer_shapes(layer))
    return {name: np.asarray(params[name]) for name in names}


def _rounded(call: Call, values: Any) -> np.ndarray:
    """In the dtype of the products, where float16 overflows long before the float32 state."""
    with np.errstate(over="ignore"):
        return values.astype(call.dtype)


def _time_first(call: Call, sequence: Any) -> np.ndarray:
    sequence = np.moveaxis(np.asarray(sequence), call.config.time_axis, 0)
    return sequence if call.batched else sequence[:, None]


def _first(mask: np.ndarray) -> tuple[int, ...] | None:
    if not mask.any():
        return None
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))
