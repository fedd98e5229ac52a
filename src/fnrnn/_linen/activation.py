"""GELU as a Linen module."""

from dataclasses import field

from flax import linen as nn
from jax import Array
from jax.typing import ArrayLike

from fnrnn import _ops
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._modules.signatures import documented


@documented
class GELU(nn.Module):
    """`torch.nn.GELU`: a module that calls `fnrnn.gelu` with these arguments."""

    approximate: str | bool = "none"
    implementation: str = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        _ops.check_approximate(self.approximate)
        checks.choice("implementation", self.implementation, IMPLEMENTATIONS)
        super().__post_init__()

    def __call__(self, input: ArrayLike) -> Array:
        return _ops.gelu(input, self.approximate, implementation=self.implementation)
