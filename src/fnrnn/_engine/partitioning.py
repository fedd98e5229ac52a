"""Running a kernel shard by shard."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct, lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from fnrnn._base.undocumented import Site, custom_partitioning
from fnrnn._engine.sharding import explicit_sharding

# For each axis of an array: the axis of the first operand that it is sharded with, or None.
Labels = tuple[int | None, ...]
# The axis or axes of a mesh that one axis of an array is sharded over.
MeshAxes = str | tuple[str, ...]
OnShard = Callable[..., list[Array]]


def agree(arrays: Sequence[Array], labels: Sequence[Labels]) -> Sequence[Array]:
    """Under explicit mesh axes, shard each axis as the first array that shards its label does."""
    shardings = [explicit_sharding(array) for array in arrays]
    mesh = next((sharding.mesh for sharding in shardings if sharding), None)
    if mesh is None:
        return arrays
    names = _mesh_axes(shardings, labels)
    return [
        jax.sharding.reshard(array, _sharding(mesh, names, of_array))
        for array, of_array in zip(arrays, labels, strict=True)
    ]


def obstacle(site: Site) -> str | None:
    """Why a lowering cannot call a kernel, if it cannot."""
    if site.for_export:
        return "an exported program must run where fnrnn is not installed"
    mesh = site.operands[0].sharding.mesh
    if mesh.manual_axes and not mesh.are_all_axes_manual:
        return "the mesh is only partly manual"
    return None


def partitioned(
    kernel: OnShard, site: Site, operands: Sequence[Labels], results: Sequence[Labels]
) -> OnShard:
    """`kernel`, run on each shard. A result that lacks a sharded axis is summed over it."""
    mesh = site.operands[0].sharding.mesh
    if not site.has_devices or mesh.manual_axes:
        return kernel

    def partition(
        mesh: Mesh | AbstractMesh, shapes: Sequence[ShapeDtypeStruct], _: object
    ) -> tuple[Mesh | AbstractMesh, OnShard, list[NamedSharding], tuple[NamedSharding, ...]]:
        names = _mesh_axes([shape.sharding for shape in shapes], operands)

        def local(*shards: Array) -> list[Array]:
            def total(result: Array, labels: Labels) -> Array:
                summed = jax.tree.leaves([n for label, n in names.items() if label not in labels])
                return lax.psum(result, tuple(summed)) if summed else result

            # This is traced while compiling, under the caller's mesh. Explicit axes there would
            # annotate the shards with shardings, which nothing removes at this stage.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return list(map(total, kernel(*shards), results))

        return (
            mesh,
            local,
            [_sharding(mesh, names, labels) for labels in results],
            tuple(_sharding(mesh, names, labels) for labels in operands),
        )

    function = custom_partitioning(
        kernel,
        partition=partition,
        infer_sharding_from_operands=lambda *arguments: partition(*arguments)[2],
        **_rule(operands, results),
    )
    if not mesh.explicit_axes:
        return function

    def with_automatic_axes(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            specs = [aval.sharding.spec for aval in site.results]
            automatic: Any = jax.sharding.auto_axes(function, out_sharding=specs)
            return automatic(*arrays)

    return with_automatic_axes


def _rule(operands: Sequence[Labels], results: Sequence[Labels]) -> dict[str, str]:
    """The labels in Shardy's notation, where every other axis is a factor of its own."""

    def factors(side: str, arrays: Sequence[Labels]) -> str:
        return ", ".join(
            " ".join(f"{side}{i}_{j}" if a is None else f"batch{a}" for j, a in enumerate(labels))
            for i, labels in enumerate(arrays)
        )

    return {"sharding_rule": f"{factors('operand', operands)} -> {factors('result', results)}"}


def _mesh_axes(
    shardings: Sequence[jax.sharding.Sharding | None], labels: Sequence[Labels]
) -> dict[int, MeshAxes]:
    """The mesh axes that shard each label. The first array to claim a label or an axis has it."""
    names: dict[int, MeshAxes] = {}
    for sharding, of_array in zip(shardings, labels, strict=True):
        for label, name in zip(of_array, getattr(sharding, "spec", ()), strict=False):
            is_free = set(jax.tree.leaves(name)).isdisjoint(jax.tree.leaves(names))
            if label is not None and name and is_free:
                names.setdefault(label, name)
    return names


def _sharding(
    mesh: Mesh | AbstractMesh, names: dict[int, MeshAxes], labels: Labels
) -> NamedSharding:
    return NamedSharding(
        mesh, PartitionSpec(*(None if a is None else names.get(a) for a in labels))
    )
