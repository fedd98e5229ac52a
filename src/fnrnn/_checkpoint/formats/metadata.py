"""The two strings in which our files keep their records.

They lie in the metadata of a safetensors file, and in the `_metadata` of a PyTorch state dict.

| Version | `fnrnn.config` |
|---|---|
| 1 | The record of a single layer |
| 2 | A record for each recurrent layer of a model, under its prefix |
| 3 | The same, where a record has a key that a reader of version 2 would wrongly pass over |

A file gets the lowest version that holds it.
"""

import json
from collections.abc import Mapping

from fnrnn._checkpoint.contents import Record
from fnrnn._errors import CheckpointError

FORMAT_VERSION = 3
_VERSION_KEY = "fnrnn.format_version"
_CONFIG_KEY = "fnrnn.config"
_SINCE_VERSION_3 = {"class", "default_state", "merge", "keep_order"}


def encode(records: Mapping[str, Record], is_one_layer: bool) -> dict[str, str]:
    if any(_SINCE_VERSION_3 & record.keys() for record in records.values()):
        version = 3
    else:
        version = 1 if is_one_layer else 2
    config = records[""] if version == 1 else records
    return {_VERSION_KEY: str(version), _CONFIG_KEY: json.dumps(config)}


def decode(metadata: Mapping[str, str], prefix: str = "") -> dict[str, Record]:
    """The records, for tensors that now lie under `prefix`. Another program's file has none."""
    if _VERSION_KEY not in metadata and _CONFIG_KEY not in metadata:
        return {}
    version = int(metadata[_VERSION_KEY])
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"the file has format version {version}, but this fnrnn reads up to version "
            f"{FORMAT_VERSION}. Upgrade with `pip install --upgrade fnrnn`."
        )
    config = dict(json.loads(metadata[_CONFIG_KEY]))
    records = config if version > 1 else {"": config}
    return {
        ".".join(filter(None, (prefix, name))): dict(record) for name, record in records.items()
    }
