"""Between a step's arrays and its program's, which are floats of shape (*batch, features)."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn._base import undocumented
from fnrnn._tracing import components
from fnrnn._tracing.custom import to_rows
from fnrnn._tracing.equations import Value
from fnrnn._tracing.feeds import Feed
from fnrnn._tracing.translation import Translation


def is_read_in_place(translation: Translation, feed: Feed) -> bool:
    """Whether a sequence of the program is an input as it lies in memory."""
    width = feed.features.stop - feed.features.start
    return (
        feed.value.producer is None
        and feed.value.aval.size == math.prod(translation.batch_shape) * width
        and lies_as_rows(translation, feed.value, feed.batch_axes or ())
    )


def lies_as_rows(translation: Translation, value: Value, batch_axes: tuple[int, ...]) -> bool:
    """Whether a program can read or write a value with no copy."""
    long_axes = tuple(axis for axis, size in enumerate(value.aval.shape) if size != 1)
    is_leading = batch_axes == long_axes[: len(batch_axes)]
    return is_leading and value.aval.dtype == translation.program.graph.dtype


def states_as_rows(translation: Translation, states: Sequence[Array]) -> list[Array]:
    """The program's states, from the step's."""
    dtype, batch_shape = translation.program.graph.dtype, translation.batch_shape
    return [
        to_rows(components.component(state, index, dtype), batch_axes, batch_shape, dtype)
        for state, batch_axes in zip(map(jnp.asarray, states), translation.state_axes, strict=True)
        for index in range(components.count(state.dtype))
    ]


def laid_out(translation: Translation, feed: Feed, array: Array, *steps: int) -> Array:
    """A sequence or an invariant. What all rows share has a size of 1 on each batch axis."""
    dtype, batch_shape = translation.program.graph.dtype, translation.batch_shape
    array = components.component(array, feed.component, dtype)
    if feed.batch_axes:
        axes = (*range(len(steps)), *(axis + len(steps) for axis in feed.batch_axes))
        return to_rows(array, axes, (*steps, *batch_shape), dtype)[..., feed.features]
    shape = (*steps, *[1] * len(batch_shape), feed.value.aval.size)
    return jnp.reshape(array, shape)[..., feed.features]


def over_batch(translation: Translation, mask: Array | None, *steps: int) -> Array | None:
    """A mask, with all the batch axes of the program's arrays."""
    if mask is None:
        return None
    shape = (*steps, *translation.batch)
    mask = jnp.broadcast_to(lax.expand_dims(mask, range(mask.ndim, len(shape))), shape)
    return mask.reshape((*steps, *translation.batch_shape))


def results_of_step(
    arrays: Sequence[Array], values: Sequence[Value], batch_axes: Sequence[tuple[int, ...]]
) -> list[Array]:
    """The step's final states or its outputs, from the program's."""
    left, results = iter(arrays), []
    for value, axes in zip(values, batch_axes, strict=True):
        parts = list(itertools.islice(left, components.count(value.aval.dtype)))
        results.append(_as_typed(components.joined(parts, value.aval.dtype), value, axes))
    return results


def _as_typed(array: Array, value: Value, batch_axes: tuple[int, ...]) -> Array:
    """A result, in the shape, dtype and sharding that the step gave it."""
    aval = value.aval
    features = [size for axis, size in enumerate(aval.shape) if axis not in batch_axes]
    first = array.ndim - 1 - len(batch_axes)  # Outputs have time before the batch.
    array = array.reshape((*array.shape[:-1], *features))
    places = [first + axis for axis in batch_axes]
    array = jnp.moveaxis(array, range(first, first + len(places)), places)
    array = undocumented.weakly_typed(array) if aval.weak_type else array
    if not aval.sharding.mesh.explicit_axes:
        return array
    spec = jax.sharding.PartitionSpec(*[None] * first, *aval.sharding.spec)
    return jax.sharding.reshard(array, jax.sharding.NamedSharding(aval.sharding.mesh, spec))
