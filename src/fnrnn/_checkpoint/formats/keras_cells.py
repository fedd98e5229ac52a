"""Turns the weights and the configuration of one of Keras's recurrent layers into a layer."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fnrnn._checkpoint import variants
from fnrnn._checkpoint.contents import (
    LayerInfo,
    Refused,
    Stored,
    StoredLayer,
    Tensors,
    Unreadable,
    weight_shapes,
)
from fnrnn._nnx.variant import Activation, Equations

_KINDS = {
    **dict.fromkeys(("SimpleRNN", "SimpleRNNCell"), "RNN"),
    **dict.fromkeys(("GRU", "GRUCell", "CuDNNGRU"), "GRU"),
    **dict.fromkeys(("LSTM", "LSTMCell", "CuDNNLSTM"), "LSTM"),
}
# Keras's gates in PyTorch's order. Its GRU has z, r, n.
_ORDER = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 1, 2, 3)}
_SAME_NAMES = ("sigmoid", "tanh", "relu", "relu6", "selu", "silu", "gelu", "softsign", "softplus")
_ACTIVATIONS = {
    **{name: Activation(name) for name in _SAME_NAMES},
    "swish": Activation("silu"),
    "linear": Activation("affine", 1.0),
    "elu": Activation("elu", 1.0),
    "leaky_relu": Activation("leakyrelu", 0.2),
}


class Version(NamedTuple):
    """The Keras that wrote a file. Files that do not say come from 2.12 or later."""

    number: tuple[int, int] | None

    @classmethod
    def of(cls, text: Any) -> "Version":
        # TensorFlow 2.0 and 2.1 call theirs 2.2.4-tf, and have the defaults of 2.4.
        match = re.match(r"(\d+)\.(\d+)", re.sub(r"^2\.(2\.4|3\.0)-tf", "2.4", str(text)))
        return cls(match and (int(match[1]), int(match[2])))

    def defaults(self) -> dict[str, Any]:
        number: Any = self.number or (3, 0)
        return {
            "activation": "tanh",
            "recurrent_activation": "hard_sigmoid" if number < (2, 3) else "sigmoid",
            "reset_after": number >= (2, 4),
        }

    def activation(self, name: Any) -> Activation:
        if name == "hard_sigmoid" and self.number:
            return Activation("hardsigmoid", 0.2 if self.number < (3, 0) else 1 / 6, 0.5)
        if name == "hard_sigmoid":
            raise Unreadable("the slope of hard_sigmoid depends on a Keras version that it lacks")
        if not isinstance(name := name or "linear", str) or name not in _ACTIVATIONS:
            name = name.get("class_name") if isinstance(name, dict) else name
            raise Unreadable(f"it has the activation {name!r}, which fnrnn does not know")
        return _ACTIVATIONS[name]


def is_recurrent(layer: Mapping[str, Any]) -> bool:
    """Whether a configuration may belong to a cell's weights, under any class."""
    keys = {"cell", "go_backwards", "recurrent_initializer"}
    return layer["class_name"] == "Bidirectional" or not keys.isdisjoint(layer.get("config", {}))


def to_layer(name: str, cells: Sequence[Tensors], layer: Any, version: Version) -> StoredLayer:
    """`cells` has the weights of each direction. `layer` is None if the file does not say."""
    try:
        configs = [{}] * len(cells) if layer is None else _directions(layer)
        if len(configs) != len(cells):
            raise Unreadable(f"it has {len(configs)} directions, but weights for {len(cells)}")
        own = [_Cell(*pair, version) for pair in zip(cells, configs, strict=True)]
        if len({(cell.kind, cell.sizes, cell.has_bias) for cell in own}) > 1:
            raise Unreadable("its directions differ in kind or size")
        equations = [cell.equations() for cell in own]
    except Unreadable as error:
        return StoredLayer(name, problem=str(error))
    first, reverse = own[0], bool(configs[0].get("go_backwards"))
    info = LayerInfo(name, first.kind, *first.sizes, 1, len(own) > 1, 0, first.has_bias)
    weights = zip(weight_shapes(info), (w for cell in own for w in cell.weights()), strict=True)
    notes = []
    if layer is None:
        notes.append(
            f"has no configuration here, so Keras's defaults are assumed: {first.assumed()}."
        )
    elif (merge := layer["config"].get("merge_mode", "concat")) != "concat":
        notes.append(f"has merge_mode={merge!r} in Keras. Here its directions stay side by side.")
    if reverse:
        notes.append("has go_backwards=True. Its output is in the input's order, not reversed.")
    settings = {"batch_first": not configs[0].get("time_major")}
    stored = StoredLayer(name, info, dict(weights), settings, notes=tuple(notes))
    return variants.computing(stored, equations, reverse)


def _directions(layer: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The settings of each direction, with its cell's and that cell's class."""
    config = layer["config"]
    if layer["class_name"] != "Bidirectional":
        cell = config.get("cell") if layer["class_name"] == "RNN" else layer
        return [config | cell["config"] | {"class_name": cell["class_name"]}]
    (forward,) = _directions(config["layer"])
    (backward,) = _directions(config.get("backward_layer") or config["layer"])
    if forward.get("go_backwards"):
        raise Unreadable("the first of its two directions goes backwards")
    return [forward, backward]


class _Cell:
    """One direction. The shape of its bias tells what kind of GRU it is, and whether cuDNN's."""

    def __init__(self, tensors: Tensors, config: Mapping[str, Any], version: Version) -> None:
        self._version, self._settings = version, version.defaults() | dict(config)
        if config and config["class_name"] not in _KINDS:
            raise Unreadable(f"it is a {config['class_name']!r}, which fnrnn does not know")
        self._stored: dict[str, Stored] = {}
        for key, tensor in tensors.items():
            if isinstance(tensor, Refused):
                raise Unreadable(f"its {key} {tensor.reason}")
            self._stored[key] = tensor
        shapes = {key: tensor.shape for key, tensor in self._stored.items()}
        misfit = Unreadable(f"its weights, {shapes}, are not those of a SimpleRNN, GRU or LSTM")
        bias, matrices = (
            shapes.get("bias"),
            [shapes.get(k, ()) for k in ("kernel", "recurrent_kernel")],
        )
        if len(shapes) != 2 + bool(bias) or any(len(s) != 2 or 0 in s for s in matrices):
            raise misfit
        (inputs, columns), (hidden, width) = matrices
        kinds = [kind for kind, order in _ORDER.items() if len(order) * hidden == columns == width]
        if not kinds or (config and kinds != [_KINDS[config["class_name"]]]):
            raise misfit
        self.kind, self.sizes, self.has_bias = kinds[0], (inputs, hidden), bias is not None
        self._is_cudnn = bias == (2 * columns,) and self.kind != "RNN"
        is_double = self._is_cudnn or (bias == (2, columns) and self.kind == "GRU")
        if not (is_double or bias in (None, (columns,))):
            raise misfit
        if self.has_bias:
            self._settings["reset_after"] = is_double
        if self._is_cudnn and not config.get("recurrent_activation"):
            self._settings["recurrent_activation"] = "sigmoid"

    def equations(self) -> Equations:
        main = self._version.activation(self._settings["activation"])
        if self.kind == "RNN":
            return Equations("RNN", (main,))
        gates = self._version.activation(self._settings["recurrent_activation"])
        if self.kind == "LSTM":
            return Equations("LSTM", (gates, main, main))
        return Equations("GRU", (gates, main), resets_first=not self._settings["reset_after"])

    def assumed(self) -> str:
        keys = ["activation", *["recurrent_activation"] * (self.kind != "RNN")]
        keys += ["reset_after"] * (self.kind == "GRU" and not self.has_bias)
        return ", ".join(
            [*(f"{key}={self._settings[key]!r}" for key in keys), "go_backwards=False"]
        )

    def weights(self) -> list[Stored]:
        """In PyTorch's order."""
        hidden, order = self.sizes[1], _ORDER[self.kind]
        rows = len(order) * hidden

        def matrix(stored: Stored) -> Stored:
            def read() -> np.ndarray:
                gates = np.split(stored.read(), len(order), axis=1)
                # cuDNN reads each gate's numbers, as they lie, as a matrix of (units, inputs).
                turned = [g.reshape(hidden, -1) if self._is_cudnn else g.T for g in gates]
                return np.concatenate([turned[index] for index in order])

            return Stored((rows, stored.shape[0]), stored.dtype, read)

        def bias(stored: Stored, side: int) -> Stored:
            def read() -> np.ndarray:
                sides = stored.read().reshape(-1, len(order), hidden)[:, order]
                return sides[side].ravel() if side < len(sides) else np.zeros(rows, stored.dtype)

            return Stored((rows,), stored.dtype, read)

        biases = [bias(self._stored["bias"], side) for side in range(2 * self.has_bias)]
        return [matrix(self._stored["kernel"]), matrix(self._stored["recurrent_kernel"]), *biases]
