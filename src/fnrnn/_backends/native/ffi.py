"""The FFI calls. The buffers have the names that passes.py gives them."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fnrnn._backends.native import library, passes
from fnrnn._backends.native.code import Buffers, Code, encode
from fnrnn._backends.problem import Inputs, Layer, Linear, Outputs, Saved
from fnrnn._cells.cell import Arrays
from fnrnn._checks import is_float
from fnrnn._program.graph import order
from fnrnn._program.program import Program

# In multiply-adds, about 30 ms on two cores. To change threads and back can take 0.2 ms.
_LONG_CALL = 2_000_000_000
_ACTIVATION_COST = 32
_WEIGHT_TYPES = (jnp.float32, jnp.bfloat16, jnp.float16)  # As `Type` in problem.h numbers them.


def forward(layer: Layer, inputs: Inputs, save: bool) -> tuple[Outputs, Saved]:
    """The kernel's `xla.forward`."""
    program, count = layer.program, len(layer.reverse)

    def sequence(width: int) -> Any:
        return jax.ShapeDtypeStruct((*inputs.front, width), jnp.float32) if width else None

    types = {
        "output": tuple(sequence(count * y.width) for y in program.outputs),
        "last": inputs.states,
        "saved": ((sequence(save and program.saved_width),),) * count,
    }
    results = _call(layer, inputs, {}, types, lambda d, _: passes.forward(layer, d, save))
    return Outputs(results["output"], results["last"]), tuple(own for (own,) in results["saved"])


def backward(
    layer: Layer, wanted: Inputs, inputs: Inputs, ys: Arrays, saved: Saved, d_out: Outputs
) -> Inputs:
    """The kernel's `xla.backward`. It computes only the gradients that `wanted` holds."""
    count = len(layer.reverse)
    like: Any = jax.tree.map(lambda flag, array: array if flag else None, wanted, inputs)
    arguments = {"output": ys, "d_output": d_out.ys, "d_final": d_out.states}
    # The directions may run at once, so each has its own gradients of what they share.
    types = {"d_sequence": (like.xs,) * count, "d_row": (like.rows,) * count}
    types |= {"last": inputs.states, "d_reset": _or_absent(like.reset_states, inputs.states)}
    types |= {f"d_{name}": arrays for name, arrays in _weights(layer, like).items()}

    def code(direction: int, buffers: Buffers) -> Code:
        return passes.backward(layer, direction, d_out.live, buffers)

    results = _call(layer, inputs, arguments | {"saved": tuple(zip(saved))}, types, code)
    dxs, d_rows = (
        jax.tree.map(lambda *own: reduce(jnp.add, own), *results[name])
        for name in ("d_sequence", "d_row")
    )
    pairs = zip(results["d_weight"], results["d_bias"], strict=True)
    d_weights = tuple(tuple(map(Linear, _as_stored(layer, dw), db)) for dw, db in pairs)
    dxs, d_weights = jax.tree.map(lambda d: d.astype(inputs.xs[0].dtype), (dxs, d_weights))
    return Inputs(
        dxs, d_rows, results["last"], d_weights, inputs.reset_states and results["d_reset"]
    )


def gelu(tanh: bool, x: Array, dy: Array | None = None) -> Array:
    """GELU of `x`, or with `dy` its gradient."""
    dtype = jnp.bfloat16 if x.dtype == jnp.bfloat16 else jnp.float32
    info = library.kernel_info()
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
    handler: str, arguments: Mapping[str, Array], types: Mapping[str, Any], **attributes: Any
) -> dict[str, Array]:
    """Call one of the kernel's handlers."""
    call = jax.ffi.ffi_call(handler, list(types.values()), vmap_method="expand_dims")
    results = call(*arguments.values(), names=" ".join([*arguments, *types]), **attributes)
    return dict(zip(types, results, strict=True))


def _call(
    layer: Layer,
    inputs: Inputs,
    others: Mapping[str, Any],
    like: Mapping[str, Any],
    code: Callable[[int, Buffers], Code],
) -> dict[str, Any]:
    """Run a pass, whose results are shaped `like` these pytrees."""
    info, front, axis = library.kernel_info(), inputs.front, layer.time_axis
    assert info.instruction_set is not None
    own = {"sequence": inputs.xs, "row": inputs.rows, "state": inputs.states}
    own |= {"reset": _or_absent(inputs.reset_states, inputs.states)}
    own |= {"restarts": _or_absent(inputs.restarts, layer.reverse)}
    own |= {"lengths": inputs.lengths, "mask": inputs.mask}
    stored = _weights(layer, inputs)
    dtype = next((weight.dtype for weight in jax.tree.leaves(stored["weight"])), jnp.float32)
    arguments = _named(stored | {"bias": jax.tree.map(_widen, stored["bias"])})
    shared = layer.shares_weights * len(arguments)
    arguments |= _named(jax.tree.map(_widen, {**own, **others}))
    steps = layer.repeats * layer.members * len(layer.reverse) * math.prod(front)
    arguments |= _ballast(inputs.xs[0], steps * _cost(layer.program))
    types = {name: jax.ShapeDtypeStruct(a.shape, jnp.float32) for name, a in _named(like).items()}
    slots = jax.tree.leaves_with_path([stored | own | dict(others), dict(like)], _is_none)
    absent = frozenset(_name(path[1:]) for path, array in slots if array is None)
    buffers = Buffers((*arguments, *types), absent)
    words = [
        layer.members,
        math.prod(front[:axis]),
        front[axis],
        math.prod(front[axis + 1 :]),
        shared,
    ]
    words += [len(layer.reverse), info.threads, "d_final" in others, _WEIGHT_TYPES.index(dtype)]
    words += [buffers.number("lengths"), buffers.number("mask")]
    for d, reverse in enumerate(layer.reverse):
        words += encode(code(d, buffers), reverse, f"restarts_{d}", buffers, library.opcodes())
    program = np.array(words, np.int64)
    scratch = jax.ShapeDtypeStruct(
        (library.scratch_floats(info.instruction_set, program),), jnp.float32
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
    products = sum(m.outputs * (m.inputs // m.heads) for m in program.matrices)
    nodes = order((*program.after, *program.outputs))
    widths = (max(view.width for view in (node.whole, *node.args)) for node in nodes if node.args)
    return products + _ACTIVATION_COST * sum(widths)


def _or_absent(arrays: Any, like: Any) -> Any:
    """`arrays`, or None for each of them, which has a name all the same."""
    return jax.tree.map(lambda _: None, like) if arrays is None else arrays


def _is_none(array: Any) -> bool:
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


def _weights(layer: Layer, inputs: Inputs) -> dict[str, Any]:
    return {
        "weight": tuple(_as_stored(layer, [w for w, _ in own]) for own in inputs.weights),
        "bias": tuple(tuple(bias for _, bias in own) for own in inputs.weights),
    }


def _as_stored(layer: Layer, weights: Sequence[Any]) -> tuple[Any, ...]:
    """Transposing a user's (inputs, outputs) weight back lets XLA cancel both transposes."""
    pairs = zip(layer.program.matrices, weights, strict=True)
    return tuple(w.T if matrix.is_transposed and w is not None else w for matrix, w in pairs)


def _named(trees: Mapping[str, Any]) -> dict[str, Any]:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(dict(trees))}


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="_")


def _widen(array: Array) -> Array:
    return array.astype(jnp.float32) if is_float(array) else array
