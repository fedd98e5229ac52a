"""The `xla` back end: plain JAX with a hand-written backward pass, for every platform."""

from fnrnn._backends.xla import plain
from fnrnn._backends.xla.activation import gelu, gelu_pass
from fnrnn._backends.xla.passes import backward, forward, run

__all__ = ["backward", "forward", "gelu", "gelu_pass", "plain", "run"]
