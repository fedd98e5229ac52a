"""Moving weights between PyTorch, files and fnrnn's modules.

A file, a state dict or a PyTorch module goes in, and a layer or a filled model comes out; `saving`
goes the other way. `formats` turns any file into `Contents`. For `loading`, `discovery` finds the
layers in those and `layers` builds one. For `whole_model`, `slots` says where each of PyTorch's
tensors lies in a Flax model.
"""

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
