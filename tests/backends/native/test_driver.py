"""The kernel under AddressSanitizer, in every variant, and one of 16 lanes among them.

Set FNRNN_DRIVER to the command of another build of driver.cc to test that instead, such as a
cross-compiled one under an emulator.
"""

import os
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from tests import oracle
from tests.backends.native import driver as drivers
from tests.backends.native import pairs, weights
from tests.oracle import Case

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("driver")]

FEATURES = {"bidirectional": True, "lengths": True, "resets": True}
CASES = [
    Case("rnn_relu", 1, 1, 1, 1),
    Case("rnn_tanh", 3, 131, 5, 3, batch_first=True, lengths=True),
    Case("gru", 5, 3, 7, 37, **FEATURES),
    Case("gru", 2, 2, 301, 133),
    Case("lstm", 1, 1, 261, 263),  # One row, with long runs of weights.
    Case("gru", 1, 37, 45, 67),  # One step, whose backward pass packs no weights.
    Case("gru", 9, 17, 270, 259),
    Case("lstm", 5, 9, 301, 401),  # Few rows for its weights.
    Case("lstm", 23, 13, 33, 65, lengths=True),
    Case("lstm", 6, 7, 3, 131, proj_size=45, cell_clip=(-0.4, 0.7), **FEATURES),
]


@pytest.fixture(scope="module")
def command():
    if given := os.environ.get("FNRNN_DRIVER"):
        return shlex.split(given)
    return drivers.build_sanitized()


@pytest.fixture
def run_in_driver(command, monkeypatch):
    """Sends every kernel call to the driver, which runs it in each of its instruction sets."""

    def run(function, *arguments):
        compiled = jax.jit(function)
        for name in driver.instruction_sets:
            driver.instruction_set = name
            yield jax.block_until_ready(compiled(*arguments))

    monkeypatch.setenv("FNRNN_NUM_THREADS", "3")
    with drivers.serving(command) as driver:
        yield run
    assert driver.instruction_set == driver.instruction_sets[-1]
    assert {"avx512", "lanes16"} & set(driver.instruction_sets)
    assert driver.helpers


@pytest.mark.parametrize("case", CASES, ids=oracle.describe)
def test_layers(run_in_driver, case):
    for result in run_in_driver(lambda: oracle.ours(case, "native")):
        oracle.assert_close(result, oracle.expected(case))


@pytest.mark.parametrize(("count", "shares"), [(2, False), (5, True)])
def test_ensembles(run_in_driver, count, shares):
    run, expected = weights.ensemble(Case("gru", 5, 7, 35, 70, **FEATURES), count, shares)
    for result in run_in_driver(run):
        oracle.assert_close(result, expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    "case", [Case("lstm", 5, 7, 21, 37), Case("gru", 33, 1, 19, 213)], ids=["packed", "direct"]
)
def test_half_weights(run_in_driver, case, dtype):
    run, check = weights.halves(case, dtype)
    for result in run_in_driver(run):
        check(result)


def test_bfloat16_sequences(run_in_driver):
    """The kernel widens a block's rows itself. In float32 it must give the same, once rounded."""
    case = Case("gru", 23, 13, 21, 37, batch_first=True, **FEATURES)
    (x, h, params), _, (dy, _) = oracle.draw(case)
    halves = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (x, params, dy))

    def gradients(x, params, dy):
        layer = oracle.function(case, "native")
        y, vjp = jax.vjp(lambda x, params: layer(x, h, params)[0], x, params)
        return y, vjp(dy)

    def both(halves):
        return gradients(*halves), gradients(*jax.tree.map(jnp.float32, halves))

    for half, wide in run_in_driver(both, halves):
        oracle.assert_close(half, wide, pairs.EPSILON)


@pytest.mark.parametrize("name", pairs.PROBLEMS)
def test_bfloat16_products(command, monkeypatch, name):
    monkeypatch.setenv("FNRNN_NUM_THREADS", "3")
    with drivers.serving(command) as driver:
        assert "portable_bf16" in driver.bfloat16_sets
        for instruction_set in driver.bfloat16_sets:
            driver.instruction_set = instruction_set
            pairs.PROBLEMS[name]()
    assert driver.helpers


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (jnp.bfloat16, 2**-7)])
def test_gelu(run_in_driver, dtype, tolerance):
    x = np.linspace(-9, 9, 1001).astype(dtype)

    def everything(x, implementation="native"):
        forms = [
            lambda x, a=a: fnrnn.gelu(x, a, implementation=implementation) for a in (False, True)
        ]
        return [(form(x), jax.vjp(form, x)[1](x)) for form in forms]

    for result in run_in_driver(everything, x):
        oracle.assert_close(result, everything(x, "xla"), tolerance)


def cell_with_heads(w, u, gain, h, reset_state, xs):
    def step(h, x):
        a, b = jnp.split(x @ w, 2, axis=-1)
        by_head = jnp.einsum("bki,kio->bko", h.reshape(2, 2, 2), u)
        h = jax.nn.softmax(by_head).reshape(2, 4) * gain[None] + jnp.tile(a * b, (1, 2))
        return h, h.sum(-1)

    flags = {"mask": xs[..., 0] > -1, "resets": xs[..., 1] > 0, "reset_state": reset_state}
    return fnrnn.scan(step, h, xs, **flags, implementation="native")[1].sum()


def decoder(embedding, memory, h):
    def step(h, _):
        scores = jnp.cumsum(jnp.einsum("bh,bsh->bs", h, memory), -1) * jnp.arange(5)[None]
        token = scores.argmax(-1)
        picked = jnp.take_along_axis(scores, token[:, None], 1, mode="clip")
        h = jnp.einsum("bs,bsh->bh", scores, memory) + embedding[token] * picked
        return h, h

    return fnrnn.scan(step, h, length=2, implementation="native")[1].sum()


@pytest.mark.parametrize(
    ("loss", "shapes"),
    [
        (cell_with_heads, [(3, 4), (2, 2, 2), (4,), (2, 4), (2, 4), (3, 2, 3)]),
        (decoder, [(5, 9), (2, 5, 9), (2, 9)]),
    ],
)
def test_a_damaged_program_is_refused_or_stays_in_its_buffers(command, monkeypatch, loss, shapes):
    """Each word of both passes is changed in turn, to a near value and to a far one."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(np.float32) for shape in shapes]
    with drivers.serving(command) as driver:
        exchange = driver._exchange

        def damaged(header, *buffers):
            for i in range(2, len(header)):
                word = int(header[i])
                for wrong in (
                    word + rng.choice([-1, 1, 2]),
                    rng.choice([-(2**62), -2, 0, 33, 2**62]),
                ):
                    exchange([*header[:i], wrong, *header[i + 1 :]], *buffers)
            return exchange(header, *buffers)

        monkeypatch.setattr(driver, "_exchange", damaged)
        gradients = jax.block_until_ready(jax.jit(jax.grad(loss, range(len(arrays))))(*arrays))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert 0.5 < np.mean(np.array(driver.helpers) < 0) < 0.95
