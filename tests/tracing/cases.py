"""A random problem for `scan`: a step, its arguments and masks, and which derivatives to take."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fnrnn
from tests.tracing import rows, steps

# Steps, batch and widths, for many tiles and blocks, and for threads by rows and by units.
LARGE = [(19, (37,), (48, 65)), (4, (3,), (130, 259)), (70, (3, 5), (16, 33)), (3, (), (320, 401))]
BATCHES = [(), (), (1,), (2,), (3,), (3,), (5,), (9,), (2, 3), (3, 3), (1, 4), (3, 1)]
WIDTHS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 33]

SHARED = ("shared", "time", "key")  # The kinds of input that all rows share.


class Case:
    """One whose step the kernel takes. Every seventh is large."""

    def __init__(self, seed, attempt=0):
        self.rng = rng = np.random.default_rng([seed, attempt])
        self.choose(seed)
        self.options = {"reverse": rng.random() < 0.4}
        self.checkpoint_every = self.pick([None] * 4 + [1, 2, 3, 20])
        self.has_reset_state = rng.random() < 0.7
        self._find_arrays()
        data = self.draw()[0]
        leaves, chance = jax.tree.leaves(data), self.pick([0.2, 0.6, 1, 1])
        floats = [index for index, leaf in enumerate(leaves) if leaf.dtype == np.float32]
        self.wanted = [i for i in floats if rng.random() < chance] or [self.pick(floats)]
        count = len(jax.tree.leaves(self.types))
        self.used = [i for i in range(count) if rng.random() < 0.7] or [self.pick(range(count))]

    def choose(self, seed):
        """The sizes, the step and the masks."""
        rng = self.rng
        self.length, self.batch = int(rng.integers(1, 9)), self.pick(BATCHES)
        widths = tuple(self.pick(WIDTHS) for _ in range(rng.integers(1, 4)))
        if is_large := seed % 7 == 6:
            self.length, self.batch, widths = LARGE[seed // 7 % len(LARGE)]
        self.order = self.pick(["reverse"] * 4 + ["forward", "reverse twice", "forward of reverse"])
        self.is_mapped = bool(self.batch) and rng.random() < 0.2
        self.threads = self.pick([2, 3, 4, 7] if is_large else [1, 2, 3])

        def shape():
            return self.pick([(self.pick(widths),)] * 6 + [(1,), (), (2, self.pick(widths))])

        kinds = ["rows"] * 5 + ["shared", "flags", "counts"]
        inputs = [(self.pick(kinds), shape()) for _ in range(self.pick([0, 1, 1, 1, 2, 2, 3]))]
        self.design = steps.Design(
            int(rng.integers(2**31)),
            widths,
            tuple(shape() for _ in range(self.pick([1, 1, 2, 2, 3, 4]))),
            tuple(inputs),
            operations=int(rng.integers(1, 7 if is_large else 12)),
            smooth=is_large,
            without=beyond_lax_scan(self.order),
        )
        self.masks = self.draw_masks()

    def __repr__(self):
        names = ("design", "length", "batch", "order", "is_mapped", "options", "checkpoint_every")
        shapes = jax.tree.map(np.shape, self.masks)
        return f"Case({', '.join(f'{n}={getattr(self, n)}' for n in names)}, masks={shapes})"

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def draw_masks(self):
        rng, masks = self.rng, {}

        def batch():
            is_whole = self.is_mapped or rng.random() < 0.8
            return self.batch if is_whole else self.batch[: rng.integers(len(self.batch) + 1)]

        if rng.random() < 0.35:
            masks["lengths"] = np.asarray(rng.integers(0, self.length + 1, batch(), np.int32))
        if rng.random() < 0.4:
            masks["mask"] = rng.random((self.length, *batch())) < 0.7
        if not rows.true_steps(self.length, self.batch, **masks).any():
            return self.draw_masks()
        if rng.random() < 0.45:
            masks["resets"] = rng.random((self.length, *batch())) < 0.3
        return masks

    def _find_arrays(self):
        """Trace one row, to learn what arrays the step asks for and what it returns."""
        self.asked = {"params": [], "rows": []}

        def arrays(kind, shape, scale):
            self.asked[kind].append((shape, scale))
            return jnp.zeros(shape, np.float32)

        states = [np.zeros(shape, np.float32) for shape in self.design.states]
        xs = [self.input(kind, (1, *shape))[0] for kind, shape in self.design.inputs]
        self.types = jax.eval_shape(partial(self.step, arrays, ()), states, xs)

    def _normal(self, shape, scale=0.7):
        return np.asarray(scale * self.rng.standard_normal(shape), np.float32)

    def input(self, kind, shape):
        """A sequence of one of the design's kinds."""
        x = self._normal(shape)
        return np.asarray({"flags": x > 0, "counts": np.rint(2 * x).astype(np.int32)}.get(kind, x))

    def draw(self):
        """New numbers: the arguments, a direction for each, and a weight for each result."""
        length, batch, design = self.length, self.batch, self.design
        masks = {name: self.masks.get(name) for name in ("lengths", "mask")}
        valid = rows.true_steps(length, batch, **masks)
        xs = []
        for kind, shape in design.inputs:
            is_real = valid.reshape(length, -1).any(1) if kind in SHARED else valid
            xs.append(self.input(kind, (*is_real.shape, *shape)))
            if xs[-1].dtype == np.float32:
                xs[-1][~is_real] = self.pick([np.nan, np.nan, np.inf])
        init, reset_state = ([self._normal((*batch, *s)) for s in design.states] for _ in range(2))
        data = {
            "params": [self._normal(*pair) for pair in self.asked["params"]],
            "rows": [self._normal((*batch, *shape), scale) for shape, scale in self.asked["rows"]],
            "init": init,
            "reset_state": reset_state if self.has_reset_state else None,
            "xs": xs,
        }
        fronts = (batch, (length, *batch))
        weights = [
            self._normal((*front, *leaf.shape))
            for front, leaves in zip(fronts, self.types, strict=True)
            for leaf in leaves
        ]
        return data, [self._normal(leaf.shape) for leaf in jax.tree.leaves(data)], weights

    def step(self, arrays, row, state, xs):
        """`row` is the indices of the one row that runs alone, or None."""
        return steps.step(self.design, arrays, state, xs)

    def bound_step(self, params, own_rows, row, state, xs):
        left = {"params": iter(params), "rows": iter(own_rows)}
        return self.step(lambda kind, *_: next(left[kind]), row, state, xs)

    def batch_axes(self):
        """Where the arguments have the batch, and where the masks do."""
        xs = [None if kind in SHARED else 1 for kind, _ in self.design.inputs]
        data = {"params": None, "rows": 0, "init": 0, "reset_state": 0, "xs": xs}
        return data, {name: int(name != "lengths") for name in self.masks}

    def mapped(self, run):
        """`run(data, masks)`, under `vmap` if the step is for one row."""
        for _ in self.batch if self.is_mapped else ():
            run = jax.vmap(run, self.batch_axes(), (0, 1))
        return run

    def scan(self, implementation, data, masks):
        return fnrnn.scan(
            partial(self.bound_step, data["params"], data["rows"], None),
            *(data["init"], data["xs"], self.length),
            reset_state=data["reset_state"],
            checkpoint_every=self.checkpoint_every,
            implementation=implementation,
            **(self.options | masks),
        )

    def ours(self, implementation, data):
        return self.mapped(partial(self.scan, implementation))(data, self.masks)

    def expected(self, data):
        def step(state, time, row):
            xs = [
                x[time] if kind in SHARED else x[time, *row]
                for x, (kind, _) in zip(data["xs"], self.design.inputs, strict=True)
            ]
            own_rows = [own[row] for own in data["rows"]]
            return self.bound_step(data["params"], own_rows, row, state, xs)

        options = self.options | self.masks | {"reset_state": data["reset_state"]}
        return rows.scan(step, data["init"], self.length, self.batch, **options)

    def everything(self, run, data, directions, weights):
        """The results of `run`, and this case's derivatives of them."""
        leaves, structure = jax.tree.flatten(data)
        wanted, directions = ({i: own[i] for i in self.wanted} for own in (leaves, directions))

        def function(wanted):
            return run(structure.unflatten([wanted.get(*pair) for pair in enumerate(leaves)]))

        def loss(wanted):
            results = jax.tree.leaves(function(wanted))
            return sum(jnp.sum(jnp.sin(results[i]) * weights[i]) for i in self.used), results

        def slope(wanted):
            gradients, results = jax.grad(loss, has_aux=True)(wanted)
            return sum(jnp.vdot(gradients[i], directions[i]) for i in wanted), (gradients, results)

        if self.order == "forward":
            return jax.jvp(function, [wanted], [directions])
        if self.order == "vjp":
            results, pull_back = jax.vjp(function, wanted)
            cotangents = jax.tree.structure(results).unflatten(weights)
            return results, pull_back(cotangents), pull_back(results)
        if self.order == "transposed vjp":
            results, pull_back = jax.vjp(function, wanted)
            return jax.linear_transpose(pull_back, results)((directions,))
        if self.order == "transposed jvp":
            results, push_forward = jax.linearize(function, wanted)
            cotangents = jax.tree.structure(results).unflatten(weights)
            return jax.linear_transpose(push_forward, wanted)(cotangents)
        if self.order == "reverse twice":
            return jax.grad(slope, has_aux=True)(wanted)
        if self.order == "forward of reverse":
            return jax.jvp(jax.grad(loss, has_aux=True), [wanted], [directions])
        return jax.grad(loss, has_aux=True)(wanted), function(wanted)


@cache
def beyond_lax_scan(order):
    """The custom derivatives that `lax.scan` itself cannot follow to this order."""
    if order == "forward":
        return steps.CUSTOM_VJP
    if order not in ("reverse twice", "forward of reverse"):
        return frozenset()

    def function(x):
        return lax.scan(lambda x, _: (steps.spike(x), None), x, length=1)[0] ** 2

    # Older versions of JAX drop a rule from the loop once they have applied it.
    if jax.grad(jax.grad(function))(0.0) == 0:
        return steps.CUSTOM_JVP | steps.CUSTOM_VJP
    return steps.CUSTOM_VJP if "forward" in order else frozenset()
