"""Guessing which axes of a step's states are its batch.

Each state may have the batch in a place of its own, as (L, B, H) and (H, B) do. So the axes of all
values are sorted into *families*: two axes are in one if an operation carries the first into the
second. A family that the recurrence never mixes could be the batch. These are only guesses, and the
translation proves one right or fails.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from fnrnn._base.types import Shape
from fnrnn._tracing import batch_axes
from fnrnn._tracing.equations import Equation, Value, Varies
from fnrnn._tracing.products import axes_of, is_with_matrix, operand_index
from fnrnn._tracing.step import TracedStep

Axis = tuple[Value, int]


class Batch(NamedTuple):
    """One guess.

    Attributes:
        shape: The batch, which starts with that of the masks.
        masks: How many of its axes the masks have. Every state and output starts with those.
        axes_of: Where a value has the batch's axes that are longer than 1. None if it lacks any.
    """

    shape: Shape
    masks: int
    axes_of: Callable[[Value], tuple[int, ...] | None]

    @property
    def sizes(self) -> Shape:
        return tuple(size for size in self.shape if size != 1)

    def fits_masks(self, value: Value, axes: tuple[int, ...]) -> bool:
        """Whether a value with these batch axes starts with those of the masks."""
        leading = tuple(axis for axis in range(self.masks) if self.shape[axis] != 1)
        has_sizes = value.aval.shape[: self.masks] == self.shape[: self.masks]
        return has_sizes and axes[: len(leading)] == leading


class Families:
    """The families of a step's axes."""

    def __init__(self, step: TracedStep) -> None:
        self._parents: dict[Axis, Axis] = {}
        self._mixed: dict[Equation, list[Axis]] = {}
        for equation in step.equations:
            if equation.varies is Varies.WITH_STATE:
                self._mixed[equation] = self._follow(equation)
        for state, after in zip(step.states, step.after, strict=True):
            for axis in _long_axes(state) if after.varies is Varies.WITH_STATE else ():
                self._join((state, axis), (after, axis))

    def guesses(self, anchor: Value, recurrence: Sequence[Equation], masks: Shape) -> list[Batch]:
        """The likeliest first. `anchor` is the main state, and `masks` is their batch."""
        equations = [equation for equation in recurrence if equation in self._mixed]
        mixed = {self._find(axis) for equation in equations for axis in self._mixed[equation]}
        of_products = set(map(self._find, _kept_by_products(equations)))
        axes = [axis for axis in _long_axes(anchor) if axis >= len(masks)]
        family = {axis: self._find((anchor, axis)) for axis in axes}
        apart = [axis for axis in axes if family[axis] not in mixed]
        apart = [axis for axis in apart if list(family.values()).count(family[axis]) == 1]
        # A state's last axis is far more often its features.
        likely = [a for a in apart if a + 1 < anchor.aval.ndim or family[a] in of_products]
        # If the recurrence mixes rows, this guess shows where.
        hoped = [] if likely or masks else [a for a in axes if family[a] in of_products][:1]
        # Each member of an ensemble has weights of its own, so those are heads and not rows.
        sharing = [axis for axis in likely if family[axis] in of_products] or likely
        shorter = (likely[:count] for count in reversed(range(len(likely))))
        choices = [hoped or likely, sharing, *shorter, [], apart]
        return [self._batch(anchor, masks, axes) for axes in dict.fromkeys(map(tuple, choices))]

    def _batch(self, anchor: Value, masks: Shape, axes: Sequence[int]) -> Batch:
        shape = (*masks, *(anchor.aval.shape[axis] for axis in axes))
        families = [self._find((anchor, axis)) for axis in axes]
        return Batch(shape, len(masks), partial(self._axes_of, shape, len(masks), families))

    def _axes_of(
        self, batch: Shape, masks: int, families: list[Axis], value: Value
    ) -> tuple[int, ...] | None:
        """By its families, or if nothing joins it to the main state, by its first axes."""
        long_axes, sizes = _long_axes(value), tuple(size for size in batch if size != 1)
        own = {self._find((value, axis)): axis for axis in reversed(long_axes) if axis >= masks}
        axes = long_axes[: len(sizes)]
        if all(family in own for family in families):
            axes = [*(axis for axis in long_axes if axis < masks), *map(own.__getitem__, families)]
        return tuple(axes) if tuple(value.aval.shape[axis] for axis in axes) == sizes else None

    def _follow(self, equation: Equation) -> list[Axis]:
        """Join the axes that an equation carries through, and return those that it mixes."""
        operands = [v for v in equation.inputs if v.varies is Varies.WITH_STATE]
        mixed = {(value, axis): None for value in operands for axis in _long_axes(value)}
        lost = []
        for result in equation.outputs:
            for axis in _long_axes(result):
                uses = batch_axes.of_axis(equation, result, axis)
                for value, each in zip(equation.inputs, uses, strict=True):
                    for use in each if value in operands else ():
                        if isinstance(use, int):
                            self._join((value, use), (result, axis))
                            mixed.pop((value, use), None)
                        elif use is batch_axes.LOST:
                            lost.append((result, axis))
        return [*mixed, *lost]

    def _find(self, axis: Axis) -> Axis:
        while axis in self._parents:
            axis = self._parents[axis]
        return axis

    def _join(self, first: Axis, second: Axis) -> None:
        if (first := self._find(first)) != (second := self._find(second)):
            self._parents[second] = first


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.aval.shape) if size != 1]


def _kept_by_products(equations: Iterable[Equation]) -> Iterable[Axis]:
    """The axes along which a product with a matrix has several vectors."""
    for equation in filter(is_with_matrix, equations):
        side = operand_index(equation)
        yield from ((equation.inputs[side], axis) for axis in axes_of(equation, side)[2])
