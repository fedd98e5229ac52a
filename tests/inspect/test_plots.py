"""What the figures mark, and the units that settle."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from flax import nnx

import fnrnn
from tests.inspect.unrolled import filled

X = np.random.default_rng(0).standard_normal((8, 2, 3), np.float32)
MASKS = {"mask": np.ones((8, 2), bool), "resets": np.zeros((8, 2), bool)}
MASKS["mask"][[0, 5], 0] = False
MASKS["resets"][3, 0] = True
LABELS = ["$a", "b$", "$c$", "\n", "e", "f", "g", 7]


def marked(ax, name):
    return [line.get_xdata() for line in ax.lines if line.get_gid() == name]


def test_gradient_flow_marks_resets_masked_steps_and_zeros():
    flow = fnrnn.gradient_flow(filled(fnrnn.GRU, 3, 5), X, **MASKS)
    (ax,) = flow.plot(row=0, labels=LABELS).axes
    assert np.concatenate(marked(ax, "zero")).tolist() == [1, 2]
    assert marked(ax, "reset") == [[2.5, 2.5]]
    assert [patch.get_x() for patch in ax.patches] == [-0.5, 4.5]
    assert "zero" in [text.get_text() for text in ax.get_legend().texts]
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()][2:4] == ["$c$", r"\n"]
    assert not any(label.get_parse_math() for label in ax.get_xticklabels())
    first = np.hypot(flow.norm(row=0)[1], flow.norm(row=1)[0])
    assert str(flow).splitlines()[2].split()[2::3] == [f"{first:.3g}", "2"]


def test_a_trace_draws_on_the_users_axes():
    trace = fnrnn.trace(filled(fnrnn.GRU, 3, 5), X, **MASKS)
    figure, axes = plt.subplots(5)
    assert trace.plot(ax=axes[:4], labels=LABELS) is trace.plot(ax=axes[4]) is figure
    figure.canvas.draw()
    assert [ax.get_ylabel()[0] for ax in (*axes[:4], *axes[4].child_axes)] == [*"rznh"] * 2
    assert marked(axes[0], "reset") == [[2.5, 2.5]]
    assert np.flatnonzero(axes[0].images[0].get_array().mask[0]).tolist() == [0, 5]
    with pytest.raises(ValueError, match="one Axes, or 4 of them, but has 2"):
        trace.plot(ax=axes[:2])
    with pytest.raises(ValueError, match="one entry for each of 8 steps, but has 3"):
        trace.plot(labels="abc")


@pytest.mark.parametrize("reverse", [False, True])
def test_units_that_settle_after_every_start(reverse):
    """Unit 0 follows the input, unit 1 is constant, and unit 2 is so from its second step on."""
    rnn = fnrnn.RNN(3, 3, nonlinearity="relu", bidirectional=True, rngs=nnx.Rngs(0))
    own = {"weight_ih": np.diag([1.0, 0, 0]), "weight_hh": np.diag([0, 1.0], -1)}
    own |= {"bias_ih": np.array([5.0, 1, 1]), "bias_hh": np.zeros(3)}
    rnn.load_state_dict({f"{k}_l0{end}": v for k, v in own.items() for end in ("", "_reverse")})
    trace = fnrnn.trace(rnn, X, **MASKS)
    assert trace.dead_units(0, reverse).tolist() == [1]
    assert trace.dead_units(0, reverse, skip=1).tolist() == [1, 2]
    assert "33.3% (1 of 3)  33.3% (1 of 3) by step 4" in str(trace)
