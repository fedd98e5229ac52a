"""Keras on its JAX back end."""

import os
from contextlib import contextmanager

import jax

from tests.checkpoint.models import quietly

os.environ["KERAS_BACKEND"] = "jax"
with quietly():
    import keras

__all__ = ["keras", "quiet_keras"]


@contextmanager
def quiet_keras():
    with quietly(), jax.numpy_rank_promotion("allow"):
        yield
