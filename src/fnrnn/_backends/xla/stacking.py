"""Which gradients the backward loop stacks, and putting the wanted ones together afterwards.

A gate that only adds two products has one gradient for both, and for any bias. It is stacked once.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from fnrnn._backends.xla.schedule import widen
from fnrnn._program.graph import View
from fnrnn._program.program import Program


def too_wide(program: Program, d_invariants: Sequence[View]) -> dict[View, int]:
    """The invariants' gradients that the loop sums as it goes, each with its index.

    Those are wider than any gate, as a memory for attention is. Stacked, they would be the largest
    arrays of the pass.
    """
    widest = max(*program.states, *(matrix.outputs for matrix in program.matrices), 0)
    return {view: index for index, view in enumerate(d_invariants) if view.width > widest}


def others(wanted: Sequence[View], operands: Sequence[View]) -> list[View]:
    """The parts of `wanted` that are not among the `operands` of the loop's products."""
    stacked = {part for operand in operands for part in operand.parts}
    parts = (part for view in wanted if view not in operands for part in view.parts)
    return [part for part in dict.fromkeys(parts) if part not in stacked and not part.equals(0)]


def assemble(view: View, stacks: dict[View, Array], zeros: Array) -> Array:
    """The sequence of a wanted view. `zeros` is one of width 1."""
    if view in stacks:
        return stacks[view]

    def find(part: View) -> Array:
        for stacked, array in stacks.items():
            for candidate, start in _placed(stacked):
                if candidate == part:
                    return array[..., start : start + part.width]
        return jnp.broadcast_to(zeros, (*zeros.shape[:-1], part.width))

    for stacked, joined in stacks.items():
        shared = set(_placed(stacked))
        if stacked.width == view.width and shared.intersection(_placed(view)):
            # A concatenation would copy more.
            for part, start in (pair for pair in _placed(view) if pair not in shared):
                columns = np.arange(view.width).reshape(*[1] * (joined.ndim - 1), -1) - start
                here = (columns >= 0) & (columns < part.width)
                joined = jnp.where(here, widen(find(part), start, view.width), joined)
            return joined
    return jnp.concatenate(list(map(find, view.parts)), axis=-1)


def _placed(view: View) -> list[tuple[View, int]]:
    starts = itertools.accumulate((part.width for part in view.parts), initial=0)
    return list(zip(view.parts, starts, strict=False))
