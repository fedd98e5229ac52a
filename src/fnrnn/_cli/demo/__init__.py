"""`fnrnn demo`: a byte-level language model, small enough to train on a CPU while one watches.

A text file goes in, which `corpus` splits. `training` fits the `model` to one part, and `command`
prints the speed, the score on the other part and a sample.
"""

from fnrnn._cli.demo.command import configure, run

__all__ = ["configure", "run"]
