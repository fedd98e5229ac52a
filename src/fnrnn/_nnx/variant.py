"""The cells of Keras and ONNX that PyTorch's layers cannot express."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.lax import PrecisionLike

from fnrnn._base.types import PyTree
from fnrnn._cells.cell import state_dtype
from fnrnn._errors import ShapeError
from fnrnn._nnx.base import check_assignment

# Each is a function of `x` and of ONNX's `alpha` and `beta`.
ACTIVATIONS: dict[str, Callable[[Array, float, float], Array]] = {
    "sigmoid": lambda x, a, b: jax.nn.sigmoid(x),
    "tanh": lambda x, a, b: jnp.tanh(x),
    "relu": lambda x, a, b: jax.nn.relu(x),
    "relu6": lambda x, a, b: jax.nn.relu6(x),
    "affine": lambda x, a, b: a * x + b,
    "leakyrelu": lambda x, a, b: jax.nn.leaky_relu(x, a),
    "thresholdedrelu": lambda x, a, b: jnp.where(x > a, x, 0),
    "scaledtanh": lambda x, a, b: a * jnp.tanh(b * x),
    "hardsigmoid": lambda x, a, b: jnp.clip(a * x + b, 0, 1),
    "elu": lambda x, a, b: jax.nn.elu(x, a),
    "selu": lambda x, a, b: jax.nn.selu(x),
    "silu": lambda x, a, b: jax.nn.silu(x),
    "gelu": lambda x, a, b: jax.nn.gelu(x, approximate=False),
    "softsign": lambda x, a, b: jax.nn.soft_sign(x),
    "softplus": lambda x, a, b: jax.nn.softplus(x),
}


class Activation(NamedTuple):
    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, x: Array) -> Array:
        return ACTIVATIONS[self.name](x, self.alpha, self.beta)

    def __str__(self) -> str:
        return f"{self.name}({self.alpha:g}, {self.beta:g})" if self.alpha else self.name


_SIGMOID, _TANH = Activation("sigmoid"), Activation("tanh")
USUAL = {"RNN": (_TANH,), "GRU": (_SIGMOID, _TANH), "LSTM": (_SIGMOID, _TANH, _TANH)}


@dataclass(frozen=True)
class Equations:
    """What a cell computes. The gates are in PyTorch's order.

    Attributes:
        kind: "RNN", "GRU" or "LSTM".
        activations: Those of the gates, of the candidate, and of an LSTM's `c` on its way out.
        resets_first: Whether a GRU resets `h` before its product.
        clip: A bound on what each gate's activation is given.
        couples_gates: Whether an LSTM's `f` is `1 - i`.
        has_peepholes: Whether an LSTM's `i`, `f` and `o` also see `c`.
    """

    kind: str
    activations: tuple[Activation, ...]
    resets_first: bool = False
    clip: float | None = None
    couples_gates: bool = False
    has_peepholes: bool = False

    def differences(self) -> list[str]:
        """A phrase for each thing here that PyTorch lacks."""
        is_usual = self.activations in (USUAL[self.kind], (Activation("relu"),))
        phrases = {
            f"the activations {', '.join(map(str, self.activations))}": not is_usual,
            "a reset before the product": self.resets_first,
            f"clip={self.clip}": self.clip is not None,
            "coupled input and forget gates": self.couples_gates,
            "peepholes": self.has_peepholes,
        }
        return [phrase for phrase, applies in phrases.items() if applies]


class VariantCell(nnx.Module):
    """A cell for `Recurrent`, whose state is `h`, or an LSTM's `(h, c)`.

    Its weights are laid out as PyTorch's are, and `peepholes` has a row for `i`, `f` and `o`. They
    have other names, so that no reader takes them for one of PyTorch's cells.
    """

    def __init__(
        self, equations: Equations, weights: Mapping[str, Array], precision: PrecisionLike = None
    ) -> None:
        self.equations = equations
        self.precision = precision
        self.input_weight = nnx.Param(weights["input_weight"])
        self.state_weight = nnx.Param(weights["state_weight"])
        self.input_bias, self.state_bias, self.peepholes = (
            nnx.Param(weights[name]) if name in weights else nnx.data(None)
            for name in ("input_bias", "state_bias", "peepholes")
        )

    def __setattr__(self, name: str, value: object) -> None:
        check_assignment(self, name, value)
        super().__setattr__(name, value)

    def initialize_carry(self, shape: tuple[int, ...]) -> PyTree:
        weight = self.state_weight[...]
        h = jnp.zeros((*shape[:-1], weight.shape[1]), state_dtype(weight.dtype))
        return (h, h) if self.equations.kind == "LSTM" else h

    def __call__(self, state: PyTree, x: Array) -> tuple[PyTree, Array]:
        if x.shape[-1] != (size := self.input_weight.shape[1]):
            raise ShapeError(f"input must have {size} features, but has {x.shape[-1]}.")
        dtype = jax.tree.leaves(state)[0].dtype
        a = self._linear(x.astype(dtype), self.input_weight, self.input_bias)
        step = {"RNN": self._rnn, "GRU": self._gru, "LSTM": self._lstm}[self.equations.kind]
        state = step(a, state)
        return state, jax.tree.leaves(state)[0]

    def _rnn(self, a: Array, h: Array) -> Array:
        return self._activate(0, a + self._recurrent(h))

    def _gru(self, a: Array, h: Array) -> Array:
        size = h.shape[-1]
        gates, candidate = slice(2 * size), slice(2 * size, None)
        r, z = jnp.split(self._activate(0, a[..., gates] + self._recurrent(h, gates)), 2, axis=-1)
        if self.equations.resets_first:
            u = self._recurrent(r * h, candidate)
        else:
            u = r * self._recurrent(h, candidate)
        n = self._activate(1, a[..., candidate] + u)
        return n + z * (h - n)

    def _lstm(self, a: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        h, c = state
        i, f, g, o = jnp.split(a + self._recurrent(h), 4, axis=-1)

        def gate(total: Array, row: int, c: Array) -> Array:
            if self.peepholes is not None:
                total += _like(self.peepholes[...][row], c) * c
            return self._activate(0, total)

        i = gate(i, 0, c)
        f = 1 - i if self.equations.couples_gates else gate(f, 1, c)
        c = f * c + i * self._activate(1, g)
        return gate(o, 2, c) * self.equations.activations[2](c), c

    def _activate(self, index: int, x: Array) -> Array:
        clip = self.equations.clip
        return self.equations.activations[index](x if clip is None else jnp.clip(x, -clip, clip))

    def _recurrent(self, h: Array, rows: slice = slice(None)) -> Array:
        return self._linear(h, self.state_weight, self.state_bias, rows)

    def _linear(
        self, x: Array, weight: nnx.Param, bias: nnx.Param | None, rows: slice = slice(None)
    ) -> Array:
        y = jnp.matmul(x, weight[...][rows].astype(x.dtype).T, precision=self.precision)
        return y if bias is None else y + _like(bias[...][rows], y)


def _like(vector: Array, rows: Array) -> Array:
    return lax.expand_dims(vector.astype(rows.dtype), range(rows.ndim - 1))
