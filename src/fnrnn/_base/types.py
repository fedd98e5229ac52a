"""Names for the types that many folders use."""

from typing import Any, TypeAlias

import jax
import numpy as np

# Any nest of tuples, lists, dictionaries and registered classes, with arrays for leaves. Python has
# no type for that.
PyTree = Any
AnyArray = jax.Array | np.ndarray
Shape = tuple[int, ...]
# These are compiled classes, which a type checker cannot see into.
Device: TypeAlias = jax.Device  # pyright: ignore[reportInvalidTypeForm]
PyTreeDef: TypeAlias = jax.tree_util.PyTreeDef  # pyright: ignore[reportInvalidTypeForm]
