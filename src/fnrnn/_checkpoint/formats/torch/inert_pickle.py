"""Reads a pickle into plain data, without importing or calling anything that it names.

`pickle.Unpickler` with a strict `find_class` would still hash keys of any depth and allocate
whatever a memo index or a length claims. Here `pickletools` decodes the instructions, and they
only ever build lists, tuples and placeholders.
"""

import pickletools
from dataclasses import dataclass, field
from typing import Any

from fnrnn._checkpoint.contents import parsing
from fnrnn._checkpoint.limits import MAX_PICKLE_INSTRUCTIONS, check_limit

# Whatever a file's pickle holds. Code that finds another type than it expects raises, and `parsing`
# reports that as damage.
Pickled = Any


@dataclass(slots=True, eq=False, repr=False)
class Placeholder:
    """A dictionary, or what a pickle says of an object that is never made.

    `name` is the dotted name of a class or function. `args` is None for the bare name, and
    otherwise what it was to be called with. `pairs` holds keys and values in turn.
    """

    name: str
    args: tuple[Pickled, ...] | None = None
    state: Pickled = None
    pairs: list[Pickled] = field(default_factory=list)
    items: list[Pickled] = field(default_factory=list)

    def entries(self) -> list[tuple[Pickled, Pickled]]:
        """The keys and values of a dictionary of any class."""
        entries = list(zip(self.pairs[::2], self.pairs[1::2], strict=True))
        if self.name == "collections.OrderedDict" and self.args:  # as Python 2 wrote it
            return [(key, value) for key, value in self.args[0]] + entries
        return entries


@dataclass(frozen=True)
class Pickle:
    """A pickle's value, every persistent id in it, and the number of instructions it took."""

    value: Pickled
    persistent: list[Placeholder]
    instructions: int


PERSISTENT = "<persistent id>"

_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT", "NONE"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"}
    | {"BYTEARRAY8", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
)


def as_dict(value: Pickled) -> dict[str, Pickled]:
    """The entries of a pickled dictionary that have strings as keys; none for anything else."""
    entries = value.entries() if isinstance(value, Placeholder) else []
    return {key: entry for key, entry in entries if isinstance(key, str)}


def unpickle(stream: Any) -> Pickle:
    """Read one pickle from a stream whose `read(n)` allocates no more than it returns."""
    machine = _Machine()
    count = 0
    with parsing("the pickle"):
        for count, (opcode, argument, _) in enumerate(pickletools.genops(stream), 1):
            check_limit(count, MAX_PICKLE_INSTRUCTIONS, "pickle instructions")
            machine.step(opcode.name, argument)
        return Pickle(machine.stack.pop(), machine.persistent, count)


class _Machine:
    """The pickle virtual machine, with placeholders for every import and call."""

    def __init__(self) -> None:
        self.stack: list[Pickled] = []
        self.persistent: list[Placeholder] = []
        self._below_marks: list[list[Pickled]] = []
        self._memo: dict[int, Pickled] = {}

    def step(self, opcode: str, argument: Pickled) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
        elif opcode in ("BINPUT", "LONG_BINPUT", "PUT"):
            self._memo[argument & 0xFFFFFFFF] = self.stack[-1]  # wider keys could all collide
        elif opcode == "MEMOIZE":
            self._memo[len(self._memo)] = self.stack[-1]
        elif opcode == "MARK":
            self._below_marks.append(self.stack)
            self.stack = []
        elif not self._modify(opcode):
            value = self._make(opcode, argument)
            self.stack.append(value)

    def _modify(self, opcode: str) -> bool:
        """Run an instruction that pushes nothing. Return False for any other."""
        match opcode:
            case "SETITEM" | "SETITEMS":
                pairs = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                self.stack[-1].pairs.extend(pairs)
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                target = self.stack[-1]
                (target.items if isinstance(target, Placeholder) else target).extend(items)
            case "BUILD":
                state = self.stack.pop()
                self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case _:
                return opcode in ("PROTO", "FRAME", "STOP")
        return True

    def _make(self, opcode: str, argument: Pickled) -> Pickled:
        match opcode:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "EMPTY_TUPLE":
                return ()
            case "NEWTRUE" | "NEWFALSE":
                return opcode == "NEWTRUE"
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._pop_to_mark()
            case "EMPTY_DICT":
                return Placeholder("dict", ())
            case "DICT":
                return Placeholder("dict", (), pairs=self._pop_to_mark())
            case "REDUCE" | "NEWOBJ":
                return _call(*self._pop(2))
            case "NEWOBJ_EX":
                return _call(*self._pop(3)[:2])
            case "OBJ":
                function, *args = self._pop_to_mark()
                return _call(function, tuple(args))
            case "INST":
                return Placeholder(argument.replace(" ", "."), tuple(self._pop_to_mark()))
            case "GLOBAL":
                return Placeholder(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                return Placeholder(".".join(part[:200] for part in self._pop(2)))
            case "EXT1" | "EXT2" | "EXT4":
                return Placeholder("<extension>")
            case "BINPERSID":
                self.persistent.append(Placeholder(PERSISTENT, self.stack.pop()))
                return self.persistent[-1]
            case "DUP":
                return self.stack[-1]
        raise ValueError(f"no checkpoint holds the instruction {opcode}")

    def _pop(self, count: int) -> list[Pickled]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Pickled]:
        items, self.stack = self.stack, self._below_marks.pop()
        return items


def _call(function: Placeholder, args: Pickled) -> Placeholder:
    if not isinstance(args, tuple):
        raise ValueError("the arguments of a call are not a tuple")
    if function.name == PERSISTENT and function.args:
        # The legacy format writes a module's class as ("module", class, file, source).
        function = function.args[1]
    return Placeholder(function.name if function.args is None else "<result>", args)
