"""The instruction sets that multiply bfloat16 as it is. Every processor runs the portable one."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from fnrnn._backends import library
from fnrnn._backends.native import kernel_info
from tests import oracle
from tests.backends.native import pairs, weights
from tests.oracle import Case

SETS = library.load().bfloat16_sets


@pytest.fixture(params=SETS)
def in_pairs(request, monkeypatch):
    monkeypatch.setenv("FNRNN_INSTRUCTION_SET", request.param)


def test_the_default_has_them_only_where_they_are_faster(monkeypatch):
    monkeypatch.delenv("FNRNN_INSTRUCTION_SET", raising=False)
    assert "portable_bf16" in SETS
    info = Path("/proc/cpuinfo")
    words = set(info.read_text().split()) if info.exists() else set()
    is_faster = {"AuthenticAMD", "avx512_bf16"} <= words
    expected = "avx512_bf16" if is_faster else library.load().instruction_sets[0]
    assert kernel_info().instruction_set == expected


@pytest.mark.usefixtures("in_pairs")
@pytest.mark.parametrize("name", pairs.PROBLEMS)
def test_operands_are_rounded_and_sums_are_not(name):
    pairs.PROBLEMS[name]()


@pytest.mark.usefixtures("in_pairs")
def test_float32_is_never_rounded():
    case = Case("gru", 5, 9, 21, 37)
    oracle.assert_close(oracle.ours(case, "native"), oracle.expected(case))
    run, check = weights.halves(case, jnp.bfloat16)
    check(run())


@pytest.mark.usefixtures("in_pairs")
def test_a_nan_stays_in_its_row():
    case = Case("gru", 2, 9, 11, 19)
    x, h, params = oracle.draw(case)[0]
    x, params = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (x, params))
    h = h.copy()
    h[0, 4, 0] = np.uint32(0x7F800001).view(np.float32)  # Its upper half alone is an infinity.
    y, _ = jax.jit(oracle.function(case, "native"))(x, h, params)
    assert np.isnan(y[0, 4]).all()
    assert np.isfinite(np.delete(np.asarray(y, np.float32), 4, axis=1)).all()


def _in_torch(case, arrays, cotangents):
    def half(array):
        return torch.tensor(np.asarray(array, np.float32)).bfloat16()

    leaves = jax.tree.map(lambda array: half(array).requires_grad_(), arrays)
    x, hx, params = leaves
    outputs = oracle.call_torch(oracle.torch_layer(case).bfloat16(), params, x, hx)
    torch.autograd.backward(jax.tree.leaves(outputs), list(map(half, jax.tree.leaves(cotangents))))
    results = outputs, jax.tree.map(lambda leaf: leaf.grad, leaves)
    return jax.tree.map(lambda tensor: tensor.detach().float().numpy(), results)


@pytest.mark.parametrize("instruction_set", [library.load().instruction_sets[0], *SETS])
@pytest.mark.parametrize("mode", ["rnn_tanh", "gru", "lstm"])
def test_the_error_is_no_worse_than_pytorchs(monkeypatch, instruction_set, mode):
    monkeypatch.setenv("FNRNN_INSTRUCTION_SET", instruction_set)
    case = Case(mode, 41, 13, 45, 67, num_layers=3, bidirectional=True)
    arrays, _, (dy, d_state) = oracle.draw(case)
    x, hx, params = jax.tree.map(lambda a: a.astype(jnp.bfloat16), arrays)
    arrays = x, jax.tree.map(np.float32, hx), params

    @jax.jit
    def both(arrays):
        outputs, vjp = jax.vjp(oracle.function(case, "native"), *arrays)
        return outputs, vjp((dy.astype(jnp.bfloat16), d_state))

    exact = oracle.expected_of(case, jax.tree.map(np.float32, arrays))
    results = both(arrays), _in_torch(case, arrays, (dy, d_state)), exact
    for ours, theirs, right in zip(*map(jax.tree.leaves, results), strict=True):
        assert np.linalg.norm(np.asarray(ours, np.float64) - right) <= np.linalg.norm(
            theirs - right
        )
