"""Eager calls. On one frame, checking the arguments takes longer than running the layer."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache, partial, wraps
from typing import Any, TypeVar

import jax
import numpy as np

from fnrnn._base import checks
from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import Tracer

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LITERALS = frozenset({type(None), bool, int, float, str})
# Not `lengths`, whose values are checked.
_ARRAYS = ("mask", "resets", "reset_state")


def checked_once(function: _Function) -> _Function:
    """Run `function(mode, input, hx, params, **options)` under `jit`, if that hides nothing.

    Its checks then run once for each set of shapes, dtypes and settings.
    """

    @partial(jax.jit, static_argnums=0)
    def run(
        settings: tuple[str, tuple[str, ...], tuple[Hashable, ...], tuple[type, ...]],
        input: PyTree,
        hx: PyTree,
        params: PyTree,
        *arrays: dict[str, PyTree],
    ) -> PyTree:
        mode, names, values, _ = settings
        options = dict(zip(names, values, strict=True)) | dict(*arrays)
        return function(mode, input, hx, params, **options)

    @wraps(function)
    def call(mode: str, input: PyTree, hx: PyTree, params: PyTree, **options: Any) -> PyTree:
        leaves, masks, rest = [input, *_parts(hx), *_parts(params)], (), options
        kinds = tuple(map(type, options.values()))  # As keys, True and 1 would be the same.
        if not _LITERALS.issuperset(kinds):
            masks = ({name: options[name] for name in _ARRAYS if name in options},)
            leaves += [part for value in masks[0].values() for part in _parts(value)]
            rest = options | dict.fromkeys(masks[0])
            kinds = tuple(map(type, rest.values()))
        is_plain = all(map(is_concrete, map(type, leaves))) or all(map(_is_plain, leaves))
        if is_plain and _LITERALS.issuperset(kinds) and options.get("lengths") is None:
            for name in "mask", "resets":  # Under `jit`, their values could not be checked.
                if options.get(name) is not None:
                    checks.flags(name, options[name])
            return run((mode, tuple(rest), tuple(rest.values()), kinds), input, hx, params, *masks)
        return function(mode, input, hx, params, **options)

    return call  # pyright: ignore[reportReturnType]


@cache
def is_concrete(kind: type) -> bool:
    """Whether it is the type of a JAX array that is not traced."""
    return issubclass(kind, jax.Array) and not issubclass(kind, Tracer)


def _parts(value: PyTree) -> Iterable[object]:
    kind = type(value)
    if kind is dict:
        return value.values()
    return () if value is None else value if kind is tuple or kind is list else (value,)


def _is_plain(value: PyTree) -> bool:
    """Whether it is a concrete array that `jit` takes as it is."""
    kind = type(value)
    return value.dtype in (np.float32, np.bool_) if kind is np.ndarray else is_concrete(kind)
