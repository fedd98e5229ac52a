"""The Flax NNX modules.

PyTorch's constructor arguments go in, and a module comes out that holds its parameters under
PyTorch's names and calls `_ops` with them. `base` has what the `layers` and the `cells` share.
`recurrent` runs any cell, and `variant` has the cells of Keras and ONNX that PyTorch lacks.
"""

from fnrnn._nnx.activation import GELU
from fnrnn._nnx.cells import GRUCell, LSTMCell, RNNCell
from fnrnn._nnx.layers import GRU, LSTM, RNN
from fnrnn._nnx.recurrent import Recurrent

__all__ = ["GELU", "GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "Recurrent"]
