"""Records what a release's users may have stored, for `test_released.py` to open ever after.

Run it with that release installed, and add the new folder. Never run it into an old one.

    python tests/released/record.py tests/released/COMMIT
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import onnx
import orbax.checkpoint as ocp
import torch
from flax import linen as nn
from flax import nnx

import fnrnn

X = np.random.default_rng(0).standard_normal((4, 2, 3)).astype(np.float32)


def checkpointed(seed):
    """The NNX module and the Linen one whose variables are in the Orbax checkpoint."""
    module = fnrnn.LSTM(3, 5, 2, dropout=0.5, proj_size=2, rngs=nnx.Rngs(seed))
    return module, fnrnn.linen.GRU(5, bidirectional=True)


def checkpointed_cells(seed):
    """The same for the two `Recurrent`s, which have a checkpoint of their own."""
    rngs = nnx.Rngs(seed)
    module = fnrnn.Recurrent(nnx.GRUCell(3, 4, rngs=rngs), fnrnn.GRUCell(3, 4, rngs=rngs))
    return module, fnrnn.linen.Recurrent(nn.LSTMCell(4), reverse=True)


CHECKPOINTS = {"orbax": checkpointed, "orbax_cells": checkpointed_cells}


class Model(nnx.Module):
    """A whole model, with a variant layer among fnrnn's and Flax's."""

    def __init__(self, variant, rngs):
        self.variant = variant
        self.norm = nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.lstm = fnrnn.LSTM(4, 5, 2, bidirectional=True, proj_size=2, cell_clip=0.3, rngs=rngs)
        self.cell = fnrnn.RNNCell(4, 3, nonlinearity="relu", rngs=rngs)
        self.head = nnx.Linear(3, 2, rngs=rngs)

    def __call__(self, x):
        x = self.lstm(self.norm(self.variant(x)[0]))[0]
        return self.head(self.cell(x[-1]))


def randomised(model, seed):
    """`model`, with no float left as its constructor made it."""
    rng, state = np.random.default_rng(seed), nnx.state(model, (nnx.Param, nnx.BatchStat))
    nnx.update(model, jax.tree.map(lambda a: a + rng.uniform(0.1, 0.5, a.shape), state))
    return model


def loaded_variant(scratch):
    """An ONNX LSTM with other activations and a clip, which PyTorch's cannot express."""
    path = scratch / "variant.onnx"
    fnrnn.save(fnrnn.LSTM(3, 4, rngs=nnx.Rngs(3)), path)
    model = onnx.load(path)
    (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
    settings = {"activations": ["HardSigmoid", "Softsign", "Tanh"], "clip": 0.8}
    kept = [attribute for attribute in node.attribute if attribute.name not in settings]
    node.ClearField("attribute")
    node.attribute.extend([*kept, *(onnx.helper.make_attribute(*s) for s in settings.items())])
    model.ClearField("metadata_props")
    onnx.save(model, path)
    return fnrnn.load(path, batch_first=False)


def callables(scratch):
    """Each is pickled, and then called on `X` or on its first step."""
    rngs = nnx.Rngs(0)
    gru = fnrnn.GRU(3, 5, 2, dropout=0.5, bidirectional=True, rngs=rngs)
    # Flax's own cells cannot be pickled.
    cells = [fnrnn.LSTMCell(3, 4, rngs=rngs) for _ in range(2)]
    recurrent = fnrnn.Recurrent(*cells, batch_first=True, checkpoint_every=3)
    return {
        "RNN": fnrnn.RNN(3, 4, 1, "relu", False, True, rngs=rngs, implementation="xla"),
        "GRU": gru,
        "LSTM": fnrnn.LSTM(3, 5, proj_size=2, cell_clip=0.1, checkpoint_every=3, rngs=rngs),
        "RNNCell": fnrnn.RNNCell(3, 4, bias=False, rngs=rngs),
        "GRUCell": fnrnn.GRUCell(3, 4, rngs=rngs, precision="highest"),
        "LSTMCell": fnrnn.LSTMCell(3, 4, rngs=rngs, cell_clip=(-0.1, 0.2)),
        "GELU": fnrnn.GELU("tanh"),
        "Sequential": nnx.Sequential(fnrnn.GRU(3, 5, rngs=rngs), fnrnn.gelu),
        "graphdef": nnx.split(nnx.clone(gru)),
        "Recurrent": recurrent,
        "Recurrent.graphdef": nnx.split(nnx.clone(recurrent)),
        "variant": loaded_variant(scratch),
        **{f"linen.{name}": with_variables(name) for name in fnrnn.linen.__all__},
    }


def with_variables(name):
    arguments = {"GELU": [], "Recurrent": [fnrnn.linen.GRUCell(4), fnrnn.linen.RNNCell(4)]}
    module = getattr(fnrnn.linen, name)(*arguments.get(name, [4]))
    return module, module.init(jax.random.key(0), X[0])


def call(name, value):
    x = X[0] if name.endswith("Cell") else X
    if name.startswith("linen."):
        return value[0].apply(value[1], x)
    if name == "Sequential":  # It would hand `gelu` the layer's state too.
        return value.layers[1](value.layers[0](x)[0])
    return (nnx.merge(*value) if name.endswith("graphdef") else value)(x)


def values(scratch):
    """Other things that a program may keep."""
    gru = fnrnn.GRU(3, 5, rngs=nnx.Rngs(0))
    fnrnn.save(gru, scratch / "gru.safetensors")
    torch.manual_seed(0)
    return {
        "IncompatibleKeys": gru.load_state_dict({"other": X}, strict=False),
        "PackedSequence": fnrnn.pack_padded_sequence(X, [2, 4], enforce_sorted=False),
        "errors": [fnrnn.ShapeError("a shape"), fnrnn.CheckpointError("a file")],
        "LayerInfo": fnrnn.list_layers(scratch / "gru.safetensors"),
        "ParityReport": fnrnn.check_parity(torch.nn.GRU(3, 5), X, against=gru),
    }


def main(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        modules = callables(Path(scratch))
        stored = modules | values(Path(scratch))
        stored["public"] = {name: getattr(fnrnn, name) for name in fnrnn.__all__ if name != "linen"}
        for name, value in stored.items():
            (folder / f"{name}.pickle").write_bytes(pickle.dumps(value))
        outputs = {name: call(name, module) for name, module in modules.items()}
        for name, make in CHECKPOINTS.items():
            module, linen = make(seed=7)
            variables = linen.init(jax.random.key(7), X)
            with ocp.StandardCheckpointer() as checkpointer:
                tree = {"nnx": nnx.state(module), "linen": variables}
                checkpointer.save(Path(scratch, name), tree)
            shutil.make_archive(folder / name, "zip", Path(scratch, name))
            outputs[name] = module(X), linen.apply(variables, X)
    fnrnn.save(modules["variant"], folder / "variant.safetensors")
    model = randomised(Model(nnx.clone(modules["variant"]), nnx.Rngs(4)), seed=4)
    fnrnn.save(model, folder / "model.safetensors")
    outputs |= {"model": model(X), "model.lstm": model.lstm(np.tile(X, 2)[..., :4])}
    arrays = {f"{n}.{i}": a for n in outputs for i, a in enumerate(jax.tree.leaves(outputs[n]))}
    np.savez_compressed(folder / "outputs.npz", **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
