"""The figures. Matplotlib is imported when one is drawn."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from fnrnn._base.optional import require
from fnrnn._base.tables import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MASKED_COLOUR = "0.6"
_MOST_LABELS = 72
_PLAIN: dict[str, Any] = {
    "parse_math": False,
    "usetex": False,
}  # Names and labels are the user's text.


class Timeline(NamedTuple):
    """The steps of the rows that are drawn: (T, rows) booleans, and the user's label for each."""

    valid: np.ndarray
    resets: np.ndarray
    labels: Sequence[object] | None

    def mark(self, ax: Axes) -> None:
        """A dashed line before each reset, which is fainter if only some rows have it."""
        for step in np.flatnonzero(self.resets.any(axis=1)):
            share = self.resets[step].sum() / self.valid[step].sum()
            halo = require("matplotlib.patheffects", "plot").withStroke(
                linewidth=2.5, foreground="w"
            )
            style = {"linestyle": "--", "linewidth": 1, "alpha": 0.3 + 0.7 * share}
            ax.axvline(step - 0.5, color="k", path_effects=[halo], gid="reset", **style)

    def label(self, ax: Axes) -> None:
        keys = [] if self.valid.any(axis=1).all() else ["grey is masked or padding"]
        if (self.resets.any(axis=1, keepdims=True) & self.valid & ~self.resets).any():
            keys.append("a dashed line is a reset in some rows")
        elif self.resets.any():
            keys.append("a dashed line is a reset")
        ax.set_xlabel(f"step ({'; '.join(keys)})" if keys else "step")
        if self.labels is None:
            return ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        steps = range(0, len(self.labels), -(-len(self.labels) // _MOST_LABELS))
        texts = [printable(str(self.labels[step])) for step in steps]
        is_crowded = len(texts) * max(map(len, texts)) > _MOST_LABELS
        ax.set_xticks(steps, texts, rotation=90 if is_crowded else 0, fontsize="small", **_PLAIN)


def timeline(valid: np.ndarray, resets: np.ndarray, labels: Sequence[object] | None) -> Timeline:
    if labels is not None and not hasattr(labels, "__len__"):
        raise TypeError(f"labels must be a sequence, but got {type(labels).__name__}.")
    if labels is not None and len(labels) != len(valid):
        raise ValueError(
            f"labels must have one entry for each of {len(valid)} steps, but has {len(labels)}."
        )
    return Timeline(valid, resets, None if labels is None else list(labels))


def heat_maps(
    title: str,
    maps: Mapping[str, tuple[np.ndarray, tuple[float, float]]],
    steps: Timeline,
    units: slice,
    ax: Any,
) -> Figure:
    """One panel for each (T, units) array and its bounds."""
    plt, valid = require("matplotlib.pyplot", "plot"), steps.valid[:, 0]
    widest = max(values[:, units].shape[1] for values, _ in maps.values())
    # In inches, so that each unit gets a row of pixels, up to a few hundred of them.
    panel = min(max(0.2 + widest / 100, 1.25), 3)
    axes = _subplots(len(maps), 0.9 + panel * len(maps)) if ax is None else _panels(ax, len(maps))
    for ax, (name, (values, bounds)) in zip(axes, maps.items(), strict=True):
        chosen = units if range(values.shape[1])[units] else slice(None)
        shown, values = range(values.shape[1])[chosen], values[:, chosen].astype(np.float64)
        low, high = _limits(values[valid], bounds)
        colours = plt.get_cmap("RdBu_r" if low < 0 else "viridis")
        image = ax.imshow(
            np.ma.masked_where(np.broadcast_to(~valid[:, None], values.shape), values).T,
            cmap=colours.with_extremes(bad=_MASKED_COLOUR),
            vmin=low,
            vmax=high,
            aspect="auto",
            interpolation="nearest",
            extent=(-0.5, len(values) - 0.5, shown[-1] + shown.step / 2, shown[0] - shown.step / 2),
        )
        # Matplotlib would paint these as it paints padding.
        times, columns = np.nonzero(~np.isfinite(values) & valid[:, None])
        if times.size:
            ax.plot(times, np.take(shown, columns), "kx", markersize=3, scalex=False, scaley=False)
        steps.mark(ax)
        ax.figure.colorbar(image, cax=ax.inset_axes((1.01, 0.06, 0.02, 0.88)))
        ax.set_ylabel(printable(f"{name}: unit"), **_PLAIN)
        ax.locator_params(integer=True, min_n_ticks=1, nbins="auto")
        ax.tick_params(bottom=ax is axes[-1], labelbottom=ax is axes[-1])
    axes[0].set_title(printable(title), fontsize="medium", **_PLAIN)
    steps.label(axes[-1])
    return cast("Figure", axes[0].figure)


def log_curves(
    title: str, ylabel: str, curves: Mapping[str, np.ndarray], steps: Timeline, ax: Any
) -> Figure:
    """One line for each (T,) array. What a logarithmic axis cannot show is marked at its edges."""
    (ax,) = _subplots(1, height=3.5) if ax is None else _panels(ax, 1)
    real, keys = steps.valid.any(axis=1), {}
    for index, (name, values) in enumerate(curves.items()):
        shown = np.where(np.isfinite(values) & (values > 0), values, np.nan)
        # A point between two gaps makes no line, so short or broken curves get markers.
        marker = "." if len(shown) < 40 or np.isnan(shown).any() else ""
        style = "--" if "reverse" in name else "-"
        (line,) = ax.plot(shown, linestyle=style, marker=marker, markersize=4, label=name)
        edges = {
            "zero": (values == 0, 0.02 + 0.035 * index, "v"),
            "NaN or infinite": (~np.isfinite(values), 0.98 - 0.035 * index, "x"),
        }
        for key, (flags, height, symbol) in edges.items():
            if (times := np.flatnonzero(flags & real)).size:
                place = {"transform": ax.get_xaxis_transform(), "scaley": False, "gid": key}
                marks = {"color": line.get_color(), "markersize": 4, **place}
                ax.plot(times, np.full(times.shape, height), symbol, **marks)
                keys[key] = symbol
    if not any(np.isfinite(line.get_ydata()).any() for line in ax.lines if not line.get_gid()):
        ax.set_ylim(0.1, 10)
    for first, end in np.flatnonzero(np.diff(~real, prepend=False, append=False)).reshape(-1, 2):
        ax.axvspan(
            first - 0.5, end - 0.5, color=_MASKED_COLOUR, alpha=0.4, linewidth=0, gid="masked"
        )
    steps.mark(ax)
    ax.set(yscale="log", xlim=(-0.5, len(steps.valid) - 0.5))
    ax.set_ymargin(0.05 + 0.05 * len(curves) if keys else 0.05)
    ax.set_ylabel(printable(ylabel), **_PLAIN)
    ax.set_title(printable(title), fontsize="medium", **_PLAIN)
    steps.label(ax)
    ax.grid(visible=True, alpha=0.3)
    line_of = require("matplotlib.lines", "plot").Line2D
    marks = [line_of([], [], color="0.3", linestyle="", marker=m, label=k) for k, m in keys.items()]
    ax.legend(handles=[*ax.get_legend_handles_labels()[0], *marks])
    return ax.figure


def _panels(ax: Any, count: int) -> list[Any]:
    """The user's axes. A single one is divided, if several are needed."""
    axes = list(np.ravel(ax))
    if not all(isinstance(panel, require("matplotlib.axes", "plot").Axes) for panel in axes):
        raise TypeError(f"ax must be Matplotlib's Axes, but got {type(axes[0]).__name__}.")
    if len(axes) == 1 < count:
        axes[0].set_axis_off()
        boxes = [(0, 1 - (index + 0.92) / count, 0.97, 0.92 / count) for index in range(count)]
        return [axes[0].inset_axes(box) for box in boxes]
    if len(axes) != count:
        raise ValueError(f"ax must be one Axes, or {count} of them, but has {len(axes)}.")
    return axes


def _limits(values: np.ndarray, bounds: tuple[float, float]) -> tuple[float, float]:
    """The bounds, with the largest magnitude in the data in place of an infinite one."""
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    low, high = bounds
    return low if np.isfinite(low) else -largest, high if np.isfinite(high) else largest


def _subplots(count: int, height: float) -> list[Axes]:
    plt = require("matplotlib.pyplot", "plot")
    figure, axes = plt.subplots(
        count, sharex=True, squeeze=False, figsize=(8, height), layout="constrained"
    )
    if "inline" in plt.get_backend():
        # A notebook shows a cell's value and then every open figure. Closing the figure as it is
        # shown keeps `trace.plot()` on a cell's last line from appearing twice.
        figure._repr_mimebundle_ = partial(_close, figure)
    return list(axes[:, 0])


def _close(figure: Figure, **_: object) -> None:
    require("matplotlib.pyplot", "plot").close(figure)
