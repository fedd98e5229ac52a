"""The passes that `auto` leaves to XLA, as too little work. The benchmarks have the times."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import fnrnn
from fnrnn._backends.native import cost
from tests import oracle
from tests.backends.native.weights import kernel_calls
from tests.engine.test_transforms import make_params, normal, score
from tests.oracle import Case, assert_close


@pytest.mark.parametrize(
    ("steps", "rows", "hidden_size", "calls"),
    [
        (1, 1, 64, [0, 0]),
        (1, 3, 8, [0, 0]),
        (1, 1, 300, [1, 1]),
        (1, 9, 64, [1, 2]),
        (2, 1, 8, [1, 2]),
    ],
)
def test_auto_leaves_the_smallest_steps_to_xla(steps, rows, hidden_size, calls):
    x, params = normal(0, steps, rows, 3), make_params("gru", hidden_size=hidden_size)
    h = normal(1, 1, rows, hidden_size)

    def passes(implementation):
        def loss(params):
            return score(fnrnn.gru(x, h, params, implementation=implementation))

        return loss, jax.grad(loss)

    assert [len(kernel_calls(function, params)) for function in passes("auto")] == calls
    assert [len(kernel_calls(function, params)) for function in passes("native")] == [1, 2]
    assert_close(*(jax.jit(passes(name)[1])(params) for name in ("auto", "reference")))


def markov_filter(w, belief, x):
    joint = (belief @ jax.nn.softmax(w[0])) * jnp.exp(x)
    belief = joint / joint.sum(-1, keepdims=True)
    return belief, belief


def tanh_rnn(w, h, x):
    h = jnp.tanh(x @ w[0] + h @ w[1])
    return h, h


def loss_of(step, scan, w, xs):
    return score(scan(partial(step, w), jnp.full(xs.shape[1:], 0.1), xs))


@pytest.mark.parametrize(
    ("step", "steps", "rows", "size", "calls"),
    [
        (markov_filter, 101, 1, 4, [0, 0]),
        (markov_filter, 101, 3, 5, [0, 1]),
        (markov_filter, 101, 1, 12, [1, 2]),
        (markov_filter, 101, 2, 8, [1, 2]),
        (markov_filter, 101, 9, 4, [1, 2]),
        (markov_filter, 9, 1, 4, [1, 2]),
        (tanh_rnn, 101, 2, 5, [0, 0]),
        (tanh_rnn, 101, 1, 8, [1, 1]),
    ],
)
def test_each_pass_of_a_tiny_loop_goes_where_it_is_faster(step, steps, rows, size, calls):
    w, xs = normal(0, 2, size, size) / size, normal(1, steps, rows, size)
    loss = partial(loss_of, step, fnrnn.scan)
    for function, count, loops in zip((loss, jax.grad(loss)), calls, (1, 2), strict=True):
        assert len(kernel_calls(function, w, xs)) == count
        # What is left to XLA, it compiles into one function.
        compiled = jax.jit(function).lower(w, xs).compile().as_text()
        assert compiled.count(" while(") == loops - count
        assert compiled.count('xla_cpu_small_call="true"') == loops - count
    both = (partial(loss_of, step, scan) for scan in (fnrnn.scan, lax.scan))
    assert_close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(w, xs) for f in both))


def test_many_tiny_loops_under_vmap_are_the_kernels():
    w, xs = normal(0, 33, 2, 4, 4), normal(1, 33, 101, 1, 4)
    loss = partial(loss_of, tanh_rnn, fnrnn.scan)
    assert not kernel_calls(loss, w[0], xs[0])
    assert kernel_calls(jax.vmap(loss, (None, 0)), w[0], xs)
    assert kernel_calls(jax.vmap(loss, (0, None)), w, xs[0])


def test_explain_says_so():
    step, h = partial(tanh_rnn, normal(0, 2, 4, 4)), normal(1, 1, 4)
    explanation = fnrnn.explain(step, normal(2, 101, 1, 4), h)
    assert explanation.implementation == "xla"
    assert "so little work" in explanation.declined["native"]


@pytest.mark.parametrize("in_xla", ["forward", "backward"])
@pytest.mark.parametrize("masks", [{"lengths": True}, {"mask": True, "resets": True}], ids=str)
def test_the_kernel_and_xla_can_share_a_gradient(monkeypatch, in_xla, masks):
    def is_tiny(layer, inputs, rows, results):
        return (results[0] == layer.program.after[0]) == (in_xla == "forward")

    monkeypatch.setattr(cost, "_is_tiny_loop", is_tiny)
    case = Case("lstm", 65 + (in_xla == "forward"), 3, num_layers=3, bidirectional=True, **masks)
    run = jax.jit(partial(oracle.ours, case, "auto"))
    assert len(kernel_calls(run)) == 3
    assert_close(run(), oracle.expected(case))
