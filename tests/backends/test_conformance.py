"""Every cell on every implementation and instruction set, against PyTorch in float64."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnrnn._backends import library
from tests import oracle
from tests.oracle import IMPLEMENTATIONS, MODES, Case, assert_close


def _runners():
    if "native" not in IMPLEMENTATIONS:
        return (*IMPLEMENTATIONS, "auto")
    kernel = library.load()
    assert not isinstance(kernel, str), kernel
    others = [name for name in IMPLEMENTATIONS if name != "native"]
    return (*others, *(f"native:{name}" for name in kernel.instruction_sets))


@pytest.fixture(params=_runners())
def implementation(request, monkeypatch):
    name, _, instruction_set = request.param.partition(":")
    if instruction_set:
        monkeypatch.setenv("FNRNN_INSTRUCTION_SET", instruction_set)
    return name


MASKED = {"lengths": True, "resets": True, "bidirectional": True}
GAPS = {"mask": True, "resets": True, "reset_state": True, "bidirectional": True}
CASES = [
    *(Case(mode, num_layers=3, bidirectional=mode == "gru") for mode in MODES),
    *(Case(mode, batch_first=mode in ("gru", "rnn_relu"), **MASKED) for mode in MODES),
    *(Case(mode, 5, 3, 2, 9, scale=1e-12) for mode in MODES),
    Case("rnn_tanh", 1, 1, 1, 1, biases=()),
    Case("gru", batch=None, biases=("bias_ih",), lengths=True, seed=1),
    Case("gru", biases=("bias_hh",), resets=True),
    Case("lstm", num_layers=2, proj_size=5, **MASKED),
    Case("lstm", cell_clip=(-0.3, 0.5), lengths=True),
    *(Case(mode, 9, batch_first=mode in ("lstm", "rnn_tanh"), **GAPS) for mode in MODES),
    Case("gru", 9, num_layers=3, lengths=True, **GAPS),
    Case("lstm", 9, num_layers=2, proj_size=5, **GAPS),
    Case("gru", 12, batch=None, **GAPS),
    Case("lstm", mask=True),
    Case("gru", reset_state=True, **MASKED),
    Case("rnn_tanh", reset_state=True),
    # Large enough for the kernel's threads, blocks and groups, in each way that it divides work.
    Case("gru", 4, 70, 330, 451, bidirectional=True),
    Case("gru", 20, 37, 33, 70, **GAPS),
    Case("gru", 40, 9, 33, 70),
    Case("lstm", 9, 3, 261, 301, proj_size=135),
    Case("rnn_tanh", 11, 150, 17, 50, bidirectional=True),
]


@pytest.mark.parametrize("case", CASES, ids=oracle.describe)
def test_outputs_states_and_gradients(implementation, case):
    with oracle.unless_declined(case, implementation):
        assert_close(oracle.ours(case, implementation), oracle.expected(case))


@pytest.mark.parametrize("threads", [1, 5, 16])
@pytest.mark.parametrize("case", CASES[-4:], ids=oracle.describe)
def test_any_number_of_threads(monkeypatch, case, threads):
    monkeypatch.setenv("FNRNN_NUM_THREADS", str(threads))
    assert_close(oracle.ours(case, "auto"), oracle.expected(case))


@pytest.mark.parametrize("mode", MODES)
def test_inference_with_nan_in_one_row(implementation, mode):
    case = Case(mode, num_layers=3, bidirectional=mode == "gru")
    (x, hx, params), _, _ = oracle.draw(case)
    x = x.copy()
    x[0, 2, 1] = np.nan
    results = jax.jit(lambda *a: oracle.function(case, implementation)(*a))(x, hx, params)
    others = jax.tree.map(lambda a: np.delete(a, 2, axis=1), (results, oracle.expected(case)[0]))
    assert_close(*others)
    assert np.isnan(results[0][:, 2]).all()


@pytest.mark.parametrize("mode", ["rnn_tanh", "gru", "lstm"])
def test_saturated_gates(implementation, mode):
    case = Case(mode, 3, 4, 1, 9)
    (x, hx, params), _, _ = oracle.draw(case)
    x = np.float32([1e3, -1e3, 1e30, -np.inf])[:, None] * np.ones_like(x)
    wide = jax.tree.map(lambda a: oracle.torch.tensor(a).double(), (params, x, hx))
    expected = oracle.call_torch(oracle.torch_layer(case), *wide)
    results = jax.jit(lambda *a: oracle.function(case, implementation)(*a))(x, hx, params)
    assert_close(results, expected)


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("case", "every"),
    [
        (Case("lstm", num_layers=1, proj_size=5, **MASKED), 3),
        (Case("gru", batch_first=True, lengths=True), 1),
        (Case("rnn_tanh", batch=None), 100),
        (Case("lstm", 11, batch_first=True, lengths=True, **GAPS), 3),
    ],
)
def test_checkpoint_every(name, case, every):
    with oracle.unless_declined(case, name):
        assert_close(oracle.ours(case, name, checkpoint_every=every), oracle.expected(case))


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
@pytest.mark.parametrize(("dtype", "mode"), [(jnp.bfloat16, "gru"), (jnp.float16, "lstm")])
def test_half_types(name, dtype, mode):
    case = Case(mode, lengths=True)
    (x, hx, params), _, (dy, d_state) = oracle.draw(case)
    x, params, dy = jax.tree.map(lambda a: a.astype(dtype), (x, params, dy))

    @jax.jit
    def both(*arrays):
        outputs, vjp = jax.vjp(oracle.function(case, name), *arrays)
        return outputs, vjp((dy, d_state))

    (y, state), (dx, d_hx, d_params) = results = both(x, hx, params)
    assert {a.dtype for a in jax.tree.leaves((y, dx, d_params))} == {np.dtype(dtype)}
    assert {a.dtype for a in jax.tree.leaves((state, d_hx))} == {np.dtype(np.float32)}
    assert_close(results, oracle.expected(case), tolerance=2 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_bfloat16_does_not_drift_over_2000_steps(name):
    case = Case("lstm", 2000, 3, 16, 32)
    x, hx, params = oracle.draw(case)[0]
    # An open forget gate makes the cell state a long sum, where rounding would add up.
    params = params | {"bias_ih_l0": params["bias_ih_l0"] + np.repeat([0, 3, 0, 0], 32)}
    x, params = jax.tree.map(lambda a: a.astype(jnp.bfloat16), (x, params))
    wide = jax.tree.map(lambda a: a.astype(np.float32), (x, hx, params))
    assert_close(
        oracle.function(case, name)(x, hx, params), oracle.function(case, name)(*wide), 0.02
    )


@pytest.mark.parametrize("name", ["auto", "reference"])
def test_float64(name):
    case = replace(CASES[3], proj_size=5, num_layers=1)
    arrays, _, cotangents = oracle.draw(case)
    with jax.enable_x64():
        arrays, cotangents = jax.tree.map(lambda a: a.astype(np.float64), (arrays, cotangents))
        outputs, vjp = jax.vjp(oracle.function(case, name), *arrays)
        assert_close((outputs, vjp(cotangents)), oracle.expected(case), tolerance=1e-13)
