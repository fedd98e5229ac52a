"""Ensembles and half types as problems, with their results from PyTorch in float64."""

import re
from dataclasses import replace

import jax
import numpy as np

import fnrnn
from tests import oracle
from tests.oracle import assert_close


def ensemble(case, count, shares):
    """A function that gives each member's outputs and gradients, and what it must give."""
    cases = [replace(case, seed=seed) for seed in range(count)]
    params = [oracle.draw(cases[0] if shares else own)[0][2] for own in cases]

    def stacked(trees):
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees)

    def varying(own):
        (x, hx, _), options, cotangents = oracle.draw(own)
        return x, hx, {k: v for k, v in options.items() if isinstance(v, np.ndarray)}, cotangents

    def expected(own, params):
        return oracle.expected_of(own, (*oracle.draw(own)[0][:2], params))

    def member(params, own):
        x, hx, masks, cotangents = own
        run = getattr(fnrnn, case.mode)
        outputs, vjp = jax.vjp(lambda *a: run(*a, **masks, implementation="native"), x, hx, params)
        return outputs, vjp(cotangents)

    run = jax.jit(jax.vmap(member, (None if shares else 0, 0)))
    arguments = params[0] if shares else stacked(params), stacked(map(varying, cases))
    return lambda: run(*arguments), stacked(map(expected, cases, params))


def halves(case, dtype, implementation="native"):
    """A function that runs a case on weights of a half type, and a check of what it gives.

    The input is float32. A few weights are subnormal as float16.
    """
    (x, hx, params), _, cotangents = oracle.draw(case)
    params = {name: value.astype(dtype) for name, value in params.items()}
    params["weight_ih_l0"][:, 0] *= dtype(2**-12)
    x = x * np.where(np.arange(x.shape[-1]), 1, 2**12).astype(np.float32)
    layer = oracle.function(case, implementation)
    widened = {name: value.astype(np.float32) for name, value in params.items()}
    outputs, gradients = oracle.expected_of(case, (x, hx, widened))

    @jax.jit
    def run(*arrays):
        return layer(*arrays), jax.vjp(layer, *arrays)[1](cotangents)

    def check(results):
        assert_close((results[0], results[1][:2]), (outputs, gradients[:2]))
        assert {gradient.dtype for gradient in results[1][2].values()} == {np.dtype(dtype)}
        assert_close(results[1][2], gradients[2], jax.numpy.finfo(dtype).eps)

    return lambda: run(x, hx, params), check


def kernel_calls(function, *arguments):
    return re.findall(r"custom_call @fnrnn_layer.*", jax.jit(function).lower(*arguments).as_text())
