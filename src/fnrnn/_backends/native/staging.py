"""Putting instructions into stages, and their scratch values into as few tables as will do.

The kernel runs a step in two different ways. A matrix product wants many rows at once, so that each
weight is loaded once for all of them. Elementwise instructions want a few rows at a time, a *tile*,
so that every value stays in the L1 cache from one instruction to the next. So a step is cut into
*stages*. Each takes some products for all rows, and then runs its instructions tile by tile.

1. Number the stages. A product lies one stage after the last instruction that it reads, so
   products that do not wait for each other share a stage. An elementwise instruction lies as late
   as its readers allow, so that its result is seldom kept from one stage to the next.
2. A value that does cross from one stage to another needs memory for all rows. The others need it
   for one tile only, and take over the table of a value that is no longer read.
3. If all of a stage works on one width and mixes no features, note that width. Threads can then
   divide the stage's units among them, where there are too few rows to divide.
"""

from collections import defaultdict

from fnrnn._backends.native.code import Instruction, Kind, Operand, Stage, Table


def stages(instructions: list[Instruction], starts_with_product: bool) -> list[Stage]:
    """A stage is all the products that can be taken, and then the instructions up to the next."""
    numbers = _stage_numbers(instructions, starts_with_product)
    lifetimes: dict[Table, set[int | None]] = defaultdict(set)
    for instruction, number in numbers.items():
        for operand in instruction.operands:
            lifetimes[operand.table] |= {number, None} if instruction.products else {number}
    for table, lifetime in lifetimes.items():
        if table.kind is Kind.TILE and len(lifetime) > 1:
            table.kind = Kind.STEP
    groups = [[i for i in instructions if numbers[i] == n] for n in sorted({*numbers.values()})]
    _share_tiles([instruction for group in groups for instruction in group])
    return [
        Stage(
            [product for instruction in group for product in instruction.products],
            [instruction for instruction in group if not instruction.products],
            _units(group),
        )
        for group in groups
    ]


def _stage_numbers(
    instructions: list[Instruction], starts_with_product: bool
) -> dict[Instruction, int]:
    """Products and last results come as early as they can, and the rest just before its readers."""
    written: dict[Table, list[tuple[int, int, Instruction]]] = defaultdict(list)
    readers: dict[Instruction, list[Instruction]] = defaultdict(list)
    numbers: dict[Instruction, int] = {}
    for instruction in instructions:
        sources = [
            writer
            for (table, offset), width in instruction.reads
            for start, stop, writer in written[table]
            if start < offset + width and offset < stop
        ]
        for writer in sources:
            readers[writer].append(instruction)
        earliest = max((numbers[writer] for writer in sources), default=0)
        numbers[instruction] = earliest + 1 if instruction.products else earliest
        for (table, offset), width in instruction.writes:
            written[table].append((offset, offset + width, instruction))
    for instruction in reversed(instructions):
        if not instruction.products:
            latest = (
                numbers[reader] - 1 if reader.products else numbers[reader]
                for reader in readers[instruction]
            )
            first_stage = 1 if starts_with_product else 0
            numbers[instruction] = min(latest, default=max(numbers[instruction], first_stage))
    return numbers


def _share_tiles(instructions: list[Instruction]) -> None:
    """Give a table that is no longer read to the next value of its width."""
    last = {operand.table: user for user in instructions for operand in user.operands}
    free: dict[tuple[int, int], list[Table]] = defaultdict(list)
    shared: dict[Table, Table] = {}
    for instruction in instructions:
        tiles = dict.fromkeys(o.table for o in instruction.operands if o.table.kind is Kind.TILE)
        for table in tiles:
            if table not in shared:
                spare = free[table.width, table.gates]
                shared[table] = spare.pop() if spare else table
        for operands in instruction.writes, instruction.reads:
            operands[:] = [
                (Operand(shared.get(t, t), offset), width) for (t, offset), width in operands
            ]
        for table in tiles:
            if last[table] is instruction:
                free[table.width, table.gates].append(shared[table])


def _units(group: list[Instruction]) -> int:
    """The stage's width, if no element of it depends on another band of that width. Else 0."""
    units = group[0].width
    written = {operand.table for instruction in group for operand, _ in instruction.writes}
    is_even = all(
        instruction.width == units
        and instruction.is_elementwise
        and len(instruction.products) <= 1
        and all(o.offset % units == 0 for o in instruction.operands if o.table in written)
        for instruction in group
    )
    return units if is_even and units > 1 else 0
