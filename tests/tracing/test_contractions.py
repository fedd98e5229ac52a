"""Steps with a matrix for each row, and the instructions that read a spread without making it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnrnn
from fnrnn._backends.native import passes, setup
from fnrnn._engine.problem import Layer
from tests.tolerance import assert_close
from tests.tracing.comparing import B, T, check, normal, route

# Each gives a matrix or a vector, from a matrix and a vector as long as each of its axes.
FORMS = {
    "matrix_vector": lambda m, r, c: jnp.einsum("brc,bc->br", m, c),
    "vector_matrix": lambda m, r, c: jnp.einsum("br,brc->bc", r, m),
    "mul_sum_across": lambda m, r, c: (m * jnp.sin(m)).sum(1),
    "sum_across": lambda m, r, c: m.mean(1),
    "largest_across": lambda m, r, c: m.max(1) - m.min(1) / 2,
    "argmax_across": lambda m, r, c: c * m.argmax(1),
    "outer": lambda m, r, c: jnp.einsum("br,bc->brc", r, c),
    "outer_add": lambda m, r, c: m + r[:, :, None] * c[:, None],
    "repeat_add": lambda m, r, c: m + r[:, :, None],
    "repeat_mul": lambda m, r, c: m * r[:, :, None],
    "repeat_mul_add": lambda m, r, c: m * r[:, :, None] + jnp.sin(m),
    "tile_add": lambda m, r, c: m + c[:, None],
    "tile_mul": lambda m, r, c: m * c[:, None],
    "tile_mul_add": lambda m, r, c: m * c[:, None] + jnp.sin(m),
    "tile": lambda m, r, c: jnp.maximum(m, c[:, None]),
    "cumsum": lambda m, r, c: jnp.cumsum(m, 2) + jnp.cumsum(m, 1),
}


def problem(form, rows, columns):
    def step(_, states, x):
        # Each reads its own mean, so that no other axis can be taken for the batch.
        means = (state.mean(range(1, state.ndim), keepdims=True) for state in states)
        after = tuple(0.9 * state + x * mean for state, mean in zip(states, means, strict=True))
        return after, FORMS[form](*states) / 4

    init = normal(0, B, rows, columns), normal(1, B, rows), normal(2, B, columns)
    return step, (), init, normal(3, T) / 9


@pytest.mark.parametrize("shape", [(5, 8), (19, 75), (3, 3), (1, 17), (9, 1)], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_values_and_gradients(form, shape):
    check(*problem(form, *shape), mask=np.ones((T, B), bool))


def instructions(program):
    layer = Layer(program, (False,), time_axis=0)
    return {i.op for stage in passes.forward(layer, 0, False).stages for i in stage.instructions}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_one_instruction(form):
    found = instructions(route(*problem(form, 19, 75), mask=np.ones((T, B), bool)).program)
    assert form in found
    assert form in setup.opcodes()
    assert form == "tile" or "tile" not in found


def attention(params, h, x):
    w, memory, real = params
    scores = jnp.einsum("bhd,bshd->bhs", (h @ w).reshape(B, 2, 9), memory)
    weights = jax.nn.softmax(jnp.where(real[:, None], scores, -jnp.inf))
    h = jnp.tanh(x + jnp.einsum("bhs,bshd->bhd", weights, memory).reshape(B, 18))
    return h, (h, weights)


REAL = np.arange(11) < np.array([[11], [1], [6]])
ATTENTION = (
    (normal(0, 18, 18) / 4, normal(1, B, 11, 2, 9), REAL),
    normal(2, B, 18),
    normal(3, T, B, 18),
)


@pytest.mark.parametrize("options", [{}, {"lengths": np.array([T, 0, 2])}, {"checkpoint_every": 2}])
def test_attention_by_heads_with_the_memorys_gradient(options):
    check(attention, *ATTENTION, **options)


def test_what_is_as_wide_as_the_memory_is_recomputed():
    def step(params, h, x):
        scores = jnp.tanh(params[1] + (h @ params[0])[:, None]) @ params[0][0]
        return jnp.tanh(x + jnp.einsum("bs,bsh->bh", jax.nn.softmax(scores), params[1])), None

    arguments = (ATTENTION[0][0], normal(1, B, 40, 18)), *ATTENTION[1:]
    assert route(step, *arguments).program.saved_width < 40 * 18 / 4
    check(step, *arguments)


def test_an_outer_product_of_inputs_is_not_held_for_all_steps():
    def step(_, state, x):
        state = 0.9 * state + jnp.einsum("bi,bj->bij", *x)
        return state, jnp.einsum("bij,bj->bi", state, x[1])

    arguments = (), normal(0, B, 9, 11), (normal(1, T, B, 9), normal(2, T, B, 11))
    assert sum(route(step, *arguments).program.sequences) == 9 + 11
    check(step, *arguments)


def test_slots_share_a_matrix_and_attend_to_each_other():
    def step(w, h, x):
        weights = jax.nn.softmax(jnp.einsum("bsh,bth->bst", h @ w, h))
        h = jnp.tanh(jnp.einsum("oh,bsh->bso", w, weights @ h) + x)
        return h, h

    check(step, normal(0, 9, 9) / 3, normal(1, B, 4, 9), normal(2, T, B, 4, 9))


def test_a_shared_matrix_that_changes_is_not_copied_for_each_row():
    found = route(
        lambda _, h, a: (h @ a, None), (), normal(0, B, 5), normal(1, T, 5, 5), mask=np.ones((T, B))
    )
    assert "a shared matrix that changes" in found.refusal


@pytest.mark.parametrize("implementation", ["native", "xla"])
def test_under_vmap_a_rows_memory_does_not_make_an_ensemble(implementation):
    def loss(scan, w, memories, xs):
        def row(memory, xs):
            def step(h, x):
                context = jax.nn.softmax(memory @ h + memory @ x) @ memory
                return jnp.tanh(x + context + h @ w), context

            return scan(step, xs[0], xs)

        return sum(jnp.sin(result).sum() for result in jax.vmap(row)(memories, xs))

    arguments = normal(0, 40, 40) / 6, normal(1, B, 9, 40) / 3, normal(2, B, T, 40)
    scans = partial(fnrnn.scan, implementation=implementation), jax.lax.scan
    ours, theirs = (jax.jit(jax.value_and_grad(partial(loss, s), (0, 1, 2))) for s in scans)
    assert f"f32[{B},40,40]" not in str(ours.trace(*arguments).jaxpr)
    assert_close(ours(*arguments), theirs(*arguments))
