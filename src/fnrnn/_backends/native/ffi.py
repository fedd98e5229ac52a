"""The FFI calls. The buffers have the names that passes.py gives them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.tree_util import KeyPath

from fnrnn._backends.native import passes, setup
from fnrnn._backends.native.code import Buffers, Code, encode
from fnrnn._base.checks import is_float
from fnrnn._base.types import PyTree
from fnrnn._cells.cell import Arrays
from fnrnn._engine.problem import Inputs, Layer, Linear, Outputs, Saved
from fnrnn._program.graph import order
from fnrnn._program.program import Program

# In multiply-adds, about 30 ms on two cores. To change threads and back can take 0.2 ms.
_LONG_CALL = 2_000_000_000
_ACTIVATION_COST = 32
_WEIGHT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)  # As `Type` in problem.h numbers them.


def forward(layer: Layer, inputs: Inputs, save: bool) -> tuple[Outputs, Saved]:
    """The kernel's `xla.forward`."""
    program, count = layer.program, len(layer.reverse)

    def sequence(width: int) -> ShapeDtypeStruct | None:
        return jax.ShapeDtypeStruct((*inputs.leading_shape, width), jnp.float32) if width else None

    types = {
        "output": tuple(sequence(count * y.width) for y in program.outputs),
        "last": inputs.states,
        "saved": ((sequence(program.saved_width if save else 0),),) * count,
    }
    results = _call(layer, inputs, {}, types, lambda d, _: passes.forward(layer, d, save))
    return Outputs(results["output"], results["last"]), tuple(
        saved for (saved,) in results["saved"]
    )


def backward(
    layer: Layer, wanted: Inputs, inputs: Inputs, ys: Arrays, saved: Saved, d_out: Outputs
) -> Inputs:
    """The kernel's `xla.backward`. It computes only the gradients that `wanted` holds."""
    count = len(layer.reverse)
    like: Inputs = jax.tree.map(lambda flag, array: array if flag else None, wanted, inputs)
    dys = d_out.ys
    if layer.built_in and inputs.xs[0].dtype == jnp.bfloat16:
        # The user's output is bfloat16, so XLA can cancel this with the gradient's widening.
        dys = jax.tree.map(lambda dy: dy.astype(jnp.bfloat16), dys)
    arguments = {"output": ys, "d_output": dys, "d_final": d_out.states}
    # The directions may run at once, so each has its own gradients of what they share.
    types = {"d_sequence": (like.xs,) * count, "d_invariant": (like.invariants,) * count}
    types |= {"last": inputs.states, "d_reset": _or_absent(like.reset_states, inputs.states)}
    types |= {f"d_{name}": arrays for name, arrays in _weights(layer, like).items()}

    def code(direction: int, buffers: Buffers) -> Code:
        return passes.backward(layer, direction, d_out.live, buffers)

    results = _call(layer, inputs, arguments | {"saved": tuple(zip(saved))}, types, code)
    dxs, d_invariants = (
        jax.tree.map(lambda *terms: reduce(jnp.add, terms), *results[name])
        for name in ("d_sequence", "d_invariant")
    )
    pairs = zip(results["d_weight"], results["d_bias"], strict=True)
    d_weights = tuple(tuple(map(Linear, _as_stored(layer, dw), db)) for dw, db in pairs)
    dxs, d_weights = jax.tree.map(lambda d: d.astype(inputs.xs[0].dtype), (dxs, d_weights))
    return Inputs(
        dxs, d_invariants, results["last"], d_weights, inputs.reset_states and results["d_reset"]
    )


def gelu(tanh: bool, x: Array, dy: Array | None = None) -> Array:
    """GELU of `x`, or with `dy` its gradient."""
    dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    info = setup.kernel_info()
    arguments = {"x": x.astype(dtype)} | ({} if dy is None else {"dy": dy.astype(dtype)})
    results = invoke(
        "fnrnn_gelu",
        arguments | _ballast(x, _ACTIVATION_COST * x.size),
        {"result": jax.ShapeDtypeStruct(x.shape, dtype)},
        instruction_set=info.instruction_set,
        tanh=tanh,
        threads=np.int64(info.threads),
    )
    return results["result"].astype(x.dtype)


def invoke(
    handler: str,
    arguments: Mapping[str, Array],
    types: Mapping[str, ShapeDtypeStruct],
    **attributes: Any,
) -> dict[str, Array]:
    """Call one of the kernel's handlers."""
    call = jax.ffi.ffi_call(handler, list(types.values()), vmap_method="expand_dims")
    results = call(*arguments.values(), names=" ".join([*arguments, *types]), **attributes)
    return dict(zip(types, results, strict=True))


def _call(
    layer: Layer,
    inputs: Inputs,
    others: Mapping[str, PyTree],
    like: Mapping[str, PyTree],
    code: Callable[[int, Buffers], Code],
) -> dict[str, PyTree]:
    """Run a pass, whose results are shaped `like` these pytrees."""
    info, leading_shape, axis = setup.kernel_info(), inputs.leading_shape, layer.time_axis
    assert info.instruction_set is not None
    of_inputs = {"sequence": inputs.xs, "invariant": inputs.invariants, "state": inputs.states}
    of_inputs |= {"reset": _or_absent(inputs.reset_states, inputs.states)}
    of_inputs |= {"restarts": _or_absent(inputs.restarts, layer.reverse)}
    of_inputs |= {"lengths": inputs.lengths, "mask": inputs.mask}
    stored = _weights(layer, inputs)
    dtype = next((weight.dtype for weight in jax.tree.leaves(stored["weight"])), jnp.float32)
    arguments = _named(stored | {"bias": jax.tree.map(_widen, stored["bias"])})
    shared = len(arguments) if layer.shares_weights else 0
    sequences = _named({"sequence": inputs.xs, "d_output": others.get("d_output")})
    halves = frozenset(name for name, array in sequences.items() if array.dtype == jnp.bfloat16)
    given = _named({**of_inputs, **others})
    arguments |= {name: a if name in halves else _widen(a) for name, a in given.items()}
    steps = layer.repeats * layer.members * len(layer.reverse) * math.prod(leading_shape)
    arguments |= _ballast(inputs.xs[0], steps * _cost(layer.program))
    types = {name: jax.ShapeDtypeStruct(a.shape, jnp.float32) for name, a in _named(like).items()}
    slots = jax.tree.leaves_with_path([stored | of_inputs | dict(others), dict(like)], _is_none)
    absent = frozenset(_name(path[1:]) for path, array in slots if array is None)
    buffers = Buffers((*arguments, *types), absent, halves)
    words = [  # The `Shape` of problem.h
        layer.members,
        math.prod(leading_shape[:axis]),
        leading_shape[axis],
        math.prod(leading_shape[axis + 1 :]),
        shared,
    ]
    words += [len(layer.reverse), info.threads, "d_final" in others, _WEIGHT_TYPES.index(dtype)]
    words += [buffers.number("lengths"), buffers.number("mask")]
    for d, reverse in enumerate(layer.reverse):
        words += encode(code(d, buffers), reverse, f"restarts_{d}", buffers, setup.opcodes())
    program = np.array(words, np.int64)
    scratch = jax.ShapeDtypeStruct(
        (setup.scratch_floats(info.instruction_set, program),), jnp.float32
    )
    results = invoke(
        "fnrnn_layer",
        arguments,
        types | {"scratch": scratch},
        instruction_set=info.instruction_set,
        program=program,
    )
    return jax.tree.map_with_path(lambda path, _: results[_name(path)], dict(like))


def _cost(program: Program) -> int:
    """That of one row's step, in multiply-adds. Any other operation counts as an activation."""
    products = sum(matrix.cost for matrix in program.matrices)
    nodes = order((*program.after, *program.outputs))
    widths = (max(view.width for view in (node.whole, *node.args)) for node in nodes if node.args)
    return products + _ACTIVATION_COST * sum(widths)


def _or_absent(arrays: PyTree, like: PyTree) -> PyTree:
    """`arrays`, or None for each of them, which has a name all the same."""
    return jax.tree.map(lambda _: None, like) if arrays is None else arrays


def _is_none(array: object) -> bool:
    return array is None


def _ballast(x: Array, cost: int) -> dict[str, Array]:
    """For a long call, an argument that takes XLA a few thousand operations.

    XLA runs a program of under a thousand on the caller's thread, and counts a custom call as none.
    The caller could then neither go on nor be interrupted.
    """
    if cost < _LONG_CALL:
        return {}
    seed = x[(0,) * x.ndim].astype(jnp.float32)
    return {"ballast": jnp.maximum(seed, jnp.arange(1024, dtype=jnp.float32)).sum()}


def _weights(layer: Layer, inputs: Inputs) -> dict[str, PyTree]:
    return {
        "weight": tuple(_as_stored(layer, [w for w, _ in linears]) for linears in inputs.weights),
        "bias": tuple(tuple(bias for _, bias in linears) for linears in inputs.weights),
    }


def _as_stored(layer: Layer, weights: Sequence[PyTree]) -> tuple[PyTree, ...]:
    """Transposing a user's (inputs, outputs) weight back lets XLA cancel both transposes."""
    pairs = zip(layer.program.matrices, weights, strict=True)
    return tuple(w.T if matrix.is_transposed and w is not None else w for matrix, w in pairs)


def _named(trees: Mapping[str, PyTree]) -> dict[str, Array]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(dict(trees))}


def _name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="_")


def _widen(array: Array) -> Array:
    return array.astype(jnp.float32) if is_float(array) else array
