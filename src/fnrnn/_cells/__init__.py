"""The mathematics of the built-in cells, and of GELU.

A `Cell` takes the results of a step's two matrix products and the old state, and gives the gates
and the new state. Its hand-derived `derivative` takes the new state's gradient back to theirs.
There is no loop, matrix or mask here: the back ends add those.
"""

from fnrnn._cells.cell import Cell
from fnrnn._cells.gru import GRU
from fnrnn._cells.lstm import LSTM
from fnrnn._cells.rnn import RNN_RELU, RNN_TANH

CELLS: dict[str, Cell] = {cell.name: cell for cell in (RNN_TANH, RNN_RELU, GRU, LSTM)}
