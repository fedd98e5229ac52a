"""The benchmark's whole steps run in the kernel under `auto`, and give `lax.scan`'s numbers."""

from functools import partial

import jax
import pytest
from jax import lax

import fnrnn
from benchmarks.cpu import published_steps, real_steps
from tests.tolerance import TOLERANCE, assert_close

STEPS = [*real_steps.STEPS, *published_steps.STEPS]


@pytest.fixture(autouse=True)
def _as_users_run():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def name_of(make):
    return make.__name__


@pytest.mark.parametrize("make", STEPS, ids=name_of)
def test_auto_takes_it(make):
    run, params = make()
    for function in partial(run, fnrnn.scan), fnrnn.accelerate(partial(run, lax.scan)):
        assert "fnrnn_layer" in jax.jit(function).lower(params).as_text()


@pytest.mark.parametrize("implementation", ["native", "xla"])
@pytest.mark.parametrize("make", STEPS, ids=name_of)
def test_values_and_gradients(make, implementation):
    # In bfloat16, each side is a few roundings from the exact answer, and soon draws other tokens.
    steps, tolerance = (2, 2**-5) if "bfloat16" in make.__name__ else (7, TOLERANCE)
    run, params = make(steps=steps, batch=3)
    for training in False, True:
        ours, theirs = (
            jax.jit(real_steps.task(run, scan, training))(params)
            for scan in (partial(fnrnn.scan, implementation=implementation), lax.scan)
        )
        assert_close(ours, theirs, tolerance)
