"""Drawing the first values of parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from fnrnn._layout import Layout, Shape

Initializer = Callable[[Array, Shape, Any], Any]


@dataclass(frozen=True)
class Initializers:
    """A user's Flax initialisers. Where one is None, PyTorch's U(±1/√H) applies."""

    kernel: Initializer | None = None
    recurrent_kernel: Initializer | None = None
    bias: Initializer | None = None

    def draw(self, key: Array, layout: Layout, name: str, dtype: DTypeLike) -> Array:
        """The first value of the parameter `name`."""
        shape = layout.shapes()[name]
        if name.startswith("bias"):
            if self.bias is not None:
                is_first = name.startswith("bias_ih")
                return self.bias(key, shape, dtype) if is_first else jnp.zeros(shape, dtype)
        elif custom := (self.kernel if name.startswith("weight_ih") else self.recurrent_kernel):
            gates = 1 if name.startswith("weight_hr") else len(layout.cell.gates)
            # Flax's initialisers assume (in, out), the transpose of PyTorch's layout.
            block = (shape[1], shape[0] // gates)
            return jnp.concatenate(
                [custom(k, block, dtype).T for k in jax.random.split(key, gates)]
            )
        bound = layout.hidden_size**-0.5
        # A half type's own generator has too few distinct values, and their mean is not 0.
        wide = jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32
        return jax.random.uniform(key, shape, wide, -bound, bound).astype(dtype)
