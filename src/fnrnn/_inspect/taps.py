"""Getting values and their gradients out of a running model, through any of JAX's transforms."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from fnrnn._base.checks import is_float
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._base.undocumented import Tracer

# It is given one tree for each member of the `vmap`s around the sender.
Receive = Callable[[list[Any]], None]


def send(receive: Receive, tree: PyTree, along: PyTree = ()) -> None:
    """Hand over a tree's values, each time that this place runs.

    They go at once, unless they or those `along` with them are traced.
    """
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer)]
    if not places and not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(along)):
        return receive([tree])
    traced, fixed = [lax.stop_gradient(leaves[i]) for i in places], dict(enumerate(leaves))
    fixed, last = {i: leaf for i, leaf in fixed.items() if i not in places}, {}

    def rebuild(arrays: list[AnyArray]) -> PyTree:
        by_index = fixed | dict(zip(places, arrays, strict=True))
        return structure.unflatten(by_index[i] for i in range(len(by_index)))

    def kept(index: int, array: AnyArray) -> PyTree:
        """A loop would otherwise keep a copy of the weights for each step."""
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return array
        if index not in last or not np.array_equal(last[index], array):
            last[index] = np.array(array)
        return last[index]

    def pick(array: AnyArray, member: tuple[int, ...], is_mapped: tuple[bool, ...]) -> PyTree:
        return array[tuple(np.compress(is_mapped, member))] if any(is_mapped) else array

    def mapped(sizes: tuple[int, ...], flags: list[tuple[bool, ...]]) -> Callable[..., tuple[()]]:
        def callback(*arrays: Array) -> None:
            pairs = list(zip((kept(*pair) for pair in enumerate(arrays)), flags, strict=True))
            receive(
                [
                    rebuild([pick(a, m, is_mapped) for a, is_mapped in pairs])
                    for m in np.ndindex(sizes)
                ]
            )

        # JAX's own rule would call back for each member in turn, as if they were steps.
        @custom_vmap
        def call(*arrays: Array) -> tuple[()]:
            jax.debug.callback(callback, *arrays, ordered=True)
            return ()

        @call.def_vmap
        def _(
            size: int, is_mapped: list[bool], *arrays: Iterable[Array]
        ) -> tuple[tuple[()], tuple[()]]:
            deeper = [(new, *old) for new, old in zip(is_mapped, flags, strict=True)]
            return mapped((size, *sizes), deeper)(*arrays), ()

        return call

    mapped((), [()] * len(traced))(*traced)


def tap(receive: Receive, probe: Array | float, tree: PyTree) -> PyTree:
    """`tree`, whose gradient is handed over in the backward pass, if `probe` has one.

    An array that is in two places has the sum of both gradients in each.
    """
    leaves, structure = jax.tree.flatten(tree)
    floats = {id(leaf): leaf for leaf in leaves if is_float(leaf)}
    keys, zeros = list(map(id, leaves)), jax.tree.leaves(no_gradient(tree))

    def rebuild(arrays: Iterable[Array], others: Sequence[object]) -> PyTree:
        by_id = dict(zip(floats, arrays, strict=True))
        return structure.unflatten(
            by_id.get(k, other) for k, other in zip(keys, others, strict=True)
        )

    @jax.custom_vjp
    def identity(probe: Array | float, arrays: list[Array]) -> list[Array]:
        return arrays

    def backward(_: None, gradients: list[Array]) -> tuple[None, list[Array]]:
        send(lambda members: receive([rebuild(member, zeros) for member in members]), gradients)
        return None, gradients

    identity.defvjp(lambda probe, arrays: (arrays, None), backward)
    return rebuild(identity(probe, list(floats.values())), leaves)


def no_gradient(tree: PyTree) -> PyTree:
    """The gradient of results that nothing depends on."""

    def zeros(leaf: AnyArray) -> np.ndarray:
        dtype = leaf.dtype if is_float(leaf) else jax.dtypes.float0
        return np.broadcast_to(np.zeros((), dtype), jnp.shape(leaf))

    return jax.tree.map(zeros, tree)
