"""What the NNX and the Linen `Recurrent` do alike: check a call, and scan each direction's cell."""

from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from fnrnn import _backends, _checks, _ops, _packing
from fnrnn._backends import IMPLEMENTATIONS
from fnrnn._errors import ShapeError
from fnrnn._ops import arguments
from fnrnn._program.equations import Value, Varies, compute, flatten
from fnrnn._program.fingerprint import fingerprint
from fnrnn._program.primitives import CALLS, CHECKPOINTS
from fnrnn._undocumented import Tracer

# The cells' arrays, under their paths.
Variables = dict[Any, Any]

# The ways to join two directions' outputs element by element, under Keras's names.
_MERGES = {"sum": jnp.add, "mul": jnp.multiply, "ave": lambda a, b: (a + b) / 2}


class Cells(Protocol):
    """One cell for each direction, without their arrays. Equal ones share a compiled program."""

    def apply(
        self, direction: int, function: Callable[..., Any], variables: Variables, *args: Any
    ) -> tuple[Any, Variables]:
        """`function(cell, *args)`, and the variables as it leaves them."""
        ...

    def initialize_carry(self, cell: Any, shape: tuple[int, ...]) -> Any:
        """The first state of a cell that follows Flax's protocol, for an input of that shape."""
        ...


class Config(NamedTuple):
    """The static arguments of a call. `reverse` has an entry for each direction."""

    reverse: tuple[bool, ...]
    time_axis: int
    batch: tuple[int, ...]
    checkpoint_every: int | None
    implementation: str
    merge: str | None
    keep_order: bool


class Operands(NamedTuple):
    """The arrays of a call, in the user's layout. The states are checked when it is traced."""

    x: Any
    hx: Any
    reset_state: Any
    lengths: Any
    mask: Any
    resets: Any


def cells_of(layer: Any) -> list[Any]:
    """The cell of each direction of a `Recurrent`."""
    return [layer.cell] if layer.reverse_cell is None else [layer.cell, layer.reverse_cell]


def is_ours(cell: Any) -> bool:
    """Whether a cell is called as fnrnn's are. A subclass of one may follow Flax's protocol."""
    return hasattr(cell, "_step_arguments") and not hasattr(cell, "initialize_carry")


def is_overridden(cell: Any) -> bool:
    """Whether a subclass of one of our cells has a call of its own."""
    # By the class that defines it, since `functools.wraps` copies a function's `__module__`.
    owner = next(cls for cls in type(cell).__mro__ if "__call__" in vars(cls))
    return not owner.__module__.startswith("fnrnn.")


def check(layer: Any, module: type, kind: str) -> None:
    """Check the attributes of a `Recurrent`, whose cells must be of the class `module`."""
    for name, cell in zip(("cell", "reverse_cell"), cells_of(layer), strict=False):
        if not isinstance(cell, module) or not (is_ours(cell) or hasattr(cell, "initialize_carry")):
            raise TypeError(
                f"{name} must be {kind} module: one of fnrnn's cells, or one with initialize_carry "
                f"that is called as cell(carry, x), but got {type(cell).__module__}."
                f"{type(cell).__name__}. For a plain function, use fnrnn.scan."
            )
    _checks.flag("batch_first", layer.batch_first)
    if _checks.flag("reverse", layer.reverse) and layer.reverse_cell is not None:
        raise ValueError("reverse=True is for a lone cell, but reverse_cell was given too.")
    if not _checks.flag("keep_order", layer.keep_order) and layer.reverse_cell is not None:
        raise ValueError("keep_order=False is for a lone cell, but reverse_cell was given too.")
    check_merge(layer.merge)
    _ops.check_checkpoint_every(layer.checkpoint_every)
    _checks.choice("implementation", layer.implementation, IMPLEMENTATIONS)


def check_merge(merge: Any, name: str = "merge") -> str | None:
    return None if merge is None else _checks.choice(name, merge, ("concat", *_MERGES))


def prepare(
    layer: Any, input: Any, hx: Any, lengths: Any, mask: Any, resets: Any, reset_state: Any
) -> tuple[Config, Operands]:
    """Check a call. Packed input is padded, in the user's row order."""
    features, packed = feature_axes(layer.cell), _packing.is_packed(input)
    if packed:
        input, lengths, mask, resets = arguments.unpack(input, lengths, mask, resets)
    x = _checks.array("input", input)
    rank = x.ndim - features
    if rank not in (1, 2):
        raise ShapeError(
            f"input must have the axes {'(B, T)' if layer.batch_first else '(T, B)'} or (T,), and "
            f"then {features} of features, but has shape {x.shape}."
        )
    time_axis = int(layer.batch_first and rank == 2 and not packed)
    if x.shape[time_axis] == 0:
        raise ShapeError(f"input must have at least one step, but has shape {x.shape}.")
    config = Config(
        (bool(layer.reverse),) if layer.reverse_cell is None else (False, True),
        time_axis,
        (x.shape[1 - time_axis],) if rank == 2 else (),
        _ops.check_checkpoint_every(layer.checkpoint_every),
        _checks.choice("implementation", layer.implementation, IMPLEMENTATIONS),
        check_merge(layer.merge),
        _checks.flag("keep_order", layer.keep_order),
    )
    masks = arguments.check_masks(x, rank, time_axis, lengths, mask, resets)
    return config, Operands(x, hx, reset_state, *masks)


def call_for(
    layer: Any, cells: Cells, config: Config, variables: Variables, operands: Operands, input: Any
) -> tuple[Any, Any, Variables]:
    """`call`, as the work of `layer`."""
    arguments = {"cells": cells, "config": config, "variables": variables, "operands": operands}
    return _ops.watched(layer, call, arguments | {"input": input})


def compiled(
    function: Callable[..., Any],
    cells: Cells,
    config: Config,
    variables: Variables,
    operands: Operands,
    differentiates: bool = False,
) -> Callable[..., Any]:
    """`function(cells, config, ...)`, compiled once for eager calls in which the cells do the same.

    A cell may read a global or a plain object, so only a new trace of its step shows what it does.
    """
    try:
        hash(cells)
    except TypeError:  # A cell holds an array, or a list, that is not among its variables.
        return partial(function, cells, config)

    def first_steps(variables: Variables, input: Array) -> list[Any]:
        x, results = lax.index_in_dim(input, 0, config.time_axis, keepdims=False), []
        for direction in range(len(config.reverse)):
            results.append(cells.apply(direction, partial(_first_step, cells), variables, x))
        return results

    is_traced = any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves((variables, operands)))
    jaxpr, results = jax.make_jaxpr(first_steps, return_shape=True)(variables, operands.x)
    if (
        computation := fingerprint(jaxpr, may_be_differentiated=differentiates or is_traced)
    ) is None:
        return partial(function, cells, config)
    return partial(_jitted(function), (computation, jax.tree.structure(results)), cells, config)


@cache
def _jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    def keyed(_: Hashable, *arguments: Any) -> Any:
        return function(*arguments)

    keyed.__name__ = function.__name__
    return jax.jit(keyed, static_argnums=(0, 1, 2))


def _first_step(cells: Cells, cell: Any, x: Array) -> Any:
    """A cell's first state and step. Those of fnrnn's own cells follow from their attributes."""
    if is_ours(cell) and not is_overridden(cell):
        return None
    state = start(cells, cell, x).state
    return state, step(cell, state, x)


def call(
    cells: Cells, config: Config, variables: Variables, operands: Operands, input: Any
) -> tuple[Any, Any, Variables]:
    """`run`, with the output packed if `input` is."""
    output, state, changed = compiled(run, cells, config, variables, operands)(variables, operands)
    if _packing.is_packed(input):
        output = jax.tree.map(lambda y: _packing.pack_like(y, input), output)
    return output, state, changed


def run(
    cells: Cells,
    config: Config,
    variables: Variables,
    operands: Operands,
    scan: Callable[..., Any] = _ops.scan,
    direction: Callable[..., Any] | None = None,
) -> tuple[Any, Any, Variables]:
    """The output, the final state, and those variables that the cells changed.

    The tools give their own `scan`, or their own `direction` in place of `run_direction`.
    """

    def swap(tree: Any) -> Any:
        """Between the user's layout and time first."""
        return jax.tree.map(lambda a: jnp.moveaxis(a, config.time_axis, 0), tree)

    xs, mask, resets = swap((operands.x, operands.mask, operands.resets))
    directions = range(len(config.reverse))
    starts = [cells.apply(d, partial(start, cells), variables, xs[0])[0] for d in directions]
    shapes = [jax.tree.map(jnp.shape, own.state) for own in starts]
    if shapes[0] != shapes[-1]:
        raise ShapeError(
            f"reverse_cell's state must be shaped like cell's, {shapes[0]}, but is {shapes[1]}."
        )
    hx = _by_direction("hx", operands.hx, starts, operands.x)
    reset_state = _by_direction("reset_state", operands.reset_state, starts, operands.x)
    outputs, finals, changed = [], [], {}
    for d in directions:
        masks = {"lengths": operands.lengths, "mask": mask, "resets": resets}
        own = partial(
            scan,
            reset_state=None if resets is None else reset_state[d],
            checkpoint_every=config.checkpoint_every,
            implementation=config.implementation,
        )
        advance = partial(cells.apply, d, step)
        (final, ys), new = (direction or run_direction)(
            own, advance, variables | changed, hx[d], xs, config.reverse[d], masks
        )
        outputs.append(ys if starts[d].dtype is None else ys.astype(starts[d].dtype))
        finals.append(final)
        changed |= new
    output = outputs[0] if len(outputs) == 1 else _merged(config, *outputs)
    if config.reverse == (True,) and not config.keep_order:
        output = _flip(len(xs) if operands.lengths is None else operands.lengths, output)
    return swap(output), jax.tree.map(lambda *parts: jnp.stack(parts), *finals), changed


class Start(NamedTuple):
    """A cell's own first state, and for fnrnn's cells the dtype of the output."""

    state: Any
    dtype: Any = None


def start(cells: Cells, cell: Any, x: Array) -> Start:
    """How a cell starts on one step's input."""
    if not is_ours(cell):
        return Start(cells.initialize_carry(cell, x.shape))
    own = cell._step_arguments(x)
    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: _own_step(own, None)))
    return Start(state, jnp.result_type(own["input"], *own["params"].values()))


def step(cell: Any, state: Any, x: Array) -> tuple[Any, Any]:
    """One step of any cell, as `scan` takes it."""
    if not is_ours(cell):
        return cell(state, x)
    # Only under `auto` can `scan` look into a call of our own cell.
    state = cell(x, state) if is_overridden(cell) else _own_step(cell._step_arguments(x), state)
    return state, jax.tree.leaves(state)[0]


def _own_step(arguments: dict[str, Any], hx: Any) -> Any:
    arguments = {**arguments, "implementation": "auto"}
    return _ops.apply_cell(**arguments, hx=hx)


def feature_axes(cell: Any) -> int:
    try:
        return cell.num_feature_axes
    except (AttributeError, NotImplementedError):
        return 1


def _by_direction(label: str, given: Any, starts: list[Start], x: Any) -> list[Any]:
    """Each direction's part of a state that the user gave, or its cell's own."""
    own = [start.state for start in starts]
    if given is None:
        return own
    given = tuple(given) if isinstance(given, list) and type(own[0]) is tuple else given
    expected, found = jax.tree.structure(own[0]), jax.tree.structure(given)
    if found != expected:
        raise ShapeError(
            f"{label} must be shaped like the cell's state, {expected}, but is {found}."
        )
    for (path, like), leaf in zip(
        jax.tree.leaves_with_path(own[0]), jax.tree.leaves(given), strict=True
    ):
        if jnp.shape(leaf) != (shape := (len(own), *jnp.shape(like))):
            raise ShapeError(
                f"{label}{jax.tree_util.keystr(path)} must have shape {shape}, which is the "
                f"directions and then the cell's state for an input of shape {x.shape}, "
                f"but has shape {jnp.shape(leaf)}."
            )

    def part(d: int, leaf: Any, like: Array) -> Array:
        return leaf[d] if starts[d].dtype is None else jnp.asarray(leaf[d], like.dtype)

    return [jax.tree.map(partial(part, d), given, like) for d, like in enumerate(own)]


def _merged(config: Config, forward: Any, backward: Any) -> Any:
    """The outputs of two directions as one."""

    def merge(a: Array, b: Array) -> Array:
        if config.merge in _MERGES:
            if a.shape != b.shape:
                raise ShapeError(
                    f"merge={config.merge!r} needs outputs of one shape, but the cells give "
                    f"{a.shape} and {b.shape}."
                )
            return _MERGES[config.merge](a, b)
        if a.ndim == 1 + len(config.batch):
            raise ShapeError(
                "The cells' outputs need an axis of features to be joined on, but lack it."
            )
        return jnp.concatenate([a, b], axis=-1)

    return (forward, backward) if config.merge is None else jax.tree.map(merge, forward, backward)


def run_direction(
    scan: Callable[..., Any],
    advance: Callable[..., Any],
    variables: Variables,
    state: Any,
    xs: Any,
    reverse: bool,
    masks: dict[str, Any],
) -> tuple[tuple[Any, Any], Variables]:
    """One cell's final state and outputs, and the variables that it changed."""
    length = jax.tree.leaves(xs)[0].shape[0]
    changing, foresee = _changes(advance, variables, state, jax.tree.map(lambda a: a[0], xs))
    given = [name for name, array in masks.items() if array is not None]
    if not changing:
        return scan(lambda s, x: advance(variables, s, x)[0], state, xs, None, reverse, **masks), {}
    if foresee is None:
        if given:
            names = ", ".join("/".join(map(str, path[1:])) for path in changing)
            raise ValueError(
                f"A cell that changes its variables with its input, as batch statistics do, cannot "
                f"take {given[0]}, and this one changes {names}. Call eval() on it, or keep them "
                "in the cell's state, with a row for each sequence."
            )

        def carrying(both: Any, x: Array) -> Any:
            (state, y), after = advance(variables | both[1], both[0], x)
            return (state, {path: after[path] for path in changing}), y

        (state, changing), ys = scan(carrying, (state, changing), xs, None, reverse)
        return (state, ys), changing

    # A random stream's count is known for all steps at once, so dropout's noise is just an input.
    def drawing(state: Any, now: Any) -> Any:
        return advance(variables | now[1], state, now[0])[0]

    flips = reverse and given == ["lengths"]  # As in Flax, each row's last step draws first.
    flip = partial(_flip, masks["lengths"]) if flips else lambda tree: tree
    reverse = reverse and not flips
    changing, each = lax.scan(lambda v, _: (foresee(v), v), changing, None, length, reverse)
    state, ys = scan(drawing, state, (flip(xs), each), None, reverse, **masks)
    return (state, flip(ys)), changing


def _changes(
    advance: Callable[..., Any], variables: Variables, state: Any, x: Array
) -> tuple[Variables, Callable[[Variables], Variables] | None]:
    """The variables that a step changes, and their next values if nothing else decides those."""
    jaxpr, shapes = jax.make_jaxpr(lambda *args: advance(*args)[1], return_shape=True)(
        variables, state, x
    )
    leaves, structure = jax.tree.flatten(variables)
    if jax.tree.structure(shapes) != structure:
        raise ValueError(
            "A cell must not add or remove variables while it runs, as sow does, but this one did. "
            "Return those values in its output instead."
        )
    values = [
        Value(aval, Varies.NEVER if index < len(leaves) else Varies.WITH_STATE)
        for index, aval in enumerate(jaxpr.in_avals)
    ]
    before = structure.unflatten(values[: len(leaves)])
    after = structure.unflatten(flatten(jaxpr, values, CALLS | CHECKPOINTS))
    paths = [p for p in variables if jax.tree.leaves(before[p]) != jax.tree.leaves(after[p])]
    results, changing = jax.tree.flatten({path: after[path] for path in paths})

    def foresee(now: Variables) -> Variables:
        known = dict(zip(values, jax.tree.leaves(variables | now), strict=False))
        return changing.unflatten(compute(results, known))

    is_foreseeable = not any(value.varies for value in results) and not _backends.unsupported_jax()
    return {path: variables[path] for path in paths}, foresee if is_foreseeable else None


def _flip(lengths: Any, tree: Any) -> Any:
    """Sequences with the real steps of each row in reverse."""

    def flip(array: Array) -> Array:
        ends = jnp.clip(jnp.asarray(lengths, jnp.int32), 0, len(array))[None]
        times = lax.broadcasted_iota(jnp.int32, array.shape[: ends.ndim], 0)
        times = jnp.where(times < ends, ends - 1 - times, times)
        return jnp.take_along_axis(array, lax.expand_dims(times, range(ends.ndim, array.ndim)), 0)

    return jax.tree.map(flip, tree)
