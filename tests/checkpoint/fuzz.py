"""Mutates small files of every format, and expects each to load or to raise `CheckpointError`.

    python -m tests.checkpoint.fuzz --seconds 180

runs it at length under a cap on memory. CI runs a short stretch of seeds.
"""

import argparse
import io
import json
import pickle
import random
import re
import resource
import tempfile
import time
import warnings
import zipfile
from collections import Counter
from functools import cache
from itertools import count
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import torch
from flax import nnx
from torch import nn

import fnrnn
from fnrnn._checkpoint.layers import set_default_state
from fnrnn._checkpoint.loading import load_layer
from tests.checkpoint.models import quietly, rezip, to_bytes, write_keras_2
from tests.checkpoint.onnx_models import draw_weights, model_of, recurrent

EDGES = (0, 1, 2, 0x7F, 0x80, 0xFF, 2**16 - 1, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1)


@cache
def samples():
    """Valid files by name."""
    torch.manual_seed(0)
    lstm = nn.LSTM(2, 3, 2, bidirectional=True)
    model = nn.ModuleDict({"lstm": nn.LSTM(2, 3, proj_size=2), "cell": nn.GRUCell(2, 3)})
    arrays = {name: value.numpy() for name, value in model.state_dict().items()}
    with quietly(), tempfile.TemporaryDirectory() as folder:
        script = torch.jit.script(model)
        nn.utils.weight_norm(model["cell"], "weight_hh")
        training = {"model": model.state_dict(), "mean": np.ones(3), "args": argparse.Namespace()}
        ours = {}
        for name in ("ours.safetensors", "ours.onnx", "ours.pt"):
            fnrnn.save(fnrnn.from_torch(nn.GRU(30, 3, 2, batch_first=True)), Path(folder, name))
            ours[name] = Path(folder, name).read_bytes()
        ours |= other_formats(Path(folder))
    export = {"dynamo": False, "do_constant_folding": False}
    return ours | {
        "zip": to_bytes(torch.save, training),
        "legacy": legacy(training),
        "bundle": bundle(legacy(model.state_dict())),
        "module": to_bytes(torch.save, model, pickle_protocol=4),
        "legacy_module": legacy(nn.GRU(2, 3)),
        "torchscript": rezip(to_bytes(torch.jit.save, script), steady),
        "pickle": pickle.dumps(arrays),
        "npz": to_bytes(lambda file: np.savez_compressed(file, **arrays)),
        "torch.onnx": to_bytes(torch.onnx.export, lstm, (torch.ones(4, 1, 2),), **export),
    }


def bundle(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("policy.pth"), data)
    return file.getvalue()


def other_formats(folder):
    weights = [np.ones((2, 9)), np.ones((3, 9)), np.ones(9)]
    layer = {"class_name": "GRU", "config": {"name": "old", "go_backwards": False}}
    write_keras_2(folder / "h5", weights, layer, "2.4.0")
    with h5py.File(folder / "weights", "w") as file:
        for index, array in enumerate(weights):
            file[f"layers/gru/cell/vars/{index}"] = array
    with zipfile.ZipFile(folder / "keras", "w") as archive:
        config = json.dumps({"class_name": "Sequential", "config": {"layers": [layer]}})
        archive.writestr(zipfile.ZipInfo("config.json"), config)
        archive.writestr(zipfile.ZipInfo("model.weights.h5"), (folder / "weights").read_bytes())
    started = fnrnn.load(folder / "h5", go_backwards=True)
    set_default_state(started, {"initial_h": np.ones((1, 1, 3))}, np.float32)
    fnrnn.save(nnx.Dict(rnn=started), folder / "model.safetensors")
    attributes = {"activations": ["HardSigmoid", "Tanh", "Elu"], "clip": 2.0}
    node = recurrent("LSTM", [*"XWRB", "", "H", "", "P"], **attributes)
    constants = draw_weights("LSTM") | {"P": np.ones((1, 39), "f"), "H": np.ones((1, 1, 13), "f")}
    made = {name: (folder / name).read_bytes() for name in ("h5", "keras", "model.safetensors")}
    model = model_of([node], constants)
    del model.opset_import[1:]  # Without an unused last field, the file would still be whole.
    return made | {"variant.onnx": model.SerializeToString()}


def legacy(value):
    """The legacy format, whose storages are otherwise named and ordered by their addresses."""
    with mock.patch("torch.serialization.sorted", list, create=True):
        data = to_bytes(torch.save, value, _use_new_zipfile_serialization=False)
    numbers = {}

    def rename(key):
        return b"X\3\0\0\0%03d" % numbers.setdefault(key[0], len(numbers))

    return re.sub(rb"X[\x08-\x14]\0\0\0\d{8,}", rename, data)


def steady(name, member):
    """A member of a TorchScript archive, without what changes from one process to the next."""
    if name.endswith(("debug_pkl", "serialization_id")):
        return None
    constants = rb"(?:  \w+ : Final.*\n)+"
    return re.sub(constants, lambda run: b"".join(sorted(run[0].splitlines(True))), member)


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        size = rng.choice([1, 1, 2, 4, 8])
        kind = rng.choice(["bit", "bit", "random", "edge", "delete", "copy", "number", "cut"])
        if kind == "bit" and at < len(data):
            data[at] ^= 1 << rng.randrange(8)
        elif kind == "random":
            data[at : at + size] = rng.randbytes(size)
        elif kind == "edge":
            data[at : at + size] = rng.choice(EDGES).to_bytes(8, "little")[:size]
        elif kind == "delete":
            del data[at : at + size]
        elif kind == "copy":
            data[at : at + rng.choice([0, size])] = data[other : other + size]
        elif kind == "number" and (found := re.search(rb"\d+", bytes(data[at:]))):
            data[at + found.start() : at + found.end()] = b"%d" % rng.choice(EDGES)
        elif kind == "cut":
            del data[at:]
    return bytes(data)


def mutant(name, seed):
    """A damaged sample. In a zip it is mostly one member that is, behind a valid checksum."""
    rng, data = random.Random(f"{name} {seed}"), samples()[name]
    if not data.startswith(b"PK") or rng.random() < 0.3:
        return mutate(data, rng)
    members = zipfile.ZipFile(io.BytesIO(data)).namelist()
    parsed = [
        member
        for member in members
        if member.endswith(("data.pkl", "rnn.py", ".npy", ".json", ".h5", ".pth"))
    ]
    chosen = rng.choice(parsed if rng.random() < 0.9 else members)
    return rezip(data, lambda member, old: mutate(old, rng) if member == chosen else old)


def try_reading(name, seed, path):
    """Use every reader on one mutant. Return whether the file was "read" or "refused"."""
    path.unlink(missing_ok=True)
    path.write_bytes(mutant(name, seed))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.simplefilter("ignore", UserWarning)
            layers = fnrnn.list_layers(path)
            fnrnn.read_tensors(path)
            names = [layer.name for layer in layers]
            load_layer(path, [*names, None][seed % (len(names) + 1)], {}, any_layout=True)
    except fnrnn.CheckpointError:
        return "refused"
    except Exception as error:
        error.add_note(f"from mutant({name!r}, {seed})")
        raise
    return "read"


def main():
    parser = argparse.ArgumentParser(description="Fuzz the checkpoint readers.")
    parser.add_argument("--seconds", type=float, default=180)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--cap", type=int, default=2048, help="MiB of writable memory in all")
    args = parser.parse_args()
    names = list(samples())
    resource.setrlimit(resource.RLIMIT_DATA, (args.cap * 2**20,) * 2)
    outcomes, slowest, deadline = Counter(), 0.0, time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in count(args.first_seed):
            if (start := time.monotonic()) > deadline:
                break
            outcomes[try_reading(names[seed % len(names)], seed, Path(folder, "mutant"))] += 1
            slowest = max(slowest, time.monotonic() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(f"{outcomes.total()} files: {dict(outcomes)}; slowest {slowest:.2f} s; peak {peak} MiB")


if __name__ == "__main__":
    main()
