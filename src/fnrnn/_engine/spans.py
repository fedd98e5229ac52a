"""The steps of a user's scan, and running them a span at a time."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._base.types import PyTree
from fnrnn._engine import chunks, masking
from fnrnn._engine.masks import Masks, Prepared

StepFunction = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]

# What inference may hold for one block of steps. XLA can need about twice the estimate.
BLOCK_BYTES = 12 << 20


class Loop(NamedTuple):
    """`lax.scan`'s static arguments."""

    length: int  # Under `jax.export`, it may be symbolic.
    reverse: bool
    unroll: int | bool

    def __call__(self, f: StepFunction, state: PyTree, xs: PyTree) -> tuple[PyTree, PyTree]:
        if isinstance(self.length, int):
            return lax.scan(f, state, xs, *self)
        xs = (xs, jnp.zeros((self.length, 0)))  # Only an array can tell it a symbolic length.
        return lax.scan(lambda state, x: f(state, x[0]), state, xs, None, *self[1:])


class ScanProblem(NamedTuple):
    """A scan over flat lists of states and inputs. Its `masks` are normalised, with time first.

    If it is a span of a longer one in reverse, `waiting` has the rows whose restart is still due.
    """

    loop: Loop
    checkpoint_every: int | None
    init: list[Array]
    xs: list[Array]
    masks: Masks
    waiting: Array | None = None


class Span(NamedTuple):
    """Some of a scan's steps, with their masks prepared for the whole batch.

    It also has the masks as they were `given`, and what was `waiting` as in `ScanProblem`.
    """

    loop: Loop
    xs: list[Array]
    masks: Prepared
    given: Masks
    waiting: Array | None

    def problem(self, init: list[Array]) -> ScanProblem:
        """A scan over just these steps."""
        return ScanProblem(self.loop, None, init, self.xs, self.given, self.waiting)

    @property
    def valid(self) -> Array | None:
        return self.masks.valid(self.loop.length, 0)

    @property
    def restart(self) -> Array | None:
        return None if self.masks.restarts is None else self.masks.restarts[0]


# The last states and the outputs.
Results = tuple[list[Array], PyTree]
# Runs a span from these states.
RunSpan = Callable[[list[Array], Span], Results]
# Between two spans: the states, and in reverse the rows whose restart is still due.
_Carry = tuple[list[Array], Array | None]


def checkpointed(run: RunSpan, problem: ScanProblem) -> Results:
    """Run chunks of `checkpoint_every` steps, which the backward pass recomputes."""
    loop, size, masks = problem.loop, problem.checkpoint_every, problem.masks
    if size is None or loop.length == 0:
        return _at_once(run, problem)
    if not masks.is_ragged and not isinstance(loop.length, int):  # Zeros fill the last chunk.
        problem = problem._replace(masks=masks._replace(mask=jnp.ones(loop.length, bool)))
    chunk, carry, sequences = _as_chunks(run, problem)
    (state, _), ys = chunks.scan(chunk, carry, sequences, size, loop.length, 0, loop.reverse)
    return state, ys


def flag_bytes(masks: Masks) -> int:
    """About what a span takes for each step, to prepare its `mask` and `resets`."""
    return 0 if masks.mask is None and masks.resets is None else 8 * math.prod(masks.batch)


def block_size(bytes_per_step: int, loop: Loop) -> int | None:
    """How many steps inference takes at a time, if they need so much each. None is all."""
    if any(map(jax.export.is_symbolic_dim, (bytes_per_step, loop.length))):
        return None
    if bytes_per_step * loop.length <= BLOCK_BYTES or loop.length == 1:
        return None
    return max(BLOCK_BYTES // bytes_per_step, 1)


def in_blocks(run: RunSpan, size: int | None, problem: ScanProblem) -> Results:
    """Run blocks of up to `size` steps for inference, and write their outputs in place.

    Nothing as long as the sequence is made. A gradient of this would be slow, though: each block
    would add to a whole sequence.
    """
    loop = problem.loop
    if size is None or size >= loop.length:
        return _at_once(run, problem)
    chunk, state, sequences = _as_chunks(run, problem)

    def run_block(state: _Carry, start: Array | int, count: int) -> tuple[_Carry, PyTree]:
        part = jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, count), sequences)
        return chunk(state, start, part)

    def next_block(carry: tuple[_Carry, PyTree], number: Array) -> tuple[PyTree, None]:
        start = (whole - 1 - number) * size if loop.reverse else first + number * size
        state, new = run_block(carry[0], start, size)
        ys = jax.tree.map(
            lambda y, n: lax.dynamic_update_slice_in_dim(y, n, start, 0), carry[1], new
        )
        return (state, ys), None

    # If all blocks can be equal, XLA compiles one and not two.
    if even := next((n for n in range(size, size // 2, -1) if loop.length % n == 0), None):
        starts = jnp.arange(0, loop.length, even, dtype=jnp.int32)
        (state, _), ys = lax.scan(
            partial(run_block, count=even), state, starts, reverse=loop.reverse
        )
        return state, jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)
    whole = (loop.length - 1) // size
    first = loop.length - whole * size  # The first block is the short one.
    state, ys = run_block(state, whole * size if loop.reverse else 0, first)
    room = (whole * size, 0) if loop.reverse else (0, whole * size)
    ys = jax.tree.map(lambda y: jnp.pad(y, [room] + [(0, 0)] * (y.ndim - 1)), ys)
    ((state, _), ys), _ = lax.scan(next_block, (state, ys), jnp.arange(whole, dtype=jnp.int32))
    return state, ys


def _at_once(run: RunSpan, problem: ScanProblem) -> Results:
    masks, _ = _prepare(problem.masks, problem.loop, problem.waiting)
    return run(problem.init, Span(problem.loop, problem.xs, masks, problem.masks, problem.waiting))


def _as_chunks(run: RunSpan, problem: ScanProblem) -> tuple[chunks.Chunk, _Carry, PyTree]:
    """A function of one span, its first carry, and the sequences to cut for it."""
    loop, whole = problem.loop, problem.masks

    def chunk(carry: _Carry, start: Array | int, sequences: PyTree) -> tuple[_Carry, PyTree]:
        (state, waiting), (counter, xs, mask, resets) = carry, sequences
        short, lengths = loop._replace(length=len(counter)), whole.lengths
        if lengths is not None:
            lengths = jnp.clip(lengths - start, 0, short.length)
        given = Masks(lengths, mask, resets)
        masks, still_waiting = _prepare(given, short, waiting)
        state, ys = run(state, Span(short, xs, masks, given, waiting))
        return (state, still_waiting), ys

    waiting = problem.waiting
    if waiting is None and loop.reverse and whole.resets is not None:
        # Like a real one, so that it is sharded as it will be.
        waiting = jnp.zeros_like(whole.resets_at_first_real(otherwise=False))
    counter = jnp.zeros((loop.length, 0))  # It tells a span's length, even with no inputs.
    return chunk, (problem.init, waiting), (counter, problem.xs, whole.mask, whole.resets)


def _prepare(masks: Masks, loop: Loop, waiting: Array | None) -> tuple[Prepared, Array | None]:
    """Prepare the masks of some steps.

    In reverse, a reset restarts the next real step that the loop takes, which may lie in another
    span. `waiting` says for which rows one is due, before these steps and then after them.
    """
    prepared = masks.over_whole_batch().prepared(0, [loop.reverse])
    if prepared.restarts is None or waiting is None:
        return prepared, waiting
    (restart,) = prepared.restarts
    time, exists = jnp.full_like(waiting, loop.length - 1, jnp.int32), True
    if masks.is_ragged:
        time, exists = masking.first_real(prepared.lengths, prepared.mask, reverse=True)
    is_first = lax.broadcasted_iota(jnp.int32, restart.shape, 0) == time[None]
    restart |= is_first & (waiting & exists)[None]
    return prepared._replace(restarts=(restart,)), masks.resets_at_first_real(otherwise=waiting)
