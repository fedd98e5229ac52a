"""The size against which each entry of a tensor is judged, so that no part hides behind another.

Rounding errors are in proportion to the terms of a sum, and not to its result, so a single entry's
own size will not do. But nor will the tensor's largest value, if that is a -1e9 which bans a logit,
or belongs to a feature in other units.
"""

import numpy as np

# Entries that are this many times smaller than the largest are judged again, among themselves.
_STEP = 100


def by_magnitude(sizes: np.ndarray) -> np.ndarray:
    """For each entry, the largest of those that are left when huge ones are set aside.

    It stops at values of about 1, whose rounding reaches the small results of most functions.
    """
    scales = np.full(sizes.shape, scale := sizes.max(initial=0))
    while scale >= _STEP and (rest := sizes < scale / _STEP).any():
        scales[rest] = scale = sizes[rest].max() or 1.0
    return scales


def by_slices(sizes: np.ndarray) -> np.ndarray:
    """For each entry, the smallest of the largest values of its row, its step and its feature."""
    scales = by_magnitude(sizes)
    for axis in range(sizes.ndim):
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        largest = sizes.max(others, keepdims=True, initial=0)
        scales = np.where(largest > 0, np.minimum(scales, largest), scales)
    return scales


def smaller_parts(scales: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """The entries in each band of scales below the top one, and that band's largest scale."""
    if not (top := scales.max(initial=0)):
        return []
    bands = np.floor((np.log(top) - np.log(scales)) / np.log(_STEP))
    parts = (bands == band for band in np.unique(bands[bands > 0]))
    return [(part, float(scales[part].max())) for part in parts]


def evening_out(sizes: np.ndarray) -> np.ndarray:
    """Powers of two that bring huge entries down to about 1, and leave the others alone."""
    scales = by_magnitude(sizes)
    return np.where(scales >= _STEP, np.exp2(-np.ceil(np.log2(np.maximum(scales, 1)))), 1)
