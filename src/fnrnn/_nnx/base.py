"""What the recurrent layers and cells share: parameters under PyTorch's names."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import Mesh, NamedSharding
from jax.typing import ArrayLike, DTypeLike

from fnrnn import _ops
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._base.types import AnyArray, PyTree
from fnrnn._base.undocumented import Tracer
from fnrnn._errors import ShapeError
from fnrnn._layout import Layout
from fnrnn._models.walk import Leaf, index
from fnrnn._modules import common
from fnrnn._nnx import default_state
from fnrnn._nnx.modes import Viewable
from fnrnn._ops.eager import is_concrete
from fnrnn._ops.initializers import Initializer, Initializers


class Options(TypedDict, total=False):
    """The keyword-only arguments of every recurrent module, besides `rngs`."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: PrecisionLike
    kernel_init: Initializer | None
    recurrent_kernel_init: Initializer | None
    bias_init: Initializer | None
    implementation: str


class IncompatibleKeys(NamedTuple):
    """What `load_state_dict(strict=False)` passed over, as PyTorch reports it."""

    missing_keys: list[str]
    unexpected_keys: list[str]


# These attributes describe the layout, and changing one would not change that.
_STRUCTURE = (
    "input_size",
    "hidden_size",
    "num_layers",
    "nonlinearity",
    "bias",
    "bidirectional",
    "proj_size",
    "param_dtype",
)


class Weighted(Viewable):
    """Holds the parameters of a layout, each as an attribute with PyTorch's name."""

    @common.public_errors
    def __init__(
        self,
        layout: Layout,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        implementation: str = "auto",
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(
                f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), but got {type(rngs).__name__}."
            )
        self._layout = layout
        self.input_size = layout.input_size
        self.hidden_size = layout.hidden_size
        self.bias = layout.bias_ih
        self.dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
        self.param_dtype = checks.float_dtype("param_dtype", param_dtype)
        self.precision = _ops.check_precision(precision)
        self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
        self.deterministic = False
        initializers = Initializers(kernel_init, recurrent_kernel_init, bias_init)
        for name in layout.shapes():
            value = initializers.draw(rngs.params(), layout, name, self.param_dtype)
            setattr(self, name, nnx.Param(value))

    def __setattr__(self, name: str, value: object) -> None:
        old = vars(self).get(name, value)
        is_absent_bias = name in ("bias_ih", "bias_hh") and old is None and value is not None
        if is_absent_bias or (name in _STRUCTURE and old != value):
            raise AttributeError(
                f"{name} is fixed when a {type(self).__name__} is built, and cannot become "
                f"{value!r}. Build another one, and give it the weights with load_state_dict."
            )
        if "_layout" in vars(self) and name in self._layout.shapes():
            check_assignment(self, name, value)
        super().__setattr__(name, value)

    @property
    def training(self) -> bool:
        return not self.deterministic

    @training.setter
    def training(self, mode: bool) -> None:
        self.deterministic = not mode

    def state_dict(self) -> dict[str, Array]:
        """The parameters, under PyTorch's names and in its order.

        A subclass's own arrays follow, under Flax's names and in its layouts.
        """
        return self._params() | {name: leaf.value for name, leaf in self._other_leaves().items()}

    def load_state_dict(
        self, state_dict: Mapping[str, object], strict: bool = True
    ) -> IncompatibleKeys:
        """Take PyTorch, NumPy or JAX values, cast to each parameter's dtype.

        Args:
            state_dict: Values under PyTorch's names.
            strict: Whether a missing or unexpected name is an error. A wrong shape always is.

        Raises:
            ShapeError: Listing every bad key. The module is then unchanged.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, but got {type(state_dict).__name__}.")
        leaves, old = index(self).leaves, self.state_dict()
        missing = [name for name in old if name not in state_dict]
        unexpected = [name for name in state_dict if name not in old]
        problems = [f"{name} is missing" for name in missing if strict]
        problems += [f"{name} is unexpected" for name in unexpected if strict]
        values = {}
        for name in (name for name in old if name in state_dict):
            try:
                values[name] = _fitting(name, state_dict[name], old[name])
            except (TypeError, ValueError) as error:
                problems.append(str(error).rstrip("."))
        if problems:
            raise ShapeError(
                f"state_dict does not fit this {type(self).__name__}: {'; '.join(problems)}."
            )
        for name, value in [(n, place_like(value, old[n])) for n, value in values.items()]:
            leaves[name].set(value)
        return IncompatibleKeys(missing, unexpected)

    def initial_state(self, batch_size: int | None = None) -> PyTree:
        """The state that a call with no `hx` starts from, usually zeros. None is unbatched."""
        stored = getattr(self, self._layout.name("weight_hh", 0, False)).dtype
        dtype = stored if self.dtype is None else self.dtype
        zeros = common.zero_state(self._layout, batch_size, dtype)
        if not default_state.has_one(self):
            return zeros
        return jax.tree.map(jnp.add, zeros, default_state.for_batch(self, batch_size))

    def _other_leaves(self) -> dict[str, Leaf]:
        """The arrays that PyTorch's layer lacks, such as a subclass's."""
        standard, leaves = self._layout.shapes(), index(self).leaves.values()
        return {a.name: a for a in leaves if a.name not in standard and not a.is_transient}

    def _params(self) -> dict[str, Array]:
        """`state_dict`, under a name that `nnx.tabulate` does not list as a call."""
        return {name: _value(getattr(self, name)) for name in self._layout.shapes()}


def check_assignment(module: nnx.Module, name: str, value: object) -> None:
    """Refuse a plain value in a parameter's place, where no optimiser would find it."""
    if isinstance(vars(module).get(name), nnx.Variable) and not isinstance(value, nnx.Variable):
        raise TypeError(
            f"{name} is a parameter, so it must be given an nnx.Param, but got "
            f"{type(value).__name__}. To set its value, write layer.{name}[...] = value. For "
            f"weight drop, write `dropped = nnx.clone(layer); dropped.{name}[...] *= mask` inside "
            "the loss, and call `dropped`."
        )


def _fitting(name: str, value: object, old: Array) -> AnyArray:
    """`value` as an array, which must be able to take the place of `old`."""
    array = checks.float_array(name, value) if checks.is_float(old) else checks.array(name, value)
    if array.shape != old.shape:
        raise ShapeError(f"{name} has shape {array.shape}, expected {old.shape}")
    numbers = None if array.dtype == old.dtype else checks.concrete(array)
    if numbers is not None and (problem := checks.narrowing_problem(numbers, old.dtype)):
        raise ValueError(f"{name} {problem}")
    return array


def _value(param: nnx.Variable | Array) -> Any:
    """A parameter's array, or after `nnx.eval_shape` its shape and dtype."""
    if type(param) is nnx.Param and not param.has_metadata("on_get_value"):
        raw = param.get_raw_value()
        if is_concrete(type(raw)):  # Indexing gives the same, and takes as long as a small layer.
            return raw
    if not isinstance(param, nnx.Variable):
        return param  # A stored pickle may have a plain array in its place.
    raw = param.get_raw_value()
    return raw if isinstance(raw, jax.ShapeDtypeStruct) else param[...]


def place_like(value: ArrayLike, old: Array) -> Array:
    """A copy of `value` with the dtype of `old`, and on its devices if it has been placed."""
    new = jnp.array(value, old.dtype)
    sharding = None if isinstance(old, Tracer) else getattr(old, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return (
            jax.device_put(new, sharding) if sharding and getattr(old, "committed", False) else new
        )
    if isinstance(sharding.mesh, Mesh):
        return jax.device_put(new, sharding)
    # `nnx.eval_shape` keeps only the names of a mesh's axes, so the current mesh serves.
    return new if jax.sharding.get_abstract_mesh().empty else jax.device_put(new, sharding.spec)
