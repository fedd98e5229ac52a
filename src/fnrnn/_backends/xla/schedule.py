"""How the `xla` back end arranges its loops on each platform. No schedule changes the equations.

On a GPU a step costs what its kernel launches cost, and the floor is two: a product, and one
kernel for everything between two products. `python -m benchmarks.gpu.count` shows the effect of
a change here, without a GPU.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._engine.spans import StepFunction

# With more products in its loop, a step is deep.
_DEEP = 4


class Schedule(NamedTuple):
    """How a platform likes its loops.

    Attributes:
        unroll: The most steps in one trip of a loop.
        hoist: Take the input's product out of the forward loop.
        fuse: Steer the compiler to one elementwise kernel a step, which all steps share.
        summed_axis: The axis of a weight that a product in the loop sums over, or None for the one
            that needs no copy. A CPU would transpose an (out, in) weight in every step. A GPU would
            take a second kernel for one row times an (in, out) one.
    """

    unroll: int
    hoist: bool
    fuse: bool
    summed_axis: int | None

    def fitted(self, length: int) -> "Schedule":
        """This schedule, with the `unroll` that takes `length` steps in the fewest launches.

        The caller fills the last trip with padding. Running a remainder outside the loop would
        compile the step up to twice as often. A symbolic length takes one step a trip.
        """
        if jax.export.is_symbolic_dim(length):
            return self._replace(unroll=1)
        if length == 1 and not self.fuse:
            return self._replace(unroll=1, summed_axis=None)

        def launches(size: int) -> int:
            # Two a step, three a trip to stack and count, and one more to mask any padding.
            masking = 1 if length % size else 0
            return -(-length // size) * (2 * size + 3 + masking)

        return self._replace(unroll=min(range(1, self.unroll + 1), key=launches))

    def for_products(self, count: int) -> "Schedule":
        """This schedule for a step with so many products in its loop.

        A deep step needs few turns in a trip to hide the trip's own launches, and each turn takes
        time to compile.
        """
        if count <= _DEEP:
            return self
        return self._replace(unroll=min(self.unroll, max(self.unroll * _DEEP // count, 4)))

    def of_product(self, number: int, count: int) -> "Schedule":
        """That of one of a step's products, by its turn.

        Between the small products of a deep step, XLA does better alone: it takes the elementwise
        work into the products.
        """
        return self._replace(fuse=False) if count > _DEEP and number else self

    def scan(
        self, step: StepFunction, carry: PyTree, xs: PyTree, reverse: bool = False
    ) -> tuple[PyTree, PyTree]:
        """`lax.scan` over whole trips of `unroll` steps.

        `lax.scan` gives each step of a trip its offset as a constant, so each gets a kernel of
        its own. With `fuse` the offsets are data, which halves the time to compile.
        """
        size = self.unroll
        length = jax.tree.leaves(xs)[0].shape[0]
        if length == 1 and not self.fuse:
            return scan_once(step, carry, xs)
        if not self.fuse or size == 1:
            return lax.scan(step, carry, xs, reverse=reverse, unroll=size)
        offsets = lax.optimization_barrier(list(np.arange(size, dtype=np.uint32)))

        @jax.jit
        def step_at(carry: PyTree, block: PyTree, offset: Array) -> tuple[PyTree, PyTree]:
            pick = partial(lax.dynamic_index_in_dim, index=offset, keepdims=False)
            return step(carry, jax.tree.map(pick, block))

        def trip(carry: PyTree, block: PyTree) -> tuple[PyTree, PyTree]:
            ys = [None] * size
            for index in reversed(range(size)) if reverse else range(size):
                carry, ys[index] = step_at(carry, block, offsets[index])
            return carry, jax.tree.map(lambda *a: jnp.stack(a), *ys)

        blocks = jax.tree.map(lambda a: a.reshape(len(a) // size, size, *a.shape[1:]), xs)
        # XLA dissolves a loop of one trip. Fusing its steps with what lies around them would
        # then take ten times as long to compile.
        fence = lax.optimization_barrier if length == size else lambda arrays: arrays
        carry, ys = fence(lax.scan(trip, carry, fence(blocks), reverse=reverse))
        return carry, jax.tree.map(lambda a: lax.collapse(a, 0, 2), ys)

    def weight(self, weight: Array, axis: int) -> tuple[Array, int]:
        """A weight and its summed axis, to fit what `operand` gives. Call it outside the loop."""
        if self.summed_axis not in (None, axis):
            weight, axis = weight.T, 1 - axis
        return widen(weight, 0, _aligned(weight.shape[-1])) if self.fuse else weight, axis

    def operand(self, parts: Arrays, dtype: DTypeLike, state: Arrays) -> tuple[Array, Arrays]:
        """`parts` side by side in `dtype`, ready for a step's product, and `state` unchanged.

        With `fuse`, one kernel writes them all. Left alone, XLA gives the state a kernel of its
        own, or recomputes it from the top of the trip in every step. A barrier makes it write
        each array. It writes arrays together only if they have one shape and none is a
        concatenation, so the parts are padded and summed, and the state is padded to match.
        Zeros may follow the last part.
        """
        if not self.fuse:
            return lax.concatenate(parts, parts[0].ndim - 1).astype(dtype), state
        sizes = [part.shape[-1] for part in parts]
        width = _aligned(sum(sizes))
        first, *others = (widen(part, sum(sizes[:i]), width) for i, part in enumerate(parts))
        joined = sum(others, first).astype(dtype)
        # A projected state has a width of its own, and comes from a product, not from this kernel.
        riders = [
            widen(s, 0, width) if s.shape[-1] in sizes and s is not joined else None for s in state
        ]
        written, riders = lax.optimization_barrier((joined, riders))
        return written, tuple(
            written if s is joined else s if rider is None else rider[..., : s.shape[-1]]
            for s, rider in zip(state, riders, strict=True)
        )


CPU = Schedule(unroll=1, hoist=False, fuse=False, summed_axis=0)
ACCELERATOR = Schedule(unroll=20, hoist=True, fuse=True, summed_axis=1)


def for_platform(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """`function(schedule, *arguments)`, for the platform that the program is lowered for."""
    on_cpu, elsewhere = partial(function, CPU), partial(function, ACCELERATOR)
    return lax.platform_dependent(*arguments, cpu=on_cpu, default=elsewhere)


def scan_once(
    step: StepFunction, carry: PyTree, xs: PyTree, reverse: bool = False
) -> tuple[PyTree, PyTree]:
    """`lax.scan` over one step. XLA would dissolve that loop only after laying out its products."""
    carry, ys = step(carry, jax.tree.map(lambda a: lax.squeeze(a, [0]), xs))
    return carry, jax.tree.map(lambda a: a[None], ys)


def _aligned(width: int) -> int:
    """`width`, up to an eighth larger, so that it can be halved until at most 16 is left.

    XLA splits a product's sum among blocks of threads. A sum that does not divide evenly costs a
    kernel in every step, to pad it.
    """
    return width + -width % (1 << max(width.bit_length() - 4, 0))


def widen(array: Array, start: int, width: int) -> Array:
    """`array` at `start` in a feature axis of `width` zeros."""
    if array.shape[-1] == width:
        return array
    features = (start, width - start - array.shape[-1], 0)
    return lax.pad(array, np.zeros((), array.dtype), [(0, 0, 0)] * (array.ndim - 1) + [features])
