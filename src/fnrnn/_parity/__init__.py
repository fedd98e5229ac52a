"""Showing that a Flax port computes what a PyTorch module does, or where it stops doing so.

Both models go into `check` with their inputs, and a `ParityReport` comes out. `torch_side` and
`flax_side` each run a copy, and `weights` pairs their parameters. `comparison` judges every output
and gradient by what `rounding` explains. On failure, `locate` finds the first call that differs,
and `causes` recognises the usual mistakes.
"""

from fnrnn._parity.check import check_parity
from fnrnn._parity.report import ParityReport

__all__ = ["ParityReport", "check_parity"]
