"""Tools for looking inside a recurrent layer.

A model and its input go in, and a report comes out that prints in a terminal and in a notebook.
`visits` runs a copy of the model and keeps each recurrent call. `gates`, `flow` and `nonfinite` run
those calls again on the `reference` back end, and keep every step. `explanation` lowers one call
instead, and `timing` times it.
"""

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
