"""Showing that a Flax port computes what a PyTorch module does, or where it stops doing so."""

from fnrnn._parity.check import check_parity
from fnrnn._parity.report import ParityReport

__all__ = ["ParityReport", "check_parity"]
