"""PyTorch's recurrent layers and GELU as pure JAX functions and Flax modules."""

from fnrnn import linen
from fnrnn._activation import gelu
from fnrnn._cell_ops import gru_cell, lstm_cell, rnn_relu_cell, rnn_tanh_cell
from fnrnn._checkpoint import (
    LayerInfo,
    from_torch,
    list_layers,
    load,
    load_into,
    read_tensors,
    save,
    to_torch,
)
from fnrnn._errors import CheckpointError, ShapeError
from fnrnn._inspect import (
    Explanation,
    Finding,
    Trace,
    explain,
    find_nonfinite,
    gradient_flow,
    time_implementations,
    trace,
)
from fnrnn._nnx import GELU, GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from fnrnn._ops import gru, lstm, rnn_relu, rnn_tanh
from fnrnn._packing import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    unpack_sequence,
    unpad_sequence,
)
from fnrnn._params import flatten_params, init_params, unflatten_params
from fnrnn._parity import ParityReport, check_parity

__all__ = [
    "GELU",
    "GRU",
    "LSTM",
    "RNN",
    "CheckpointError",
    "Explanation",
    "Finding",
    "GRUCell",
    "LSTMCell",
    "LayerInfo",
    "PackedSequence",
    "ParityReport",
    "RNNCell",
    "ShapeError",
    "Trace",
    "check_parity",
    "explain",
    "find_nonfinite",
    "flatten_params",
    "from_torch",
    "gelu",
    "gradient_flow",
    "gru",
    "gru_cell",
    "init_params",
    "linen",
    "list_layers",
    "load",
    "load_into",
    "lstm",
    "lstm_cell",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "read_tensors",
    "rnn_relu",
    "rnn_relu_cell",
    "rnn_tanh",
    "rnn_tanh_cell",
    "save",
    "time_implementations",
    "to_torch",
    "trace",
    "unflatten_params",
    "unpack_sequence",
    "unpad_sequence",
]
