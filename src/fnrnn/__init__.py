"""PyTorch's recurrent layers and GELU as pure JAX functions and Flax modules."""

from importlib import import_module
from typing import Any

from fnrnn._errors import CheckpointError, ShapeError

__all__ = ["CheckpointError", "ShapeError"]

# The tools load on first use, so that a training script does not pay for their imports.
_TOOLS = {
    "_checkpoint": "LayerInfo from_torch list_layers load load_into read_tensors save to_torch",
    "_parity": "ParityReport check_parity",
    "_inspect": "Explanation Finding Trace explain find_nonfinite gradient_flow "
    "time_implementations trace",
}


def __getattr__(name: str) -> Any:
    for module, names in _TOOLS.items():
        if name in names.split():
            return getattr(import_module(f"fnrnn.{module}"), name)
    raise AttributeError(f"module 'fnrnn' has no attribute {name!r}")
