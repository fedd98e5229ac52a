"""PyTorch's recurrent layers and GELU as pure JAX functions and Flax modules."""

from importlib import import_module
from typing import Any

from fnrnn._activation import gelu
from fnrnn._cell_ops import gru_cell, lstm_cell, rnn_relu_cell, rnn_tanh_cell
from fnrnn._errors import CheckpointError, ShapeError
from fnrnn._nnx import GELU, GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from fnrnn._ops import gru, lstm, rnn_relu, rnn_tanh
from fnrnn._params import flatten_params, init_params, unflatten_params

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "CheckpointError",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "ShapeError",
    "flatten_params",
    "gelu",
    "gru",
    "gru_cell",
    "init_params",
    "lstm",
    "lstm_cell",
    "rnn_relu",
    "rnn_relu_cell",
    "rnn_tanh",
    "rnn_tanh_cell",
    "unflatten_params",
]

# The tools load on first use, so that a training script does not pay for their imports.
_TOOLS = {
    "_checkpoint": "LayerInfo from_torch list_layers load load_into read_tensors save to_torch",
    "_packing": "PackedSequence pack_padded_sequence pad_packed_sequence pack_sequence "
    "unpack_sequence pad_sequence unpad_sequence",
    "_parity": "ParityReport check_parity",
    "_inspect": "Explanation Finding Trace explain find_nonfinite gradient_flow "
    "time_implementations trace",
}


def __getattr__(name: str) -> Any:
    if name == "linen":
        return import_module("fnrnn.linen")
    for module, names in _TOOLS.items():
        if name in names.split():
            return getattr(import_module(f"fnrnn.{module}"), name)
    raise AttributeError(f"module 'fnrnn' has no attribute {name!r}")
