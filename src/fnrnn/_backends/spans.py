"""The steps of a user's scan, and running them a span at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._backends import chunks, masks

Function = Callable[[Any, Any], tuple[Any, Any]]

# What inference may hold for one block of steps. XLA can need about twice the estimate.
BLOCK_BYTES = 12 << 20


class Loop(NamedTuple):
    """`lax.scan`'s static arguments."""

    length: Any  # An int, or symbolic.
    reverse: bool
    unroll: int | bool

    def __call__(self, f: Function, state: Any, xs: Any) -> tuple[Any, Any]:
        if isinstance(self.length, int):
            return lax.scan(f, state, xs, *self)
        xs = (xs, jnp.zeros((self.length, 0)))  # Only an array can tell it a symbolic length.
        return lax.scan(lambda state, x: f(state, x[0]), state, xs, None, *self[1:])


class Steps(NamedTuple):
    """The inputs and their masks, with time first and the whole batch.

    Attributes:
        lengths: From 0 to the number of steps. It is never given with `mask`.
        mask: False where a step does not exist.
        restart: True where the state is reset, before the loop takes that step.
    """

    xs: Any
    lengths: Array | None
    mask: Array | None
    restart: Array | None

    @property
    def is_ragged(self) -> bool:
        return self.lengths is not None or self.mask is not None

    @property
    def batch(self) -> tuple[int, ...]:
        """That of ragged steps."""
        return jnp.shape(self.lengths) if self.mask is None else self.mask.shape[1:]

    def valid(self, length: int) -> Array | None:
        return masks.valid_steps(self.lengths, self.mask, length, 0)

    def ever_valid(self) -> Array:
        """Which rows of ragged steps have a real one."""
        return masks.first_real(self.lengths, self.mask, reverse=False)[1]


# Runs some steps from a state, and gives the last state and the outputs.
RunSteps = Callable[[Loop, Any, Steps], tuple[Any, Any]]


def checkpointed(
    run: RunSteps, size: int | None, loop: Loop, state: Any, steps: Steps
) -> tuple[Any, Any]:
    """Run chunks of `size` steps, which the backward pass recomputes. None is no chunks."""
    if size is None or loop.length == 0:
        return run(loop, state, steps)
    if not steps.is_ragged and not isinstance(loop.length, int):  # Zeros fill the last chunk.
        steps = steps._replace(mask=jnp.ones(loop.length, bool))
    chunk, sequences = _as_chunks(run, loop, steps)
    return chunks.scan(chunk, state, sequences, size, loop.length, 0, loop.reverse)


def block_size(bytes_per_step: Any, loop: Loop) -> int | None:
    """How many steps inference takes at a time, if they need so much each. None is all."""
    if any(map(jax.export.is_symbolic_dim, (bytes_per_step, loop.length))):
        return None
    if bytes_per_step * loop.length <= BLOCK_BYTES or loop.length == 1:
        return None
    return max(BLOCK_BYTES // bytes_per_step, 1)


def in_blocks(
    run: RunSteps, size: int | None, loop: Loop, state: Any, steps: Steps
) -> tuple[Any, Any]:
    """Run blocks of `size` steps for inference, and write their outputs in place.

    Nothing as long as the sequence is made. A gradient of this would be slow, though: each block
    would add to a whole sequence.
    """
    if size is None or size >= loop.length:
        return run(loop, state, steps)
    chunk, sequences = _as_chunks(run, loop, steps)

    def run_block(state: Any, start: Any, count: int) -> tuple[Any, Any]:
        part = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, count), sequences)
        return chunk(state, start, part)

    def next_block(carry: Any, number: Array) -> tuple[Any, None]:
        start = (whole - 1 - number) * size if loop.reverse else first + number * size
        state, new = run_block(carry[0], start, size)
        ys = jax.tree.map(
            lambda y, n: lax.dynamic_update_slice_in_dim(y, n, start, 0), carry[1], new
        )
        return (state, ys), None

    whole = (loop.length - 1) // size
    first = loop.length - whole * size  # The first block is the short one.
    state, ys = run_block(state, whole * size if loop.reverse else 0, first)
    room = (whole * size, 0) if loop.reverse else (0, whole * size)
    ys = jax.tree.map(lambda y: jnp.pad(y, [room] + [(0, 0)] * (y.ndim - 1)), ys)
    return lax.scan(next_block, (state, ys), jnp.arange(whole, dtype=jnp.int32))[0]


def _as_chunks(run: RunSteps, loop: Loop, steps: Steps) -> tuple[chunks.Chunk, Any]:
    """A function of one span, and the sequences to cut for it."""

    def chunk(state: Any, start: Array, sequences: tuple[Array, Steps]) -> tuple[Any, Any]:
        count, part = len(sequences[0]), sequences[1]
        if steps.lengths is not None:
            part = part._replace(lengths=jnp.clip(steps.lengths - start, 0, count))
        return run(loop._replace(length=count), state, part)

    # The first tells a span's length.
    return chunk, (jnp.zeros((loop.length, 0)), steps._replace(lengths=None))
