"""The table of cells."""

from fnrnn._cells.cell import Cell
from fnrnn._cells.gru import GRU
from fnrnn._cells.lstm import LSTM
from fnrnn._cells.rnn import RNN_RELU, RNN_TANH

CELLS: dict[str, Cell] = {cell.name: cell for cell in (RNN_TANH, RNN_RELU, GRU, LSTM)}
