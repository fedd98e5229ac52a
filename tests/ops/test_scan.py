"""`scan` accepts what `lax.scan` accepts, gives what it gives, and says what is wrong."""

import gc
import inspect
import re
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import fnrnn
from tests.compiling import quickly
from tests.engine.test_transforms import normal, score
from tests.tolerance import assert_close
from tests.tracing import rows

T, B, H = 5, 3, 64  # The weight is large enough to leave the loop.
W, H0, XS = normal(0, H, H) / 8, normal(1, B, H), normal(2, T, B, H)
MASK = np.array([[0, 1, 1], [1, 1, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]], bool)
RESETS = np.array([[1, 0, 0], [0, 0, 1], [1, 1, 0], [0, 1, 0], [0, 0, 0]], bool)


def cell(w, h, x):
    h = jnp.tanh(h @ w + x @ w.T)
    return h, h


def then(function):
    """The cell, and then `function(h, x)` of its state."""

    def step(w, h, x):
        h = function(cell(w, h, x)[0], x)
        return h, h

    return step


def counting(w, state, x):
    h, count, is_even = state
    h = jnp.where(is_even, cell(w, h, x)[0], h * count)
    return (h, count + 1, ~is_even), (h.argmax(-1), count)


def sampling(w, state, x):
    h, key = state
    key, own = random.split(key)
    h = cell(w, h, x)[0]
    return (h + 0.1 * random.normal(own, h.shape), key), (random.categorical(own, h), own)


def dropping(w, h, x):
    return cell(w, h * random.bernoulli(x[1], 0.7, h.shape), x[0])


def nested(w, state, x):
    h = cell(w, state["h"][0], x["x"])[0]
    return {"h": (h, None), "empty": []}, {"y": [h, None, 2.0], "x": x}


def attending(h, x):
    memory = XS.swapaxes(0, 1)
    return jnp.einsum("bt,bth->bh", jax.nn.softmax(jnp.einsum("bh,bth->bt", h, memory)), memory)


def convolving(h, x):
    return lax.conv(h[:, None], W[None, :1, :3], (1,), "SAME")[:, 0]


def as_type(dtype, w, h, x):
    return cell(w.astype(dtype), h, x.astype(dtype))


@jax.custom_vjp
def no_rule(x):
    return jnp.sin(x)


def keys(impl):
    return random.split(random.key(0, impl=impl), T)


# Each gives a step that takes the weight first, and the rest of `lax.scan`'s arguments.
ACCEPTED = {
    "no xs": lambda: (lambda w, h, x: cell(w, h, h), H0, None, T),
    "no steps": lambda: (cell, H0, XS[:0]),
    "no steps and no xs": lambda: (lambda w, h, x: cell(w, h, h), H0, None, 0),
    "one step": lambda: (cell, H0, XS[:1]),
    "no rows": lambda: (cell, H0[:0], XS[:, :0]),
    "no state": lambda: (lambda w, _, x: (None, x @ w), None, XS),
    "no y": lambda: (lambda w, h, x: (cell(w, h, x)[0], None), H0, XS),
    "a list for a pair": lambda: (lambda w, h, x: list(cell(w, h, x)), H0, XS),
    "reverse and unroll": lambda: (then(lambda h, x: jnp.sort(h)), H0, XS, np.int64(T), True, 2),
    "unroll all": lambda: (then(lambda h, x: jnp.sort(h)), H0, XS, None, False, True),
    "a float": lambda: (lambda w, s, x: (s + (x @ w).mean(), s), 0.5, XS),
    "an int that becomes a float": lambda: (lambda w, s, x: (s + (x @ w).mean(), s), 0, XS),
    "a number that stays weak": lambda: (
        lambda w, s, x: ((cell(w, s[0], x[0])[0], s[1] + 1.0), (s[1], 2.0)),
        *((H0[0], 0.5), XS),
    ),
    "a weak array": lambda: (cell, jnp.full((B, H), 0.5), XS),
    "a weak array that becomes half": lambda: (
        *(partial(as_type, jnp.bfloat16), jnp.full((B, H), 0.5), XS),
    ),
    "integers and booleans": lambda: (counting, (H0, 0, True), XS),
    "a boolean state": lambda: (
        lambda w, s, x: ((h := cell(w, s[0] * s[1], x)[0], h > 0), h < 0),
        *((H0, H0 > 0), XS),
    ),
    "only booleans": lambda: (lambda w, s, x: (s ^ (x @ w > 0), s), H0 > 0, XS),
    "tokens": lambda: (
        lambda w, h, x: cell(w, h, jnp.asarray(w)[x]),
        H0,
        np.arange(T * B).reshape(T, B),
    ),
    "time": lambda: (lambda w, h, t: cell(w, h, jnp.asarray(XS)[t] * t), H0, np.arange(T)),
    "sampling": lambda: (sampling, (H0, random.key(0)), XS),
    "raw keys": lambda: (sampling, (H0, random.PRNGKey(0)), XS),
    "keys in xs": lambda: (dropping, H0, (XS, keys("threefry2x32"))),
    "rbg keys": lambda: (dropping, H0, (XS, keys("rbg"))),
    "unsafe rbg keys": lambda: (dropping, H0, (XS, keys("unsafe_rbg"))),
    "raw rbg keys": lambda: (
        lambda w, h, x: dropping(w, h, (x[0], random.wrap_key_data(x[1], impl="rbg"))),
        *(H0, (XS, random.key_data(keys("rbg")))),
    ),
    "pytrees": lambda: (nested, {"h": (H0, None), "empty": []}, {"x": XS, "none": None}),
    "bfloat16": lambda: (partial(as_type, jnp.bfloat16), H0.astype(jnp.bfloat16), XS),
    "float16": lambda: (partial(as_type, jnp.float16), H0.astype(jnp.float16), XS),
    "half inputs": lambda: (cell, H0, XS.astype(jnp.bfloat16)),
    "complex": lambda: (then(lambda h, x: jnp.exp(1j * h).imag), H0, XS),
    "cond": lambda: (then(lambda h, x: lax.cond(h.sum() > 0, jnp.sin, jnp.cos, h)), H0, XS),
    "cond on x": lambda: (
        then(lambda h, x: h + lax.cond(x[0, 0] > 0, lambda: x * jnp.sqrt(x[0, 0]), lambda: x)),
        *(H0, XS),
    ),
    "while": lambda: (
        then(lambda h, x: h / lax.while_loop(lambda n: n < h.sum(), lambda n: n + 1, 1)),
        *(H0, XS),
    ),
    "inner scan": lambda: (lambda w, h, x: lax.scan(partial(cell, w), h, XS[:2] * x[None]), H0, XS),
    "inner fnrnn.scan": lambda: (
        *(lambda w, h, x: fnrnn.scan(partial(cell, w), h, XS[:2] * x[None]), H0, XS),
    ),
    "a built-in cell": lambda: (*(lambda w, h, x: (fnrnn.rnn_tanh_cell(x, h, w, w.T), h), H0, XS),),
    "gather": lambda: (then(lambda h, x: jnp.take_along_axis(h, x.argsort(), -1)), H0, XS),
    "conv": lambda: (then(convolving), H0, XS),
    "attention": lambda: (then(attending), H0, XS),
    "across rows": lambda: (then(lambda h, x: h - h.mean(0, keepdims=True)), H0, XS),
    "rows reversed": lambda: (then(lambda h, x: h[::-1]), H0, XS),
    "inputs across rows": lambda: (lambda w, h, x: cell(w, h, x[::-1] - x[:1]), H0, XS),
    "a matrix across rows": lambda: (then(lambda h, x: W[:B, :B] @ h), H0, XS),
    "a matrix that changes": lambda: (lambda w, h, x: cell(w * x[0, 0], h, x), H0, XS),
    "checkpoint": lambda: (jax.checkpoint(cell), H0, XS),
    "jit": lambda: (jax.jit(then(lambda h, x: h * W[:B])), H0, XS),
    "vmap": lambda: (jax.vmap(cell, (None, 0, 0)), H0, XS),
    "grad": lambda: (then(lambda h, x: jax.grad(lambda h: jnp.sin(h @ W).sum())(h)), H0, XS),
}


def comparable(tree):
    def as_numbers(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return random.key_data(leaf) % 1024 if is_key else leaf

    return jax.tree.map(as_numbers, tree)


def with_gradients(scan, step, init, *arguments, **options):
    """The gradients of the weight and of the floats in `init` and `xs`, and the results."""
    leaves, structure = jax.tree.flatten((W, init, arguments[0]))

    def is_float(leaf):
        return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)

    def loss(floats):
        w, init, xs = structure.unflatten([floats.get(*pair) for pair in enumerate(leaves)])
        results = scan(partial(step, w), init, xs, *arguments[1:], **options)
        floats = [a.astype(np.float32) for a in jax.tree.leaves(results) if is_float(a)]
        return score([*floats, 0.0]), tuple(results)

    floats = {index: leaf for index, leaf in enumerate(leaves) if is_float(leaf)}
    return quickly(jax.grad(loss, has_aux=True))(floats)


@pytest.mark.parametrize("name", ACCEPTED)
def test_auto_equals_lax_scan(name):
    step, *arguments = ACCEPTED[name]()
    ours, theirs = (with_gradients(scan, step, *arguments) for scan in (fnrnn.scan, lax.scan))
    halves = [a.dtype for a in jax.tree.leaves(theirs) if a.dtype in (jnp.bfloat16, jnp.float16)]
    # A weight's gradient is rounded once here, and after each step there.
    tolerance = [T * float(jnp.finfo(dtype).eps) for dtype in halves[:1]]
    assert_close(comparable(ours), comparable(theirs), *tolerance)
    types = (
        jax.make_jaxpr(lambda scan=scan: scan(partial(step, W), *arguments))().out_avals
        for scan in (fnrnn.scan, lax.scan)
    )
    assert next(types) == next(types)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [jnp.sort, lambda h: jax.nn.elu(h) ** 2 * 1.5**h % 3])
def test_with_64_bits(function, dtype):
    def step(w, h, x):
        return then(lambda h, x: function(h))(w.astype(dtype), h, x)

    with jax.enable_x64():
        arguments = (step, H0.astype(dtype), XS.astype(dtype))
        ours, theirs = (with_gradients(scan, *arguments)[1] for scan in (fnrnn.scan, lax.scan))
        assert ours[1].dtype == dtype
        assert_close(ours, theirs, *[1e-12] * (dtype == np.float64))


def test_a_custom_derivative_that_is_never_needed():
    step = partial(then(lambda h, x: no_rule(h)), W)
    no_rule.defvjp(lambda x: (no_rule(x), None), lambda *_: 1 / 0)
    assert_close(fnrnn.scan(step, H0, XS), lax.scan(step, H0, XS))


@pytest.mark.parametrize("checkpoint_every", [None, 2])
def test_effects_happen_once_for_each_step(capsys, checkpoint_every):
    def step(w, h, x):
        jax.debug.print("step {}", x[0, 0], ordered=True)
        return cell(w, h, x)

    ours = with_gradients(fnrnn.scan, step, H0, XS, checkpoint_every=checkpoint_every)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("step") == T
    assert_close(ours, with_gradients(lax.scan, cell, H0, XS))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_refs(wrap):
    def run(scan):
        total, each = jax.new_ref(jnp.zeros((B, H))), jax.new_ref(jnp.zeros((T, B, H)))

        def closing_over(h, x):
            total[...] += h
            return cell(W, h, x + total[...])

        def writing(h, x):
            x[1][...] = h
            return cell(W, h, x[0])

        def local(h, x):
            own = jax.new_ref(x)
            own[0] = h[0]
            return cell(W, h, own[...])

        results = scan(closing_over, H0, XS), scan(writing, H0, (XS, each)), scan(local, H0, XS)
        return results, total[...], each[...]

    assert_close(wrap(lambda: run(fnrnn.scan))(), run(lax.scan))


def test_a_named_axis():
    def run(scan):
        step = partial(then(lambda h, x: h - lax.pmean(h + x, "rows") * lax.axis_index("rows")), W)
        return jax.vmap(partial(scan, step), (0, 1), axis_name="rows")(H0, XS)

    assert_close(run(fnrnn.scan), run(lax.scan))


def test_a_generator_with_no_key_draws_in_every_step():
    def step(h, _):
        noise = lax.rng_uniform(np.float32(0), np.float32(1), h.shape)
        return h @ W + noise, noise

    first, second = fnrnn.scan(step, H0, length=2)[1]
    assert (first != second).any()


def test_without_jit_the_step_sees_numbers():
    seen = []

    def step(h, x):
        seen.append(float(h.sum()))
        return cell(W, h, x)

    expected = fnrnn.scan(partial(cell, W), H0, XS, mask=MASK)
    with jax.disable_jit():
        assert_close(fnrnn.scan(step, H0, XS, mask=MASK), expected)
        for name in "native", "xla":
            ours = fnrnn.scan(partial(cell, W), H0, XS, mask=MASK, implementation=name)
            assert_close(ours, expected)
    assert len(seen) == T


@pytest.mark.parametrize("name", ["jit", "reverse and unroll", "an int that becomes a float"])
@pytest.mark.parametrize("implementation", ["auto", "reference"])
def test_a_repeated_eager_call_compiles_nothing(caplog, implementation, name):
    step, *arguments = ACCEPTED[name]()
    step = partial(step, W)
    fnrnn.scan(step, *arguments, implementation=implementation)
    with jax.log_compiles():
        fnrnn.scan(step, *arguments, implementation=implementation)
    assert "Compiling" not in caplog.text


def test_nothing_keeps_what_a_step_closed_over():
    w = jnp.array(W)
    alive = weakref.ref(w)
    jax.block_until_ready(fnrnn.scan(partial(cell, w), H0, XS))
    del w
    gc.collect()
    assert alive() is None


def test_no_tracer_leaks():
    with jax.checking_leaks():
        for step in then(lambda h, x: jax.nn.softplus(h)), then(lambda h, x: jnp.sort(h)):
            jax.make_jaxpr(jax.grad(lambda w, f=step: score(fnrnn.scan(partial(f, w), H0, XS))))(W)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["integers and booleans", "sampling", "jit"])
def test_a_mask_of_time_alone_applies_to_the_whole_state(name, reverse):
    step, init, xs = ACCEPTED[name]()
    init, masks = jax.tree.map(jnp.asarray, init), {"mask": MASK[:, 0], "resets": RESETS[:, 0]}

    def deleting(f, init, xs):
        def visit(state, time, _):
            return f(state, xs[time])

        return rows.scan(visit, init, T, (), reverse, reset_state=init, **masks)

    def masking(f, init, xs):
        return fnrnn.scan(f, init, xs, reverse=reverse, reset_state=init, **masks)

    def without_keys(w, state, x):
        state, y = step(w, state, x)
        return state, comparable(y)

    xs = np.where(MASK[:, :1, None], xs, np.nan)
    ours, theirs = (with_gradients(scan, without_keys, init, xs) for scan in (masking, deleting))
    assert_close(comparable(ours), comparable(theirs))


def test_masks_may_be_numbers_and_lists():
    run = partial(fnrnn.scan, partial(cell, W), H0, XS)
    expected = run(mask=MASK, resets=RESETS, lengths=np.array([5, 2, 3]))
    assert_close(run(mask=MASK * 0.5, resets=jnp.asarray(RESETS * -2), lengths=[5, 2, 3]), expected)


@pytest.mark.parametrize("implementation", ["auto", "xla", "reference"])
@pytest.mark.parametrize("function", [jnp.sin, jnp.sort])
def test_a_row_with_no_steps_adds_nothing_to_a_gradient(function, implementation):
    """Under `vmap` it has no true step to borrow, and these have no slope on zeros."""

    def step(w, h, x):
        x = x / jnp.linalg.norm(x * w[0])
        return then(lambda h, x: function(h))(w, h, x)

    def loss(w, init, xs, lengths):
        def row(init, xs, length):
            return fnrnn.scan(
                partial(step, w), init, xs, lengths=length, implementation=implementation
            )[1]

        return score(jax.vmap(row, (0, 1, 0))(init, xs, lengths))

    xs, lengths = np.where(np.arange(B)[:, None] == 2, np.nan, XS), np.array([T, 2, 0])
    gradient = quickly(jax.grad(loss))
    assert_close(gradient(W, H0, xs, lengths), gradient(W, H0[:2], xs[:, :2], lengths[:2]))


def test_the_kernel_names_the_operation_and_the_line():
    def step(h, x):
        h = cell(W, h, x)[0]
        return jnp.sort(h), h

    jnp.sort(H0)  # JAX now has this traced, from another line.
    line = inspect.getsourcelines(step)[1] + 2
    for name in "native", "cuda":
        message = (
            rf'implementation="{name}" cannot run the operation sort, at .*test_scan.py:{line}'
        )
        with pytest.raises(ValueError, match=message):
            fnrnn.scan(step, H0, XS, implementation=name)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("across rows", "reduce_sum across the rows of the batch, at "),
        ("a matrix across rows", "dot_general across the rows of the batch, at "),
        ("rows reversed", "rev across the rows of the batch, at "),
        ("cond", "reduce_sum across the rows of the batch, at "),
        ("rbg keys", "the operation random_bits, at "),
        ("no state", "a step with no state"),
        ("no rows", "state, which has no elements"),
    ],
)
def test_the_kernel_says_why_it_declines(name, reason):
    step, *arguments = ACCEPTED[name]()
    with pytest.raises(ValueError, match=f'"native" cannot run {reason}'):
        fnrnn.scan(partial(step, W), *arguments, implementation="native")


def test_the_kernel_declines_effects_and_float64():
    with pytest.raises(ValueError, match="cannot run a step with effects"):
        fnrnn.scan(lambda h, x: (h, jax.debug.print("")), H0, XS, implementation="native")
    with jax.enable_x64(), pytest.raises(ValueError, match="float64"):
        fnrnn.scan(lambda h, x: (h, h), np.float64(H0), XS, implementation="native")


Shape = fnrnn.ShapeError
MISTAKES = [
    ({"f": None}, TypeError, "f must be a function of (state, x), but got "),
    ({"f": lambda h, x: h}, TypeError, "pair"),
    ({"f": lambda h, x: (h, h, h)}, TypeError, "pair"),
    ({"f": lambda h, x: (h[0], h)}, TypeError, "must have equal types"),
    ({"f": lambda h, x: ([h], h)}, TypeError, "same pytree structure"),
    ({"f": lambda h, x: (h.astype(int), h)}, TypeError, "must have equal types"),
    ({"implementation": "fast"}, ValueError, "implementation must be one of 'auto', "),
    ({"xs": None}, ValueError, "length is required when xs holds no array"),
    ({"xs": {"a": 1.0}}, Shape, "xs['a'] must have time as its first axis, but is a scalar."),
    ({"xs": (XS, XS[1:])}, Shape, "xs[1] must have 5 steps, as xs[0] has, but has 4."),
    ({"length": 4}, Shape, "xs must have 4 steps, as length has, but has 5."),
    ({"length": -1}, ValueError, "length must be at least 0"),
    ({"length": "5"}, TypeError, "length must be an int"),
    ({"unroll": -1}, ValueError, "unroll must be at least 0"),
    ({"checkpoint_every": 0}, ValueError, "checkpoint_every must be at least 1"),
    ({"mask": MASK.T}, Shape, "mask must have 5 steps, as xs has, but has 3."),
    ({"mask": np.True_}, Shape, "mask must have time as its first axis"),
    ({"resets": MASK * 1j}, TypeError, "resets must be booleans or real numbers"),
    ({"lengths": [1.0, 2, 3]}, TypeError, "lengths must be integers"),
    ({"lengths": [1, 6, 3]}, ValueError, "lengths must be from 0 to T = 5, but got 6."),
    ({"lengths": [1, 2], "mask": MASK}, Shape, "lengths must have the batch (3,), as mask has"),
    ({"mask": MASK[:, :2]}, Shape, "init must start with the masks' batch axes, (2,), but has"),
    ({"init": {"h": H0, "n": 0}, "mask": MASK}, Shape, "init['n'] must start with the masks'"),
    ({"init": (H0, random.key(0)), "resets": MASK}, Shape, "init[1] must start with the masks'"),
    ({"f": lambda h, x: (h, [h.sum()]), "mask": MASK}, Shape, "y[0] must start with the masks'"),
    ({"reset_state": (H0,)}, Shape, "reset_state must be shaped like init"),
    ({"reset_state": H0[0]}, Shape, "reset_state must have shape (3, 64), as in init, but has"),
]


@pytest.mark.parametrize(("arguments", "error", "message"), MISTAKES)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        fnrnn.scan(**{"f": partial(cell, W), "init": H0, "xs": XS} | arguments)


def test_mistakes_are_found_without_jit_too():
    with jax.disable_jit():
        with pytest.raises(TypeError, match="pair"):
            fnrnn.scan(lambda h, x: h, H0, XS, mask=MASK)
        with pytest.raises(Shape, match="y must start"):
            fnrnn.scan(lambda h, x: (h, h.sum()), H0, XS, mask=MASK)
