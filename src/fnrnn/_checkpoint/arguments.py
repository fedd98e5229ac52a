"""A stored layer's constructor arguments: from its shapes, its file, and the caller's keywords.

A setting that changes the numbers is never guessed. If the file lacks it, the caller must give it.
"""

from dataclasses import asdict
from typing import Any

from fnrnn._base import checks
from fnrnn._checkpoint import layers, variants
from fnrnn._checkpoint.contents import DTYPES, FLOATS, LayerInfo, Record, StoredLayer
from fnrnn._errors import CheckpointError

_RUN_OPTIONS = ("rngs", "dtype", "param_dtype", "precision", "implementation")
_FLAGS = {0: False, 1: True}  # older PyTorch took integers for flags
# For each setting that is never guessed: the question, the keywords, and the command's flags.
_REQUIRED = {
    "nonlinearity": (
        "uses tanh or ReLU",
        "nonlinearity='tanh' or nonlinearity='relu'",
        "--nonlinearity",
    ),
    "batch_first": (
        "takes the batch or time first",
        "batch_first=True for an input of (B, T, I) or batch_first=False for (T, B, I)",
        "--batch-first or --no-batch-first",
    ),
}


def with_keywords(
    label: str, stored: StoredLayer, overrides: Record, call: str
) -> tuple[StoredLayer, dict[str, Any]]:
    """A Keras layer as Keras's keywords among the `overrides` have it, and the other overrides.

    `call` is the start of the user's call of `load`, for the error.
    """
    if stored.keywords is None:
        return stored, dict(overrides)
    taken, assumed, apply = stored.keywords
    given = {key: value for key, value in overrides.items() if key in taken}
    if stored.info and stored.info.kind == "RNN" and "nonlinearity" in overrides:
        given.setdefault("activation", overrides["nonlinearity"])
    if assumed and "activation" not in given:
        keywords = ", ".join(f"{key}={value!r}" for key, value in {**assumed, **given}.items())
        raise CheckpointError(
            f"the file has no configuration for {label}, so give its activation. With Keras's "
            f"defaults, that is fnrnn.load({call}, {keywords}). On the command line, these are "
            f"{', '.join('--' + key.replace('_', '-') for key in assumed)}."
        )
    others = {key: value for key, value in overrides.items() if key not in taken}
    return apply(given) if given else stored, others


def arguments_of(
    label: str,
    info: LayerInfo,
    stored: StoredLayer,
    overrides: Record,
    defaults: Record,
) -> dict[str, Any]:
    """The `overrides` win over the file, and the file over the `defaults`."""
    fields, accepted = asdict(info), _accepted(info, stored)
    free = [key for key in accepted if key not in fields]
    for key, value in overrides.items():
        if key not in accepted:
            known = [*free, *(stored.keywords.taken if stored.keywords else ())]
            raise CheckpointError(f"{label} takes no {key}. Its overrides are {', '.join(known)}.")
        if key in fields and value != fields[key]:
            raise CheckpointError(f"the weights of {label} say {key}={fields[key]}, not {value!r}.")
    arguments = {key: value for key, value in {**defaults, **fields}.items() if key in accepted}
    for key, check in _RECORDED.items():
        if key in stored.settings and key in free and key not in overrides:
            try:
                arguments[key] = check(stored.settings[key])
            except (TypeError, ValueError, OverflowError) as error:
                raise CheckpointError(f"the file records a wrong setting: {error}") from error
    arguments |= {key: value for key, value in overrides.items() if key in free}
    if missing := [_REQUIRED[key] for key in _REQUIRED if key in free and key not in arguments]:
        questions, keywords, flags = zip(*missing, strict=True)
        raise CheckpointError(
            f"the file does not record whether {label} {', nor whether it '.join(questions)}. "
            f"Give {', and '.join(keywords)} (on the command line, {', and '.join(flags)})."
        )
    return arguments


def _accepted(info: LayerInfo, stored: StoredLayer) -> list[str]:
    accepted = [*layers.TORCH_ARGUMENTS[info.kind], *_RUN_OPTIONS]
    if info.kind.startswith("LSTM"):
        accepted.append("cell_clip")
    if not info.kind.endswith("Cell"):
        accepted.append("checkpoint_every")
    if stored.equations:
        return [key for key in accepted if hasattr(info, key) or key in variants.OPTIONS]
    return accepted


def _recorded_clip(value: object) -> object:
    checks.clip_bounds(value)
    return value


_RECORDED = {
    "batch_first": lambda value: checks.flag("batch_first", _FLAGS.get(value, value)),
    "dropout": lambda value: checks.probability("dropout", value),
    "nonlinearity": lambda value: checks.choice("nonlinearity", value, ("tanh", "relu")),
    "dtype": lambda value: DTYPES[checks.choice("dtype", value, [d.name for d in FLOATS])],
    "cell_clip": _recorded_clip,
}
