"""How a block spends its threads, registers and shared memory. See csrc/product.cuh."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

# The widest layer whose weights fit on one multiprocessor: an LSTM's then take 256 KB.
MOST_UNITS = 128
# The kernel counts steps times rows in 32 bits, and looks a ring ahead.
MOST_POSITIONS = 2**27
# What compute capability 8.6 and 8.9 allow a block. The others allow more.
MOST_SHARED_BYTES = 99 << 10
# How many steps' inputs are in shared memory or on their way: the most that fit.
_RINGS = (8, 7, 6, 5, 4)
_WARP = 32
_REGISTER_FILE = 65536
_MOST_REGISTERS = 255  # For one thread.
_WORKING_REGISTERS = 39  # For addresses, counters and a step's passing values.


class Plan(NamedTuple):
    """A matrix times `inputs` blocks of `hidden` values, which gives `outputs` blocks.

    Attributes:
        lanes: The threads of a team.
        team_units: The units that a team computes. Like `lanes`, a power of two.
        spare: The registers that a thread keeps for everything but weights.
        fetched: The blocks that each step reads from sequences.
    """

    hidden: int
    inputs: int
    outputs: int
    lanes: int
    team_units: int
    spare: int
    fetched: int

    @property
    def threads(self) -> int:
        return round_up(
            round_up(self.hidden, self.team_units) // self.team_units * self.lanes, _WARP
        )

    @property
    def vector(self) -> int:
        """The length of the operand, with zeros to give each lane whole pieces of four."""
        return round_up(max(self.inputs * self.hidden, 1), 4 * self.lanes)

    @property
    def pieces(self) -> int:
        """A thread's weights, in fours."""
        return self.vector // (4 * self.lanes) * self.team_units * self.outputs

    @property
    def shared_pieces(self) -> int:
        """How many of those are in shared memory, for want of registers."""
        # Each of four schedulers has a quarter of the file for its warps, and allots it in eights.
        registers = min(
            _REGISTER_FILE // round_up(self.threads, 4 * _WARP) // 8 * 8, _MOST_REGISTERS
        )
        return max(self.pieces - max(registers - self.spare, 0) // 4, 0)

    @property
    def slot(self) -> int:
        """The floats of one step in the ring. The last says whether to restart."""
        return round_up(self.fetched * self.hidden + 1, 4)

    @property
    def ring(self) -> int:
        return next((n for n in _RINGS if self._bytes_with(n) <= MOST_SHARED_BYTES), _RINGS[-1])

    @property
    def shared_bytes(self) -> int:
        return self._bytes_with(self.ring)

    def _bytes_with(self, ring: int) -> int:
        return 4 * (2 * self.vector + ring * self.slot + 4 * self.shared_pieces * self.threads)

    def arrange(self, matrices: Array) -> Array:
        """(D, outputs·hidden, inputs·hidden) as float32, in the order that the threads load it."""
        shape = (self.vector // (4 * self.lanes), self.team_units, self.outputs, self.threads, 4)
        chunk, turn, output, thread, offset = (
            lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(shape))
        )
        team, lane = thread // self.lanes, thread % self.lanes
        unit = team * self.team_units + (turn ^ (lane % self.team_units))
        column = (chunk * self.lanes + lane) * 4 + offset
        is_real = (unit < self.hidden) & (column < matrices.shape[-1])
        picked = matrices.at[:, output * self.hidden + unit, column].get(mode="clip")
        return jnp.where(is_real[None], picked, 0).astype(jnp.float32)


def choose(hidden: int, sizes: Mapping[str, int], backward: bool, has_reset_state: bool) -> Plan:
    """The plan for a pass whose step has arrays of these `sizes`, in blocks."""

    def total(*names: str) -> int:
        return sum(sizes.get(name, 0) for name in names)

    inputs, outputs = total("operand"), total("product")
    # A lane reads at most 32 values of the operand, so that shared memory keeps up with the
    # arithmetic. More lanes would take more shuffles.
    lanes = min(max(4, 1 << (math.ceil(inputs * hidden / 32) - 1).bit_length()), _WARP)
    # Two threads for a unit make at most 256, which may each have all 255 registers. A narrow layer
    # takes four, to give each scheduler a warp.
    team_units = lanes // (2 if hidden > _WARP else 4)
    # Going backward, a thread holds each state's gradient too.
    states = total("before") * (2 if backward else 1) * (2 if has_reset_state else 1)
    held = states + total("constants_read", "terms", "gradients") + team_units * outputs
    fetched = total("inputs", "saved", "dy") if backward else total("inputs")
    return Plan(hidden, inputs, outputs, lanes, team_units, _WORKING_REGISTERS + held, fetched)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple
