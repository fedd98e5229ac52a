"""Steps of `fnrnn.scan` on the GPU's kernel, against `lax.scan`. On a GPU it runs there."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from fnrnn._ops.scan import prepare
from fnrnn._program.elementwise import OPERATIONS
from fnrnn._program.graph import order
from tests.backends.cuda import steps
from tests.backends.cuda.steps import Scan
from tests.tolerance import assert_close

pytestmark = pytest.mark.usefixtures("cuda")

RESETS = {"resets": True, "reset_state": True}


@pytest.mark.parametrize(
    "case",
    [
        Scan("GRUCell", hidden=37, mask=True, **RESETS),
        Scan("LSTMCell", reverse=True, lengths=True, resets=True),
        Scan("OptimizedLSTMCell", batch=2, hidden=128, reverse=True, mask=True, **RESETS),
        Scan("peepholes", batch=2, hidden=128, **RESETS),  # Its ring is short.
        Scan("slstm", hidden=33, lengths=True, mask=True, **RESETS),
        Scan("zoneout_and_locked_dropout", reverse=True, mask=True, **RESETS),
        Scan("scalars", mask=True, resets=True),
        Scan("scalars", hidden=1),
        Scan("no_recurrent_product", lengths=True, **RESETS),
        Scan("no_recurrent_product", hidden=255, mask=True),
        Scan("no_input", batch=1),
        Scan("every_operation", steps=3),
        Scan("inner_loop", mask=True, **RESETS),
    ],
    ids=str,
)
def test_values_and_gradients(case):
    steps.check(case, "cuda")


def test_one_step_has_every_operation():
    f, (params, init, xs, _), _, _ = steps.draw(Scan("every_operation"))
    call = prepare(partial(f, params), init, xs)
    program = call.route.program
    parts = (*program.differentiable, *program.backward((True,) * len(program.outputs)))
    assert {node.op for part in parts for node in order(part)} >= set(OPERATIONS)


@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_of_one_output(wanted):
    case = Scan("zoneout_and_locked_dropout", steps=4)
    leaves, tree = jax.tree.flatten(steps.draw(case)[1])

    def gradient(run, leaves):
        def loss(leaf):
            arrays = tree.unflatten([*leaves[:wanted], leaf, *leaves[wanted + 1 :]])
            return jnp.sin(run(*arrays)[wanted % 2]).sum()

        return jax.grad(loss)(leaves[wanted])

    ours = jax.jit(partial(gradient, steps.function(case, "cuda")))(leaves)
    assert_close(ours, steps.in_float64(partial(gradient, steps.plain(case)), leaves))


def test_an_ensemble_takes_one_launch_for_each_pass():
    case = Scan("GRUCell", steps=5, mask=True, **RESETS)
    params, *others = steps.draw(case)[1]
    arrays = jax.tree.map(lambda p: np.stack([p, -p]), params), *others
    ours, plain = (
        steps.with_gradients(jax.vmap(run, (0, None, None, None)))
        for run in (steps.function(case, "cuda"), steps.plain(case))
    )
    lowered = jax.jit(ours).lower(arrays)
    assert lowered.as_text().count("@fnrnn_cuda") == 2
    assert_close(lowered.compile()(arrays), steps.in_float64(plain, arrays))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Scan("two_stages"), "one product with the state in a step, but this has 2"),
        (Scan("heads"), "the step has one with heads"),
        (Scan("layer_norm"), "each of 6 units by itself, but the step reduces over features"),
        (Scan("argmax"), "reduces over features"),
        (Scan("embedding"), "looks up an embedding"),
        (Scan("cumsum"), "a running sum over features"),
        (Scan("indices"), "picks features by their index"),
        (Scan("outer_product"), "repeats features"),
        (Scan("GRUCell", hidden=1500), "a hidden_size of 1500"),
    ],
    ids=str,
)
def test_what_does_not_fit_is_declined_with_a_reason(case, reason):
    with pytest.raises(ValueError, match=f'"cuda" cannot run: .*{reason}'):
        jax.eval_shape(steps.function(case, "cuda"), *steps.draw(case)[1])


def test_weights_that_outgrow_the_chip_are_declined():
    def f(h, _):
        return sum(jnp.split(jnp.tanh(h @ jnp.ones((256, 40 * 256))), 40, -1)), None

    with pytest.raises(ValueError, match=r"needs \d+ KB of shared memory, where there are \d+"):
        fnrnn.scan(f, jnp.ones((2, 256)), length=3, implementation="cuda")


@jax.custom_vjp
def clipping(h, gain):
    return h * gain


clipping.defvjp(
    lambda h, gain: (h * gain, (h, gain)),
    lambda kept, dy: (dy * kept[1], jnp.minimum((dy * kept[0]).sum(-1, keepdims=True), 1)),
)


@pytest.mark.parametrize(
    ("f", "widths", "reason"),
    [
        (lambda s, x: ([jnp.roll(s[0], 1, -1)], None), [4], "features"),
        (lambda s, x: ([s[0] * s[0][:, :1]], None), [4], "moves values from one unit to another"),
        (lambda s, x: (s, s[0] @ jnp.ones((4, 3))), [4], "has a value of 3 features"),
        (lambda s, x: ([s[0] * (x @ jnp.ones((1, 1)))], None), [4], "one gives one feature"),
        (lambda s, x: ([clipping(s[0], x)], None), [4], "a gradient that is not a sum"),
        (lambda s, x: ([2 * s[0], s[1] + x], None), [4, 5], "these have 4 and 5"),
    ],
)
def test_a_step_that_mixes_units_is_declined(f, widths, reason):
    init = [jnp.ones((2, width)) for width in widths]
    with pytest.raises(ValueError, match=f'"cuda" cannot run: .*{reason}'):
        fnrnn.scan(f, init, jnp.ones((3, 2, 1)), implementation="cuda")
