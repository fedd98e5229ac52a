"""Puts a kernel under JAX's transforms.

An FFI call has no derivative, no useful batching and no sharding, and runs on one platform. So an
`Operation` holds each platform's kernel and the same function in plain JAX, and one primitive
stands for them until it is lowered. Only then is the platform known.

Operations take any number of batch axes, so `vmap` adds one and moves no data. Only when it maps
the weights, or a result that is summed over the batch, does it add a *member* axis. Those come
first on every array, and one call of the kernel takes them all. For per-example gradients, the
weights have that axis with a size of 1, and are not copied.
"""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from fnrnn._base import undocumented
from fnrnn._base.types import PyTree
from fnrnn._base.undocumented import Aval, ClosedJaxpr, LinearOperand, Rules, Site
from fnrnn._engine import partitioning
from fnrnn._engine.partitioning import Labels, MeshAxes


class Member(NamedTuple):
    """What a call for one member needs to know.

    That is its time axis, how many members there are, and whether they share their shared operands.
    """

    time: int | None
    total: int
    shares: bool


# A function of one member's pytree of operands.
MemberFunction = Callable[[Member, PyTree], PyTree]


class Role(enum.Enum):
    """Which of a call's leading axes an array has."""

    SEQUENCE = enum.auto()  # Members, batch and time.
    ROW = enum.auto()  # Members and batch.
    SHARED = enum.auto()  # Members. As a result, it is summed over the batch.


@dataclass(frozen=True)
class LeadingAxes:
    """A sequence's `rank` leading axes: `members` member axes, then the batch and `time`."""

    rank: int
    time: int | None
    members: int = 0

    def of(self, role: Role) -> tuple[int, ...]:
        """The leading axes that an array has."""
        if role is Role.SHARED:
            return tuple(range(self.members))
        return tuple(a for a in range(self.rank) if role is Role.SEQUENCE or a != self.time)


@dataclass(frozen=True)
class Result:
    """The type of a result: the leading axes of its role, then `trailing`."""

    role: Role
    trailing: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Target:
    """Where a kernel runs.

    Attributes:
        name: Its `implementation`.
        platform: What JAX calls its `hardware` when it lowers.
        obstacle: Why this process cannot lower to the kernel, or None.
    """

    name: str
    platform: str
    hardware: str
    obstacle: Callable[[], str | None] = lambda: None


class Reads(NamedTuple):
    """Which operands, by their flat index, the parts of an operation depend on.

    Attributes:
        results: For each result.
        nonlinear_rules: For each function whose custom derivative is not linear in the gradient.
    """

    results: Sequence[frozenset[int]]
    nonlinear_rules: Sequence[frozenset[int]]


class Pruned(NamedTuple):
    """An operation that does less, and a flag for each operand and result that it still has."""

    op: "Operation"
    operands: list[bool]
    results: list[bool]


@dataclass(frozen=True, eq=False)
class Operation:
    """Kernels and their twin in plain JAX. The first operand is a sequence.

    Attributes:
        name: For jaxprs and errors.
        kernels: The call of each, with at most one for a platform.
        portable: Serves other platforms and `jax.export`.
        roles: A `Role` for each operand, in the operands' pytree.
        results: A `Result` for each result, in the results' pytree.
        required: Whether to raise where no kernel can run, rather than use `portable`.
        plain: The same function, for JAX to differentiate or check, if `portable` will not do. It
            may leave out what is only saved for a backward pass.
        jvp: A rule to use instead. From the axes, the operands, and the tangents that are not zero
            by their flat index, it gives the results and their tangents, with None for zero.
        transpose: If it is linear: from the axes, the operands with None for the linear ones, and
            the results' gradients with None for zero, it gives those operands' gradients in
            order, again with None for zero.
        transposable: Else the same function, for JAX to transpose, if `plain` will not do.
        elementwise: Its name as an operation of a program, if it is one.
        unrolled: The same function with no loop, if it has one, for a program to take in.
        reads: Tells what depends on what. Without it, everything depends on all operands.
        prune: From a flag for each result that is used, gives an operation with fewer, or None.
        for_mapping: From the axes and the flat indices of the operands that `vmap` maps, it may
            give an equal function of the operands, for `vmap` to map in its place.
    """

    name: str
    kernels: Mapping[Target, MemberFunction]
    portable: MemberFunction
    roles: PyTree
    results: PyTree
    required: bool
    plain: MemberFunction | None = None
    jvp: Callable[[LeadingAxes, PyTree, dict[int, Array]], tuple[PyTree, PyTree]] | None = None
    transpose: Callable[[LeadingAxes, PyTree, PyTree], Sequence[Array | None]] | None = None
    transposable: MemberFunction | None = None
    elementwise: str | None = None
    unrolled: MemberFunction | None = None
    reads: Callable[[], Reads] | None = None
    prune: Callable[[PyTree], Pruned | None] | None = None
    for_mapping: Callable[[LeadingAxes, set[int]], Callable[[PyTree], PyTree] | None] | None = None

    def __repr__(self) -> str:
        return self.name

    def __call__(self, axes: LeadingAxes, operands: PyTree) -> PyTree:
        flat = _bind(self, axes, jax.tree.leaves(operands))
        return jax.tree.unflatten(jax.tree.structure(self.results), flat)

    def body(self, axes: LeadingAxes, types: Sequence[Aval]) -> ClosedJaxpr | None:
        """The jaxpr of `unrolled`, or None."""
        function = self.unrolled and partial(_over_members, self, axes, self.unrolled)
        return function and jax.make_jaxpr(function)(*types)

    def has_linear_rules(self) -> bool:
        return self.reads is None or not self.reads().nonlinear_rules

    def operands(self, flat: Sequence[object]) -> PyTree:
        """A flat list, in the operands' pytree."""
        return jax.tree.unflatten(jax.tree.structure(self.roles), flat)


def _bind(op: Operation, axes: LeadingAxes, arrays: Sequence[Array]) -> list[Array]:
    arrays = partitioning.agree(arrays, _labels(op, axes, arrays)[0])
    devices = undocumented.request_for_devices(arrays) if op.kernels else {}
    return _primitive.bind(*arrays, op=op, axes=axes, **devices)


def _labels(
    op: Operation, axes: LeadingAxes, arrays: Sequence[Array | Aval]
) -> tuple[list[Labels], list[Labels]]:
    """For each operand and result, the leading axis that each of its axes may be sharded as."""

    def labels(role: Role, trailing: int) -> Labels:
        return (*(None if a == axes.time else a for a in axes.of(role)), *[None] * trailing)

    def of_operand(role: Role, array: Array | Aval) -> Labels:
        of_axes = labels(role, array.ndim - len(axes.of(role)))
        sizes = zip(of_axes, array.shape, strict=True)
        return tuple(a if a is not None and n == arrays[0].shape[a] else None for a, n in sizes)

    return (
        list(map(of_operand, jax.tree.leaves(op.roles), arrays)),
        [labels(result.role, len(result.trailing)) for result in jax.tree.leaves(op.results)],
    )


def _result_types(*avals: Aval, op: Operation, axes: LeadingAxes, **_: object) -> list[Aval]:
    first = avals[0]

    def result_type(result: Result, labels: Labels) -> Aval:
        spec = PartitionSpec(*(None if a is None else first.sharding.spec[a] for a in labels))
        shape = (*(first.shape[a] for a in axes.of(result.role)), *result.trailing)
        sharding = NamedSharding(first.sharding.mesh, spec)
        return undocumented.type_like(first, shape, result.dtype, sharding)

    return list(map(result_type, jax.tree.leaves(op.results), _labels(op, axes, avals)[1]))


def _run_eagerly(*arrays: Array, op: Operation, axes: LeadingAxes, **_: object) -> list[Array]:
    # When `jit` finds a bad value, it calls its function again eagerly, and would come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _compiled(op, axes, arrays)
    for kind, is_bad in ("nan", jnp.isnan), ("inf", jnp.isinf):
        if getattr(jax.config, f"jax_debug_{kind}s") and any(is_bad(r).any() for r in results):
            raise FloatingPointError(f"invalid value ({kind}) encountered in fnrnn's {op.name}")
    return results


_compiled = jax.jit(_bind, static_argnums=(0, 1))


def _over_members(
    op: Operation, axes: LeadingAxes, function: MemberFunction, *arrays: Array
) -> list[Array]:
    time = None if axes.time is None else axes.time - axes.members
    members, roles = arrays[0].shape[: axes.members], jax.tree.leaves(op.roles)
    shared = [array for role, array in zip(roles, arrays, strict=True) if role is Role.SHARED]
    shares = all(array.shape[: axes.members] == (1,) * axes.members for array in shared)
    is_mapped = [not shares or role is not Role.SHARED for role in roles]

    def fitted(array: Array, is_mapped: bool) -> Array:
        if not is_mapped:
            return lax.squeeze(array, range(axes.members))
        return jnp.broadcast_to(array, (*members, *array.shape[axes.members :]))

    def mapped(*arrays: Array) -> PyTree:
        return function(Member(time, math.prod(members), shares), op.operands(arrays))

    for _ in members:
        mapped = jax.vmap(mapped, [0 if flag else None for flag in is_mapped])
    return jax.tree.leaves(mapped(*map(fitted, arrays, is_mapped)))


def _portable(op: Operation, axes: LeadingAxes, *arrays: Array) -> list[Array]:
    return _over_members(op, axes, op.portable, *arrays)


def _plain(*arrays: Array, op: Operation, axes: LeadingAxes, **_: object) -> list[Array]:
    return _over_members(op, axes, op.plain or op.portable, *arrays)


def _lower(site: Site, op: Operation, axes: LeadingAxes, **_: object) -> Callable[..., list[Array]]:
    if not op.kernels:
        return partial(_portable, op, axes)
    first, *others = op.kernels
    target = next((other for other in others if other.platform == site.platform), first)
    if target.platform == site.platform:
        obstacle = partitioning.obstacle(site) or target.obstacle()
    else:
        obstacle = f"the kernel is for {target.hardware} only"
    if obstacle and op.required:
        raise ValueError(
            f'implementation="{target.name}" cannot run: {obstacle}. Use "auto" or "xla".'
        )
    # On an abstract mesh a kernel cannot be divided, and every device would run all of it.
    is_wasteful = site.is_divided and not site.has_devices and not op.required
    if obstacle or is_wasteful or 0 in site.operands[0].shape:
        return partial(_portable, op, axes)
    kernel = partial(_over_members, op, axes, op.kernels[target])
    return partitioning.partitioned(kernel, site, *_labels(op, axes, site.operands))


def _batch(
    size: int,
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    op: Operation,
    axes: LeadingAxes,
    **_: object,
) -> tuple[list[Array], list[int | None]]:
    """As for a `lax.scan`, a result that depends on no mapped operand is not mapped."""
    mapped = {index for index, dim in enumerate(dims) if dim is not None}
    if op.reads is None or not mapped:
        return _with_new_axis(size, arrays, dims, op, axes)
    reads = op.reads()
    if op.plain and any(map(mapped.isdisjoint, reads.nonlinear_rules)):
        # Such a rule must meet the sum of the gradients over the new axis, and not each of them.
        results = jax.vmap(partial(_over_members, op, axes, op.plain), tuple(dims))(*arrays)
        places: list[int | None] = [0] * len(results)
    elif op.for_mapping and (equal := op.for_mapping(axes, mapped)):
        results = jax.vmap(lambda *flat: jax.tree.leaves(equal(op.operands(flat))), tuple(dims))(
            *arrays
        )
        places = [0] * len(results)
    else:
        results, places = _with_new_axis(size, arrays, dims, op, axes)
    for index, (result, place) in enumerate(zip(results, places, strict=True)):
        if (
            place is not None
            and mapped.isdisjoint(reads.results[index])
            and can_unmap(result, place)
        ):
            results[index] = lax.index_in_dim(result, 0, place, keepdims=False)
            places[index] = None
    return results, places


def can_unmap(array: Array, axis: int) -> bool:
    """Whether every device holds the first entry along a mapped axis."""
    return array.shape[axis] != 0 and not jax.typeof(array).sharding.spec[axis]


def _with_new_axis(
    size: int, arrays: Sequence[Array], dims: Sequence[int | None], op: Operation, axes: LeadingAxes
) -> tuple[list[Array], list[int | None]]:
    roles = jax.tree.leaves(op.roles)
    result_roles = [result.role for result in jax.tree.leaves(op.results)]
    mapped_roles = [role for role, dim in zip(roles, dims, strict=True) if dim is not None]
    if not mapped_roles:
        return _bind(op, axes, arrays), [None] * len(result_roles)
    is_member = Role.SHARED in mapped_roles + result_roles
    # A new batch axis stays where the first operand has it, if it can.
    new = 0 if is_member else min(max(dims[0] or 0, axes.members), axes.rank)
    time = axes.time if axes.time is None or new > axes.time else axes.time + 1
    axes = replace(
        axes, rank=axes.rank + 1, time=time, members=axes.members + 1 if is_member else axes.members
    )

    specs = (
        jax.typeof(a).sharding.spec[d] for a, d in zip(arrays, dims, strict=True) if d is not None
    )
    mesh_axes = next(specs)

    def place(role: Role) -> int | None:
        return axes.of(role).index(new) if new in axes.of(role) else None

    def moved(array: Array, dim: int | None, role: Role) -> Array:
        if (to := place(role)) is None:
            return array
        if role is Role.SHARED and Role.SHARED not in mapped_roles:
            return array[None]
        if dim is None:
            array, dim = _broadcast(array, size, mesh_axes), 0
        return jnp.moveaxis(array, dim, to)

    results = _bind(op, axes, list(map(moved, arrays, dims, roles)))
    return results, list(map(place, result_roles))


def _broadcast(array: Array, size: int, mesh_axes: MeshAxes | None) -> Array:
    """With a new first axis, sharded at once, so that a gradient is not gathered to be summed."""
    if mesh_axes is None:
        return lax.broadcast(array, (size,))
    spec = PartitionSpec(mesh_axes, *jax.typeof(array).sharding.spec)
    mesh = jax.typeof(array).sharding.mesh
    return lax.broadcast(
        array, (size,), out_sharding=None if mesh.empty else NamedSharding(mesh, spec)
    )


def _jvp(
    primals: Sequence[Array],
    tangents: Sequence[Array | None],
    op: Operation,
    axes: LeadingAxes,
    **_: object,
) -> tuple[list[Array], list[Array | None]]:
    perturbed = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
    if op.jvp:
        results, d_results = op.jvp(axes, op.operands(primals), perturbed)
        return jax.tree.leaves(results), jax.tree.structure(results).flatten_up_to(d_results)
    return jax.jvp(
        varying(lambda arrays: _plain(*arrays, op=op, axes=axes), list(primals)),
        [{i: primals[i] for i in perturbed}],
        [perturbed],
    )


def varying(
    function: Callable[[PyTree], PyTree], tree: PyTree
) -> Callable[[dict[int, Array]], PyTree]:
    """`function(tree)`, as a function of some leaves, which it takes by their flat index."""
    leaves, structure = jax.tree.flatten(tree)

    def of_some(given: dict[int, Array]) -> PyTree:
        return function(structure.unflatten(given.get(i, leaf) for i, leaf in enumerate(leaves)))

    return of_some


def _transpose(
    gradients: Sequence[Array | None],
    operands: Sequence[Array | LinearOperand],
    op: Operation,
    axes: LeadingAxes,
    **_: object,
) -> list[Array | None]:
    if all(gradient is None for gradient in gradients):
        return [None] * len(operands)
    if op.transpose is None:
        # The caller says that it is linear, as a step may be and a backward pass is.
        function = partial(_over_members, op, axes, op.transposable or op.plain or op.portable)
        return transposed(function, gradients, operands)
    d_results = jax.tree.unflatten(jax.tree.structure(op.results), gradients)
    known = op.operands(
        [None if isinstance(operand, LinearOperand) else operand for operand in operands]
    )
    d_operands = iter(op.transpose(axes, known, d_results))
    return [
        next(d_operands) if isinstance(operand, LinearOperand) else None for operand in operands
    ]


def transposed(
    function: Callable[..., list[Array]],
    gradients: Sequence[Array | None],
    operands: Sequence[Array | LinearOperand],
) -> list[Array | None]:
    """A primitive's transpose rule, by JAX's own transposition of a `function` that equals it."""

    def with_gradients(arrays: list[Array]) -> list[Array]:
        results = zip(function(*arrays), gradients, strict=True)
        return [result for result, gradient in results if gradient is not None]

    linear = {index: a.aval for index, a in enumerate(operands) if isinstance(a, LinearOperand)}
    transpose = jax.linear_transpose(varying(with_gradients, list(operands)), linear)
    (d_operands,) = transpose(jax.tree.leaves(gradients))
    return [d_operands.get(index) for index in range(len(operands))]


def _prune(
    used: list[bool], op: Operation, **_: object
) -> tuple[dict[str, Operation], list[bool], list[bool]] | None:
    pruned = op.prune and op.prune(jax.tree.unflatten(jax.tree.structure(op.results), used))
    return pruned and ({"op": pruned.op}, pruned.operands, pruned.results)


_primitive = undocumented.define_primitive(
    "fnrnn_kernel",
    platforms=("cpu", "cuda"),
    rules=Rules(
        types=_result_types,
        run=_run_eagerly,
        lower=_lower,
        batch=_batch,
        jvp=_jvp,
        transpose=_transpose,
        prune=_prune,
        checked=lambda checks_floats, **params: checks_floats and partial(_plain, **params),
    ),
)
