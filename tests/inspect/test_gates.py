import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from tests.inspect.unrolled import CASES, build, filled, unroll
from tests.oracle import assert_close, expected


def traced(name):
    layer, arguments = build(CASES[name])
    return fnrnn.trace(layer, **arguments)


@pytest.mark.parametrize("name", CASES)
def test_every_gate_and_state_matches_pytorch(name):
    case, trace = CASES[name], traced(name)
    assert_close((trace.output, trace.state), expected(case)[0])
    for where, values in unroll(case)[0].items():
        assert trace.names == tuple(values)
        for gate, want in values.items():
            assert_close(trace.gate(gate, *where), want[:, 0] if case.batch is None else want)


def test_the_hard_cases_have_padding_and_resets_in_real_steps():
    _, arguments = build(CASES["gru"])
    valid = traced("gru").valid
    assert valid.sum(axis=0).tolist() == arguments["lengths"].tolist()
    assert not valid.all()
    assert (arguments["resets"] & valid)[1:].any()


def test_saturation_and_dead_units_leave_out_padding():
    gru, arguments = build(CASES["gru"])
    bias = np.zeros((3, 19), np.float32)
    bias[1, :3], bias[1, 3], bias[2, 10:15] = 30, -30, -30
    gru.bias_ih_l1_reverse[...] = bias.ravel()
    arguments["hx"][:] = 0
    trace = fnrnn.trace(gru, **arguments)
    shares = [trace.saturation(gate, 1, True) for gate in "rzn"]
    assert shares == pytest.approx([0, 4 / 19, 5 / 19])
    assert trace.dead_units(1, True).tolist() == [0, 1, 2]
    assert trace.dead_units(1).size == 0
    (line,) = (line for line in str(trace).splitlines() if "layer 1 reverse" in line)
    assert line.split()[3:7] == ["0.0%", "21.1%", "26.3%", "15.8%"]


def test_a_relu_is_saturated_where_it_is_zero():
    h = unroll(CASES["relu"])[0][1, False]["h"]
    trace = traced("relu")
    assert trace.saturation("h", -1) == pytest.approx((h == 0).mean())
    assert trace.dead_units(-1).tolist() == np.flatnonzero((h == 0).all(axis=(0, 1))).tolist()


def test_a_call_that_is_all_padding_still_prints_and_plots():
    gru, arguments = build(CASES["gru"])
    trace = fnrnn.trace(gru, **arguments | {"lengths": np.zeros(3, int)})
    assert np.isnan(trace.saturation("z"))
    assert "0 of 19" in str(trace)
    assert trace.plot().axes[0].images[0].get_array().mask.all()


def test_plot_draws_each_gate_of_one_row_with_padding_masked():
    trace = traced("lstm")
    row = int(trace.valid.sum(axis=0).argmin())
    panels = [ax for ax in trace.plot(layer=2, reverse=True, row=row).axes if ax.images]
    assert [ax.get_ylabel() for ax in panels] == [f"{name}: unit" for name in "ifgohc"]
    assert [ax.images[0].get_clim() for ax in panels[:3]] == [(0, 1), (0, 1), (-1, 1)]
    for name, ax in zip(trace.names, panels, strict=True):
        shown = ax.images[0].get_array().T
        np.testing.assert_array_equal(shown.filled(0), trace.gate(name, 2, True)[:, row])
        np.testing.assert_array_equal(shown.mask.all(axis=1), ~trace.valid[:, row])


def test_a_slice_of_units_keeps_their_numbers():
    trace = traced("tanh")
    (image,) = trace.plot(units=slice(4, 10, 2)).axes[0].images
    np.testing.assert_array_equal(image.get_array().T, trace.gate("h")[:, 0, [4, 6, 8]])
    assert list(image.get_extent()) == [-0.5, 6.5, 9, 3]


def test_nan_is_marked_and_mentioned():
    rnn, arguments = build(CASES["tanh"])
    arguments["input"][5, 0, 0] = np.nan
    trace = fnrnn.trace(rnn, **arguments)
    assert "find_nonfinite" in str(trace)
    assert set(trace.plot().axes[0].lines[0].get_xdata()) == {5, 6}
    assert not trace.plot(row=1).axes[0].lines


def test_half_types_are_traced_in_float32():
    gru = filled(fnrnn.GRU, 3, 5, dtype=jnp.bfloat16)
    trace = fnrnn.trace(gru, np.ones((4, 2, 3), np.float32))
    assert (trace.output.dtype, trace.gate("z").dtype) == (jnp.bfloat16, np.float32)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("gate", ("z",), "name must be one of 'h', but got 'z'"),
        ("gate", ("h", 3), "layer must be less than 3, but got 3"),
        ("gate", ("h", -4), "layer must be at least -3"),
        ("gate", ("h", 0, True), "reverse=True needs a bidirectional layer"),
        ("plot", (0, False, 3), "row must be less than 3"),
        ("plot", (0, False, 0, slice(19, 30)), "units must be a slice with some of 19 units"),
    ],
)
def test_bad_selections_are_refused(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(traced("tanh"), method)(*arguments)
