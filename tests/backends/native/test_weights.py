"""Ensembles and half types: the ways that the kernel is given its weights."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from tests.backends.native import weights
from tests.backends.native.weights import kernel_calls
from tests.engine.test_transforms import make_params, normal, score
from tests.oracle import Case, assert_close

CASE = Case("lstm", 4, 3, num_layers=3, bidirectional=True, mask=True, resets=True)


@pytest.mark.parametrize("shares", [False, True], ids=["members", "examples"])
def test_each_member_gives_what_pytorch_gives(shares):
    run, expected = weights.ensemble(CASE, 3, shares)
    assert_close(run(), expected)


def test_per_example_gradients_of_each_member():
    params, xs = make_params("gru", 2), normal(0, 3, 5, 3)

    def gradients(implementation):
        run = partial(fnrnn.gru, implementation=implementation)
        per_example = jax.vmap(jax.grad(lambda p, x: score(run(x, None, p))), (None, 0))
        by_member = jax.vmap(per_example, (0, None))
        squares = jax.grad(lambda p: score(by_member(p, xs)))
        return jax.jit(lambda p: (by_member(p, xs), squares(p)))(params)

    assert_close(gradients("native"), gradients("reference"))


def test_an_ensemble_is_one_call_for_each_pass_and_examples_share_their_weights():
    gradient = jax.grad(lambda p, x: score(fnrnn.gru(x, None, p)))
    xs = normal(0, 7, 5, 3)
    for axis, params, shape in (0, make_params("gru", 7), 7), (None, make_params("gru"), 1):
        mapped = jax.vmap(gradient, (axis, 0))
        _, backward = kernel_calls(mapped, params, xs)
        assert f"tensor<{shape}x18x3xf32>" in backward.partition("->")[0]
        assert "while" not in jax.jit(mapped).lower(params, xs).as_text()


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("implementation", ["auto", "xla", "reference", "cuda"])
def test_half_weights_beside_float32_lose_nothing_more(implementation, dtype):
    run, check = weights.halves(Case("gru", 3, 4, num_layers=3), dtype, implementation)
    check(run())


@pytest.mark.parametrize("input_dtype", [jnp.float32, jnp.bfloat16])
def test_half_weights_reach_the_kernel_as_they_are_stored(input_dtype):
    params = {name: value.astype(jnp.bfloat16) for name, value in make_params("gru").items()}
    x = np.ones((1, 3), input_dtype)
    (call,) = kernel_calls(lambda x, p: fnrnn.gru_cell(x, None, p), x, params)
    assert "18x6xbf16" in call
    assert "18x6xf32" not in call


def test_bfloat16_sequences_reach_the_kernel_as_they_lie():
    params = {name: value.astype(jnp.bfloat16) for name, value in make_params("gru").items()}
    x = np.ones((7, 5, 3), jnp.bfloat16)
    _, backward = kernel_calls(jax.grad(lambda p: score(fnrnn.gru(x, None, p)[0])), params)
    arguments = backward.rpartition("->")[0]
    assert "7x5x3xbf16" in arguments
    assert "7x5x6xbf16" in arguments
