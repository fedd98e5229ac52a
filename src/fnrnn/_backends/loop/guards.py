"""Keeping a step's masked rows out of its gradients, where JAX computes all rows together.

A masked row's results are dropped, so their gradient is 0. But 0 times an infinite slope is NaN.
That NaN is harmless while it stays in its row. It does harm at a *crossing*: where an operation
reads something that is not the masked row's alone, such as a weight, or a value that other steps
read too. There the gradient is summed over rows and steps. So each crossing gets a guard, which
drops the masked rows' gradient before that sum. No guard changes a value in a real row.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from fnrnn._base.undocumented import varying_axes
from fnrnn._engine import masking
from fnrnn._engine.masks import Masks
from fnrnn._tracing import batch_axes
from fnrnn._tracing.batch_axes import LOST, Use
from fnrnn._tracing.equations import Equation, Replacements, Value, compute, flatten, needed
from fnrnn._tracing.linearity import is_inexact
from fnrnn._tracing.primitives import (
    ADDITIVE,
    BILINEAR,
    CALLS,
    CHECKPOINTS,
    KERNELS,
    LINEAR,
    POINTWISE,
)
from fnrnn._tracing.step import TracedStep

# For some axes of the masks' batch, where an array has them.
BatchPlaces = dict[int, int]


class Flow:
    """Where the values of some equations have the batch's axes.

    Args:
        seeds: For each axis of the batch that is longer than 1, the uses of the results.
        changing: The arguments that change from step to step.
    """

    def __init__(
        self,
        equations: Sequence[Equation],
        seeds: dict[int, list[tuple[Value, Use]]],
        changing: Sequence[Value],
    ) -> None:
        self.equations = equations
        self.uses = {axis: batch_axes.follow(equations, each) for axis, each in seeds.items()}
        self.changing = set(changing)
        for equation in equations:
            if not self.changing.isdisjoint(equation.inputs):
                self.changing.update(equation.outputs)

    @classmethod
    def of_step(cls, step: TracedStep, batch: tuple[int, ...]) -> "Flow":
        results = (*step.after, *step.ys)
        axes = [axis for axis, size in enumerate(batch) if size != 1]
        seeds: dict[int, list[tuple[Value, Use]]] = {
            axis: [(value, axis) for value in results] for axis in axes
        }
        return cls(step.equations, seeds, (*step.states, *step.xs))

    def separate(self, value: Value) -> BatchPlaces:
        """The axes along which a row of `value` reaches only that row of the results."""
        return _only_axes({axis: uses[value] for axis, uses in self.uses.items()})

    def is_separate(self, value: Value) -> bool:
        return len(self.separate(value)) == len(self.uses)

    def shown(self, value: Value) -> BatchPlaces:
        """The axes that are the batch's on some path to the results, whatever other paths do."""
        axes = {a: {u for u in uses[value] if isinstance(u, int)} for a, uses in self.uses.items()}
        return _only_axes(axes)

    def is_lost(self, value: Value) -> bool:
        return any(LOST in uses[value] for uses in self.uses.values())

    def of_equation(self, equation: Equation) -> set[int]:
        """The batch's axes along which all its results that are read are separate."""
        read = [v for v in equation.outputs if any(uses[v] for uses in self.uses.values())]
        return {axis for axis in self.uses if read and all(axis in self.separate(v) for v in read)}

    def of_operands(self, equation: Equation) -> list[BatchPlaces]:
        """Where each operand has those axes."""
        found = {
            a: batch_axes.of_operands(equation, self.uses[a]) for a in self.of_equation(equation)
        }
        indices = range(len(equation.inputs))
        return [_only_axes({axis: each[i] for axis, each in found.items()}) for i in indices]


def _only_axes(uses: Mapping[int, Collection[Use]]) -> BatchPlaces:
    """Those of the batch's axes that have one use, which is an axis."""
    single = {axis: next(iter(each)) for axis, each in uses.items() if len(each) == 1}
    axes = {axis: use for axis, use in single.items() if isinstance(use, int)}
    return axes if len({*axes.values()}) == len(axes) else {}


def aligned(array: Array, axes: BatchPlaces, rank: int) -> Array:
    """An array over just those `axes` of the batch, in their order, laid out for one of `rank`."""
    places = [axes[axis] for axis in sorted(axes)]
    array = jnp.transpose(array, np.argsort(places).tolist())
    return lax.expand_dims(array, [axis for axis in range(rank) if axis not in places])


def mask_for(valid: Array, axes: BatchPlaces, array: Array) -> Array | None:
    """Whether any real row reads each element of `array`. None counts as true everywhere.

    Inside `shard_map`, one device's mask says nothing of an array that all devices share.
    """
    if not varying_axes(valid) <= varying_axes(array):
        return None
    others = tuple(axis for axis in range(valid.ndim) if axis not in axes)
    return aligned(valid.any(others), axes, jnp.ndim(array))


class Guards(NamedTuple):
    """The guards of one step.

    Attributes:
        now: Which rows are real at this step. None if only invariants are to be computed.
        ever: Which rows are real at any step.
        earliest: Which are real at the first step that has any. A step with none repeats that one.
        replaced: The arguments whose masked rows hold a stand-in, which has no gradient.
        repeats_real_steps: Whether a masked row that is `ever` real computes a step that happened.
    """

    flow: Flow
    now: Array | None
    ever: Array
    earliest: Array
    replaced: frozenset[Value] = frozenset()
    repeats_real_steps: bool = False

    @classmethod
    def of_steps(cls, flow: Flow, masks: Masks, reverse: bool) -> "Guards":
        """Those of the invariants. To guard a step, replace `now`."""
        time, ever = masks.first_real(reverse)
        first, _ = masking.first_of_any(time, ever, range(ever.ndim), reverse)
        return cls(flow, None, ever, earliest=ever & (time == first))

    def replacements(self) -> Replacements:
        """For `compute`. What is the same for all rows and steps needs no guard."""
        return {
            equation: partial(self._run, equation)
            for equation in self.flow.equations
            if (equation.varies or self.flow.of_equation(equation))
            and any(value.has_gradient for value in equation.outputs)
        }

    def _run(self, equation: Equation, *operands: Array) -> list[Array]:
        if equation.name in CHECKPOINTS and not equation.original.effects:
            return self._inside_checkpoint(equation, operands)
        count, places = len(self.flow.of_equation(equation)), self.flow.of_operands(equation)
        valid, arrays, crossings = self._valid(bool(equation.varies)), list(operands), []
        for index, (value, axes) in enumerate(zip(equation.inputs, places, strict=True)):
            if not value.has_gradient:
                continue
            if len(axes) < count or (equation.varies and not value.varies):
                crossings.append(index)
            elif not self._is_guarded_before(value, count):
                arrays[index] = masking.detached(
                    mask_for(valid, axes, arrays[index]), arrays[index]
                )
        if not crossings:
            return equation(*arrays)
        if equation.name in BILINEAR:
            arrays = self._finite_factors(equation, places, crossings, arrays)
        elif equation.name in POINTWISE - LINEAR - ADDITIVE:
            return equation(*self._spread(equation, crossings, arrays))
        elif equation.name not in LINEAR | ADDITIVE:
            arrays = self._from_a_real_row(equation, places, arrays)
            for index in crossings:
                # A real step's slope is finite, but some rules give a gradient even for 0.
                rows = self.ever if equation.is_linear else valid
                mask = mask_for(rows, places[index], arrays[index])
                arrays[index] = masking.detached(mask, arrays[index])
        return list(map(partial(self._detached_result, valid), equation.outputs, equation(*arrays)))

    def _valid(self, changes: bool) -> Array:
        return self.now if changes and self.now is not None else self.ever

    def _is_guarded_before(self, value: Value, count: int) -> bool:
        """Whether the masked rows' gradient may go on into `value`, and is dropped later."""
        if value.producer is None:
            return value in self.replaced
        return len(self.flow.of_equation(value.producer)) == count

    def _detached_result(self, valid: Array, value: Value, array: Array) -> Array:
        if not value.has_gradient:
            return array
        return masking.detached(mask_for(valid, self.flow.separate(value), array), array)

    def _finite_factors(
        self,
        equation: Equation,
        places: list[BatchPlaces],
        crossings: list[int],
        arrays: list[Array],
    ) -> list[Array]:
        """One factor's gradient is the result's times the other factor, so that must be finite."""
        arrays = list(arrays)
        for other in (1 - index for index in crossings):
            value, axes = equation.inputs[other], places[other]
            changes = value in self.flow.changing
            if is_inexact(value.aval) and (axes or changes):
                mask = mask_for(self._valid(changes), axes, arrays[other])
                arrays[other] = masking.finite(mask, arrays[other])
        return arrays

    def _spread(self, equation: Equation, crossings: list[int], arrays: list[Array]) -> list[Array]:
        """Give each row its own copy of an elementwise operation's shared operands."""
        (result,), arrays = equation.outputs, list(arrays)
        for index in crossings:
            array = jnp.broadcast_to(arrays[index], result.aval.shape)
            mask = mask_for(self._valid(bool(equation.varies)), self.flow.separate(result), array)
            arrays[index] = masking.detached(mask, array)
        return arrays

    def _from_a_real_row(
        self, equation: Equation, places: list[BatchPlaces], arrays: list[Array]
    ) -> list[Array]:
        """Where no guard can go inside an operation, its masked rows repeat one real row."""
        valid = self._valid(bool(equation.varies) and not self.repeats_real_steps)
        valid = jnp.where(valid.any(), valid, self.earliest)
        # Inside `shard_map`, a device cannot put an earlier step in the place of an input that all
        # devices share. If it has no real row at this step, it then has no real step to repeat.
        invents = bool(equation.varies) and any(
            not varying_axes(valid) <= varying_axes(value.aval) for value in self.flow.changing
        )
        # With one row's flag set, a sum over rows picks that row, on any mesh.
        numbers = jnp.arange(valid.size).reshape(valid.shape)
        is_chosen = numbers == jnp.where(valid, numbers, valid.size).min()

        def repeated(array: Array, axes: BatchPlaces) -> Array:
            if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                return array
            if invents and is_inexact(array) and varying_axes(valid) <= varying_axes(array):
                array = jnp.where(self._valid(changes=True).any(), array, masking.harmless(array))
            if not axes:
                return array
            if (mask := mask_for(valid, axes, array)) is None:
                return array
            chosen = masking.where(mask_for(is_chosen, axes, array), lax.stop_gradient(array))
            chosen = chosen.sum(tuple(axes.values()), keepdims=True).astype(array.dtype)
            return masking.where(mask, array, chosen)

        return list(map(repeated, arrays, places))

    def _inside_checkpoint(self, equation: Equation, operands: Sequence[Array]) -> list[Array]:
        """Guard the body of a `jax.checkpoint`, and keep the checkpoint."""
        pairs = [
            (v, Value(v.aval, v.varies, is_constant=not v.has_gradient)) for v in equation.inputs
        ]
        arguments = [inner for _, inner in pairs]
        results = flatten(equation.params["jaxpr"], arguments, CALLS | KERNELS)
        returned = list(zip(equation.outputs, results, strict=True))
        seeds = {
            axis: [(inner, use) for outer, inner in returned for use in uses[outer]]
            for axis, uses in self.flow.uses.items()
        }
        flow = Flow(needed(results), seeds, [i for v, i in pairs if v in self.flow.changing])
        replacements = self._replace(flow=flow, replaced=frozenset()).replacements()

        def body(*arrays: Array) -> list[Array]:
            return compute(results, dict(zip(arguments, arrays, strict=True)), replacements)

        # A flag for each operand would no longer fit, now that the masks are operands too.
        prevent_cse = bool(np.any(equation.params["prevent_cse"]))
        arrays = jax.checkpoint(body, prevent_cse=prevent_cse, policy=equation.params["policy"])(
            *operands
        )
        valid = self._valid(bool(equation.varies))
        return list(map(partial(self._detached_result, valid), equation.outputs, arrays))
