"""Reads the weights and the settings of one of Keras's cells, as PyTorch would have them."""

import re
from typing import Any, NamedTuple

import numpy as np

from fnrnn._base import checks
from fnrnn._checkpoint.contents import Record, Refused, Stored, Tensors, Unreadable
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
    def of(cls, text: object) -> "Version":
        # TensorFlow 2.0 and 2.1 call theirs 2.2.4-tf, and have the defaults of 2.4.
        match = re.match(r"(\d+)\.(\d+)", re.sub(r"^2\.(2\.4|3\.0)-tf", "2.4", str(text)))
        return cls(match and (int(match[1]), int(match[2])))

    def defaults(self) -> dict[str, Any]:
        number: Any = self.number or (3, 0)
        return {
            "activation": "tanh",
            "recurrent_activation": "hard_sigmoid" if number < (2, 3) else "sigmoid",
            "reset_after": number >= (2, 4),
            "go_backwards": False,
            "merge_mode": "concat",
        }

    def activation(self, name: object) -> Activation:
        if name == "hard_sigmoid" and self.number:
            return Activation("hardsigmoid", 0.2 if self.number < (3, 0) else 1 / 6, 0.5)
        if name == "hard_sigmoid":
            raise Unreadable(
                "the slope of hard_sigmoid depends on the Keras that wrote the file. Give "
                "keras_version='2.15' or keras_version='3.0', for example"
            )
        if not isinstance(name := name or "linear", str) or name not in _ACTIVATIONS:
            name = name.get("class_name") if isinstance(name, dict) else name
            raise Unreadable(f"it has the activation {name!r}, which fnrnn does not know")
        return _ACTIVATIONS[name]


class KerasCell:
    """One cell. The shape of its bias tells what kind of GRU it is, and whether cuDNN's.

    Its `config` is empty if the file has none. The `given` settings win over that.
    """

    def __init__(
        self,
        tensors: Tensors,
        config: Record,
        version: Version,
        given: Record,
    ) -> None:
        self._version, self.settings = version, version.defaults() | dict(config)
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
        if len(shapes) != (3 if bias else 2) or any(len(s) != 2 or 0 in s for s in matrices):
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
            self.settings["reset_after"] = is_double
        if self._is_cudnn and not config.get("recurrent_activation"):
            self.settings["recurrent_activation"] = "sigmoid"
        self.settings |= given

    def equations(self) -> Equations:
        main = self._version.activation(self.settings["activation"])
        if self.kind == "RNN":
            return Equations("RNN", (main,))
        gates = self._version.activation(self.settings["recurrent_activation"])
        if self.kind == "LSTM":
            return Equations("LSTM", (gates, main, main))
        resets_after = checks.flag("reset_after", self.settings["reset_after"])
        return Equations("GRU", (gates, main), resets_first=not resets_after)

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

        biases = [bias(self._stored["bias"], side) for side in (0, 1)] if self.has_bias else []
        return [matrix(self._stored["kernel"]), matrix(self._stored["recurrent_kernel"]), *biases]
