import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from tests.inspect.unrolled import CASES, build, filled


def place(finding):
    return (finding.source, finding.layer, finding.reverse, finding.step, finding.row)


def ragged(name="gru"):
    """A hard case with no NaN in its padding yet, and no resets."""
    layer, arguments = build(CASES[name])
    arguments["input"] = np.nan_to_num(arguments["input"])
    arguments["resets"] = np.zeros_like(arguments["resets"])
    return layer, arguments | {"lengths": np.array([0, 4, 7])}


def scalar_relu(w_ih, w_hh, dtype=jnp.float32):
    rnn = filled(fnrnn.RNN, 1, 1, nonlinearity="relu", bias=False, dtype=dtype)
    rnn.load_state_dict({"weight_ih_l0": [[w_ih]], "weight_hh_l0": [[w_hh]]})
    return rnn


@pytest.mark.parametrize("name", CASES)
def test_a_healthy_call_gives_none_even_with_nan_in_its_padding(name):
    layer, arguments = build(CASES[name])
    assert np.isnan(arguments["input"]).any() == ("lengths" in arguments)
    assert fnrnn.find_nonfinite(layer, **arguments) is None


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_the_earliest_bad_input_is_named_with_batch_first(value):
    lstm, arguments = ragged("lstm")
    arguments["input"][1, 3, 0] = arguments["input"][2, 2, 9] = arguments["input"][0, 0, 0] = value
    finding = fnrnn.find_nonfinite(lstm, **arguments)
    assert (*place(finding), finding.index) == ("input", 0, False, 2, 2, (9,))
    np.testing.assert_equal((finding.value, finding.backward), (value, False))
    assert str(finding).startswith(f"The first {value} comes from the input")


def test_an_unbatched_call_has_row_zero():
    rnn, arguments = build(CASES["relu"])
    arguments["hx"][1, 6] = np.nan
    assert place(fnrnn.find_nonfinite(rnn, **arguments)) == ("state", 1, False, 0, 0)


def test_a_reverse_state_enters_at_its_rows_last_step():
    lstm, arguments = ragged("lstm")
    arguments["hx"][1][3, 1, 17] = np.inf
    finding = fnrnn.find_nonfinite(lstm, **arguments)
    assert (*place(finding), finding.index) == ("state", 1, True, 3, 1, (17,))


def test_a_state_counts_if_it_is_returned_but_not_if_it_is_reset():
    gru, arguments = ragged()
    arguments["hx"][0, 1, 0], arguments["resets"][0, 1] = np.nan, True
    assert fnrnn.find_nonfinite(gru, **arguments) is None
    arguments["hx"][2, 0, 0] = np.nan
    assert place(fnrnn.find_nonfinite(gru, **arguments)) == ("state", 1, False, None, 0)


def test_every_parameter_is_named():
    lstm, arguments = ragged("lstm")
    for name, healthy in lstm.state_dict().items():
        broken, index = np.array(healthy), (4, 2)[: healthy.ndim]
        broken[index] = np.nan
        getattr(lstm, name)[...] = broken
        finding = fnrnn.find_nonfinite(lstm, **arguments)
        layer, reverse = int(name.removesuffix("_reverse")[-1]), name.endswith("_reverse")
        assert place(finding) == (name, layer, reverse, *((6, 2) if reverse else (0, 1)))
        assert finding.index == index
        getattr(lstm, name)[...] = healthy


@pytest.mark.parametrize("gate", "rzn")
def test_an_overflow_is_found_in_its_gate_though_the_gate_squashes_it(gate):
    gru, arguments = ragged()
    gru.weight_ih_l0_reverse[19 * "rzn".index(gate) + 8, 0] = 1e30
    arguments["input"][2, 1, 0] = 1e30
    finding = fnrnn.find_nonfinite(gru, **arguments)
    assert (*place(finding), finding.index) == (f"gate {gate}", 0, True, 2, 1, (8,))
    assert str(finding).startswith(f"An overflow in gate {gate} gives inf")


@pytest.mark.parametrize(("dtype", "source"), [(jnp.float32, "gate h"), (jnp.float16, "output")])
def test_an_exploding_state_is_found_where_the_layer_first_returns_inf(dtype, source):
    rnn, x = scalar_relu(1.0, 3.0, dtype), np.ones((100, 1), np.float32)
    first = int(np.isfinite(rnn(x)[0][:, 0]).argmin())
    assert first > 0
    assert place(fnrnn.find_nonfinite(rnn, x)) == (source, 0, False, first, 0)


def test_an_overflow_in_dropouts_scaling():
    rnn = filled(fnrnn.RNN, 1, 16, 2, "relu", dropout=0.5)
    rnn.weight_ih_l0[...] = jnp.ones((16, 1))
    finding = fnrnn.find_nonfinite(rnn, np.full((1, 1), 3e38, np.float32))
    assert place(finding) == ("dropout", 1, False, 0, 0)


def test_an_exploding_gradient_is_found_after_a_finite_forward_pass():
    # The state grows from 1e-30 to 3e29, and the gradient from 1 to 4^k, which is 2^128 at k = 64.
    rnn, x = scalar_relu(1.0, 4.0), np.full((100, 1), 1e-30, np.float32)
    finding = fnrnn.find_nonfinite(rnn, x, loss=lambda output, state: state.sum())
    assert (*place(finding), finding.backward) == ("state", 0, False, 99 - 64, 0, True)
    assert str(finding).startswith("The gradient of the state is the first to hold inf")


@pytest.mark.parametrize(
    ("w_ih", "w_hh", "x", "h", "want"),
    [
        (1e30, 1.0, 1e-30, 1.0, ("input", 0, False, 0, 0)),
        (1.0, 1e30, 1.0, 1e-30, ("state", 0, False, None, 0)),
        (1e-30, 1.0, 1e30, 1.0, ("weight_ih_l0", 0, False, None, None)),
        (1.0, 1e-30, 1.0, 1e30, ("weight_hh_l0", 0, False, None, None)),
    ],
)
def test_each_gradient_that_the_call_returns_is_checked(w_ih, w_hh, x, h, want):
    x, h = np.float32([[x]]), np.float32([[h]])
    finding = fnrnn.find_nonfinite(scalar_relu(w_ih, w_hh), x, h, loss=lambda y, _: 1e20 * y.sum())
    assert (place(finding), finding.backward) == (want, True)


def test_a_loss_scale_too_large_for_float16_overflows_in_the_gate():
    rnn, x = scalar_relu(1e-3, 0.0, jnp.float16), np.ones((100, 1), np.float32)
    finding = fnrnn.find_nonfinite(rnn, x, loss=lambda output, state: 1e5 * state.sum())
    assert (*place(finding), finding.backward) == ("gate h", 0, False, 99, 0, True)


def test_the_loss_is_checked_but_its_gradient_in_padding_is_not():
    gru, arguments = ragged()

    def find(loss):
        return fnrnn.find_nonfinite(gru, **arguments, loss=loss)

    # The square root's gradient at 0 is infinite.
    assert find(lambda y, h: jnp.linalg.norm(y, axis=-1).sum()) is None
    assert place(find(lambda y, h: jnp.sqrt(0 * y[3, 1, 20]))) == ("loss", 1, True, 3, 1)
    assert place(find(lambda y, h: jnp.sqrt(0 * h[2, 1, 0]))) == ("loss", 1, False, None, 1)
    finding = find(lambda y, h: jnp.log(0 * h.sum()))
    assert (finding.source, finding.backward, finding.value) == ("loss", False, -np.inf)


def test_it_reports_rather_than_raises_under_debug_nans():
    rnn, arguments = build(CASES["tanh"])
    arguments["input"][4, 2, 0] = np.nan
    with jax.debug_nans(True):
        assert place(fnrnn.find_nonfinite(rnn, **arguments)) == ("input", 0, False, 4, 2)
