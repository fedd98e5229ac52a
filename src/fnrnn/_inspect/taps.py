"""Getting values and their gradients out of a running model, through any of JAX's transforms."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from fnrnn._checks import is_float
from fnrnn._undocumented import Tracer

# It is given one tree for each member of the `vmap`s around the sender.
Receive = Callable[[list[Any]], None]


def send(receive: Receive, tree: Any, along: Any = ()) -> None:
    """Hand over a tree's values, each time that this place runs.

    They go at once, unless they or those `along` with them are traced.
    """
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tracer)]
    if not places and not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(along)):
        return receive([tree])
    traced, fixed = [lax.stop_gradient(leaves[i]) for i in places], dict(enumerate(leaves))
    fixed, last = {i: leaf for i, leaf in fixed.items() if i not in places}, {}

    def rebuild(arrays: list[Any]) -> Any:
        own = fixed | dict(zip(places, arrays, strict=True))
        return structure.unflatten(own[i] for i in range(len(own)))

    def kept(index: int, array: Any) -> Any:
        """A loop would otherwise keep a copy of the weights for each step."""
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return array
        if index not in last or not np.array_equal(last[index], array):
            last[index] = np.array(array)
        return last[index]

    def pick(array: Any, member: tuple[int, ...], is_mapped: tuple[bool, ...]) -> Any:
        return array[tuple(np.compress(is_mapped, member))] if any(is_mapped) else array

    def mapped(sizes: tuple[int, ...], flags: list[tuple[bool, ...]]) -> Callable[..., Any]:
        def callback(*arrays: Any) -> None:
            pairs = list(zip((kept(*pair) for pair in enumerate(arrays)), flags, strict=True))
            receive([rebuild([pick(a, m, own) for a, own in pairs]) for m in np.ndindex(sizes)])

        # JAX's own rule would call back for each member in turn, as if they were steps.
        @custom_vmap
        def call(*arrays: Any) -> tuple[()]:
            jax.debug.callback(callback, *arrays, ordered=True)
            return ()

        @call.def_vmap
        def _(size: int, is_mapped: list[bool], *arrays: Any) -> tuple[tuple[()], tuple[()]]:
            deeper = [(new, *old) for new, old in zip(is_mapped, flags, strict=True)]
            return mapped((size, *sizes), deeper)(*arrays), ()

        return call

    mapped((), [()] * len(traced))(*traced)


def tap(receive: Receive, probe: Any, tree: Any) -> Any:
    """`tree`, whose gradient is handed over in the backward pass, if `probe` has one.

    An array that is in two places has the sum of both gradients in each.
    """
    leaves, structure = jax.tree.flatten(tree)
    floats = {id(leaf): leaf for leaf in leaves if is_float(leaf)}
    keys, zeros = list(map(id, leaves)), jax.tree.leaves(no_gradient(tree))

    def rebuild(arrays: Any, others: list[Any]) -> Any:
        own = dict(zip(floats, arrays, strict=True))
        return structure.unflatten(own.get(k, other) for k, other in zip(keys, others, strict=True))

    @jax.custom_vjp
    def identity(probe: Any, arrays: list[Any]) -> list[Any]:
        return arrays

    def backward(_: None, gradients: list[Any]) -> tuple[None, list[Any]]:
        send(lambda members: receive([rebuild(own, zeros) for own in members]), gradients)
        return None, gradients

    identity.defvjp(lambda probe, arrays: (arrays, None), backward)
    return rebuild(identity(probe, list(floats.values())), leaves)


def no_gradient(tree: Any) -> Any:
    """The gradient of results that nothing depends on."""

    def zeros(leaf: Any) -> np.ndarray:
        dtype = leaf.dtype if is_float(leaf) else jax.dtypes.float0
        return np.broadcast_to(np.zeros((), dtype), jnp.shape(leaf))

    return jax.tree.map(zeros, tree)
