"""Which custom derivatives are linear in the gradient, and so may leave a loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnrnn
from fnrnn._tracing.linearity import has_linear_rules
from tests.tracing.hazards import identity_with

X = np.float32([[0.5, -1.5, 2], [1, 0.25, -0.75]])

LINEAR = {
    "straight through": lambda g, x: g,
    "reversed": lambda g, x: -0.3 * g,
    "stopped": lambda g, x: jnp.zeros_like(g),
    "windowed": lambda g, x: jnp.where(jnp.abs(x) < 1, g, 0),
    "divided": lambda g, x: g / (1 + x * x),
    "centred": lambda g, x: g - g.mean(-1, keepdims=True),
    "projected": lambda g, x: g @ (x.T @ x),
    "compiled": jax.jit(lambda g, x: g * jnp.cos(x)),
}
NOT_LINEAR = {
    "clipped": lambda g, x: jnp.clip(g, -0.1, 0.1),
    "normalised": lambda g, x: g / jnp.linalg.norm(g),
    "its sign": lambda g, x: jnp.sign(g),
    "squared": lambda g, x: g * g,
    "affine": lambda g, x: g + 0.1 * x,
    "constant": lambda g, x: jnp.ones_like(g),
    "guided": lambda g, x: jnp.where(g > 0, g, 0),
    "filled": lambda g, x: jnp.where(x > 0, g, 1),
    "rounded": lambda g, x: g.astype(jnp.bfloat16).astype(g.dtype),
}


def is_called_linear(function):
    return all(map(has_linear_rules, jax.make_jaxpr(function)(X).eqns))


def adds_up(rule):
    a, b = np.random.default_rng(0).standard_normal((2, *X.shape), np.float32)
    return np.allclose(rule(a + b, X), rule(a, X) + rule(b, X), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", LINEAR | NOT_LINEAR)
def test_a_rule_is_called_linear_if_its_gradients_add_up(name):
    rule = (LINEAR | NOT_LINEAR)[name]
    assert is_called_linear(identity_with(rule)) == adds_up(rule) == (name in LINEAR)


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.softplus, fnrnn.gelu])
def test_the_usual_activations_are_linear(function):
    assert is_called_linear(function)


@pytest.mark.parametrize(
    "wrap",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x: lax.cond(x[0, 0] > 0, f, jnp.sin, x),
        lambda f: lambda x: lax.map(f, x),
    ],
    ids=["jit", "checkpoint", "cond", "scan"],
)
def test_a_rule_is_found_at_any_depth(wrap):
    assert is_called_linear(wrap(identity_with(LINEAR["reversed"])))
    assert not is_called_linear(wrap(identity_with(NOT_LINEAR["clipped"])))


def test_a_rule_with_an_effect_must_run_at_every_step():
    assert not is_called_linear(identity_with(lambda g, x: jax.debug.print("{}", g) or g))
