"""Gives dotted names to the tensors in a pickle, and notes what its modules record."""

from collections.abc import Iterable, Mapping

from fnrnn._checkpoint.contents import Contents, Record, Refused, Stored, Tensors, parsing
from fnrnn._checkpoint.formats import metadata
from fnrnn._checkpoint.formats.torch.inert_pickle import (
    PERSISTENT,
    Pickle,
    Pickled,
    Placeholder,
    as_dict,
)
from fnrnn._checkpoint.formats.torch.script import ScriptClasses
from fnrnn._checkpoint.formats.torch.tensors import TensorBuilder
from fnrnn._checkpoint.limits import (
    MAX_DEPTH,
    MAX_NAME_LENGTH,
    MAX_REVISITS,
    MAX_TENSORS,
    check_limit,
)

_Path = tuple[str, ...]
_Children = Iterable[tuple[Pickled, Pickled]]

_DICTIONARIES = ("dict", "collections.OrderedDict", "collections.defaultdict")
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_RECORDED = ("batch_first", "dropout", "nonlinearity", "num_layers", "bidirectional", "hidden_size")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
# Where dynamically quantised layers and cells keep their weights.
_QUANTISED = ("_all_weight_values", "_packed_weight_ih", "_packed_weight_hh")


def flatten(pickle: Pickle, builder: TensorBuilder, scripts: ScriptClasses | None) -> Contents:
    """Name tensors by the keys, indices and attributes that lead to them.

    A module contributes what its state dict would.
    """
    walk = _Walk(builder, scripts, pickle.instructions)
    with parsing("the pickle"):
        walk.visit(pickle.value, ())
    return Contents(walk.tensors, walk.records)


class _Walk:
    def __init__(self, builder: TensorBuilder, scripts: ScriptClasses | None, size: int) -> None:
        self.tensors: Tensors = {}
        self.records: dict[str, Record] = {}
        self._builder = builder
        self._scripts = scripts
        self._revisits = -size  # a pickle has no more values than instructions
        self._built: dict[int, Stored | Refused | None] = {}
        self._closed: set[int] = set()

    def visit(self, value: object, path: _Path) -> None:
        self._count(1)
        if not isinstance(value, list | tuple | Placeholder) or id(value) in self._closed:
            return
        check_limit(len(path), MAX_DEPTH, "levels of nesting")
        if isinstance(value, Placeholder):
            if id(value) not in self._built:
                self._built[id(value)] = self._builder.build(value)
            if tensor := self._built[id(value)]:
                return self._add(path, tensor)
            children, repeatable = self._children(value, path)
        else:
            children, repeatable = enumerate(value), True
        # Shared containers and modules get every name, as tied weights do in a state dict. Other
        # objects get one: trainers and callbacks refer to each other in all directions.
        self._closed.add(id(value))
        for index, (key, child) in enumerate(children):
            label = str(key) if isinstance(key, str | int | float) else f"<key {index}>"
            if any(marker in label[-MAX_NAME_LENGTH:] for marker in _QUANTISED):
                reason = "is dynamically quantised; save the model before quantize_dynamic"
                self._add((*path, label), Refused(reason))
            else:
                self.visit(child, (*path, label))
        if repeatable:
            self._closed.remove(id(value))

    def _children(self, value: Placeholder, path: _Path) -> tuple[_Children, bool]:
        if value.name == PERSISTENT:
            return (), True
        if value.name in _DICTIONARIES:
            strings = self._read(self._read(self._read(value.state).get("_metadata")).get(""))
            self.records |= metadata.decode(strings, _join(path)) if strings else {}
            return value.entries(), True
        if value.name == _COMPILED and value.args:
            return [("_orig_mod", value.args[0])], True
        # With __slots__, the state is a pair of dictionaries.
        states = value.state if isinstance(value.state, tuple) else (value.state,)
        attributes = {key: item for state in states for key, item in self._read(state).items()}
        if self._scripts and (script := self._scripts.find(value.name)):
            self._record(path, value.name, script.constants, script.state)
            return [
                (key, item)
                for key, item in attributes.items()
                if key in script.state or key in _QUANTISED or _is_scripted(item)
            ], True
        if "_parameters" in attributes and "_modules" in attributes:
            self._record(path, value.name, attributes, self._read(attributes["_parameters"]))
            return self._module_children(attributes), True
        positional = [*(value.args or ()), *value.items, *(() if attributes else states)]
        return [*value.entries(), *attributes.items(), *enumerate(positional)], False

    def _module_children(self, attributes: dict[str, Pickled]) -> _Children:
        transient = attributes.get("_non_persistent_buffers_set", [])
        if isinstance(transient, Placeholder):  # a call of set
            transient = transient.args[0] if transient.args else []
        self._count(len(transient))
        skipped = {name for name in transient if isinstance(name, str)}
        for group in ("_parameters", "_buffers", "_modules"):
            members = self._read(attributes.get(group))
            yield from ((key, item) for key, item in members.items() if key not in skipped)
        yield from ((key, None) for key in _QUANTISED if key in attributes)

    def _record(
        self, path: _Path, cls: str, attributes: Mapping[str, Pickled], parameters: Iterable[str]
    ) -> None:
        record = {key: attributes[key] for key in _RECORDED if key in attributes}
        mode = attributes.get("mode")
        if isinstance(mode, str) and mode in ("RNN_TANH", "RNN_RELU"):
            record["nonlinearity"] = mode[4:].lower()
        record = {key: item for key, item in record.items() if isinstance(item, str | int | float)}
        if any("_hh" in name for name in parameters):
            if not cls.startswith(("torch.nn.", "__torch__.torch.nn.")):
                record["class"] = cls.removeprefix("__torch__.")[:MAX_NAME_LENGTH]
            if any(_has_hooks(attributes.get(name)) for name in _HOOKS):
                record["hooks"] = True
        if record:
            self.records[_join(path)] = record
            check_limit(len(self.records), MAX_TENSORS, "modules")

    def _add(self, path: _Path, tensor: Stored | Refused) -> None:
        name = _join(path)
        # A dictionary whose keys are also its attributes reaches one tensor twice.
        if self.tensors.get(name, tensor) is not tensor:
            tensor = Refused("is the name of two tensors; save them under different keys")
        self.tensors[name] = tensor
        check_limit(len(self.tensors), MAX_TENSORS, "tensors")

    def _read(self, dictionary: object) -> dict[str, Pickled]:
        self._count(1 + len(dictionary.entries()) if isinstance(dictionary, Placeholder) else 1)
        return as_dict(dictionary)

    def _count(self, values: int) -> None:
        self._revisits += values
        check_limit(self._revisits, MAX_REVISITS, "repeated references")


def _has_hooks(hooks: object) -> bool:
    """Other than those that compute a wrapped weight."""
    entries = hooks.entries() if isinstance(hooks, Placeholder) else []
    return not all(getattr(h, "name", "").startswith("torch.nn.utils.") for _, h in entries)


def _is_scripted(value: object) -> bool:
    return isinstance(value, Placeholder) and value.name.startswith("__torch__.")


def _join(path: _Path) -> str:
    check_limit(sum(map(len, path)) + len(path) - 1, MAX_NAME_LENGTH, "characters in a name")
    return ".".join(path)
