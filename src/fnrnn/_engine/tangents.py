"""Giving a function another form under differentiation.

`jax.custom_jvp` will not do. If `vmap` meets it before the derivative does, JAX takes the mapped
axes of the rule's results to be the function's, and where they differ the numbers are silently
wrong. So this is a primitive, which puts every result's mapped axis first. It also keeps an absent
tangent symbolic.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import jax
from jax import Array
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from fnrnn._base import undocumented
from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import ClosedJaxpr, LinearOperand, Rules
from fnrnn._engine.primitive import can_unmap, transposed, varying

Flat = Callable[[list[Array]], list[Array]]
# From the operands, and those of their tangents that are present by their flat index, to the
# results and a list of their tangents, in which None is absent.
TangentRule = Callable[[PyTree, dict[int, Array]], tuple[PyTree, list[Array | None]]]


def differentiated_as(
    function: Callable[[PyTree], PyTree], equal: Callable[[PyTree], PyTree], arrays: PyTree
) -> PyTree:
    """`function(arrays)`, unless JAX differentiates it. An `equal` function then runs instead."""
    structure = jax.tree.structure(arrays)
    return _call(
        function, _As(lambda flat: jax.tree.leaves(equal(structure.unflatten(flat)))), arrays
    )


def differentiated_by(
    function: Callable[[PyTree], PyTree], rule: TangentRule, arrays: PyTree, maps: bool
) -> PyTree:
    """`function(arrays)`, with a rule for its tangents, which `vmap` keeps only if it `maps`."""
    structure = jax.tree.structure(arrays)

    def flat_rule(
        flat: list[Array], tangents: dict[int, Array]
    ) -> tuple[list[Array], list[Array | None]]:
        results, d_results = rule(structure.unflatten(flat), tangents)
        return jax.tree.leaves(results), d_results

    return _call(function, _By(flat_rule, maps), arrays)


class Watch:
    """Sees which results have no tangent, before `jax.jvp` gives them zeros."""

    def __init__(self) -> None:
        self._present: set[int] = set()

    def __call__(self, results: PyTree) -> PyTree:
        identity = jax.custom_jvp(lambda results: results)

        @partial(identity.defjvp, symbolic_zeros=True)
        def _(primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
            leaves = enumerate(jax.tree.leaves(tangents))
            self._present.update(i for i, leaf in leaves if not isinstance(leaf, SymbolicZero))
            return primals[0], tangents[0]

        return identity(results)

    def present(self, tangents: PyTree) -> list[Array | None]:
        """The leaves of `tangents`, with None for those zeros."""
        leaves = enumerate(jax.tree.leaves(tangents))
        return [tangent if index in self._present else None for index, tangent in leaves]


@dataclass(frozen=True, eq=False)
class _As:
    equal: Flat

    def jvp(
        self, arrays: list[Array], tangents: dict[int, Array]
    ) -> tuple[list[Array], list[Array | None]]:
        watch, primals = Watch(), {index: arrays[index] for index in tangents}
        function = varying(lambda arrays: watch(self.equal(arrays)), arrays)
        results, d_results = jax.jvp(function, [primals], [tangents])
        return results, watch.present(d_results)

    def mapped(self, function: Flat, dims: list[int | None]) -> "_As":
        return _As(jax.vmap(self.equal, (dims,)))


@dataclass(frozen=True, eq=False)
class _By:
    jvp: TangentRule
    maps: bool

    def mapped(self, function: Flat, dims: list[int | None]) -> "_As | _By":
        def jvp(
            arrays: list[Array], tangents: dict[int, Array]
        ) -> tuple[list[Array], list[Array | None]]:
            return jax.vmap(self.jvp, (dims, {i: dims[i] for i in tangents}))(arrays, tangents)

        return _By(jvp, maps=True) if self.maps else _As(jax.vmap(function, (dims,)))


@dataclass(frozen=True, eq=False)
class _Derivative:
    """That of the `whole` function, of whose results the primitive has `kept` some."""

    rule: _As | _By
    whole: ClosedJaxpr
    kept: Sequence[int]


def _call(function: Callable[[PyTree], PyTree], rule: _As | _By, arrays: PyTree) -> PyTree:
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(arrays)
    derivative = _Derivative(rule, jaxpr, range(len(jaxpr.out_avals)))
    flat = _primitive.bind(*jax.tree.leaves(arrays), jaxpr=jaxpr, derivative=derivative)
    return jax.tree.structure(results).unflatten(flat)


def _run(*arrays: Array, jaxpr: ClosedJaxpr, **_: object) -> list[Array]:
    return undocumented.evaluate(jaxpr, jaxpr.consts, *arrays)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array | None], derivative: _Derivative, **_: object
) -> tuple[list[Array], list[Array | None]]:
    present = {index: tangent for index, tangent in enumerate(tangents) if tangent is not None}
    results, d_results = derivative.rule.jvp(list(primals), present)
    return [results[i] for i in derivative.kept], [d_results[i] for i in derivative.kept]


def _batch(
    size: int,
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    jaxpr: ClosedJaxpr,
    derivative: _Derivative,
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = _primitive.bind(*arrays, jaxpr=jaxpr, derivative=derivative)
        return results, [None] * len(results)
    is_mapped = [False] * len(derivative.whole.out_avals)
    look = custom_vmap(lambda results: ())

    @look.def_vmap
    def _(size: int, flags: list[list[bool]], results: list[Array]) -> tuple[tuple[()], tuple[()]]:
        is_mapped[:] = flags[0]
        return (), ()

    def function(arrays: list[Array]) -> list[Array]:
        return _run(*arrays, jaxpr=derivative.whole)

    jax.eval_shape(jax.vmap(lambda arrays: look(function(arrays)), (list(dims),)), list(arrays))
    rule = derivative.rule.mapped(function, list(dims))
    results = _call(jax.vmap(function, (list(dims),)), rule, list(arrays))
    # A result that depends on nothing mapped is not mapped, as with `lax.scan`.
    pairs = [
        (results[i], 0) if is_mapped[i] or not can_unmap(results[i], 0) else (results[i][0], None)
        for i in derivative.kept
    ]
    return [result for result, _ in pairs], [dim for _, dim in pairs]


def _transpose(
    gradients: Sequence[Array | None],
    operands: Sequence[Array | LinearOperand],
    jaxpr: ClosedJaxpr,
    **_: object,
) -> list[Array | None]:
    return transposed(partial(_run, jaxpr=jaxpr), gradients, operands)


def _prune(
    used: list[bool], jaxpr: ClosedJaxpr, derivative: _Derivative
) -> tuple[dict[str, object], list[bool], list[bool]]:
    kept = [index for index, is_used in zip(derivative.kept, used, strict=True) if is_used]
    params = {
        "jaxpr": undocumented.without_dead_code(jaxpr, used),
        "derivative": _Derivative(derivative.rule, derivative.whole, kept),
    }
    return params, [True] * len(jaxpr.in_avals), used


_primitive = undocumented.define_primitive(
    "fnrnn_call",
    platforms=(),
    rules=Rules(
        types=lambda *_, jaxpr, derivative: jaxpr.out_avals,
        run=_run,
        lower=lambda site, **params: partial(_run, **params),
        batch=_batch,
        jvp=_jvp,
        transpose=_transpose,
        prune=_prune,
        checked=lambda checks_floats, **params: partial(_run, **params),
    ),
)
