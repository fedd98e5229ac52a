"""Many parity checks at once: a grid of configurations, or the layers of a file."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax

from fnrnn._base.optional import require
from fnrnn._checkpoint import LayerInfo, list_layers, to_torch
from fnrnn._checkpoint.contents import Record
from fnrnn._checkpoint.formats import Source
from fnrnn._checkpoint.formats.keras import layers as keras_layers
from fnrnn._checkpoint.layers import TORCH_ARGUMENTS
from fnrnn._checkpoint.loading import load_layer
from fnrnn._errors import CheckpointError
from fnrnn._parity.check import check_parity
from fnrnn._parity.report import ParityReport


class Case(NamedTuple):
    """A check that has not run yet."""

    name: str
    check: Callable[[], ParityReport]


class Configuration(NamedTuple):
    """A class of `torch.nn` with its keywords, and the dtype and lengths to check it on."""

    kind: str
    keywords: Mapping[str, object] = {}
    dtype: str = "float32"
    lengths: tuple[int, ...] | None = None


_SIZES = (11, 19)  # No multiple of any vector width.
_RAGGED = (9, 23, 0, 1, 14)
_DEEP = {"num_layers": 3, "bidirectional": True}
_RELU = {"nonlinearity": "relu"}

GRID = (
    *(
        configuration
        for kind, keywords in (("RNN", {}), ("RNN", _RELU), ("GRU", {}), ("LSTM", {}))
        for configuration in (
            Configuration(kind, keywords),
            Configuration(kind, keywords | _DEEP, lengths=_RAGGED),
            Configuration(kind, keywords | {"bias": False, "batch_first": True}),
            Configuration(f"{kind}Cell", keywords),
        )
    ),
    Configuration("LSTM", {"num_layers": 2, "proj_size": 7}),
    Configuration("GRU", lengths=(2000, 1500)),
    Configuration("GRU", dtype="float16"),
    Configuration("LSTM", dtype="bfloat16"),
    Configuration("LSTM", dtype="float64"),
    Configuration("GELU"),
    Configuration("GELU", {"approximate": "tanh"}),
)


def grid_cases() -> list[Case]:
    """A check of each configuration in the grid, on random weights."""
    torch = require("torch", "Checking parity")

    def check(configuration: Configuration) -> ParityReport:
        kind, keywords, dtype, lengths = configuration
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            module = getattr(torch.nn, kind)(*(() if kind == "GELU" else _SIZES), **keywords)
        return check_parity(module.to(getattr(torch, dtype)), lengths=lengths)

    return [Case(_title(configuration), partial(check, configuration)) for configuration in GRID]


def file_cases(path: Source, name: str | None, overrides: Record) -> list[Case]:
    """A check of the named layer, or of each layer with the overrides that apply to it.

    The check of a layer that cannot be loaded raises, so that the others still run.
    """
    require("torch", "Checking parity")
    if name is not None:
        return [Case(name, partial(_check_stored, path, name, overrides))]
    with warnings.catch_warnings(record=True) as left_out:
        warnings.simplefilter("always", UserWarning)
        infos = list_layers(path)
    if not infos and not left_out:
        raise CheckpointError(f"{path} has no recurrent layer.")

    def applying(info: LayerInfo) -> dict[str, Any]:
        taken = {*TORCH_ARGUMENTS[info.kind], *keras_layers.keywords_of(info), "strict"}
        return {key: value for key, value in overrides.items() if key in taken}

    if infos and (unused := set(overrides).difference(*map(applying, infos))):
        raise CheckpointError(f"no layer of {path} takes {' or '.join(sorted(unused))}.")
    return [
        Case(info.name or info.kind, partial(_check_stored, path, info.name, applying(info)))
        for info in infos
    ] + [Case("unreadable layer", partial(_refuse, str(w.message))) for w in left_out]


def _title(configuration: Configuration) -> str:
    kind, keywords, _, lengths = configuration
    title = f"{kind}({', '.join(f'{key}={value!r}' for key, value in keywords.items())})"
    return title + (f", lengths up to {max(lengths)}" if lengths else "")


def _check_stored(path: Source, name: str, overrides: Record) -> ParityReport:
    with jax.enable_x64(True):  # so that float64 stays float64
        layer = load_layer(path, name, overrides, any_layout=True).layer
        module = to_torch(layer)
    return check_parity(module, against=layer)


def _refuse(reason: str) -> ParityReport:
    raise CheckpointError(reason)
