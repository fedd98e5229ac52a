"""Each elementwise operation is in every table that needs it, and gives `lax.scan`'s numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from fnrnn._backends.cuda.rowwise import _EXPRESSIONS
from fnrnn._backends.native import setup
from fnrnn._program.elementwise import OPERATIONS, PRIMITIVES
from fnrnn._tracing.primitives import POINTWISE
from tests.program.operations import arity
from tests.tolerance import assert_close


def assert_has(table, names, place):
    missing = sorted(set(names) - set(table))
    assert not missing, f"Add {', '.join(missing)} to {place}."


def test_the_cpus_kernel_has_every_operation():
    assert_has(
        [*setup.opcodes(), "stop_gradient"],
        OPERATIONS,
        "kOperations in _backends/native/csrc/operations.h, and run scripts/test to build it",
    )


def test_the_gpus_kernel_has_every_operation():
    assert_has(
        [*_EXPRESSIONS, "stop_gradient"], PRIMITIVES, "_EXPRESSIONS in _backends/cuda/rowwise.py"
    )


def test_every_operation_is_known_to_keep_rows_apart():
    assert_has(POINTWISE, PRIMITIVES, "POINTWISE in _tracing/primitives.py")


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("name", PRIMITIVES)
def test_an_operation_and_its_gradient(name, implementation):
    rng = np.random.default_rng(0)
    init = tuple(rng.uniform(0.1, 0.9, (arity(PRIMITIVES[name]), 3, 19)).astype(np.float32))

    def step(state, _):
        return tuple(part * 0.9 for part in state), PRIMITIVES[name](*state)

    def values_and_gradient(scan, **options):
        ys, pullback = jax.vjp(lambda init: scan(step, init, length=3, **options)[1], init)
        return ys, pullback(jnp.cos(ys))

    assert_close(
        jax.jit(lambda: values_and_gradient(fnrnn.scan, implementation=implementation))(),
        jax.jit(lambda: values_and_gradient(lax.scan))(),
    )
