"""The kernel's form of one pass of one direction. csrc/program.h explains each field.

Here a buffer is its name, and None is no buffer.
"""

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

NONE = -1


@dataclass(frozen=True)
class Buffers:
    """The names of a call's arguments and results, and of those that only other calls have.

    Any other name is a mistake. Taken for an absent buffer, it would lose a bias or a gradient.
    The `halves` are the sequences that are given in bfloat16.
    """

    present: tuple[str, ...]
    absent: frozenset[str]
    halves: frozenset[str] = frozenset()

    def number(self, name: str | None) -> int:
        if name is None or name in self.absent:
            return NONE
        if name not in self.present:
            raise KeyError(f"The kernel's code names a buffer {name!r}, which its pass never has.")
        return self.present.index(name)

    def has(self, name: str) -> bool:
        return self.number(name) != NONE


class Kind(enum.IntEnum):
    SEQUENCE = 0
    ROW = enum.auto()
    BEFORE = enum.auto()
    CARRIED = enum.auto()
    PASSED = enum.auto()
    BLOCK = enum.auto()
    STEP = enum.auto()
    TILE = enum.auto()
    CONSTANT = enum.auto()


@dataclass(eq=False)
class Table:
    kind: Kind
    width: int
    gates: int = 1
    index: str | int = 0
    stride: int = 0
    offset: int = 0
    is_fetched: bool = False
    constants: Sequence[int] = ()  # `encode` puts them in the program's list.


class Operand(NamedTuple):
    table: Table
    offset: int = 0

    def plus(self, count: int) -> "Operand":
        """The operand `count` elements on. A number is the same everywhere."""
        return Operand(self.table, self.offset + count) if self.table.gates else self


NOWHERE = Operand(Table(Kind.CONSTANT, 0))


class State(NamedTuple):
    width: int
    initial: str
    reset: str
    home: Operand
    d_final: str | None
    last: str
    d_reset: str | None


class Product(NamedTuple):
    outputs: int
    inputs: int
    gates: int
    entries: int
    is_transposed: bool
    is_bfloat16: bool
    adds: bool
    weight: str
    first: int
    bias: str
    d_weight: str | None
    d_bias: str | None
    x: Operand
    y: Operand
    dx: Operand


@dataclass(eq=False)
class Instruction:
    """With `products`, it stands for those, and `width` is the units of each.

    `reads` and `writes` give each operand with its width.
    """

    op: str
    writes: list[tuple[Operand, int]]
    reads: list[tuple[Operand, int]]
    width: int
    group: int = 1
    stride: int = 1
    is_elementwise: bool = True
    products: list[Product] = field(default_factory=list)

    @property
    def operands(self) -> list[Operand]:
        return [operand for operand, _ in (*self.writes, *self.reads)]


class Stage(NamedTuple):
    products: list[Product]
    instructions: list[Instruction]
    units: int


class Code(NamedTuple):
    states: list[State]
    hoisted: list[Product]
    stages: list[Stage]


def encode(
    code: Code, reverse: bool, restarts: str, buffers: Buffers, opcodes: Sequence[str]
) -> list[int]:
    """The words of a `Program`. A buffer that the call lacks becomes none."""
    tables: dict[Table, int] = {}

    def words(values: Iterable[Operand | int | str | None]) -> list[int]:
        found: list[int] = []
        for value in values:
            if value is NOWHERE:
                found += [NONE, 0]
            elif isinstance(value, Operand):
                found += [tables.setdefault(value.table, len(tables)), value.offset]
            else:
                found.append(value if isinstance(value, int) else buffers.number(value))
        return found

    states = list(map(words, code.states))
    products, stages, instructions, operands = list(code.hoisted), [], [], []
    for stage in code.stages:
        products += stage.products
        for instruction in stage.instructions:
            if instruction.op not in opcodes:
                raise LookupError(
                    f"The kernel has no instruction {instruction.op!r}. Add it to kOperations in "
                    "operations.h if it is not there, and install fnrnn again."
                )
            opcode = opcodes.index(instruction.op)
            sizes = instruction.width, instruction.group, instruction.stride
            instructions.append([opcode, *sizes, len(operands)])
            operands += [words([operand]) for operand in instruction.operands]
        stages.append([len(products), len(instructions), stage.units])
    products = list(map(words, products))
    described, constants = [], []
    for t in tables:
        index = len(constants) if t.constants else t.index
        flags = t.is_fetched, t.index in buffers.halves
        described.append(words([t.kind, t.width, t.gates, index, t.stride, t.offset, *flags]))
        constants += [[bits] for bits in t.constants]
    lists = (states, described, products, stages, instructions, operands, constants)
    encoded = words([reverse, restarts, len(code.hoisted)])
    for records in lists:
        encoded += [len(records), *(word for record in records for word in record)]
    return encoded
