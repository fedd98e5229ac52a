"""The NaNs and infinities of one call, in the order that they are computed."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from fnrnn._backends.loop.reference import Probes
from fnrnn._base.checks import is_float
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._inspect.call import StackCall
from fnrnn._inspect.cell_calls import CellCall, RecurrentCall
from fnrnn._inspect.finding import Finding
from fnrnn._inspect.observed import Observed
from fnrnn._modules.any_cell import Variables
from fnrnn._ops.stack import StackArrays


class _Suspect(NamedTuple):
    """A sequence of shape (T, B, width), or a parameter, which every step reads whole."""

    source: str
    values: AnyArray
    is_parameter: bool = False


def forward(call: StackCall | CellCall) -> Iterator[Finding]:
    return _forward(call) if isinstance(call, StackCall) else _cell_forward(call)


def backward(call: StackCall | CellCall, d_results: PyTree) -> Iterator[Finding]:
    return (
        _backward(call, d_results)
        if isinstance(call, StackCall)
        else _cell_backward(call, d_results)
    )


def in_arrays(arrays: Mapping[str, AnyArray], backward: bool, *where: Any) -> Iterator[Finding]:
    """The first bad entry of each array that has one."""
    for name, values in arrays.items():
        if (index := _first(~np.isfinite(values := np.asarray(values)))) is not None:
            yield Finding(name, backward, float(values[index]), index, *where)


def _cell_forward(call: CellCall) -> Iterator[Finding]:
    for (_, reverse), steps in zip(call.passes, call.steps(), strict=True):
        suspects = [
            *_leaves(call, "input", steps.x),
            *_leaves(call, "state", steps.before),
            *(
                _Suspect(name, np.asarray(a), True)
                for name, a in _variables(call.operands.variables).items()
            ),
            *_leaves(call, "output", (steps.after, steps.y)),
        ]
        yield from _in_steps(call, suspects, 0, reverse, backward=False)


def _cell_backward(call: CellCall, d_results: PyTree) -> Iterator[Finding]:
    if not isinstance(call, RecurrentCall):
        d_step = jax.tree.map(lambda leaf: leaf[None], d_results)
        yield from _in_steps(call, _leaves(call, "state", d_step), 0, False, backward=True)
        return
    d_after, d_x, d_variables = call.pull_back(d_results)
    d_output, d_x = jax.tree.map(lambda a: np.moveaxis(a, call.time_axis, 0), (d_results[0], d_x))
    yield from _in_steps(call, _leaves(call, "loss", d_output), 0, call.passes[0][1], backward=True)
    for (_, reverse), d_state in zip(call.passes, d_after, strict=True):
        yield from _in_steps(call, _leaves(call, "state", d_state), 0, reverse, backward=True)
    yield from _in_steps(call, _leaves(call, "input", d_x), 0, False, backward=True)
    yield from in_arrays(_variables(d_variables), True, 0)


def _leaves(call: CellCall, source: str, tree: PyTree) -> list[_Suspect]:
    floats = list(filter(is_float, jax.tree.leaves(tree)))
    return [_Suspect(source, values) for values in call.named("", floats).values()]


def _variables(variables: Variables) -> dict[str, Array]:
    """Under their names in the layer."""
    found = {}
    for (direction, *place), tree in variables.items():
        for path, leaf in jax.tree.leaves_with_path(tree):
            keys = [key.key for key in path[1:] if hasattr(key, "key")]  # Linen's, past `params`
            names = [("cell", "reverse_cell")[direction], *(keys or place)]
            found |= {".".join(map(str, names)): leaf} if is_float(leaf) else {}
    return found


def _forward(call: StackCall) -> Iterator[Finding]:
    ((_, final), steps), gates = call.recorded, call.cell.gates
    for number, ((layer, reverse), step) in enumerate(zip(call.passes, steps, strict=True)):
        params = _of_direction(call, call.operands.params, layer, reverse)
        suspects = [
            # The layer below has been found finite, so only dropout's scaling can have overflowed.
            _Suspect("dropout" if layer else "input", step.x),
            *(_Suspect("state", part) for part in step.before),
            *(_Suspect(name, _rounded(call, value), True) for name, value in params.items()),
            *_by_gate(gates, step.a, step.u),
            *(_Suspect(f"gate {name}", step.values[name]) for name in gates),
            _Suspect("output", _rounded(call, step.after[0])),
        ]
        yield from _in_steps(call, suspects, layer, reverse, backward=False)
        # A row of length 0 takes no step, and returns its initial state.
        yield from _in_state(call, final, number, "state", backward=False)


def _backward(call: StackCall, d_results: PyTree) -> Iterator[Finding]:
    (d_output, d_final), (d_steps, d_operands) = d_results, call.pull_back(d_results)
    top = call.config.layout.num_layers - 1
    halves = np.split(call.time_first(d_output), len(call.config.layout.directions), axis=-1)
    for reverse, half in zip(call.config.layout.directions, halves, strict=True):
        yield from _in_steps(call, [_Suspect("loss", half)], top, reverse, backward=True)
    for number in range(len(call.passes)):
        yield from _in_state(call, d_final, number, "loss", backward=True)
    for number in sorted(range(len(call.passes)), key=lambda n: -call.passes[n][0]):
        yield from _backward_pass(call, d_steps[number], d_operands, number)
    # The directions' shares are finite, but their sum may not be.
    d_input = _Suspect("input", call.time_first(d_operands.x))
    yield from _in_steps(call, [d_input], 0, False, backward=True)


def _backward_pass(
    call: StackCall, d: Probes, d_operands: StackArrays, number: int
) -> Iterator[Finding]:
    layer, reverse = call.passes[number]
    suspects = [
        *(_Suspect("state", part) for part in d.after),
        *_by_gate(call.config.layout.cell.gates, _rounded(call, d.a), _rounded(call, d.u)),
        _Suspect("input", _rounded(call, d.x)),
    ]
    yield from _in_steps(call, suspects, layer, reverse, backward=True)
    yield from _in_state(call, d_operands.hx or (), number, "state", backward=True)
    yield from in_arrays(
        _of_direction(call, d_operands.params, layer, reverse), True, layer, reverse
    )


def _in_steps(
    call: Observed, suspects: list[_Suspect], layer: int, reverse: bool, backward: bool
) -> Iterator[Finding]:
    """The earliest real step at which any suspect is bad, and at that step the first suspect."""
    if not suspects:
        return
    is_finite = [np.isfinite(s.values).all(axis=None if s.is_parameter else -1) for s in suspects]
    bad = np.stack([call.valid & ~flags for flags in is_finite], axis=1)
    order = np.arange(len(bad))[:: -1 if reverse != backward else 1]
    if (found := _first(bad[order])) is None:
        return
    step, (source, values, is_whole), row = int(order[found[0]]), suspects[found[1]], found[2]
    values = values if is_whole else values[step, row]
    index = _first(~np.isfinite(values)) or ()
    yield Finding(source, backward, float(values[index]), index, layer, reverse, step, row)


def _in_state(
    call: StackCall, state: PyTree, number: int, source: str, backward: bool
) -> Iterator[Finding]:
    for part in state:
        rows = np.atleast_2d(np.asarray(part)[number])
        if (found := _first(~np.isfinite(rows))) is not None:
            value, (row, unit) = float(rows[found]), found
            yield Finding(source, backward, value, (unit,), *call.passes[number], None, row)


def _by_gate(gates: tuple[str, ...], *joined: Any) -> Iterator[_Suspect]:
    parts = [np.split(values, len(gates), axis=-1) for values in joined]
    for name, *of_gate in zip(gates, *parts, strict=True):
        yield from (_Suspect(f"gate {name}", values) for values in of_gate)


def _of_direction(
    call: StackCall, params: Mapping[str, AnyArray], layer: int, reverse: bool
) -> dict[str, np.ndarray]:
    """The entries of `params` that belong to one layer and direction."""
    layout = call.config.layout
    names = (layout.name(kind, layer, reverse) for kind in layout.layer_shapes(layer))
    return {name: np.asarray(params[name]) for name in names}


def _rounded(call: StackCall, values: AnyArray) -> np.ndarray:
    """In the dtype of the products, where float16 overflows long before the float32 state."""
    with np.errstate(over="ignore"):
        return np.asarray(values).astype(call.dtype)


def _first(mask: np.ndarray) -> tuple[int, ...] | None:
    if not mask.any():
        return None
    return tuple(int(i) for i in np.unravel_index(mask.argmax(), mask.shape))
