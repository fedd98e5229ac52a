"""Giving a function another form under differentiation, with absent tangents kept symbolic."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from fnrnn._backends.primitive import varying


def differentiated_as(
    function: Callable[[Any], Any], equal: Callable[[Any], Any], arrays: Any
) -> Any:
    """`function(arrays)`, unless JAX differentiates it. An `equal` function then runs instead."""
    call = jax.custom_jvp(function)

    @partial(call.defjvp, symbolic_zeros=True)
    def _(primals: Any, tangents: Any) -> Any:
        (arrays,), d_arrays, watch = primals, present(tangents), Watch()
        leaves = jax.tree.leaves(arrays)
        results, d_results = jax.jvp(
            varying(lambda arrays: watch(equal(arrays)), arrays),
            [{index: leaves[index] for index in d_arrays}],
            [d_arrays],
        )
        return results, watch.with_absent(results, d_results)

    return call(arrays)


def present(tangents: Any) -> dict[int, Array]:
    """Those of a custom rule's tangents that are not absent, by their flat index."""
    leaves = enumerate(jax.tree.leaves(tangents))
    return {index: tangent for index, tangent in leaves if not isinstance(tangent, SymbolicZero)}


class Watch:
    """Sees which results have no tangent, before `jax.jvp` gives them zeros."""

    def __init__(self) -> None:
        self._present: set[int] = set()

    def __call__(self, results: Any) -> Any:
        identity = jax.custom_jvp(lambda results: results)

        @partial(identity.defjvp, symbolic_zeros=True)
        def _(primals: Any, tangents: Any) -> Any:
            self._present.update(present(tangents))
            return primals[0], tangents[0]

        return identity(results)

    def with_absent(self, results: Any, tangents: Any) -> Any:
        """`tangents`, with those zeros made symbolic again."""
        leaves, structure = jax.tree.flatten(results)
        pairs = enumerate(zip(leaves, jax.tree.leaves(tangents), strict=True))
        return structure.unflatten(
            tangent if index in self._present else zero_from_primal(result, symbolic_zeros=True)
            for index, (result, tangent) in pairs
        )
