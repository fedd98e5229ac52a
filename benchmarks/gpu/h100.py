"""Compiling for an H100 that is not there, and reading the kernels off XLA's optimised code."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
from jax.experimental import topologies

# A `GpuTargetConfigProto` for the SXM5 card.
DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  driver_version: "12.9.0"
  runtime_version: "12.9.0"
  compile_time_toolkit_version: "12.9.0"
  dnn_version: "9.10.0"
  cub_version: "2.8.2"
}
"""
# Instructions that only name memory. Anything else counts as a launch, so that an instruction
# that this file has not heard of cannot flatter the count.
FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "add-dependency"}
INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\(")


@cache
def device() -> jax.Device:
    """The described device. It compiles programs and cannot run them."""
    try:
        topology = topologies.get_topology_desc(
            "h100", "cuda", target_config=DESCRIPTION, topology="1x1x1"
        )
    except (NotImplementedError, RuntimeError) as error:
        raise ImportError(
            f'Compiling for an H100 needs `pip install "jax[cuda12]=={jax.__version__}"`.'
        ) from error
    return topology.devices[0]


def build(function: Callable[..., Any], *arguments: Any, **flags: Any) -> jax.stages.Compiled:
    """Compile `function` for the shapes and dtypes of `arguments`, with XLA's `flags`."""
    sharding = jax.sharding.SingleDeviceSharding(device())
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), arguments
    )
    # Autotuning times candidate kernels, which takes a real device.
    return jax.jit(function).lower(*shapes).compile({"xla_gpu_autotune_level": 0, **flags})


def launches(hlo: str) -> Counter[str]:
    """How often one call of an optimised HLO module runs each kind of instruction that launches."""
    computations: dict[str, list[str]] = {}
    lines: list[str] = []
    for line in hlo.splitlines():
        if header := re.match(r"(ENTRY|%\S+) .*\{$", line):
            lines = computations[header[1]] = []
        else:
            lines.append(line)

    def visit(name: str, times: int) -> Counter[str]:
        found: Counter[str] = Counter()
        for line in computations[name]:
            instruction = INSTRUCTION.match(line)
            kind = instruction[1] if instruction else "constant"
            if kind == "conditional":  # At least its cheapest branch.
                names = re.findall(r"%[\w.-]+", line.partition("_computation")[2])
                branches = [visit(name, times) for name in names if name in computations]
                found += min(branches, key=Counter.total)
            elif kind in ("while", "call"):
                callee = re.search(r"(?:body|to_apply)=(%[\w.-]+)", line)
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
                if callee is None or (kind == "while" and trips is None):
                    raise ValueError(f"The count depends on the data at {line.strip()[:100]}")
                found += visit(callee[1], times * (int(trips[1]) if trips else 1))
            elif kind not in FREE and not kind.endswith("-done"):
                found[kind] += times
        return found

    return visit("ENTRY", 1)


def products(hlo: str) -> set[tuple[str, ...]]:
    """The element types of the matrix products, each as left, right and result."""
    types = dict(re.findall(r"(%\S+) = \(?(\w+)\[", hlo))
    found = re.findall(r"(%\S+) = .*? (?:dot|custom-call(?=.*__cublas))\((%[^,]+), (%[^,)]+)", hlo)
    return {(types[left], types[right], types[result]) for result, left, right in found}
