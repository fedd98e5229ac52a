"""Random steps of the kinds that people write around a cell. Each has a few of these:

| Kind | What the step holds |
|---|---|
| sampled | `argmax`, draws, `one_hot`, embeddings, and a token among its states |
| integers | Arithmetic on integers of any size |
| indexed | Reads and writes at constant and at computed indices, some out of range |
| matrices | Attention, outer products, and sums along any axis of a row |
| control | Inner loops and `cond`, with NaN in the branch that is not taken |
| complex_numbers | Complex arithmetic and products |
| halves | bfloat16 and float16, on numbers that those hold exactly |
| apart | A counter among its states, and outputs and totals that no program can compute |

Its states may lie in any layout. Some steps also have one of the hazards of `hazards`.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

import fnrnn
from tests.tracing import hazards, steps

KINDS = (
    *("sampled", "integers", "indexed", "matrices"),
    *("control", "complex_numbers", "halves", "apart"),
)
SIZES = [1, 2, 3, 5, 8, 9, 16, 17, 35, 70]
# The token and the counter, which come before the states that `hazards` adds.
TOKEN, COUNTER = -4, -3


class Drawing(hazards.Drawing):
    def __init__(self, case, arrays, row, states, xs):
        self.token, self.counter = (states[i].astype(np.int32) for i in (TOKEN, COUNTER))
        self.readouts = []
        design = case.design._replace(states=case.design.states[:-2])
        super().__init__(case, arrays, row, [*states[:TOKEN], *states[-2:]], xs, design)

    def results(self):
        after, ys = super().results()
        integers = [array.astype(self.dtype) for array in (self.token, self.counter + 1)]
        return [*after[:-2], *integers, *after[-2:]], [*self.readouts, *ys]

    def size(self, most=70):
        return self.pick([size for size in SIZES if size <= most])

    def matrix(self, *shape):
        """One for each row: of the states, or fixed."""
        if self.chance(0.5):
            return self.arrays("rows", shape, 0.7)
        return self.value(math.prod(shape)).reshape(*self.batch, *shape)

    def choice(self, count):
        """An index for each row, which depends on the states."""
        scores = self.product(count)
        return scores.argmax(-1) if self.chance(0.7) else scores.argmin(-1)

    def sampled(self):
        count, width, form = self.size(), self.pick(self.design.widths), self.rng.integers(5)
        token = self.choice(count).astype(np.int32)
        if form == 0:
            noise = jax.random.gumbel(self.key, (count,), np.float32).astype(self.dtype)
            token = (self.product(count) + noise).argmax(-1).astype(np.int32)
        if self.chance(0.5):
            token, self.token = self.token, jnp.where(self.now % 3 == 0, self.now - 6, token)
        if form == 1:
            return self.product_of(nn.one_hot(token, count, dtype=self.dtype))
        if form == 2:
            pair = jnp.stack([token, self.choice(count).astype(np.int32)], -1)
            return lax.collapse(self.param(count, width)[pair], -2)
        if form == 3:
            return jnp.take(self.param(count, width), token, 0, fill_value=0.3)
        # With no mode, JAX's gradient past the end differs between one row and a batch.
        return jnp.asarray(self.param(count, width)).at[token].get(mode="clip")

    def integers(self):
        small, large = self.choice(7).astype(np.int32), self.token * 16_777_259 + self.now
        dtype = self.pick([np.int32, np.int32, np.uint32, np.int8, np.uint8, np.int16])
        a, b = (self.pick([small, large, small - 3, -large]).astype(dtype) for _ in range(2))
        functions = [jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum]
        functions += [lambda a, b: jnp.where(a < b, a, b + 1), lambda a, b: abs(a) * (a != b)]
        functions += [lambda a, b: a // 5 + jnp.stack([a, b], -1).at[..., 0].add(b).sum(-1, dtype)]
        result = self.pick(functions)(a, b) % 13
        flags = self.value() > 0.1
        others = [
            small // 2,
            flags.sum(-1),
            jnp.clip((5 * self.value(1)[..., 0]).astype(dtype), 0, 3),
        ]
        return jnp.stack([result.astype(self.dtype), self.pick(others).astype(self.dtype)], -1) / 9

    def indexed(self):
        count, width, form = self.size(17), self.size(9), self.rng.integers(10)
        table, new = self.matrix(count, width), self.value(width)
        index = self.pick([self.choice(count), self.choice(count + 3) - 1, self.now % count - 1])
        several = self.rng.integers(-count, count, self.size(9))
        if form == 0:
            table = jnp.take_along_axis(table, index[..., None, None], -2, fill_value=0.2)
        elif form == 1:
            table = table[..., self.pick([several, jnp.arange(count)[::-1], self.time % count]), :]
            return table.reshape(*self.batch, -1)
        elif form == 2:
            table = self.pick([table.at[..., int(several[0]), :].set, table.at[..., 0, :].add])(new)
        elif form == 3:
            terms = self.value(len(several))[..., None]
            table = table.at[..., several, :].add(
                jnp.broadcast_to(terms, (*terms.shape[:-1], width))
            )
        elif form == 4:
            places = self.rng.permutation(width)[: (width + 1) // 2]
            table = table.at[..., places].set(self.matrix(count, len(places)))
        elif form == 5:
            table = lax.cumsum(table, table.ndim - self.pick([1, 2]), self.chance(0.5)) / 3
        elif form == 6:
            table = lax.dynamic_update_slice_in_dim(table, new[..., None, :], self.time - 1, -2)
        else:
            by_row = [
                lambda table, index, new: table.at[index].set(new),
                lambda table, index, new: table.at[index].add(new, mode="clip"),
                lambda table, index, new: table.at[jnp.stack([index, index * 0]), 0].add(new[0]),
                lambda table, index, new: table[index][None] * new,
                lambda table, index, _: lax.dynamic_slice_in_dim(table, index, (count + 1) // 2),
            ]
            function = self.pick(by_row)
            for _ in self.batch:
                function = jax.vmap(function)
            table = function(table, index, new)
        return lax.collapse(table, -2)

    def matrices(self):
        rows, columns, form = self.size(17), self.size(), self.rng.integers(8)
        matrix, query, weights = self.matrix(rows, columns), self.value(columns), self.value(rows)
        if form == 0:
            scores = jnp.einsum("...h,...sh->...s", query, matrix) / math.sqrt(columns)
            real = (self.arrays("rows", (rows,), 1) > 0) | (np.arange(rows) == 0)
            weights = nn.softmax(jnp.where(real, scores, -np.inf))
            return jnp.einsum("...s,...sh->...h", weights, matrix)
        if form == 1:
            return jnp.tanh(matrix + query[..., None, :]) @ self.param(columns, scale=columns**-0.5)
        if form == 2:
            outer = jnp.einsum("...i,...j->...ij", weights, query)
            return lax.collapse(0.5 * matrix + outer, -2)[..., :90]
        if form == 3:
            spread = matrix * self.pick([weights[..., None], query[..., None, :]])
            spread = spread + self.pick([weights[..., None], query[..., None, :], matrix])
            return self.function([jnp.mean], [jnp.max, jnp.min])(spread, self.pick([-1, -2]))
        if form == 4:
            other = self.matrix(columns, self.size(5))
            return lax.collapse(matrix @ other, -2) / math.sqrt(columns)
        if form == 5:
            memory = self.matrix(rows, 2, 9)
            scores = jnp.einsum("...hd,...shd->...hs", self.matrix(2, 9), memory) / 3
            return lax.collapse(jnp.einsum("...hs,...shd->...hd", nn.softmax(scores), memory), -2)
        if form == 6 and self.case.batch_is_seen:
            weight = self.param(columns, self.size(9), scale=columns**-0.5)
            return lax.collapse(matrix @ weight, -2)
        return lax.collapse(nn.softmax(matrix, -2).swapaxes(-1, -2), -2)[..., :90]

    def control(self):
        x, form = self.value(), self.rng.integers(5)
        width = x.shape[-1]
        weight, gain = self.param(width, width, scale=width**-0.5), self.param(width)
        if form == 0:
            return lax.fori_loop(0, 3, lambda i, h: h + jnp.tanh(h @ weight + i) / 3, x)
        if form == 1:
            turns = jnp.stack([gain, gain**2])
            body = lambda h, g: (jnp.sin(h * g), h @ weight)  # noqa: E731
            last, each = lax.scan(body, x, turns, reverse=self.chance(0.5))
            return last + each[0] - each[1] / 2
        if form == 2:  # Each side has no value where the other is taken.
            sign = (1 - 2 * (self.time % 2)).astype(self.dtype) * steps.positive(x)
            even, odd = lambda: jnp.log(sign) @ weight, lambda: jnp.sqrt(-sign) * gain
            return lax.cond(self.time % 2 == 0, even, odd)
        if form == 3:  # The second is never taken.
            branches = [
                jnp.sin,
                lambda x: x * jnp.sqrt(-steps.positive(gain)),
                lambda x: x @ weight,
            ]
            return lax.switch(2 * (self.time % 3) - 1 + (self.time % 3 == 1), branches, x)
        return lax.cond(self.time > 1, lambda x: jnp.tanh(x @ weight + gain), lambda x: x, x)

    def complex_numbers(self):
        width = self.size(17)

        def number(make):
            return lax.complex(make(), make())

        z, w = (number(partial(self.value, width)) for _ in range(2))
        weight = number(partial(self.param, width, width, scale=width**-0.5))
        functions = [
            lambda: z * w - jnp.conj(z),
            lambda: z / (2 + 1j * w.real),
            lambda: jnp.exp(1j * self.param(width) - w.real**2) * z,
            lambda: z @ weight + w.imag @ weight,
            lambda: z @ weight.real + (z * w).mean(-1, keepdims=True),
            lambda: jnp.where(abs(z) > 0.8, z**2 / 2, w) + jnp.log(3 + 1j * z.real),
        ]
        result = self.pick(functions)()
        return self.pick([result.real, result.imag, abs(result + 3) - 3])

    def halves(self):
        x, half = self.value(), self.pick([jnp.bfloat16, jnp.float16])
        exact = (jnp.rint(2 * jnp.tanh(lax.stop_gradient(x)) + 0.1) / 2).astype(half)
        weight = jnp.sign(lax.stop_gradient(self.param(x.shape[-1], 1))).astype(half)
        total = nn.relu(exact[..., :20] @ weight[:20]) + exact * exact
        return x + jnp.where(total > 0.5, total, 0.25).astype(self.dtype) / 8

    def apart(self):
        x, form = self.value(), self.rng.integers(4)
        if form == 0:
            self.readouts.append(jnp.sort(x) * self.param(x.shape[-1]))
        if form == 1:
            self.readouts += [jnp.cumprod(jnp.tanh(self.product()), -1), x]
        if form == 2:
            self.total = self.total + lax.top_k(self.product(), 1)[0][..., 0]
        if form == 3 and self.shared:  # Beside the total, so that it is read in that one's loop.
            terms = self.total[..., None] + jnp.sin(self.pick(self.shared))
            self.total = jnp.sin(jnp.sort(terms)[..., 0])
        if form == 3 and self.case.mixes_rows and self.batch:
            self.total = self.total + x.mean()
        return x + jnp.sin(self.counter.astype(self.dtype))[..., None]


class Case(hazards.Case):
    """Its `layouts` give each float state's place for the batch, or "complex"."""

    def draw_hazards(self, seed):
        drawn = self.rng.choice(KINDS, self.pick([0, 1, 1, 2]))
        others = self.pick([[], [], [], ["ignored"], ["singular"], ["rules"], ["shared"]])
        return dict.fromkeys([KINDS[seed % len(KINDS)], *map(str, drawn), *others])

    def choose(self, seed):
        super().choose(seed)
        own, added = self.design.states[:-2], self.design.states[-2:]
        self.design = self.design._replace(states=(*own, (), (), *added))
        self.batch_is_seen = math.prod(self.batch) > 1 and not self.is_mapped and not self.mesh
        self.is_taken = {*self.hazards} <= {*KINDS} and self.mesh in (None, "automatic")
        may_move = self.mixes_rows and not self.mesh
        self.layouts = [
            self.pick([0, "complex", *[len(shape)] * 2 * may_move, 1 * may_move]) for shape in own
        ]

    def __repr__(self):
        return f"{super().__repr__()}, layouts={self.layouts}"

    def drawing(self, *arguments):
        return Drawing(self, *arguments)

    def held(self, states):
        """The states as the scan holds them."""

        def held(state, layout, shape):
            rank = state.ndim - len(shape)
            if layout == "complex":
                return lax.complex(state, state) * 0.5
            return jnp.moveaxis(
                state, range(rank), range(min(layout, len(shape)), min(layout, len(shape)) + rank)
            )

        floats = list(map(held, states, self.layouts, self.design.states))
        return [*floats, *(states[i].astype(np.int32) for i in (TOKEN, COUNTER)), *states[-2:]]

    def plain(self, states):
        """Undo `held`."""

        def plain(state, layout, shape):
            rank = state.ndim - len(shape)
            if layout == "complex":
                return state.real + state.imag
            first = min(layout, len(shape))
            return jnp.moveaxis(state, range(first, first + rank), range(rank))

        floats = list(map(plain, states, self.layouts, self.design.states))
        integers = [states[i].astype(floats[0].dtype) for i in (TOKEN, COUNTER)]
        return [*floats, *integers, *states[-2:]]

    def scan(self, implementation, data, masks):
        def step(states, xs):
            after, ys = self.bound_step(data["params"], data["rows"], None, self.plain(states), xs)
            return self.held(after), ys

        final, ys = fnrnn.scan(
            step,
            *(self.held(data["init"]), data["xs"], self.length),
            reset_state=data["reset_state"] and self.held(data["reset_state"]),
            checkpoint_every=self.checkpoint_every,
            implementation=implementation,
            **(self.options | masks),
        )
        return self.plain(final), ys

    def expected(self, data):
        def whole(states):
            return states and [*states[:TOKEN], *map(jnp.trunc, states[TOKEN:-2]), *states[-2:]]

        return super().expected(
            data | {name: whole(data[name]) for name in ("init", "reset_state")}
        )
