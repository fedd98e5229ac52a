"""GELU as an NNX module."""

from jax import Array
from jax.typing import ArrayLike

from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._base import checks
from fnrnn._modules.signatures import documented
from fnrnn._nnx.modes import Modes
from fnrnn._ops import check_approximate, gelu


@documented
class GELU(Modes):
    """`torch.nn.GELU`: a module that calls `fnrnn.gelu` with these arguments."""

    def __init__(self, approximate: str | bool = "none", *, implementation: str = "auto") -> None:
        self.approximate = check_approximate(approximate)
        self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)

    def __call__(self, input: ArrayLike) -> Array:
        return gelu(input, self.approximate, implementation=self.implementation)

    def set_view(self, implementation: str | None = None) -> None:
        """Used by `nnx.view`.

        Args:
          implementation: "auto", "native", "cuda", "xla" or "reference".
        """
        if implementation is not None:
            self.implementation = checks.choice("implementation", implementation, IMPLEMENTATIONS)
