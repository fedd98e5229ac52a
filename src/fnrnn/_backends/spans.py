"""The steps of a user's scan, and running them a span at a time."""

import math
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
    """All the inputs and their masks, with time first.

    The flags are as the user gave them: numbers or booleans, which may lack the last axes of the
    batch. They are prepared for one span at a time, so that no copy of them is as long as they are.

    Attributes:
        lengths: int32 from 0 to the number of steps.
    """

    xs: Any
    lengths: Array | None
    mask: Array | None
    resets: Array | None

    @property
    def is_ragged(self) -> bool:
        return self.lengths is not None or self.mask is not None

    @property
    def batch(self) -> tuple[int, ...]:
        shapes = [flags.shape[1:] for flags in (self.mask, self.resets) if flags is not None]
        return max([*shapes, () if self.lengths is None else self.lengths.shape], key=len)

    def real(self) -> tuple[Array | None, Array | None]:
        """`lengths` and `mask` for the whole batch. If both were given, the mask says it all."""
        lengths = None if self.lengths is None else _spread(self.lengths, self.batch)
        if self.mask is None:
            return lengths, None
        return None, masks.valid_steps(lengths, self.flags(self.mask), self.mask.shape[0], 0)

    def flags(self, given: Array) -> Array:
        """`mask` or `resets`, as booleans for the whole batch."""
        return _spread(given.astype(bool), (given.shape[0], *self.batch))


class Span(NamedTuple):
    """Some of the steps, with masks that have the whole batch.

    Attributes:
        lengths: From 0 to the number of these steps. It is never given with `mask`.
        mask: False where a step does not exist.
        restart: True where the state is reset, before the loop takes that step.
    """

    xs: Any
    lengths: Array | None
    mask: Array | None
    restart: Array | None

    def valid(self, length: int) -> Array | None:
        return masks.valid_steps(self.lengths, self.mask, length, 0)


# Runs a span from a state, and gives the last state and the outputs.
RunSpan = Callable[[Loop, Any, Span], tuple[Any, Any]]


def checkpointed(
    run: RunSpan, size: int | None, loop: Loop, state: Any, steps: Steps
) -> tuple[Any, Any]:
    """Run chunks of `size` steps, which the backward pass recomputes. None is no chunks."""
    if size is None or loop.length == 0:
        return _at_once(run, loop, state, steps)
    if not steps.is_ragged and not isinstance(loop.length, int):  # Zeros fill the last chunk.
        steps = steps._replace(mask=jnp.ones(loop.length, bool))
    chunk, carry, sequences = _as_chunks(run, loop, state, steps)
    (state, _), ys = chunks.scan(chunk, carry, sequences, size, loop.length, 0, loop.reverse)
    return state, ys


def flag_bytes(steps: Steps) -> int:
    """About what a span takes for each step, to prepare its `mask` and `resets`."""
    return 0 if steps.mask is None and steps.resets is None else 8 * math.prod(steps.batch)


def block_size(bytes_per_step: Any, loop: Loop) -> int | None:
    """How many steps inference takes at a time, if they need so much each. None is all."""
    if any(map(jax.export.is_symbolic_dim, (bytes_per_step, loop.length))):
        return None
    if bytes_per_step * loop.length <= BLOCK_BYTES or loop.length == 1:
        return None
    return max(BLOCK_BYTES // bytes_per_step, 1)


def in_blocks(
    run: RunSpan, size: int | None, loop: Loop, state: Any, steps: Steps
) -> tuple[Any, Any]:
    """Run blocks of `size` steps for inference, and write their outputs in place.

    Nothing as long as the sequence is made. A gradient of this would be slow, though: each block
    would add to a whole sequence.
    """
    if size is None or size >= loop.length:
        return _at_once(run, loop, state, steps)
    chunk, state, sequences = _as_chunks(run, loop, state, steps)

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
    ((state, _), ys), _ = lax.scan(next_block, (state, ys), jnp.arange(whole, dtype=jnp.int32))
    return state, ys


def _at_once(run: RunSpan, loop: Loop, state: Any, steps: Steps) -> tuple[Any, Any]:
    return run(loop, state, _span(steps, loop, waiting=None)[0])


def _as_chunks(run: RunSpan, loop: Loop, state: Any, steps: Steps) -> tuple[chunks.Chunk, Any, Any]:
    """A function of one span, its first carry, and the sequences to cut for it."""

    def chunk(carry: Any, start: Array, sequences: tuple[Array, Steps]) -> tuple[Any, Any]:
        (state, waiting), (counter, part) = carry, sequences
        short = loop._replace(length=len(counter))
        if steps.lengths is not None:
            part = part._replace(lengths=jnp.clip(steps.lengths - start, 0, short.length))
        span, waiting = _span(part, short, waiting)
        state, ys = run(short, state, span)
        return (state, waiting), ys

    waiting = None
    if loop.reverse and steps.resets is not None:
        # Like a real one, so that it is sharded as it will be.
        waiting = jnp.zeros_like(reset_at_first_step(steps, False))
    return chunk, (state, waiting), (jnp.zeros((loop.length, 0)), steps._replace(lengths=None))


def _span(steps: Steps, loop: Loop, waiting: Array | None) -> tuple[Span, Array | None]:
    """Prepare the masks of some steps.

    In reverse, a reset restarts the next real step that the loop takes, which may lie in another
    span. `waiting` says for which rows one is due, before these steps and then after them.
    """
    (lengths, mask), restart = steps.real(), None
    if steps.resets is not None:
        restart = masks.restarts(steps.flags(steps.resets), lengths, mask, 0, loop.reverse)
    if restart is not None and waiting is not None:
        time, exists = jnp.full_like(waiting, loop.length - 1, jnp.int32), True
        if steps.is_ragged:
            time, exists = masks.first_real(lengths, mask, reverse=True)
        is_first = lax.broadcasted_iota(jnp.int32, restart.shape, 0) == time[None]
        restart |= is_first & (waiting & exists)[None]
        waiting = reset_at_first_step(steps, waiting)
    return Span(steps.xs, lengths, mask, restart), waiting


def reset_at_first_step(steps: Steps, otherwise: Array | bool) -> Array:
    """Whether each row's earliest real step has a reset, or if it has no real step, `otherwise`."""
    assert steps.resets is not None
    if not steps.is_ragged:
        return steps.flags(steps.resets)[0]
    time, exists = masks.first_real(*steps.real(), reverse=False)
    return jnp.where(exists, masks.at_time(steps.flags(steps.resets), time), otherwise)


def _spread(array: Array, shape: tuple[int, ...]) -> Array:
    return jnp.broadcast_to(lax.expand_dims(array, range(array.ndim, len(shape))), shape)
