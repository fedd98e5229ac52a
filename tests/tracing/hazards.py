"""Random problems that `scan` was not written for. Each has a few of these hazards:

| Hazard | What the step holds |
|---|---|
| chains | Functions applied straight to each other's results, which the kernel may fuse |
| rules | Custom derivatives that are not linear, on states, inputs and parameters |
| ignored | Results that no loss reads, and a product under `stop_gradient`, all holding NaN |
| shared | Raw keys and inputs that all rows share, with sizes that equal the batch's |
| singular | Operations that have no slope at masked steps |
| declined | Operations that a program lacks or rewrites, and with no masks, some that mix rows |

With masks, the right answer is that of each row run alone. Without, it is that of `lax.scan`.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import fnrnn
from tests.tracing import cases, rows, steps

HAZARDS = ("chains", "rules", "ignored", "shared", "singular", "declined")
BATCHES = [(), (1,), (2,), (2,), (2,), (3,), (4,), (4,), (2, 2), (2, 3)]
ORDERS = ["reverse"] * 6 + ["vjp", "forward", "transposed vjp", "transposed jvp", "reverse twice"]
# These follow the drawn step's own inputs and states.
INPUTS = (("time", ()), ("key", (2,)), ("now", ()), ("poison", (3,)))
STATES = ((), ())


def identity_with(rule):
    """The identity, whose derivative is `rule(gradient, x)`."""
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, x), lambda x, g: (rule(g, x),))
    return function


clipped = identity_with(lambda g, x: jnp.clip(g, -0.1, 0.1))
squashed = identity_with(lambda g, x: jnp.tanh(3 * g) * jnp.cos(x))
penalised = identity_with(lambda g, x: g + 0.1 * x)
halved = identity_with(lambda g, x: 0.5 * g * jnp.cos(x))  # This one is linear.


@jax.custom_vjp
def soft_in_training(x):
    return jnp.tanh(3 * x)


soft_in_training.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))

CHAINED = [jnp.tanh, nn.sigmoid, jnp.negative, fnrnn.gelu, partial(fnrnn.gelu, approximate="tanh")]


class Drawing(steps.Drawing):
    def __init__(self, case, arrays, row, states, xs, design=None):
        self.case, self.row, self.hazards = case, row, case.hazards
        (self.last, self.total), (self.time, self.key, self.now, self.poison) = states[-2:], xs[-4:]
        design = design or case.design
        design = design._replace(states=design.states[:-2], inputs=design.inputs[:-4])
        super().__init__(design, arrays, states[:-2], xs[:-4])
        self.inputs = self.values[: -len(self.states)]

    def kinds(self):
        kinds = super().kinds()
        return kinds + [getattr(self, name) for name in self.hazards] * 3

    def results(self):
        self.ignored_outputs = []
        after, ys = super().results()
        # Else a hazard's value would often reach no result.
        for name in self.hazards:
            value = self.fitted(getattr(self, name)(), self.states[0].shape[-1])
            after[0] = jnp.sin(after[0] + value.reshape(after[0].shape))
        if "rules" in self.hazards and self.chance(0.3):
            after[0] = penalised(after[0])
        last = self.now.astype(self.dtype) if "singular" in self.hazards else self.last
        return [*after, last, self.total], [*ys, *self.ignored_outputs]

    def param(self, *shape, scale=0.7):
        param = super().param(*shape, scale=scale)
        if "rules" in self.hazards and self.chance(0.2):
            return self.pick([halved, clipped, squashed] if self.case.sums_rows else [halved])(
                param
            )
        return param

    def chains(self):
        value = self.product()
        for _ in range(self.pick([2, 3])):
            if self.chance(0.3):
                pair = self.pick([jnp.add, jnp.subtract, jnp.multiply])
                value = pair(*[value, self.value(value.shape[-1])][:: self.pick([1, -1])])
            value = self.pick(CHAINED)(value)
        return value

    def rules(self):
        functions = [clipped, squashed] + [soft_in_training] * (not self.case.masks)
        function, form = self.pick(functions), self.rng.integers(4)
        if form == 0 and self.inputs:  # Once as it is, and once through work before the loop.
            x = function(self.product_of(self.pick(self.inputs)))
            return x + jnp.sort(x) if self.chance(0.5) else x
        if form == 1:
            return function(self.arrays("rows", (self.pick(self.design.widths),), 0.7))
        if form == 2 and self.case.sums_rows:
            value = self.value()
            return value * function(super().param(value.shape[-1]))
        return function(self.value())

    def product_of(self, x):
        return self.times_matrix(x, self.pick(self.design.widths))

    def ignored(self):
        value, state, form = self.value(), self.pick(self.states), self.rng.integers(6)
        width = self.pick(self.design.widths)
        if form == 0:
            self.total = self.total + jnp.linalg.norm(value * 0, axis=-1)
        elif form == 1:
            self.ignored_outputs.append(self.product_of(self.poison))
        elif form == 2:
            self.ignored_outputs.append(jnp.sqrt(-steps.positive(value)))
        elif form == 3:  # Beside another product of the same operand.
            weight = jnp.sqrt(-steps.positive(self.param(state.shape[-1], width)))
            self.ignored_outputs.append(state @ weight)
            return self.product_of(state)
        elif form == 4:
            hidden = jnp.sqrt(self.poison * self.param(3)) * jnp.sqrt(0 * self.param(3))
            self.ignored_outputs.append(hidden * value[..., :1])
        else:
            stopped = lax.stop_gradient(self.times_matrix(self.poison, value.shape[-1]))
            return value + jnp.where(stopped == stopped, 0.3, -0.3)
        return value

    def shared_sizes(self):
        value = self.value()
        if self.shared and self.chance(0.5):
            return value + self.shared_input(value.shape[-1])
        batch = () if self.case.is_mapped else self.case.batch
        key = self.key if self.chance(0.7) else jax.random.fold_in(jax.random.key(0), self.time)
        noise = jax.random.uniform(key, (*batch, value.shape[-1]), np.float32)
        if batch and self.row is not None:
            noise = noise[self.row or (0,) * len(batch)]
        return value + noise.astype(self.dtype)

    def singular(self):
        width, form = self.pick(self.design.widths), self.rng.integers(6)
        gap = jnp.abs(self.now.astype(self.dtype) - self.last)[..., None]
        # This is 0 at one masked step of the row, and at every step of a row with no real one.
        slope, end = (self.arrays("rows", (1,), name) for name in ("slope", "end"))
        left = (slope * self.time - end).astype(self.dtype)
        if form == 0:
            return jnp.log(gap) * self.param(width)
        if form == 1:
            return self.product_of(self.param(width) / left)
        if form == 2:
            return self.value(width) / left
        if form == 3:
            return jax.scipy.special.xlogy(*steps.same_rank(self.param(width), jnp.abs(left)))
        if form == 4:
            return jax.checkpoint(lambda b, left: b / left)(self.param(width), left)
        x = self.pick(self.inputs or self.states) * self.param(1)
        return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + jnp.abs(left))

    def declined(self):
        x = self.value()
        width, mixes = x.shape[-1], self.case.mixes_rows
        form = self.rng.integers(9 if mixes else 7)
        if form == 0:
            return jnp.sort(x)
        if form == 1:
            return jnp.cumsum(x, -1) / width
        if form == 2:
            return self.param(width, self.pick(self.design.widths))[x.argmax(-1)]
        if form == 3:
            return jnp.take_along_axis(x, x.argsort(-1), -1).at[..., 0].set(0.3)
        if form == 4:
            weight = self.param(width, width, scale=width**-0.5)
            return lax.scan(lambda h, _: (jnp.tanh(h @ weight), None), x, length=2)[0]
        if form == 5:
            gain = self.param(width)
            return lax.cond(self.time % 2 == 0, lambda: jnp.sin(x * gain), lambda: x / 2)
        if form == 6:
            image = x.reshape(-1, 1, width)
            return lax.conv(image, self.param(1, 1, 3), (1,), "SAME").reshape(x.shape)
        if not self.batch:  # While one row is traced.
            return x
        return x[::-1] if form == 7 else x - x.mean(0) / 2


class Case(cases.Case):
    """Besides its hazards, it may run on a mesh, in blocks, or with its products hoisted."""

    is_taken = False  # Whether the kernel must take it.

    def draw_hazards(self, seed):
        others = self.rng.choice(HAZARDS, self.pick([0, 0, 1, 1, 2]))
        return dict.fromkeys([HAZARDS[seed % len(HAZARDS)], *map(str, others)])

    def choose(self, seed):
        rng, hazards = self.rng, self.draw_hazards(seed)
        self.hazards = [{"shared": "shared_sizes"}.get(name, name) for name in hazards]
        self.length, self.batch = int(rng.integers(2, 7)), self.pick(BATCHES)
        widths = (self.pick([4, 5, 8]), *(self.pick([self.length, *self.batch]) for _ in range(2)))
        self.order = self.pick(ORDERS[:7] if "rules" in hazards else ORDERS)
        self.is_mapped = bool(self.batch) and rng.random() < 0.2
        self.threads, self.block_bytes = 2, self.pick([None, None, 1, 600, 3000])
        self.hoists_everything, self.drops_ignored = rng.random(2) < 0.5
        can_shard = jax.device_count() > 1 and self.batch[:1] in [(2,), (4,)]
        self.mesh = self.pick([None, "automatic", "explicit", "manual"]) if can_shard else None
        if self.mesh == "manual" and "shared" in hazards:  # Each device would draw the same noise.
            self.mesh = "automatic"

        def shape():
            return self.pick([(self.pick(widths),)] * 5 + [self.batch, (2, self.pick(widths))])

        kinds = ["rows", "rows", "shared"] + ["shared"] * ("shared" in hazards)
        inputs = [(self.pick(kinds), shape()) for _ in range(self.pick([1, 1, 2, 3]))]
        self.design = steps.Design(
            int(rng.integers(2**31)),
            widths,
            (*(shape() for _ in range(self.pick([1, 1, 2]))), *STATES),
            (*inputs, *INPUTS),
            operations=int(rng.integers(0, 5)),
            smooth=False,
            without=cases.beyond_lax_scan(self.order),
        )
        self.masks = self.draw_masks()
        while {"singular", "shared"} & {*hazards} and not {"lengths", "mask"} & {*self.masks}:
            self.masks = self.draw_masks()
        if "rules" in hazards and rng.random() < 0.5:
            self.masks = {}
        is_one_call = not self.masks and self.mesh != "manual"
        self.mixes_rows = is_one_call and not self.is_mapped
        # A rule on a parameter meets the sum over all rows of a call, and a row alone lacks that.
        # Under `vmap`, it is masks that give each row a call of its own. Resets alone do not.
        has_own_call = self.is_mapped and not self.mesh and {*self.masks} != {"resets"}
        self.sums_rows = is_one_call or has_own_call or np.prod(self.batch) == 1

    def __repr__(self):
        names = ("hazards", "mesh", "block_bytes", "hoists_everything", "drops_ignored")
        return f"{super().__repr__()} with {', '.join(f'{n}={getattr(self, n)}' for n in names)}"

    def drawing(self, *arguments):
        return Drawing(self, *arguments)

    def step(self, arrays, row, state, xs):
        with jax.numpy_rank_promotion("allow"):
            drawing = self.drawing(arrays, row, state, xs)
            results = drawing.results()
        self.ignored_outputs = len(drawing.ignored_outputs)
        return results

    def input(self, kind, shape):
        times = rows.spread(np.arange(shape[0], dtype=np.int32), *shape)
        if kind == "key":
            return self.rng.integers(2**32, size=shape, dtype=np.uint32)
        if kind == "poison":
            return np.where(self.rng.random(shape) < 0.3, np.nan, self._normal(shape))
        return {"time": times.copy(), "now": 3 + 2 * times}.get(kind, super().input(kind, shape))

    def _normal(self, shape, scale=0.7):
        """Also the two integers of each row from which `singular` makes its zeros."""
        if scale not in ("slope", "end"):
            return super()._normal(shape, scale)
        masks = {name: self.masks.get(name) for name in ("lengths", "mask")}
        valid = rows.true_steps(self.length, self.batch, **masks)
        end = np.where(valid.all(0), -1, valid.argmin(0)) if scale == "end" else 1
        return np.where(valid.any(0), end, 0).astype(np.int32).reshape(shape)

    def observed(self, results):
        """What the loss ignores is dropped, or only looked at."""
        (*states, total), ys = results
        kept = len(ys) - self.ignored_outputs

        def looked_at(array):
            if self.drops_ignored:
                return jnp.zeros(array.shape, array.dtype)
            return jnp.isnan(array).astype(array.dtype)

        return [*states, looked_at(total)], [*ys[:kept], *map(looked_at, ys[kept:])]

    def lax_scan(self, data, masks):
        step = partial(self.bound_step, data["params"], data["rows"], None)
        return lax.scan(step, data["init"], data["xs"], self.length, **self.options)

    def expected(self, data):
        if self.masks:
            return self.observed(super().expected(data))
        return self.observed(self.mapped(self.lax_scan)(data, {}))

    def ours(self, implementation, data):
        return self.observed(self.on_mesh(partial(self.scan, implementation), data))

    def on_mesh(self, scan, data):
        """`scan(data, masks)`, with the first axis of the batch on two devices."""
        run = self.mapped(scan)
        if self.mesh is None:
            return run(data, self.masks)

        def spec(axis, array):
            return P() if axis is None or array.ndim <= axis else P(*[None] * axis, "rows")

        def specs(axis, arrays):
            return jax.tree.map(partial(spec, axis), arrays)

        arguments = (data, jax.tree.map(jnp.asarray, self.masks))
        given = jax.tree.map(specs, self.batch_axes(), arguments, is_leaf=lambda axis: axis is None)
        results = (P("rows"), P(None, "rows"))
        mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices()[:2])
        if self.mesh == "manual":
            return jax.shard_map(run, mesh=mesh, in_specs=given, out_specs=results)(*arguments)
        shardings = jax.tree.map(partial(jax.NamedSharding, mesh), given)
        arguments = lax.with_sharding_constraint(arguments, shardings)
        if self.mesh == "automatic":
            return run(*arguments)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jax.sharding.explicit_axes(run, axes="rows", in_sharding=given)(*arguments)
