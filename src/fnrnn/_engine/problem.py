"""What a back end is given: one layer, with all of its directions.

A *sequence* array has batch axes, the time axis somewhere among them, and a last axis of features.
A *row* array has the same batch axes without time. There may be any number of batch axes, so
unbatched input, `batch_first` and `vmap` need no transposes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from fnrnn._cells.cell import Arrays
from fnrnn._engine.masks import valid_steps
from fnrnn._program.program import Program
from fnrnn._tracing.cells import BuiltIn


@dataclass(frozen=True)
class Layer:
    """The static part of a problem.

    Attributes:
        reverse: One entry for each direction. They all take the same `step`.
        repeats: How often a loop around the call makes it, as far as that is known.
        members: How many problems `vmap` gives one call of a kernel.
        shares_weights: Whether they all read the same weights, which are then not mapped.
        dead_states: For a backward pass, the states whose gradient is absent at every step.
    """

    step: Program | BuiltIn
    reverse: tuple[bool, ...]
    time_axis: int
    repeats: int = 1
    members: int = 1
    shares_weights: bool = False
    dead_states: tuple[int, ...] = ()

    @property
    def built_in(self) -> BuiltIn | None:
        return self.step if isinstance(self.step, BuiltIn) else None

    @property
    def program(self) -> Program:
        return self.step.program if isinstance(self.step, BuiltIn) else self.step

    @property
    def scope(self) -> str:
        """The directions, as profiles and HLO name them."""
        return "+".join("reverse" if reverse else "forward" for reverse in self.reverse)


class Linear(NamedTuple):
    """The arrays of one of a program's matrices."""

    weight: Array
    bias: Array | None = None


class Inputs(NamedTuple):
    """The arrays of a problem. From `states` on, a tuple has one entry for each direction.

    Attributes:
        xs: The program's sequences, all of one dtype.
        invariants: What it reads at every step. These and all states are row arrays of the
            program's dtype.
        states: The initial states.
        weights: For each of its matrices. They have the sequences' dtype, or for a back end that
            `reads_halves` they may share a half type beside float32.
        reset_states: What a restart puts in the states' place. None is zeros.
        restarts: See `masks.Prepared`, as for the next two. None of them has a feature axis.
    """

    xs: Arrays
    invariants: Arrays
    states: tuple[Arrays, ...]
    weights: tuple[tuple[Linear, ...], ...]
    reset_states: tuple[Arrays, ...] | None = None
    restarts: Arrays | None = None
    lengths: Array | None = None
    mask: Array | None = None

    @property
    def leading_shape(self) -> tuple[int, ...]:
        """The leading axes of a sequence."""
        return self.xs[0].shape[:-1]

    def valid(self, time_axis: int) -> Array | None:
        """A sequence with no feature axis that is false in padding, or None if there is none."""
        return valid_steps(self.lengths, self.mask, self.leading_shape[time_axis], time_axis)

    def promoted(self) -> "Inputs":
        """With weights of the sequences' dtype."""
        weights = jax.tree.map(lambda weight: weight.astype(self.xs[0].dtype), self.weights)
        return self._replace(weights=weights)


class Outputs(NamedTuple):
    """Each output with its directions side by side, and their final states.

    All are of the program's dtype. As gradients, an entry of `ys` is None if it is zero.
    """

    ys: Arrays
    states: tuple[Arrays, ...]

    @property
    def live(self) -> tuple[bool, ...]:
        return tuple(y is not None for y in self.ys)


RunLayer = Callable[[Layer, Inputs], Outputs]

# For each direction, a sequence with the program's `saved` side by side, and zeros in padding. None
# if there is nothing to save.
Saved = tuple[Array | None, ...]
