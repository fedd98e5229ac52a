"""A workload in fnrnn and in each peer, with every setting worth trying."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import torch
from flax import nnx

import fnrnn
from benchmarks.cpu.results import FLAX, LAX, OUR_XLA, OURS
from benchmarks.cpu.timing import Contender, compiled
from benchmarks.cpu.workload import GATES, Workload

THREADS = sorted({1, os.cpu_count() or 1})
UNROLLS = (1, 4)
# A library, its setting and its scan.
SCANS = [
    (OURS, "", fnrnn.scan),
    *((LAX, f"unroll={n}", partial(jax.lax.scan, unroll=n)) for n in UNROLLS),
]


def everyone(work: Workload, training: bool) -> list[Contender]:
    """fnrnn first, after checking its results against PyTorch's."""
    pytorch = list(in_pytorch(work, training))
    contenders = [ours(work, training), ours(work, training, OUR_XLA, implementation="xla")]
    for contender in contenders:
        check(contender, pytorch[0].run())
    contenders += [*pytorch, *in_flax(work, training)]
    if work.num_layers == 1 and not work.bidirectional:
        contenders += in_equinox(work, training)
    if work.num_layers == 1 and not work.bidirectional and not training:
        contenders += in_onnx_runtime(work)
        check(contenders[0], [contenders[-1].run()[0][:, 0]])
    return contenders


def check(contender: Contender, expected: Any, tolerance: float = 2e-4) -> None:
    """Raise unless it gives a peer's results. The tests hold a tighter bound, against float64."""
    for got, want in zip(contender.run(), expected, strict=True):
        want = np.asarray(want)
        if not np.abs(np.asarray(got) - want).max() <= tolerance * np.abs(want).max():
            raise AssertionError(f"{contender.library} disagrees with a peer")


def in_jax(
    library: str, setting: str, forward: Callable, params: Any, work: Workload, training: bool
) -> Contender:
    return on_arrays(library, setting, forward, work.x, params, work.dy, training)


def on_arrays(
    library: str, setting: str, forward: Callable, x: Any, params: Any, dy: Any, training: bool
) -> Contender:
    """`forward(x, params)`, or its gradients."""
    if not training:
        return compiled(library, setting, forward, x, params)

    def gradients(x: Any, params: Any, dy: Any) -> Any:
        return jax.vjp(forward, x, params)[1](dy)

    return compiled(library, setting, gradients, x, params, dy)


def our_forward(work: Workload, **options: Any) -> Callable:
    """The output, as a function of the input and a list of parameters."""
    options |= {"num_layers": work.num_layers, "bidirectional": work.bidirectional}
    return lambda x, params: getattr(fnrnn, work.mode)(x, None, params, **options)[0]


def ours(work: Workload, training: bool, library: str = OURS, **options: Any) -> Contender:
    params = list(work.params.values())
    return in_jax(library, "", our_forward(work, **options), params, work, training)


def with_threads(run: Callable[[], Any]) -> Iterator[Contender]:
    """A PyTorch function on one thread and on all."""

    def on(threads: int) -> Any:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return run()

    return (Contender("PyTorch", f"{n} threads", partial(on, n)) for n in THREADS)


def in_pytorch(
    work: Workload, training: bool, dtype: torch.dtype = torch.float32
) -> Iterator[Contender]:
    kind = {"rnn_tanh": torch.nn.RNN, "gru": torch.nn.GRU, "lstm": torch.nn.LSTM}[work.mode]
    layer = kind(
        work.input_size, work.hidden_size, work.num_layers, bidirectional=work.bidirectional
    )
    layer.load_state_dict({name: torch.tensor(value) for name, value in work.params.items()})
    layer.to(dtype).train(training)
    x = torch.tensor(work.x, dtype=dtype, requires_grad=training)
    dy = torch.tensor(work.dy, dtype=dtype)

    def run() -> Any:
        if training:
            return torch.autograd.grad(layer(x)[0], [x, *layer.parameters()], dy)
        with torch.inference_mode():
            return layer(x)[:1]

    return with_threads(run)


def flax_cell(mode: str, input_size: int, hidden_size: int) -> Any:
    kind = {"rnn_tanh": nnx.SimpleCell, "gru": nnx.GRUCell, "lstm": nnx.OptimizedLSTMCell}[mode]
    return kind(input_size, hidden_size, rngs=nnx.Rngs(0))


def flax_stack(work: Workload, unroll: int, time_major: bool = True) -> nnx.Module:
    def layer(input_size: int) -> nnx.Module:
        def direction() -> nnx.RNN:
            cell = flax_cell(work.mode, input_size, work.hidden_size)
            return nnx.RNN(cell, time_major=time_major, unroll=unroll)

        if work.bidirectional:
            return nnx.Bidirectional(direction(), direction(), time_major=time_major)
        return direction()

    return nnx.Sequential(*map(layer, work.layer_inputs))


def flax_forward(work: Workload, unroll: int) -> tuple[Callable, Any]:
    """The output, as a function of the input and the parameters, and those parameters."""
    graph, params, rest = nnx.split(flax_stack(work, unroll), nnx.Param, ...)
    return lambda x, params: nnx.merge(graph, params, rest, copy=True)(x), params


def in_flax(work: Workload, training: bool) -> Iterator[Contender]:
    for unroll in UNROLLS:
        yield in_jax(FLAX, f"unroll {unroll}", *flax_forward(work, unroll), work, training)


class _ElmanCell(eqx.Module):
    """Equinox has no plain RNN cell, so this is the one that its users would write."""

    ih: eqx.nn.Linear
    hh: eqx.nn.Linear

    def __init__(self, input_size: int, hidden_size: int, *, key: Any) -> None:
        self.ih = eqx.nn.Linear(input_size, hidden_size, key=key)
        self.hh = eqx.nn.Linear(hidden_size, hidden_size, use_bias=False, key=key)

    def __call__(self, x: Any, h: Any) -> Any:
        return jnp.tanh(self.ih(x) + self.hh(h))


def in_equinox(work: Workload, training: bool) -> Iterator[Contender]:
    kind = {"rnn_tanh": _ElmanCell, "gru": eqx.nn.GRUCell, "lstm": eqx.nn.LSTMCell}[work.mode]
    cell = kind(work.input_size, work.hidden_size, key=jax.random.key(0))

    def forward(unroll: int, xs: Any, cell: Any) -> Any:
        def step(state: Any, x: Any) -> Any:
            state = jax.vmap(cell)(x, state)
            return state, jax.tree.leaves(state)[0]

        h = jnp.zeros((work.batch, work.hidden_size))
        return jax.lax.scan(step, (h, h) if work.mode == "lstm" else h, xs, unroll=unroll)[1]

    for unroll in UNROLLS:
        yield in_jax("Equinox", f"unroll {unroll}", partial(forward, unroll), cell, work, training)


def in_onnx_runtime(work: Workload) -> Iterator[Contender]:
    """One bare node with constant weights, which ONNX Runtime packs before it is timed."""
    kind, order = {
        "rnn_tanh": ("RNN", [0]),
        "gru": ("GRU", [1, 0, 2]),
        "lstm": ("LSTM", [0, 3, 1, 2]),
    }[work.mode]
    w_ih, w_hh, b_ih, b_hh = (
        np.concatenate([np.split(value, GATES[work.mode])[gate] for gate in order])
        for value in work.params.values()
    )
    weights = {"W": w_ih, "R": w_hh, "B": np.concatenate([b_ih, b_hh])}
    extra = {"linear_before_reset": 1} if work.mode == "gru" else {}
    graph = onnx.helper.make_graph(
        [
            onnx.helper.make_node(
                kind, ["X", *weights], ["Y"], hidden_size=work.hidden_size, **extra
            )
        ],
        work.mode,
        [onnx.helper.make_tensor_value_info("X", onnx.TensorProto.FLOAT, work.x.shape)],
        [onnx.helper.make_tensor_value_info("Y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(value[None], name) for name, value in weights.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 17)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()
    return with_sessions(model, None, {"X": work.x})


def with_sessions(
    model: bytes, outputs: list[str] | None, inputs: dict[str, np.ndarray]
) -> Iterator[Contender]:
    """An ONNX model on one thread and on all."""
    for threads in THREADS:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        yield Contender("ONNX Runtime", f"{threads} threads", partial(session.run, outputs, inputs))
