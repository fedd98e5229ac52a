"""Making arrays agree about the mesh, where JAX keeps sharding in their types.

That is so under explicit mesh axes and inside `shard_map`. Elsewhere these functions do nothing.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import varying_axes


def explicit_sharding(array: Array) -> NamedSharding | None:
    """The sharding in the array's type, if its mesh has explicit axes."""
    sharding = jax.typeof(array).sharding
    return sharding if sharding.mesh.explicit_axes else None


def shard_like(arrays: PyTree, model: Array, axes: Mapping[int, int]) -> PyTree:
    """Shard each axis `i` in `axes` as axis `axes[i]` of `model` is, and replicate the others."""

    def reshard(array: Array) -> Array:
        sharding = explicit_sharding(model) or explicit_sharding(array)
        if sharding is None:
            return array
        source = jax.typeof(model).sharding.spec
        spec = PartitionSpec(*(source[axes[i]] if i in axes else None for i in range(array.ndim)))
        return jax.sharding.reshard(array, NamedSharding(sharding.mesh, spec))

    return jax.tree.map(reshard, arrays)


def broadcast_like(
    array: Array, leading_shape: tuple[int, ...], model: Array, axes: Mapping[int, int]
) -> Array:
    """`shard_like`, for an array whose leading axes are first broadcast to `leading_shape`.

    The gradient of a broadcast is then summed on each shard, and not gathered first.
    """
    shape, sharding = (*leading_shape, array.shape[-1]), explicit_sharding(model)
    if sharding is None or array.shape == shape:
        return shard_like(jnp.broadcast_to(array, shape), model, axes)
    array = jax.sharding.reshard(array, NamedSharding(sharding.mesh, PartitionSpec()))
    spec = PartitionSpec(
        *(sharding.spec[axes[i]] if i in axes else None for i in range(len(shape)))
    )
    return jnp.broadcast_to(array, shape, out_sharding=NamedSharding(sharding.mesh, spec))


def shard_together(*arrays: Array) -> Sequence[Array]:
    """The operands of a `where`, which refuses arrays of one shape that are sharded differently."""
    shaped = [array for array in arrays if jnp.ndim(array)]
    if not any(map(explicit_sharding, shaped)):
        return arrays
    model = reduce(jnp.logical_or, (jnp.zeros_like(array, bool) for array in shaped))
    sharding = jax.typeof(model).sharding
    return [
        jax.sharding.reshard(array, sharding) if jnp.shape(array) == model.shape else array
        for array in arrays
    ]


def vary_together(arrays: PyTree) -> PyTree:
    """Inside `shard_map`, let every array vary over the mesh axes that any of them varies over.

    A replicated weight's gradient is then summed over the devices once, where this was called.
    """
    union = frozenset().union(*map(varying_axes, jax.tree.leaves(arrays)))

    def cast(array: Array) -> Array:
        missing = tuple(sorted(union - varying_axes(array), key=str))
        return lax.pcast(array, missing, to="varying") if missing else array

    return jax.tree.map(cast, arrays)
