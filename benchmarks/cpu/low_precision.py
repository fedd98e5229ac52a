"""The suites of large layers in bfloat16, and against ONNX Runtime's int8."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from onnxruntime.quantization import quantize_dynamic

import fnrnn
from benchmarks.cpu import contenders
from benchmarks.cpu.results import OURS, Record, at_least, comparison, mean, speedups, task_name
from benchmarks.cpu.timing import Contender, race
from benchmarks.cpu.workload import GATED, Workload
from fnrnn._backends import library

SHAPES = [(128, 32, 128, 256), (35, 20, 650, 650), (32, 64, 1024, 1024)]
FLOAT32, PYTORCH = "Float32", "PyTorch"


def bfloat16(rounds: int) -> Iterator[Record]:
    """Each case has a record for each peer.

    PyTorch is a peer only on a processor with bfloat16 products. On others it is many times slower
    than in float32.
    """
    has_products = "avx512_bf16" in library.load().bfloat16_sets
    records: dict[str, list[Record]] = {FLOAT32: [], PYTORCH: []}
    for shape, mode, training in itertools.product(SHAPES, GATED, (True, False)):
        work = Workload(mode, *shape)
        wide = contenders.ours(work, training, FLOAT32)
        everyone = [_in_bfloat16(work, training), wide]
        contenders.check(everyone[0], wide.run(), tolerance=2**-5)
        if has_products:
            everyone += contenders.in_pytorch(work, training, torch.bfloat16)
        # The two times of ours can be so close that three turns do not tell their ratio.
        times = race(everyone, 2 * rounds)
        for peer in (name for name in records if name in times):
            case = f"{peer}: {mode} {', '.join(map(str, shape))}"
            pair = {name: times[name] for name in (OURS, peer)}
            records[peer].append(comparison(case, task_name(training), pair))
            yield records[peer][-1]
    name = "bfloat16 over float32: mean speed-up"
    yield at_least(1.5 if has_products else 0.95, name, mean(speedups(records[FLOAT32])))
    if has_products:
        ratios = speedups(records[PYTORCH])
        yield at_least(1.5, "bfloat16 over PyTorch's: mean speed-up", mean(ratios))
        yield at_least(0.9, "bfloat16 over PyTorch's: worst speed-up", min(ratios))


def _in_bfloat16(work: Workload, training: bool) -> Contender:
    arrays = work.x, list(work.params.values()), work.dy
    arrays = jax.tree.map(lambda array: array.astype(jnp.bfloat16), arrays)
    return contenders.on_arrays(OURS, "", contenders.our_forward(work), *arrays, training)


def int8(rounds: int) -> Iterator[Record]:
    """Our float32 LSTM against its own file, quantised. `error` is the largest in the output."""
    for shape in SHAPES:
        work = Workload("lstm", *shape)
        ours, quantised = contenders.ours(work, training=False), list(_quantised(work))
        contenders.check(ours, quantised[0].run(), tolerance=0.1)
        error = float(np.abs(quantised[0].run()[0] - ours.run()[0]).max())
        times = race([ours, *quantised], rounds)
        yield comparison(f"lstm {', '.join(map(str, shape))}", "inference", times, error=error)


def _quantised(work: Workload) -> Iterator[Contender]:
    layer = fnrnn.LSTM(work.input_size, work.hidden_size, rngs=nnx.Rngs(0))
    fnrnn.load_into(layer, work.params)
    with tempfile.TemporaryDirectory() as folder:
        saved, quantised = Path(folder, "lstm.onnx"), Path(folder, "int8.onnx")
        fnrnn.save(layer, saved)
        quantize_dynamic(saved, quantised, reduce_range=True, per_channel=True)
        model = quantised.read_bytes()
    zeros = np.zeros((1, work.batch, work.hidden_size), np.float32)
    lengths = np.full(work.batch, work.steps, np.int32)
    inputs = {"input": work.x, "lengths": lengths, "h_0": zeros, "c_0": zeros}
    return contenders.with_sessions(model, ["output"], inputs)
