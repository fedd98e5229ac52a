"""How close two results must be."""

import jax
import numpy as np

TOLERANCE = 3e-5  # Of each tensor's largest value.


def assert_close(actual, desired, tolerance=TOLERANCE):
    """Each tensor is within `tolerance` of its largest desired value, and none holds NaN."""

    def check(path, got, want):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        name = jax.tree_util.keystr(path)
        assert got.shape == want.shape, name
        error, largest = np.abs(got - want).max(initial=0), np.abs(want).max(initial=0)
        assert error <= tolerance * largest, f"{name}: off by {error:.3g} of {largest:.3g}"

    jax.tree_util.tree_map_with_path(check, actual, desired)
