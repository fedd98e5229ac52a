"""The modules for Flax Linen.

They take the arguments of the NNX modules, without `input_size` and `rngs`. The `params`
collection is the mapping with PyTorch's names, so it can also be passed to `fnrnn.gru` and the
other functions.
"""

from fnrnn._linen.activation import GELU
from fnrnn._linen.cells import GRUCell, LSTMCell, RNNCell
from fnrnn._linen.layers import GRU, LSTM, RNN
from fnrnn._linen.recurrent import Recurrent

__all__ = ["GELU", "GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell", "Recurrent"]


def __dir__() -> list[str]:
    return __all__
