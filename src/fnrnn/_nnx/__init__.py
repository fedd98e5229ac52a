"""The Flax NNX modules."""

from fnrnn._nnx.activation import GELU
from fnrnn._nnx.cells import GRUCell, LSTMCell, RNNCell
from fnrnn._nnx.layers import GRU, LSTM, RNN

__all__ = ["GELU", "GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]
