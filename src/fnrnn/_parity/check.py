"""`check_parity`: its arguments, and the conditions under which both models run."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from fnrnn import _ops
from fnrnn._base import checks
from fnrnn._base.optional import require
from fnrnn._base.types import PyTree
from fnrnn._checkpoint.contents import direction_count
from fnrnn._checkpoint.layers import TORCH_ARGUMENTS, describe_type, find_kind
from fnrnn._checkpoint.renaming import Rename, renamer
from fnrnn._checkpoint.slots import Slots
from fnrnn._checkpoint.torch_modules import standard_copy, unwrap
from fnrnn._ops.layers import Lengths
from fnrnn._parity.flax_side import FlaxSide, dtypes_of, port_value
from fnrnn._parity.report import ParityReport
from fnrnn._parity.runs import Arguments, arrays_in, map_arguments
from fnrnn._parity.weights import Pairing

if TYPE_CHECKING:
    from torch.nn import Module, RNNBase

_LAYERS = ("RNN", "GRU", "LSTM")
_STEPS, _BATCH = 23, 5  # of the inputs that are drawn when none are given


def check_parity(
    torch_module: Module,
    *inputs: Any,
    against: nnx.Module | None = None,
    lengths: Lengths = None,
    rename: Rename = None,
) -> ParityReport:
    """Run a PyTorch module and its Flax port, and compare the outputs, states and gradients.

    Both are measured against PyTorch in float64, and the port may be a few times as far from it as
    PyTorch's own rounding puts PyTorch. Copies run, in eval mode, so neither model changes.

    Args:
        torch_module: A PyTorch `RNN`, `GRU`, `LSTM`, cell or `GELU`; with `against`, any module.
        *inputs: Both models' positional arguments: PyTorch, NumPy or JAX arrays, nested or packed
            as the models take them. With none, a layer, cell or `GELU` gets random ones.
        against: The port. None is fnrnn's layer of the same kind, with the module's weights.
        lengths: The number of real steps in each row. A recurrent layer gets them by packing in
            PyTorch; whole models are both called with this keyword.
        rename: Maps PyTorch's names to the port's, as in `load_into`.

    Returns:
        A report, which prints as a table. On failure it says where the models first part, and why
        if the mistake is a known one. An exception from the port is such a failure. Its
        `warnings` list what would differ in training, though these numbers do not show it.

    >>> import torch
    >>> fnrnn.check_parity(torch.nn.GRU(3, 5), torch.randn(7, 2, 3), lengths=[7, 4]).ok
    True
    >>> report = fnrnn.check_parity(torch.nn.GELU(), against=fnrnn.GELU("tanh"))
    >>> report.ok, report.causes[0].partition(":")[0]
    (False, 'the other GELU')
    """
    torch = require("torch", "check_parity")
    # These import torch, which is only now known to be there.
    from fnrnn._parity import comparison, torch_copies, torch_side, training

    if not isinstance(torch_module, torch.nn.Module):
        raise TypeError(
            f"torch_module must be a torch.nn.Module, but got {describe_type(torch_module)}."
        )
    torch_module = unwrap(torch_module)
    kind = find_kind(torch_module, torch.nn)
    _check_port(against, kind, torch_module)
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        module = torch_copies.plain_copy(torch_module)
        arguments = torch_side.name_arguments(module, inputs or _draw_inputs(module, kind, lengths))
        if lengths is not None and not torch_side.takes_lengths(module):
            _check_takes_packing(module, kind)
        if kind in _LAYERS and type(module).forward is getattr(torch.nn, kind).forward:
            _check_layer_call(cast("RNNBase", module), arguments, lengths)
        keywords = {} if lengths is None else {"lengths": torch.from_numpy(_integers(lengths))}
        tensors = [*module.parameters(), *(x.data for x in arrays_in(arguments).values())]
        names = {str(x.dtype).removeprefix("torch.") for x in tensors if x.is_floating_point()}
        theirs = {checks.float_dtype("torch_module's dtype", name) for name in names}
        ours = set() if against is None else dtypes_of(Slots(against))
        is_double = _coarsest(theirs | ours) == np.float64
        # A GPU's default for float32 products is TF32, which would be blamed on the port.
        with (
            jax.enable_x64(True) if is_double else nullcontext(),
            jax.default_matmul_precision("highest"),
        ):
            port = standard_copy(module, str(kind)) if against is None else against
            slots, dtype = Slots(port), _coarsest(theirs | ours)
            pairing = Pairing.of(module, slots, renamer(rename))
            both = comparison.Comparison(
                torch_side.TorchSide(module, arguments, keywords),
                FlaxSide(port, arguments, keywords),
                pairing,
                dtype,
                recast=dtype != _coarsest(theirs),
            )
            original = module if against is None else torch_module  # with its own modes
            rates = both.exact.dropout_rates
            is_mixed = dtype.itemsize == 2 and np.dtype(np.float32) in theirs | ours
            return both.report([*training.in_modules(original, slots, pairing, rates)], is_mixed)


def _check_port(against: object, kind: str | None, torch_module: Module) -> None:
    if against is None:
        if kind is None:
            raise TypeError(
                f"against must be the Flax port of {describe_type(torch_module)}. Only torch.nn's "
                f"{', '.join(TORCH_ARGUMENTS)} can be checked without one."
            )
        return
    if not isinstance(against, nnx.Module) or not callable(against):
        raise TypeError(
            f"against must be an nnx.Module that can be called, but got {describe_type(against)}."
        )
    for name, leaf in Slots(against).leaves.items():
        if isinstance(leaf.stored, jax.ShapeDtypeStruct):
            raise ValueError(f"against has only a shape for {name}: fill it with fnrnn.load_into.")


def _coarsest(dtypes: set[np.dtype]) -> np.dtype:
    return max(dtypes, key=lambda dtype: float(jnp.finfo(dtype).eps), default=np.dtype(np.float32))


def _integers(lengths: object) -> np.ndarray:
    lengths = np.asarray(checks.array("lengths", lengths))
    if not np.issubdtype(lengths.dtype, np.integer):
        raise TypeError(f"lengths must be integers, but got {lengths.dtype}.")
    return lengths.astype(np.int64)


def _check_takes_packing(module: Module, kind: str | None) -> None:
    if kind not in _LAYERS:
        raise TypeError(
            "lengths needs a recurrent layer, or a model whose forward has an argument of that "
            f"name, but got {describe_type(module)}. Under another name, put it among the inputs."
        )


def _check_layer_call(layer: RNNBase, arguments: Arguments, lengths: object) -> None:
    """Our checks of a call, because on packed input PyTorch's drop rows or abort the process."""
    x, hx = map_arguments(port_value, {"input": None, "hx": None} | arguments)[:2]
    params = {name: port_value(name, value) for name, value in layer.named_parameters()}
    first = bool(layer.batch_first)
    _ops.prepare(layer.mode.lower(), x, hx, params, batch_first=first, lengths=lengths)


def _draw_inputs(module: Any, kind: str | None, lengths: object) -> tuple[PyTree, ...]:
    """A random input, and for a recurrent module a random state."""
    if kind is None:
        raise TypeError(f"inputs must be given for {describe_type(module)}, but there are none.")
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    if kind == "GELU":
        return (2 * normal(_BATCH, 101),)
    steps, batch = _STEPS, _BATCH
    if lengths is not None:
        steps, batch = int(_integers(lengths).max(initial=1)), _integers(lengths).size
    if kind.endswith("Cell"):
        x, rows = normal(batch, module.input_size), (batch,)
    else:
        x = normal(*((batch, steps) if module.batch_first else (steps, batch)), module.input_size)
        rows = (module.num_layers * direction_count(module.bidirectional), batch)
    h = normal(*rows, getattr(module, "proj_size", 0) or module.hidden_size)
    return x, (h, normal(*rows, module.hidden_size)) if kind.startswith("LSTM") else h
