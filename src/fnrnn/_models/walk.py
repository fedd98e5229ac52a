"""The modules and arrays of an NNX model, under every dotted name that leads to them.

Flax's own walk finds them, so whatever `nnx.state` holds is here. That walk names a shared module
or variable once. PyTorch names it once for each owner, so the further names are added.
"""

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.tree_util import KeyPath

from fnrnn._base.types import PyTree
from fnrnn._models.paths import joined

Path = tuple[Any, ...]

# These are made anew as a model runs, so no file needs them.
_TRANSIENT = (nnx.Cache, nnx.Intermediate, nnx.Perturbation)


@dataclass(frozen=True, eq=False)
class Leaf:
    """One array of a model, under one of its names.

    Attributes:
        holder: The variable that holds it, or for a plain array the nearest module.
        place: The keys from that variable's value, or from that module, to the array.
        stored: The array, a Python number, or in an abstract model a shape and dtype.
    """

    name: str
    holder: nnx.Variable | nnx.Pytree
    place: tuple[str, ...]
    stored: Any

    @property
    def identity(self) -> Hashable:
        """The same for all names of a shared variable."""
        return id(self.holder), self.place

    @property
    def is_param(self) -> bool:
        return isinstance(self.holder, nnx.Param)

    @property
    def is_transient(self) -> bool:
        return isinstance(self.holder, _TRANSIENT)

    @property
    def value(self) -> Any:
        """`stored`, with a dtype."""
        return self.stored if hasattr(self.stored, "dtype") else jnp.asarray(self.stored)

    def set(self, value: Array) -> None:
        """Put `value` in the model. A tuple or a dataclass around it is built again."""
        if isinstance(self.holder, nnx.Variable):
            self.holder.set_value(_replaced(self.holder.get_value(), self.place, value))
        else:
            attribute, place = self.place[0], self.place[1:]
            rebuilt = _replaced(vars(self.holder)[attribute], place, value)
            setattr(self.holder, attribute, nnx.data(rebuilt))


class Index(NamedTuple):
    """A model's contents by name, in the order in which they were assigned.

    As in PyTorch, a `Sequential` numbers its layers directly. Random streams are left out, and so
    are the arrays among the constructor arguments of Flax's layers, such as a convolution's `mask`.
    """

    modules: dict[str, nnx.Module]
    leaves: dict[str, Leaf]


def index(model: nnx.Module) -> Index:
    """Walk a model."""
    found = Index({}, {})
    for name, node, owner, place in _Graph(model).visit((), "", model, (), frozenset()):
        if isinstance(node, nnx.Module):
            found.modules.setdefault(name, node)  # A `Sequential` and its list share a name.
        for leaf in _leaves(name, node, owner, place):
            if found.leaves.setdefault(leaf.name, leaf) is not leaf:
                raise ValueError(f"Two arrays of the model are both named {leaf.name!r}.")
    return found


def flax_class(module: object) -> type | None:
    """Which of Flax's layers a module is. A user's own cell is none."""
    classes = (cls for cls in type(module).__mro__ if cls.__module__.startswith("flax.nnx.nn."))
    return next((cls for cls in classes if cls is not nnx.RNNCellBase), None)


class _Graph:
    def __init__(self, model: nnx.Module) -> None:
        # The first passes over a tuple that it has seen before, and the second has no modules.
        self._nodes = dict(nnx.to_flat_state(nnx.state(model))) | dict(nnx.iter_graph(model))
        groups = nnx.find_duplicates(model)
        self._first_path = {path: paths[0] for paths in groups for path in paths[1:]}
        self._keys: dict[Path, dict[Any, None]] = defaultdict(dict)
        for path in (*self._nodes, *self._first_path):
            for length, key in enumerate(path):
                self._keys[path[:length]][key] = None

    def visit(
        self,
        path: Path,
        name: str,
        owner: nnx.Pytree,
        place: tuple[str, ...],
        above: frozenset[Path],
    ) -> Iterator[tuple[str, object, nnx.Pytree, tuple[str, ...]]]:
        """Each node from `path` down: its name, itself, the nearest module and its place there."""
        node = self._nodes.get(path)
        yield name, node, owner, place
        if isinstance(node, nnx.Pytree):
            owner, place = node, ()
        above |= {path}
        for key in self._in_order(path):
            child = self._first_path.get((*path, key), (*path, key))
            label = "" if isinstance(node, nnx.Sequential) and key == "layers" else str(key)
            if child not in above:
                yield from self.visit(child, joined(name, label), owner, (*place, str(key)), above)

    def _in_order(self, path: Path) -> list[Any]:
        """A node's keys as they were assigned. Flax sorts them."""
        node = self._nodes.get(path)
        assigned = node if isinstance(node, dict) else getattr(node, "__dict__", ())
        ranks = {str(key): rank for rank, key in enumerate(assigned)}
        if isinstance(node, nnx.List):  # An insertion assigns its items again.
            return sorted(self._keys[path], key=lambda key: (len(str(key)), str(key)))
        return sorted(self._keys[path], key=lambda key: ranks.get(str(key), len(ranks)))


def _leaves(name: str, node: object, owner: nnx.Pytree, place: tuple[str, ...]) -> Iterator[Leaf]:
    if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
        for path, array in jax.tree.leaves_with_path(node.get_value()):
            yield Leaf(joined(name, *_keys(path)), node, _keys(path), array)
    elif isinstance(node, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        cls = flax_class(owner)
        is_argument = cls and place[0] in inspect.signature(cls.__init__).parameters
        if not (is_argument or jnp.issubdtype(node.dtype, jax.dtypes.prng_key)):
            yield Leaf(name, owner, place, node)


def _keys(path: KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def _replaced(tree: PyTree, place: tuple[str, ...], value: Array) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, old: value if _keys(path) == place else old,
        tree,
        is_leaf=lambda node: isinstance(node, nnx.Variable | nnx.Pytree),
    )
