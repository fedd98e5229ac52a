"""PyTorch modules, files made from them, and comparisons with them."""

import copy
import io
import json
import warnings
import zipfile
from contextlib import contextmanager

import h5py
import jax
import numpy as np
import onnxruntime
import torch
from torch import nn

from tests.oracle import assert_close

MODULES = {
    "rnn_relu": lambda: nn.RNN(5, 7, 3, "relu", batch_first=True, bidirectional=True),
    "rnn_tanh": lambda: nn.RNN(5, 7, bias=False),
    "gru": lambda: nn.GRU(5, 7, 3, batch_first=True, dropout=0.25, bidirectional=True),
    "lstm": lambda: nn.LSTM(5, 7, 3, bidirectional=True),
    "lstm_projected": lambda: nn.LSTM(5, 7, 3, bias=False, proj_size=3),
    "rnn_cell": lambda: nn.RNNCell(5, 7, nonlinearity="relu"),
    "gru_cell": lambda: nn.GRUCell(5, 7, bias=False),
    "lstm_cell": lambda: nn.LSTMCell(5, 7),
}
SETTINGS = (
    *("input_size", "hidden_size", "num_layers", "bias", "bidirectional", "proj_size"),
    *("batch_first", "dropout", "nonlinearity"),
)


def make(name):
    torch.manual_seed(0)
    return MODULES[name]()


def everything():
    """Every kind of module, each under its own name."""
    return nn.ModuleDict({name: make(name) for name in MODULES})


def unrecorded(module):
    """What a state dict does not say of `module`."""
    return {key: getattr(module, key) for key in SETTINGS[-3:] if hasattr(module, key)}


@contextmanager
def quietly():
    """For PyTorch's own warnings about deprecated ways to write files that people still have."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def to_bytes(write, *args, **kwargs):
    """What `write(*args, file)` writes."""
    file = io.BytesIO()
    with quietly():
        write(*args, file, **kwargs)
    return file.getvalue()


def rezip(data, edit=lambda name, member: member, compression=zipfile.ZIP_STORED):
    """A zip with each member passed through `edit`, which drops it by returning None."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            if (member := edit(name, old.read(name))) is not None:
                new.writestr(zipfile.ZipInfo(name), member, compression)
    return result.getvalue()


def assert_same_tensors(arrays, tensors):
    """The same names in the same order, with the same dtypes and exactly the same values."""
    assert list(arrays) == list(tensors)
    for name, tensor in tensors.items():
        array = np.asarray(arrays[name])
        assert (array.shape, f"torch.{array.dtype}") == (tuple(tensor.shape), str(tensor.dtype))
        want = tensor.detach().to(torch.complex128).resolve_conj().resolve_neg().numpy()
        np.testing.assert_array_equal(array.astype(np.complex128), want, name)


def assert_same_layer(layer, module):
    """The class, the configuration and the weights are those of the PyTorch module."""
    assert type(layer).__name__ == type(module).__name__
    for key in SETTINGS:
        assert getattr(layer, key, None) == getattr(module, key, None), key
    assert_same_tensors(layer.state_dict(), module.state_dict())


def draw_inputs(module, steps=6, batch=4):
    """A random input and state for a module of either framework."""
    rng = np.random.default_rng(1)
    front, rows = (batch,), (batch,)
    if hasattr(module, "num_layers"):
        front = (batch, steps) if module.batch_first else (steps, batch)
        rows = (module.num_layers * (1 + module.bidirectional), batch)
    x = rng.standard_normal((*front, module.input_size), np.float32)
    h = rng.standard_normal((*rows, getattr(module, "proj_size", 0) or module.hidden_size), "f")
    c = rng.standard_normal((*rows, module.hidden_size), np.float32)
    return x, (h, c) if "LSTM" in type(module).__name__ else h


def assert_same_numbers(layer, module):
    """`layer` gives what a copy of the PyTorch module gives in float64."""
    inputs = draw_inputs(module)
    with torch.no_grad(), quietly():
        wide = copy.deepcopy(module).double().eval()
        want = wide(*jax.tree.map(lambda a: torch.tensor(a).double(), inputs))
    assert_close(layer(*inputs), jax.tree.map(torch.Tensor.numpy, want))


def run_onnx(model, **inputs):
    """ONNX Runtime's outputs, from a path or bytes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    runtime = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return runtime.run(None, inputs)


def write_keras_2(path, weights, layer, version):
    """One layer named `old`. With no `layer`, the file has weights alone."""
    with h5py.File(path, "w") as file:
        file.attrs["keras_version"] = version.encode()
        if layer:
            model = {"class_name": "Sequential", "config": [layer]}
            file.attrs["model_config"] = json.dumps(model).encode()
        group = file.create_group("model_weights/old/old_1" if layer else "old/old")
        for name, array in zip(("kernel", "recurrent_kernel", "bias"), weights, strict=False):
            group[f"{name}:0"] = array.astype("f")
