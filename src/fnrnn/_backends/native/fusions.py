"""The kernel's instructions that do the work of two. csrc/operations.h defines them.

An instruction's name says nothing: `gelu_tanh` is an operation of its own, and no fusion.
"""

from typing import NamedTuple


class Pair(NamedTuple):
    """The operation `inner`, whose result is argument `side` of the instruction `outer`."""

    inner: str
    outer: str
    side: int


def _on_either_side(inner: str, outer: str, fused: str) -> dict[Pair, str]:
    """For an instruction whose first two arguments may change places."""
    return {Pair(inner, outer, side): fused for side in (0, 1)}


# The fused instruction takes the arguments of `inner`, and then the others of `outer` in order.
FUSIONS: dict[Pair, str] = {
    **_on_either_side("mul", "add", "mul_add"),
    **_on_either_side("add", "add", "add_add"),
    **_on_either_side("mul", "mul", "mul_mul"),
    **_on_either_side("add", "mul", "add_mul"),
    **_on_either_side("sub", "mul", "sub_mul"),
    **_on_either_side("tanh", "mul", "tanh_mul"),
    **_on_either_side("add", "add_logistic", "add_add_logistic"),
    **_on_either_side("add", "add_tanh", "add_add_tanh"),
    **_on_either_side("mul", "add_tanh", "mul_add_tanh"),
    Pair("mul", "sub", 0): "mul_sub",
    Pair("mul", "sub", 1): "mul_rsub",
    Pair("add", "logistic", 0): "add_logistic",
    Pair("add", "tanh", 0): "add_tanh",
    Pair("sub", "exp", 0): "sub_exp",
    Pair("mul", "d_logistic", 0): "mul_d_logistic",
    Pair("mul", "d_tanh", 0): "mul_d_tanh",
    Pair("add", "d_tanh", 0): "add_d_tanh",
    Pair("mul", "sum", 0): "mul_sum",
}
