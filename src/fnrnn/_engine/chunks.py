"""Running steps in chunks, which the backward pass recomputes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._engine.problem import Inputs, Layer, Outputs, RunLayer

# An int, or under `jax.export` a symbolic size.
DimSize = Any
# From a state, the time that a chunk starts at, and its sequences, to a state and its outputs.
Chunk = Callable[[PyTree, Array | int, PyTree], tuple[PyTree, PyTree]]


def run(run_steps: RunLayer, checkpoint_every: int | None, layer: Layer, inputs: Inputs) -> Outputs:
    """Run a layer, keeping only every `checkpoint_every`-th state for the backward pass."""
    if checkpoint_every is None:
        return run_steps(layer, inputs)
    length = inputs.leading_shape[layer.time_axis]
    is_symbolic = bool(jax.export.is_symbolic_dim(length))
    if is_symbolic and inputs.lengths is None and inputs.mask is None:
        lengths = jnp.full_like(inputs.states[0][0][..., 0], length, jnp.int32)
        inputs = inputs._replace(lengths=lengths)
    # The directions meet the chunks in opposite orders, so each has a loop of its own.
    states, ys = zip(
        *(
            _run_direction(run_steps, checkpoint_every, layer, inputs, direction)
            for direction in range(len(layer.reverse))
        ),
        strict=True,
    )
    return Outputs(
        jax.tree.map(lambda *directions: jnp.concatenate(directions, axis=-1), *ys), states
    )


def _run_direction(
    run_steps: RunLayer, size: int, layer: Layer, inputs: Inputs, direction: int
) -> tuple[Arrays, Arrays]:
    reverse, axis = layer.reverse[direction], layer.time_axis
    length = inputs.leading_shape[axis]
    layer = replace(layer, reverse=(reverse,), repeats=layer.repeats * -(-length // size))
    only = slice(direction, direction + 1)
    of_direction = inputs._replace(
        weights=inputs.weights[only],
        reset_states=inputs.reset_states and inputs.reset_states[only],
        restarts=inputs.restarts and inputs.restarts[only],
    )

    def chunk(state: Arrays, start: Array | int, sequences: PyTree) -> tuple[Arrays, Arrays]:
        xs, restarts, mask = sequences
        lengths = inputs.lengths
        if lengths is not None:
            lengths = jnp.clip(lengths - start, 0, xs[0].shape[axis])
        part = of_direction._replace(
            xs=xs, states=(state,), restarts=restarts, lengths=lengths, mask=mask
        )
        ys, (state,) = run_steps(layer, part)
        return state, ys

    sequences = (inputs.xs, of_direction.restarts, inputs.mask)
    return scan(chunk, inputs.states[direction], sequences, size, length, axis, reverse)


def scan(
    chunk: Chunk, state: PyTree, sequences: PyTree, size: int, length: int, axis: int, reverse: bool
) -> tuple[PyTree, PyTree]:
    """Run `length` steps, `size` at a time.

    A symbolic length may or may not leave a short chunk, so zeros fill the last one. `chunk` must
    then know those steps for padding.
    """

    def span(state: PyTree, start: int, count: DimSize, steps: int) -> tuple[PyTree, PyTree]:
        """Run `count` chunks of `steps` steps each."""

        def cut(sequence: Array) -> Array:
            part = lax.slice_in_dim(sequence, start, start + count * steps, axis=axis)
            shape = (*part.shape[:axis], count, steps, *part.shape[axis + 1 :])
            return jnp.moveaxis(part.reshape(shape), axis, 0)

        starts = start + steps * jnp.arange(count, dtype=jnp.int32)
        # A loop keeps the compiler from merging the recomputation with the first pass, but a
        # loop of one trip is dissolved.
        body = jax.checkpoint(lambda state, now: chunk(state, *now), prevent_cse=count == 1)
        state, ys = lax.scan(body, state, (starts, jax.tree.map(cut, sequences)), reverse=reverse)
        return state, jax.tree.map(
            lambda y: lax.collapse(jnp.moveaxis(y, 0, axis), axis, axis + 2), ys
        )

    def resized(arrays: PyTree, steps: DimSize) -> PyTree:
        # A gather, since JAX cannot prove which of the two lengths is the greater.
        index = jnp.arange(steps)
        return jax.tree.map(lambda a: jnp.take(a, index, axis, mode="fill", fill_value=0), arrays)

    if jax.export.is_symbolic_dim(length):
        count = (length + size - 1) // size
        sequences = resized(sequences, count * size)
        state, ys = span(state, 0, count, size)
        return state, resized(ys, length)
    whole, left = divmod(length, size)
    spans = [s for s in ((0, whole, size), (whole * size, 1, left)) if s[1] != 0 and s[2] != 0]
    ys = {}
    for start, count, steps in reversed(spans) if reverse else spans:
        state, ys[start] = span(state, start, count, steps)
    in_order = [ys[start] for start, _, _ in spans]
    return state, jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=axis), *in_order)
