"""Moving weights between PyTorch, files and fnrnn's modules."""

from fnrnn._checkpoint.contents import LayerInfo
from fnrnn._checkpoint.loading import list_layers, load, read_tensors
from fnrnn._checkpoint.saving import save
from fnrnn._checkpoint.state import state_dict
from fnrnn._checkpoint.torch_modules import from_torch, to_torch
from fnrnn._checkpoint.whole_model import load_into

__all__ = [
    "LayerInfo",
    "from_torch",
    "list_layers",
    "load",
    "load_into",
    "read_tensors",
    "save",
    "state_dict",
    "to_torch",
]
