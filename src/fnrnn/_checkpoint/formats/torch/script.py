"""What a TorchScript archive's source says of its modules. The source is searched, never run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from fnrnn._checkpoint.formats.archive import Archive

_STATE = re.compile(r"^  __(?:parameters|buffers)__ = \[(.*)\]$", re.MULTILINE)
# A scripted module declares its settings as constants.
_CONSTANT = re.compile(r"^  (\w+) : Final\[(bool|int|float|str)\] = (.*)$", re.MULTILINE)
# A traced one has them as the arguments of its only recurrent op.
_OP = re.compile(r"= torch\.(rnn_tanh|rnn_relu|gru|lstm)\((.*)\)$", re.MULTILINE)
_PARSERS = {"bool": "True".__eq__, "int": int, "float": float, "str": lambda text: text.strip('"')}


@dataclass(frozen=True)
class ScriptClass:
    """The attributes of a module that belong in its state dict, and its constant settings."""

    state: frozenset[str]
    constants: Mapping[str, object]


class ScriptClasses:
    """The classes of an archive, each source file read when it is first needed."""

    def __init__(self, archive: Archive, root: str) -> None:
        self._archive = archive
        self._root = root
        self._files: dict[str, dict[str, ScriptClass]] = {}

    def find(self, qualified_name: str) -> ScriptClass | None:
        """The module class of that name, such as `__torch__.torch.nn.modules.rnn.GRU`."""
        module, _, name = qualified_name.rpartition(".")
        member = f"{self._root}code/{module.replace('.', '/')}.py"
        if member not in self._archive.members:
            return None
        if member not in self._files:
            source = "\n" + str(self._archive.view(member), "utf-8", "replace")
            parts = (block.partition("(Module):") for block in source.split("\nclass ")[1:])
            self._files[member] = {
                title: _parse(title, body) for title, found, body in parts if found
            }
        return self._files[member].get(name)


def _parse(title: str, body: str) -> ScriptClass:
    state = frozenset(name for names in _STATE.findall(body) for name in names.split('"')[1::2])
    constants = {name: _PARSERS[kind](text) for name, kind, text in _CONSTANT.findall(body)}
    if title == "RNNCell" and not constants:  # tracing takes a cell apart
        used = [name for name in ("tanh", "relu") if f"torch.{name}(" in body]
        constants = {"nonlinearity": used[0]} if len(used) == 1 else {}
    return ScriptClass(state, constants or _traced_settings(body))


def _traced_settings(body: str) -> dict[str, object]:
    found = []
    for op, arguments in _OP.findall(body):
        settings: dict[str, object] = {"nonlinearity": op[4:]} if op.startswith("rnn") else {}
        # The overload for packed input ends in has_biases, num_layers, dropout, train and
        # bidirectional. The other adds batch_first.
        tail = arguments.split(", ")[-6:]
        if len(tail) == 6:
            if tail[0] in ("True", "False"):
                settings |= {"dropout": float(tail[2]), "batch_first": tail[5] == "True"}
            else:
                settings["dropout"] = float(tail[3])
        found.append(settings)
    return found[0] if found and all(settings == found[0] for settings in found) else {}
