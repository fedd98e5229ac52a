"""Tools for looking inside a recurrent layer."""

from fnrnn._inspect.explanation import Explanation, explain
from fnrnn._inspect.finding import Finding
from fnrnn._inspect.flow import gradient_flow
from fnrnn._inspect.gates import Trace, trace
from fnrnn._inspect.nonfinite import find_nonfinite
from fnrnn._inspect.timing import time_implementations

__all__ = [
    "Explanation",
    "Finding",
    "Trace",
    "explain",
    "find_nonfinite",
    "gradient_flow",
    "time_implementations",
    "trace",
]
