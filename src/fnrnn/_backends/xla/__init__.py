"""The `xla` back end: plain JAX with a hand-written backward pass, for every platform.

A `Layer` and its `Inputs` go in, and `Outputs` come out. `passes` is the whole method: a
`custom_vjp` whose forward pass is a `lax.scan`, and whose backward pass is a scan the other way.
`schedule` arranges those loops for each platform. `plain` is the same function for JAX to
differentiate, which forward mode and higher derivatives need.
"""

from fnrnn._backends.xla import plain
from fnrnn._backends.xla.activation import gelu, gelu_pass
from fnrnn._backends.xla.passes import backward, forward, run

__all__ = ["backward", "forward", "gelu", "gelu_pass", "plain", "run"]
