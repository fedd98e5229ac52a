"""The public functions: from a user's arguments to a call of a back end.

The arguments of `gru`, `scan` and their relatives go in as the user gave them, and the outputs and
the final state come out. `layers`, `cells` and `scan` are the functions, and `arguments` checks a
call. `route` decides what runs it. `stack` runs the layers of a built-in cell one after the other.
`scanning` runs a user's step, with `scan_parts` for one that was taken apart and `scan_program` for
its recurrence. `accelerate` traces a whole function, and `replacing` hands each `lax.scan` in it to
`scan`. `labels` marks each call of a layer or a scan in its jaxpr.
"""

from fnrnn._ops.accelerate import accelerate
from fnrnn._ops.arguments import check_checkpoint_every, check_precision, prepare
from fnrnn._ops.cells import (
    apply_cell,
    gru_cell,
    lstm_cell,
    prepare_cell,
    rnn_relu_cell,
    rnn_tanh_cell,
)
from fnrnn._ops.gelu import check_approximate, gelu
from fnrnn._ops.layers import CellClip, apply, gru, lstm, rnn_relu, rnn_tanh
from fnrnn._ops.params import flatten_params, init_params, unflatten_params
from fnrnn._ops.scan import scan

__all__ = [
    "CellClip",
    "accelerate",
    "apply",
    "apply_cell",
    "check_approximate",
    "check_checkpoint_every",
    "check_precision",
    "flatten_params",
    "gelu",
    "gru",
    "gru_cell",
    "init_params",
    "lstm",
    "lstm_cell",
    "prepare",
    "prepare_cell",
    "rnn_relu",
    "rnn_relu_cell",
    "rnn_tanh",
    "rnn_tanh_cell",
    "scan",
    "unflatten_params",
]
