"""The figures. Matplotlib is imported when one is drawn."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fnrnn._optional import require

_PADDING_COLOUR = "0.6"


def heat_maps(
    title: str,
    maps: Mapping[str, tuple[np.ndarray, tuple[float, float]]],
    valid: np.ndarray,
    units: slice,
) -> Any:
    """One panel for each (T, units) array and its bounds, grey where `valid` is false."""
    plt = require("matplotlib.pyplot", "plot")
    widest = max(values[:, units].shape[1] for values, _ in maps.values())
    # In inches, so that each unit gets a row of pixels, up to a few hundred of them.
    panel = min(max(0.2 + widest / 100, 1.25), 3)
    figure, axes = _subplots(len(maps), height=0.9 + panel * len(maps))
    for ax, (name, (values, bounds)) in zip(axes, maps.items(), strict=True):
        shown, values = range(values.shape[1])[units], values[:, units]
        low, high = _limits(values[valid], bounds)
        colours = plt.get_cmap("RdBu_r" if low < 0 else "viridis")
        image = ax.imshow(
            np.ma.masked_where(np.broadcast_to(~valid[:, None], values.shape), values).T,
            cmap=colours.with_extremes(bad=_PADDING_COLOUR),
            vmin=low,
            vmax=high,
            aspect="auto",
            interpolation="nearest",
            extent=(-0.5, len(values) - 0.5, shown[-1] + shown.step / 2, shown[0] - shown.step / 2),
        )
        # Matplotlib would paint these as it paints padding.
        steps, columns = np.nonzero(~np.isfinite(values) & valid[:, None])
        if steps.size:
            ax.plot(steps, np.take(shown, columns), "kx", markersize=3, scalex=False, scaley=False)
        figure.colorbar(image, ax=ax, label=name, pad=0.01, aspect=6 * panel)
        ax.set_ylabel(f"{name}: unit")
        ax.locator_params(integer=True, min_n_ticks=1)
    axes[0].set_title(title, fontsize="medium")
    axes[-1].set_xlabel("step" if valid.all() else "step (grey is padding)")
    return figure


def log_curves(title: str, ylabel: str, curves: Mapping[str, np.ndarray], ax: Any) -> Any:
    """One line for each (T,) array, with gaps where a logarithmic axis cannot show it."""
    if ax is None:
        _, (ax,) = _subplots(1, height=3.5)
    for name, values in curves.items():
        shown = np.where(np.isfinite(values) & (values > 0), values, np.nan)
        # A point between two gaps makes no line, so short or broken curves get markers.
        marker = "." if np.isfinite(shown).sum() < 40 else ""
        ax.plot(shown, linestyle="--" if "reverse" in name else "-", marker=marker, label=name)
    if not any(np.isfinite(line.get_ydata()).any() for line in ax.lines):
        ax.set_ylim(0.1, 10)
    ax.set(xlabel="step", ylabel=ylabel, yscale="log")
    ax.set_title(title, fontsize="medium")
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    ax.grid(visible=True, alpha=0.3)
    ax.legend()
    return ax.figure


def _limits(values: np.ndarray, bounds: tuple[float, float]) -> tuple[float, float]:
    """The bounds, with the largest magnitude in the data in place of an infinite one."""
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    low, high = bounds
    return low if np.isfinite(low) else -largest, high if np.isfinite(high) else largest


def _subplots(count: int, height: float) -> tuple[Any, Any]:
    plt = require("matplotlib.pyplot", "plot")
    figure, axes = plt.subplots(
        count, sharex=True, squeeze=False, figsize=(8, height), layout="constrained"
    )
    if "inline" in plt.get_backend():
        # A notebook shows a cell's value and then every open figure. Closing the figure as it is
        # shown keeps `trace.plot()` on a cell's last line from appearing twice.
        figure._repr_mimebundle_ = partial(_close, figure)
    return figure, axes[:, 0]


def _close(figure: Any, **_: Any) -> None:
    require("matplotlib.pyplot", "plot").close(figure)
