"""A checkpoint in several files, with a JSON index whose `weight_map` says where each tensor is."""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from fnrnn._checkpoint.contents import Contents, Tensors, parsing
from fnrnn._checkpoint.formats.archive import map_file
from fnrnn._checkpoint.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from fnrnn._errors import CheckpointError

_SHARD = re.compile(r".*-\d+-of-0*([2-9]|[1-9]\d+)\.\w+")


def choose_file(folder: Path) -> Path:
    """The file that stands for a folder."""
    for pattern in ("*.safetensors.index.json", "*.index.json", "*.safetensors"):
        found = sorted(folder.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(repr(path.name) for path in found[:3])
            raise CheckpointError(f"this is a folder with several checkpoints ({names}). Name one.")
    raise CheckpointError("this is a folder, with no .safetensors file and no index of shards.")


def read_index(path: Path, read_shard: Callable[[Path], Contents]) -> Contents:
    """Every shard's tensors, in the index's order."""
    places, metadata = _parse(path)
    shards = {}
    for name in dict.fromkeys(places.values()):
        if Path(name).name != name or name == "..":
            raise CheckpointError(f"the shard {name!r} is outside the index's folder.")
        try:
            shards[name] = read_shard(path.with_name(name))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CheckpointError(f"the shard {name!r} cannot be read: {cause}") from error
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


def as_one_of_a_set(path: Path, contents: Contents) -> Contents:
    """The contents of a file, with what an index beside it says of the other shards."""
    for index in sorted(path.parent.glob("*.index.json")):
        try:
            places, _ = _parse(index)
        except (CheckpointError, OSError):  # It cannot be shown to concern this file.
            continue
        if path.name in places.values():
            others = (key for key, name in places.items() if name != path.name)
            reason = f"is in another shard, so load {index.name!r} or the folder"
            return replace(contents, elsewhere=dict.fromkeys(others, reason))
    if _SHARD.fullmatch(path.name):
        remark = "It is named as one shard of several, and has no index, so a layer may lack parts."
        return replace(contents, caveat=remark)
    return contents


def _parse(path: Path) -> tuple[dict[str, str], dict[str, str]]:
    data = map_file(path)
    check_limit(len(data), MAX_HEADER_BYTES, "bytes of header")
    with parsing("the JSON"):
        index = json.loads(bytes(data))
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(places, dict) and all(isinstance(name, str) for name in places.values())):
        raise CheckpointError("the file is JSON, but no index of shards: it has no weight_map.")
    check_limit(len(places), MAX_TENSORS, "tensors")
    return places, index["metadata"] if isinstance(index.get("metadata"), dict) else {}
