"""What the tests need to know to call an operation of a program."""

import inspect

import jax.numpy as jnp


def arity(function):
    if isinstance(function, jnp.ufunc):
        return function.nin
    return sum(p.default is p.empty for p in inspect.signature(function).parameters.values())
