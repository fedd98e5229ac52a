"""`fnrnn.Recurrent`, against Flax's own layers and against PyTorch."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import fnrnn
from fnrnn import Recurrent, ShapeError
from tests.oracle import Case, assert_close, draw, expected

T, B, I, H = 6, 3, 4, 5  # noqa: E741
X = np.random.default_rng(0).standard_normal((T, B, I), np.float32)
LENGTHS = np.array([6, 2, 5])
KERNEL = "native" if jax.default_backend() == "cpu" else "auto"


def make(kind=nnx.SimpleCell, seed=0, hidden=H):
    """A cell whose biases are not zero. An orthogonal initialiser takes long to compile."""
    rng, cell = (
        np.random.default_rng(seed),
        nnx.eval_shape(lambda: kind(I, hidden, rngs=nnx.Rngs(0))),
    )
    values = jax.tree.map(
        lambda p: jnp.asarray(rng.uniform(-0.5, 0.5, p.shape), p.dtype), nnx.state(cell)
    )
    return nnx.merge(nnx.graphdef(cell), values)


def flax_layer(cell, **options):
    return nnx.RNN(cell, time_major=True, return_carry=True, keep_order=True, **options)


def by_direction(*states):
    return jax.tree.map(lambda *parts: jnp.stack(parts), *states)


def unpadded(output):
    return jnp.where((np.arange(T)[:, None] < LENGTHS)[..., None], output, 0)


def with_gradients(run, *modules):
    def loss(modules, x):
        results = run(*modules, x)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(results)), results

    return nnx.jit(nnx.grad(loss, argnums=(0, 1), has_aux=True))(modules, X)


class Learned(nnx.Module):
    """A dict for a state, which starts from a parameter."""

    def __init__(self, inputs, hidden, rngs):
        self.linear = nnx.Linear(inputs + hidden, hidden, rngs=rngs)
        self.first = nnx.Param(jnp.zeros(hidden))

    def initialize_carry(self, shape):
        return {"h": jnp.broadcast_to(self.first[...], (*shape[:-1], len(self.first[...])))}

    def __call__(self, state, x):
        h = jnp.tanh(self.linear(jnp.concatenate([x, state["h"]], -1)))
        return {"h": h}, 2 * h


class Followed(nnx.RNNCellBase):
    """A cell, and then a module that may change its variables."""

    num_feature_axes = 1

    def __init__(self, after):
        self.cell, self.after = make(), after

    def initialize_carry(self, shape, rngs):
        return self.cell.initialize_carry(shape, rngs)

    def __call__(self, h, x):
        h = self.after(self.cell(h, x)[0])
        return h, h


def dropping():
    return Followed(nnx.Dropout(0.5, rngs=nnx.Rngs(1)))


def normalising():
    return Followed(nnx.BatchNorm(H, momentum=0.5, rngs=nnx.Rngs(1)))


@pytest.mark.parametrize("kind", [nnx.GRUCell, nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.SimpleCell])
def test_flaxs_cells_give_what_bidirectional_gives(kind):
    def ours(forward, backward, x):
        return Recurrent(forward, backward, implementation=KERNEL)(x, lengths=LENGTHS)

    def theirs(forward, backward, x):
        both = nnx.Bidirectional(nnx.RNN(forward), nnx.RNN(backward), time_major=True)
        states, output = both(x, seq_lengths=LENGTHS, return_carry=True)
        return unpadded(output), by_direction(*states)

    cells = make(kind), make(kind, seed=1)
    assert_close(with_gradients(ours, *cells), with_gradients(theirs, *cells))


@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_a_lone_cell_in_reverse_with_the_batch_first(implementation):
    cell, hx = make(), np.ones((1, T, H), np.float32)
    options = {"batch_first": True, "checkpoint_every": 2, "implementation": implementation}
    theirs = nnx.RNN(cell, reverse=True, keep_order=True, return_carry=True)
    state, output = theirs(X, initial_carry=hx[0])
    assert_close(Recurrent(cell, reverse=True, **options)(X, hx), (output, state[None]))


GAPS = {"bidirectional": True, "mask": True, "resets": True, "reset_state": True, "lengths": True}


@pytest.mark.parametrize(
    "case",
    [
        Case("gru", batch_first=True, **GAPS),
        Case("lstm", cell_clip=(-0.3, 0.5), **GAPS),
        Case("rnn_relu", batch=None, biases=(), **GAPS),
    ],
    ids=lambda case: case.mode,
)
def test_our_cells_give_what_pytorch_gives(case):
    arrays, options, cotangents = draw(case)
    masks = {name: options[name] for name in ("lengths", "mask", "resets")}
    kind, keywords = {
        "gru": (fnrnn.GRUCell, {}),
        "lstm": (fnrnn.LSTMCell, {"cell_clip": case.cell_clip}),
        "rnn_relu": (fnrnn.RNNCell, {"nonlinearity": "relu", "bias": False}),
    }[case.mode]

    def run(x, hx, params, reset_state):
        cells = [kind(11, 19, rngs=nnx.Rngs(0), **keywords) for _ in range(2)]
        for cell, suffix in zip(cells, ("_l0", "_l0_reverse"), strict=True):
            cell.load_state_dict({name: params[name + suffix] for name in cell.state_dict()})
        layer = Recurrent(*cells, batch_first=case.batch_first, implementation=KERNEL)
        return layer(x, hx, reset_state=reset_state, **masks)

    def both(*arrays):
        results, pull_back = jax.vjp(run, *arrays)
        return results, pull_back(cotangents)

    assert_close(jax.jit(both)(*arrays), expected(case))


def test_our_cells_keep_their_dtypes_and_a_subclass_its_call():
    class Halved(fnrnn.RNNCell):
        def __call__(self, input, hx=None):
            return super().__call__(input, hx) / 2

    cell, h = make(Halved), None
    for x in X:
        h = cell(x, h)
    assert_close(Recurrent(cell)(X)[1][0], h)
    half = Recurrent(fnrnn.GRUCell(I, H, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    output, h = jax.eval_shape(lambda: half(X, np.ones((1, B, H), np.int32)))
    assert (output.dtype, h.dtype) == (jnp.bfloat16, jnp.float32)


def test_a_start_and_a_reset_are_the_cells_own_and_have_its_gradient():
    def ours(cell, x):
        resets = np.broadcast_to(np.arange(T)[:, None] == 2, (T, B))
        return Recurrent(cell, implementation=KERNEL)(x, resets=resets)

    def by_hand(cell, x):
        parts = [
            jax.lax.scan(lambda *a: cell(*a), cell.initialize_carry((B, I)), xs)
            for xs in (x[:2], x[2:])
        ]
        return jnp.concatenate([ys for _, ys in parts]), by_direction(parts[1][0])

    cell = make(Learned)
    assert_close(with_gradients(ours, cell), with_gradients(by_hand, cell))


def test_packed_and_unbatched_input():
    layer = Recurrent(make(), make(seed=1), batch_first=True)
    output, h = layer(fnrnn.pack_padded_sequence(X, LENGTHS, enforce_sorted=False))
    padded, _ = fnrnn.pad_packed_sequence(output)
    assert_close((padded[:2, 1], h[:, 1]), layer(X[:2, 1]))


@pytest.mark.parametrize(
    ("cell", "reverse", "lengths"),
    [
        (dropping, False, LENGTHS),
        (dropping, True, None),
        (dropping, True, LENGTHS),
        (normalising, True, None),
    ],
)
def test_a_cell_that_changes_its_variables_gives_what_flax_gives(cell, reverse, lengths):
    implementation = KERNEL if cell is dropping else "auto"
    ours = Recurrent(cell(), reverse=reverse, implementation=implementation)
    theirs = flax_layer(cell(), reverse=reverse)
    run = nnx.jit(lambda layer: layer(X, seq_lengths=lengths))
    for _ in range(2):
        state, output = run(theirs)
        output = output if lengths is None else unpadded(output)
        assert_close(ours(X, lengths=lengths), (output, state[None]))
    changing = nnx.Any(nnx.RngCount, nnx.BatchStat)
    assert_close(nnx.state(ours.cell, changing), nnx.state(theirs.cell, changing))


def test_modes_reach_the_cell():
    layer, plain = Recurrent(dropping()), Recurrent(make())(X)
    view = nnx.view(layer, deterministic=True, implementation="xla")
    assert (view.implementation, view.training, layer.training) == ("xla", False, True)
    assert_close(view(X), plain)
    assert_close(layer.eval()(X), plain)
    assert (layer.train()(X)[0] == 0).any()


def test_changes_that_cannot_be_followed_are_refused():
    class Keeping(nnx.Module):
        def __call__(self, h):
            self.last = nnx.Intermediate(h)
            return h

    layer = Recurrent(normalising())
    with pytest.raises(ValueError, match=r"cannot take lengths.*changes after/mean, after/var"):
        layer(X, lengths=LENGTHS)
    layer.eval()(X, lengths=LENGTHS)
    with pytest.raises(ValueError, match="must not add or remove variables"):
        Recurrent(Followed(Keeping()))(X)


def test_a_repeated_eager_call_compiles_nothing_and_reads_the_current_parameters(caplog):
    layer, other = Recurrent(make()), make(seed=1)
    layer(X)
    nnx.update(layer.cell, nnx.state(other))
    with jax.log_compiles():
        output, _ = layer(X)
    assert "Compiling" not in caplog.text
    assert_close(output, flax_layer(other)(X)[1])


GAIN = 1.0


class Settings:
    gain = 1.0


class Reading(nnx.SimpleCell):
    """It reads a global, a class attribute and a plain object, none of which Flax sees change."""

    gain, settings = 1.0, Settings()

    def __call__(self, h, x):
        return super().__call__(h, x * GAIN * Reading.gain * self.settings.gain)


@pytest.mark.parametrize("gain", [0.5, np.float32([[0.5]])], ids=["number", "array"])
@pytest.mark.parametrize("owner", ["module", "class", "object"])
def test_an_eager_call_follows_a_change_to_what_its_cell_reads(monkeypatch, owner, gain):
    cell = make(Reading)
    layer, outputs = Recurrent(cell), []
    for value in gain, 3 * gain:
        if owner == "module":
            monkeypatch.setitem(globals(), "GAIN", value)
        else:
            monkeypatch.setattr(Reading if owner == "class" else cell.settings, "gain", value)
        outputs.append(layer(X)[0])
        assert_close(outputs[-1], flax_layer(cell)(X)[1])
    assert not np.allclose(*outputs)


def test_an_eager_gradient_follows_a_change_to_a_custom_derivative():
    settings = Settings()
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, g: (settings.gain * g,))

    class Scaling(nnx.SimpleCell):
        def __call__(self, h, x):
            return super().__call__(h, scaled(x))

    layer = Recurrent(make(Scaling))
    before = jax.grad(lambda x: layer(x)[0].sum())(X)
    settings.gain = -2.0
    assert_close(jax.grad(lambda x: layer(x)[0].sum())(X), -2 * before)


def test_an_override_that_wraps_our_call_is_run():
    class Doubling(fnrnn.RNNCell):
        @functools.wraps(fnrnn.RNNCell.__call__)
        def __call__(self, input, hx=None):
            return super().__call__(2 * input, hx)

    assert_close(Recurrent(make(Doubling))(X), Recurrent(make(fnrnn.RNNCell))(2 * X))


@pytest.mark.parametrize(
    ("merge", "join"),
    [
        ("sum", jnp.add),
        ("mul", jnp.multiply),
        ("ave", lambda a, b: (a + b) / 2),
        (None, lambda *y: y),
    ],
)
def test_merging_two_directions(merge, join):
    def theirs(a, b, x):
        both = nnx.Bidirectional(*map(flax_layer, (a, b)), merge_fn=join, time_major=True)
        return jax.tree.map(unpadded, both(x, seq_lengths=LENGTHS))

    def ours(a, b, x):
        return Recurrent(a, b, merge=merge, implementation=KERNEL)(x, lengths=LENGTHS)[0]

    cells = make(), make(seed=1)
    assert_close(with_gradients(ours, *cells), with_gradients(theirs, *cells))


@pytest.mark.parametrize("lengths", [None, LENGTHS])
@pytest.mark.parametrize("reverse", [False, True])
def test_outputs_in_the_order_of_the_steps_taken(reverse, lengths):
    def theirs(cell, x):
        output = nnx.RNN(cell, reverse=reverse)(x.swapaxes(0, 1), seq_lengths=lengths).swapaxes(
            0, 1
        )
        return output if lengths is None else unpadded(output)

    def ours(cell, x):
        layer = Recurrent(cell, batch_first=True, reverse=reverse, keep_order=False)
        return layer(x.swapaxes(0, 1), lengths=lengths)[0].swapaxes(0, 1)

    assert_close(with_gradients(ours, make()), with_gradients(theirs, make()))


def test_orders_that_make_no_sense():
    with pytest.raises(ValueError, match="merge must be one of 'concat', 'sum'"):
        Recurrent(make(), make(), merge="add")
    with pytest.raises(ValueError, match="keep_order=False is for a lone cell"):
        Recurrent(make(), make(), keep_order=False)


def test_pickling_shapes_and_an_ensemble():
    cells = [make(fnrnn.GRUCell, seed) for seed in range(2)]
    layers = [Recurrent(cell) for cell in cells]
    results = [layer(X) for layer in layers]
    assert_close(pickle.loads(pickle.dumps(layers[0]))(X), results[0])
    abstract = nnx.eval_shape(lambda: Recurrent(nnx.GRUCell(I, H, rngs=nnx.Rngs(0))))
    assert nnx.eval_shape(lambda layer: layer(X), abstract)[0].shape == (T, B, H)
    ensemble = nnx.merge(nnx.graphdef(layers[0]), by_direction(*map(nnx.state, layers)))
    assert_close(nnx.vmap(lambda layer: layer(X))(ensemble), by_direction(*results))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ({"input": X[None]}, ShapeError, r"input must have the axes \(T, B\) or \(T,\)"),
        ({"input": X[:0]}, ShapeError, "at least one step"),
        ({"input": X[..., :2]}, ShapeError, r"input must have shape \(..., 4\)"),
        ({"hx": np.zeros((1, B, H))}, ShapeError, "hx must be shaped like the cell's state"),
        ({"hx": [np.zeros((B, H))] * 2}, ShapeError, r"hx\[0\] must have shape \(1, 3, 5\)"),
        ({"reset_state": np.zeros(H)}, ShapeError, "reset_state must be shaped like"),
        ({"mask": np.ones((B, T))}, ShapeError, "did you mean batch_first=True"),
        ({"lengths": [1, 2, 7]}, ValueError, "from 0 to T = 6, but got 7"),
        ({"seq_lengths": LENGTHS}, TypeError, "Did you mean 'lengths'"),
    ],
)
def test_mistakes_in_a_call(mistake, error, message):
    with pytest.raises(error, match=message):
        Recurrent(make(fnrnn.LSTMCell))(**{"input": X} | mistake)


def test_mistakes_in_a_layer():
    for wrong in (make(fnrnn.GRU), fnrnn.linen.GRUCell(H), jnp.add):
        with pytest.raises(TypeError, match="cell must be an NNX module"):
            Recurrent(wrong)
    with pytest.raises(ValueError, match="reverse=True is for a lone cell"):
        Recurrent(make(), make(), reverse=True)
    with pytest.raises(ShapeError, match=r"like cell's, \(3, 5\), but is \(3, 2\)"):
        Recurrent(make(), make(hidden=2))(X)
