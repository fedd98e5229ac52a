import matplotlib.pyplot as plt
import numpy as np
import pytest

import fnrnn
from tests.inspect.unrolled import CASES, build, filled, unroll, weighted_sum
from tests.oracle import assert_close


@pytest.mark.parametrize("name", CASES)
def test_norms_match_pytorch(name):
    layer, arguments = build(CASES[name])
    flow = fnrnn.gradient_flow(layer, **arguments, loss=weighted_sum(CASES[name]))
    for where, gradients in unroll(CASES[name])[1].items():
        whole = np.concatenate(list(gradients.values()), axis=-1)
        assert_close(flow.norm(*where), np.linalg.norm(whole, axis=(1, 2)))
        for state, gradient in gradients.items():
            want = np.linalg.norm(gradient[:, -1], axis=1)
            assert_close(flow.norm(*where, row=-1, state=state), want)


def linear_flow(gain):
    """A ReLU RNN that stays active, so each step multiplies the gradient by `gain`."""
    rnn = filled(fnrnn.RNN, 1, 4, nonlinearity="relu", bias=False, bidirectional=True)
    for suffix in ("", "_reverse"):
        rnn.load_state_dict(
            {f"weight_ih_l0{suffix}": np.ones((4, 1)), f"weight_hh_l0{suffix}": gain * np.eye(4)},
            strict=False,
        )
    return fnrnn.gradient_flow(rnn, np.ones((100, 2, 1), np.float32), lengths=[100, 30])


@pytest.mark.parametrize("gain", [0.5, 2.0])
def test_the_default_loss_enters_where_each_direction_ends(gain):
    flow, distance = linear_flow(gain), np.arange(100)
    # At 99 steps the squares are outside float32's range.
    np.testing.assert_allclose(flow.norm(row=0), 2 * gain ** distance[::-1])
    np.testing.assert_allclose(flow.norm(0, True, row=1), 2 * gain**distance * (distance < 30))
    first, last = 2 * np.hypot(gain**99, gain**29), 8**0.5
    want = [f"{value:.3g}" for value in (first, last, max(first, last))]
    assert str(flow).splitlines()[2].split()[2:5] == want


def test_plot_has_a_curve_for_each_direction_and_gaps_in_padding():
    flow, (_, ax) = linear_flow(0.5), plt.subplots()
    assert flow.plot(ax, row=1) is ax.figure
    assert [line.get_label() for line in ax.lines] == ["layer 0", "layer 0 reverse"]
    assert ax.get_yscale() == "log"
    np.testing.assert_array_equal(ax.lines[1].get_ydata()[:30], flow.norm(0, True, row=1)[:30])
    assert np.isnan(ax.lines[1].get_ydata()[30:]).all()


def test_an_overflow_is_mentioned_and_can_be_drawn():
    flow = linear_flow(4.0)
    assert "find_nonfinite" in str(flow)
    flow.plot().canvas.draw()


def test_a_gradient_of_zero_can_be_drawn():
    rnn, arguments = build(CASES["tanh"])
    flow = fnrnn.gradient_flow(rnn, **arguments, loss=lambda output, state: 0 * output.sum())
    assert not flow.norm().any()
    flow.plot().canvas.draw()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda output: output.sum(), r"loss must be a function of \(output, state\)"),
        (3.0, r"loss must be a function of \(output, state\)"),
        (lambda output, state: state, r"one float, but returned float32\[3, 3, 19\]"),
        (lambda output, state: output.argmax(), r"one float, but returned int32\[\]"),
    ],
)
def test_a_bad_loss_is_refused(loss, message):
    rnn, arguments = build(CASES["tanh"])
    with pytest.raises(TypeError, match=message):
        fnrnn.gradient_flow(rnn, **arguments, loss=loss)
