"""A checkpoint in several files, with a JSON index whose `weight_map` says where each tensor is."""

import json
import mmap
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from fnrnn._checkpoint.contents import Contents, Stored, Tensors, parsing
from fnrnn._checkpoint.formats.archive import map_file
from fnrnn._checkpoint.formats.keras import hdf5
from fnrnn._checkpoint.formats.keras import reader as keras_reader
from fnrnn._checkpoint.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_claim, check_limit
from fnrnn._errors import CheckpointError

_SHARD = re.compile(r".*-\d+-of-0*([2-9]|[1-9]\d+)\.\w+")
_KERAS_SHARD = re.compile(r".*_(\d{5})\.weights\.h5")
_LONE = "This is one shard of several, so a layer in it may lack parts: {}."
_IN_A_FOLDER = (
    *("*.safetensors.index.json", "*.index.json", "*.safetensors"),
    *("*.weights.json", "saved_model.pb"),
)

_Shard = TypeVar("_Shard")


def choose_file(folder: Path) -> Path:
    """The file that stands for a folder."""
    for pattern in _IN_A_FOLDER:
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(repr(path.name) for path in found[:3])
            raise CheckpointError(f"this is a folder with several checkpoints ({names}). Name one.")
    raise CheckpointError(
        "this is a folder, with no .safetensors file, no index of shards and no Keras model."
    )


def read_index(path: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    """Every shard's tensors, in the index's order."""
    places, metadata = _parse(path)
    if path.name.endswith(".weights.json") or any(isinstance(v, list) for v in places.values()):
        files = _read_each(path, sorted(_files(places)), map_file).values()
        contents = keras_reader.read(*files)
        stored = (tensor for tensor in contents.tensors.values() if isinstance(tensor, Stored))
        check_claim(sum(tensor.nbytes for tensor in stored), sum(map(len, files)))
        return contents
    shards = _read_each(path, _files(places), read_shard)
    tensors: Tensors = {}
    aliases: Tensors = {}
    for key, name in places.items():
        if key not in shards[name].tensors:
            raise CheckpointError(f"the index puts {key!r} in {name!r}, which lacks it.")
        tensors[key] = shards[name].tensors[key]
    for name, shard in shards.items():
        if unlisted := shard.tensors.keys() - places.keys():
            raise CheckpointError(f"the index does not list {min(unlisted)!r}, which {name!r} has.")
        aliases |= shard.aliases
    tied = Contents(tensors, aliases=aliases).with_ties(metadata)
    return replace(tied, records={k: v for s in shards.values() for k, v in s.records.items()})


def as_one_of_a_set(path: Path, data: mmap.mmap, contents: Contents) -> Contents:
    """The contents of a file, with what an index beside it says of the other shards."""
    is_keras = bool(_KERAS_SHARD.fullmatch(path.name))
    for index in sorted(path.parent.glob("*.weights.json" if is_keras else "*.index.json")):
        try:
            places, _ = _parse(index)
        except (CheckpointError, OSError):  # It cannot be shown to concern this file.
            continue
        if path.name not in _files(places):
            continue
        advice = f"load {index.name!r} or the folder"
        if is_keras:  # Its index names only groups, and not the tensors in each.
            is_alone = len(_files(places)) == 1
            return contents if is_alone else replace(contents, problem=_LONE.format(advice))
        others = (key for key, name in places.items() if name != path.name)
        return replace(
            contents, elsewhere=dict.fromkeys(others, f"is in another shard, so {advice}")
        )
    return as_named(path.name, data, contents)


def as_named(name: str, data: mmap.mmap, contents: Contents) -> Contents:
    """The contents of a file with no index, whose name may show that it is a shard."""
    is_shard = bool(_SHARD.fullmatch(name))
    # `ModelCheckpoint` numbers whole files in the same way, but from 1.
    if (match := _KERAS_SHARD.fullmatch(name)) and data[:8] == hdf5.SIGNATURE:
        is_shard = int(match[1]) == 0 or not keras_reader.is_whole(data)
    advice = "put all the shards and their index in one folder, and load that"
    return replace(contents, problem=_LONE.format(advice)) if is_shard else contents


def _files(places: Mapping[str, str | list[str]]) -> list[str]:
    """Keras's index may give a list of files for each name."""
    lists = ([files] if isinstance(files, str) else files for files in places.values())
    return list(dict.fromkeys(name for files in lists for name in files))


def _read_each(index: Path, names: list[str], read: Callable[[Path], _Shard]) -> dict[str, _Shard]:
    shards = {}
    for name in names:
        if Path(name).name != name or name == "..":
            raise CheckpointError(f"the shard {name!r} is outside the index's folder.")
        try:
            shards[name] = read(index.with_name(name))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CheckpointError(f"the shard {name!r} cannot be read: {cause}") from error
    return shards


def _parse(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    data = map_file(path)
    check_limit(len(data), MAX_HEADER_BYTES, "bytes of header")
    with parsing("the JSON"):
        index = json.loads(bytes(data))
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(places, dict) and all(map(_names_files, places.values()))):
        raise CheckpointError("the file is JSON, but no index of shards: it has no weight_map.")
    check_limit(len(places), MAX_TENSORS, "tensors")
    return places, index["metadata"] if isinstance(index.get("metadata"), dict) else {}


def _names_files(value: object) -> bool:
    return all(isinstance(name, str) for name in (value if isinstance(value, list) else [value]))
