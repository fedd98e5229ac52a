"""Random steps, from every operation that a program has.

A step is drawn while it is traced, from its seed, so it is the same function for any batch axes.
Each operation takes values of about 1, stays inside its domain, and gives values of about 1.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn

import fnrnn


# The derivatives of these are wrong on purpose, so only a program that honours them agrees.
@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


spike.defjvp(lambda x, dx: (spike(*x), dx[0] / (1 + 2 * x[0] ** 2)))


@jax.custom_jvp
def blend(a, b):
    return a * jnp.tanh(b), a - b.mean(-1, keepdims=True)


blend.defjvp(lambda x, d: (blend(*x), (d[0] * jnp.cos(x[1]) - d[1], 0.5 * d[1] * x[0])))


@jax.custom_vjp
def reversed_slope(x, scale):
    return jnp.sin(x) * scale


reversed_slope.defvjp(
    lambda x, scale: (reversed_slope(x, scale), (x, scale)),
    lambda kept, g: (-g * nn.sigmoid(kept[0]) * kept[1], None),
)


@jax.custom_vjp
def gated(a, b):
    return a * b


gated.defvjp(
    lambda a, b: (gated(a, b), (a, b)),
    lambda kept, g: (g * jnp.tanh(kept[1]), (g * kept[0]).mean(-1, keepdims=True) + g),
)


@jax.custom_jvp
def sharpened(x, slope):
    return jnp.tanh(x * slope)


sharpened.defjvp(lambda x, d: (sharpened(*x), d[0] * jnp.cos(x[1]) + (d[1] * x[1] / 2) * x[0]))
CUSTOM_JVP = frozenset({"spike", "blend", "sharpened"})
CUSTOM_VJP = frozenset({"reversed_slope", "gated"})


def same_rank(*arrays):
    """For a custom rule, which JAX traces later, where ranks may not be promoted."""
    rank = max(map(jnp.ndim, arrays))
    return [lax.expand_dims(array, range(rank - jnp.ndim(array))) for array in arrays]


def positive(x):
    return 0.5 + x * x


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 0.1)


def largest(x):
    return x.max(-1, keepdims=True)


SMOOTH = [
    *(jnp.tanh, nn.sigmoid, nn.softplus, nn.silu, nn.log_sigmoid, nn.mish, nn.squareplus, nn.gelu),
    *(nn.identity, jnp.sin, jnp.cos, jnp.negative, jnp.arctan, lax.erf, lax.erfc, fnrnn.gelu),
    *(nn.softmax, nn.log_softmax, layer_norm, jax.checkpoint(jnp.tanh), jax.jit(layer_norm)),
    lambda x: nn.gelu(x, approximate=False),
    lambda x: fnrnn.gelu(x, "tanh"),
    lambda x: fnrnn.gelu(x, implementation="reference"),
    lambda x: nn.log1mexp(1 + positive(x)),
    lambda x: nn.standardize(x, epsilon=0.5),
    lambda x: x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 0.1),
    lambda x: x / jnp.linalg.norm(positive(x), axis=-1, keepdims=True),
    lambda x: x - nn.logsumexp(x, -1, keepdims=True),
    lambda x: x.sum(-1, keepdims=True) / math.sqrt(x.shape[-1]),
    lambda x: jnp.exp(-jnp.square(x)),
    lambda x: jnp.exp2(jnp.sin(x)),
    lambda x: jnp.expm1(jnp.tanh(x)),
    lambda x: jnp.sinh(jnp.tanh(x)) + jnp.cosh(jnp.sin(x)) - jnp.tan(jnp.tanh(x)),
    lambda x: jnp.log(positive(x)),
    lambda x: jnp.log2(positive(x)) - jnp.log10(positive(x)),
    lambda x: jnp.log1p(x * x),
    lambda x: jnp.sqrt(positive(x)),
    lambda x: jnp.cbrt(positive(x)),
    lambda x: jnp.reciprocal(positive(x)),
    lambda x: jnp.tanh(x) ** 3 - 0.1 * positive(x) ** -2 + x**0,
    lambda x: positive(x) ** 0.3 - jnp.sin(x) ** 2.0,
    lambda x: 1.5 ** jnp.cos(x),
    lambda x: 1 - x,
    lambda x: x * 1 + 0,
    lambda x: 0.5 * x + lax.stop_gradient(jnp.sin(x)),
    lambda x: reversed_slope(x, 0.7),
    lambda x: jnp.zeros_like(x) + 0.3,
    lax.stop_gradient,
]
KINKED = [
    *(nn.relu, nn.relu6, nn.leaky_relu, nn.elu, nn.celu, nn.selu, nn.soft_sign, nn.hard_tanh),
    *(nn.hard_sigmoid, nn.hard_silu, nn.sparse_plus, nn.sparse_sigmoid, jnp.abs, largest),
    lambda x: spike(x - 0.1),
    lambda x: x.min(-1, keepdims=True),
    lambda x: x - largest(jnp.abs(x)),
    lambda x: jnp.where(x == largest(x), x, 0.5 * jnp.sin(x)),
    lambda x: jnp.where((x > 0.9).any(-1, keepdims=True) | (x < 0.7).all(-1, keepdims=True), x, -x),
    lambda x: jnp.clip(x, -0.4, 0.6),
    lambda x: lax.clamp(jnp.asarray(-0.3, x.dtype), x, jnp.asarray(0.8, x.dtype)),
    lambda x: jnp.sign(x) * jnp.cos(x),
    lambda x: x - jnp.floor(x + 0.37) + 0.2 * jnp.ceil(x + 0.37),
    lambda x: x + lax.stop_gradient(jnp.round(x + 0.13) - x),
    lambda x: jnp.fmod(x, 0.77) + x % 0.61,
    lambda x: jnp.nan_to_num(x) * jnp.isfinite(x),
]
# The second operand may be narrower than the first, and may lack the batch axes.
SMOOTH_PAIRS = [
    *(jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.multiply),
    lambda a, b: b - a,
    lambda a, b: a * b + b,
    lambda a, b: a / positive(b),
    lambda a, b: b / positive(a),
    lambda a, b: positive(a) ** jnp.tanh(b),
    lambda a, b: jnp.arctan2(a, positive(b)),
    lambda a, b: nn.sigmoid(b) * a + (1 - nn.sigmoid(b)) * jnp.tanh(a),
    lambda a, b: (a * b).mean(-1, keepdims=True),
    jnp.logaddexp,
    lambda a, b: sharpened(*same_rank(a, b)),
    lambda a, b: reversed_slope(*same_rank(a, b)),
    lambda a, b: gated(*jnp.broadcast_arrays(a, b)),
    lambda a, b: jnp.add(*blend(*jnp.broadcast_arrays(a, b))),
    lambda a, b: blend(*jnp.broadcast_arrays(a, b))[1],
]
KINKED_PAIRS = [
    *(jnp.maximum, jnp.minimum, nn.leaky_relu),
    lambda a, b: jnp.maximum(a * b + 0.3, 0.6 * a),
    lambda a, b: largest(a * b + a),
    lambda a, b: jnp.where(a > b, a, 0.5 * b),
    lambda a, b: jnp.where((a <= 0.3) & ~(b >= 0.1), 0.2, a),
    lambda a, b: a * ((a < b) ^ (a != 0)),
    lambda a, b: jnp.clip(a, -positive(b), 0.7 * positive(b)),
    lambda a, b: jnp.where(b > 0.1, 1, -1) * a,
]


class Design(NamedTuple):
    """What a step is drawn from. Shapes are those of one row.

    Attributes:
        widths: Those that it likes.
        inputs: The kind of each, "rows", "shared", "flags" or "counts", and its shape.
        smooth: Whether to keep to operations without kinks. Among very many numbers, one always
            lies so near a kink that float32 takes the other side.
        without: The names of the functions with a custom derivative that it must not use.
    """

    seed: int
    widths: tuple[int, ...]
    states: tuple[tuple[int, ...], ...]
    inputs: tuple[tuple[str, tuple[int, ...]], ...]
    operations: int
    smooth: bool
    without: frozenset[str]


def step(design, arrays, states, xs):
    """One step. `arrays(kind, shape, scale)` gives the next of its "params" or of its "rows"."""
    with jax.numpy_rank_promotion("allow"):
        return Drawing(design, arrays, states, xs).results()


def _flat(array, shape):
    return array.reshape(*array.shape[: array.ndim - len(shape)], math.prod(shape))


class Drawing:
    def __init__(self, design, arrays, states, xs):
        self.design, self.arrays, self.rng = design, arrays, np.random.default_rng(design.seed)
        self.batch = states[0].shape[: states[0].ndim - len(design.states[0])]
        self.dtype = states[0].dtype
        self.states = list(map(_flat, states, design.states))
        self.values, self.shared, self.flags = [], [], []
        for x, (kind, shape) in zip(xs, design.inputs, strict=True):
            if kind == "counts":
                x = x.astype(self.dtype)
            own = {"shared": self.shared, "flags": self.flags}.get(kind, self.values)
            own.append(_flat(x, shape))
        self.values += self.states
        self.unread = list(self.values)

    def results(self):
        kinds = self.kinds()
        for _ in range(self.design.operations):
            self.values.append(self.pick(kinds)())
            self.unread.append(self.values[-1])
        after = [self.new_state(shape) for shape in self.design.states]
        ys = [self.output(after) for _ in range(self.pick([0, 1, 1, 2, 3]))]
        return after, ys

    def kinds(self):
        """The ways to draw a value, each as often as it is likely."""
        common = [self.product, self.unary, self.pair] * 3 + [self.move] * 2
        return [*common, self.gates, self.by_heads, self.zoneout]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def function(self, smooth, kinked):
        while True:
            function = self.pick(smooth if self.design.smooth or self.chance(0.65) else kinked)
            names = getattr(getattr(function, "__code__", None), "co_names", ())
            if self.design.without.isdisjoint(names):
                return function

    def param(self, *shape, scale=0.7):
        return self.arrays("params", shape, scale)

    def value(self, width=None):
        """One with the batch axes. What nothing has read comes first, so that little is dead."""
        if self.unread and self.chance(0.7):
            value = self.unread.pop(self.rng.integers(len(self.unread)))
        else:
            value = self.pick([v for v in self.values if v.shape[-1] == width] or self.values)
        return value if width is None else self.fitted(value, width)

    def fitted(self, value, width):
        own = value.shape[-1]
        if own == width:
            return value
        if self.chance(0.5):
            return self.times_matrix(value, width)
        if own > width:
            start = int(self.rng.integers(own - width + 1))
            return value[..., start : start + width]
        if own == 1:
            return jnp.broadcast_to(value, (*self.batch, width))
        if width % own == 0 and width <= 8 * own:
            return self.pick([jnp.tile, lambda a, n: jnp.repeat(a, n, -1)])(value, width // own)
        if self.chance(0.2):
            return jnp.pad(value, [(0, 0)] * len(self.batch) + [(1, width - own - 1)])
        return jnp.concatenate([value, self.value(width - own)], -1)

    def operand(self, width):
        """Anything that broadcasts to `width`."""
        kinds = [lambda: self.value(width)] * 5 + [
            lambda: self.value(1),
            lambda: self.param(width),
            lambda: nn.softplus(self.param(width)),
            self.param,
            lambda: self.arrays("rows", (self.pick([1, width]),), 0.7),
            lambda: jnp.asarray(0.45, self.dtype),
        ]
        if self.shared:
            kinds += [lambda: self.shared_input(width)] * 2
        return self.pick(kinds)()

    def shared_input(self, width):
        x = self.pick(self.shared)
        return x if x.shape[-1] in (1, width) else x @ self.param(x.shape[-1], width, scale=0.3)

    def times_matrix(self, x, width):
        own, form = x.shape[-1], self.rng.integers(7)
        shape = (own, width) if form < 3 else (width, own)
        weight = self.param(*shape, scale=own**-0.5)
        if form == 0:
            weight = weight * nn.sigmoid(self.param(*shape))
        if form < 3:
            return x @ weight
        if form == 3:
            return x @ weight.T
        if form == 4:
            return jnp.einsum("oi,...i->...o", weight, x)
        if form == 5:
            return jnp.moveaxis(jnp.tensordot(weight, x, (1, x.ndim - 1)), 0, -1)
        return jnp.stack([x @ row for row in weight], -1) if width < 3 else jnp.inner(x, weight)

    def product(self, width=None):
        parts = [self.value() for _ in range(self.pick([1, 1, 2, 3]))]
        if self.chance(0.15):
            parts.append(self.arrays("rows", (self.pick(self.design.widths),), 0.7))
        width = width or self.pick(self.design.widths)
        result = self.times_matrix(jnp.concatenate(parts, -1), width)
        return result + self.param(width) if self.chance(0.5) else result

    def gates(self):
        count, width = self.pick([2, 3, 4]), self.pick(self.design.widths)
        joined = self.product(count * width)
        if self.chance(0.5):
            joined = joined + self.product(count * width)
        if count == 2 and self.chance(0.5):
            return nn.glu(joined)
        if self.chance(0.3):
            stacked = joined.reshape(*self.batch, count, width)
            first, *rest = (stacked[..., index, :] for index in range(count))
        else:
            first, *rest = jnp.split(joined, count, -1)
        self.values += rest
        self.unread += rest[1:]
        return nn.sigmoid(first) * jnp.tanh(rest[0])

    def unary(self):
        return self.function(SMOOTH, KINKED)(self.value())

    def pair(self):
        first = self.value()
        function = self.function(SMOOTH_PAIRS, KINKED_PAIRS)
        return function(first, self.operand(first.shape[-1]))

    def zoneout(self):
        first = self.value()
        if not self.flags:
            return first * (self.arrays("rows", first.shape[-1:], 1) > -0.5)
        flags = self.pick(self.flags)
        flags = flags if flags.shape[-1] == first.shape[-1] else flags[..., :1]
        return jnp.where(flags, first, self.operand(first.shape[-1]))

    def move(self):
        x, form = self.value(), self.rng.integers(6)
        width = x.shape[-1]
        if form == 0 and width < 40:
            return self.pick([x[..., ::-1], x[..., ::2]])
        if form == 1:
            return jnp.roll(x, self.pick([1, 3]), -1)
        if form == 2 and width < 300:
            return jnp.concatenate([x, self.value()], -1)
        if form == 3 and width < 40:
            return lax.collapse(jnp.stack([x, self.value(width)], self.pick([-1, -2])), -2)
        if form == 4:
            start = int(self.rng.integers(width))
            return lax.dynamic_slice_in_dim(x, start, (width - start + 1) // 2, x.ndim - 1)
        return self.fitted(x, self.pick(self.design.widths))

    def by_heads(self):
        heads, size = self.pick([2, 3, 4]), min(self.pick(self.design.widths), 70)
        x = self.value(heads * size).reshape(*self.batch, heads, size)
        form, new = self.rng.integers(6), min(self.pick(self.design.widths), 70)
        if form == 0:
            x = jnp.einsum("...hi,hio->...ho", x, self.param(heads, size, new, scale=size**-0.5))
        elif form == 1:
            weight = self.param(2, heads, new, size, scale=size**-0.5)
            a, b = jnp.einsum("ghoi,...hi->g...ho", weight, x)
            x = a * nn.sigmoid(b)
        elif form == 2:
            x = x * self.param(heads, 1) + self.value(heads)[..., None]
        elif form == 3 and heads * size < 100:
            x = self.pick([x.swapaxes(-1, -2), x.mean(-2, keepdims=True)])
        else:
            reductions = [nn.softmax, layer_norm, lambda x: x.mean(-1, keepdims=True)]
            x = self.function(reductions, [largest, lambda x: x - largest(x)])(x)
        return lax.collapse(x, -2)

    def new_state(self, shape):
        width, form = math.prod(shape), self.rng.integers(8)
        if form == 0:  # One of the old states, perhaps its own.
            new = self.fitted(self.pick(self.states), width)
        elif form < 3:
            new = self.value(width)
        else:
            new = jnp.tanh(self.value(width) + self.operand(width))
        new = new if form > 2 or not self.design.smooth else jnp.sin(new)
        self.values.append(new)
        return new.reshape((*self.batch, *shape))

    def output(self, after):
        form = self.rng.integers(8)
        if form < 3:
            return self.pick(after)
        if form == 3:
            return self.value().mean(-1)
        return self.pick(self.values) if form == 4 else self.value()
