"""The interval plot of a fit."""

import textwrap
from typing import TYPE_CHECKING

import numpy as np

from .._results import InputError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MAX_ROWS, _MAX_NAME = 120, 40
# Rows share an axis while the largest is at most this many times the smallest.
_COMPARABLE = 30


def plot_intervals(summary: "pd.DataFrame", title: str = "") -> "Figure":
    """A matplotlib figure of the means and intervals in `Fit.summary()`, or in some of its rows.

    Where the parameters' sizes differ too much for one axis, each row gets its own scale around a
    shared zero. At most 120 rows are drawn.

    >>> found = gs.fit(gs.Quadratic([3.0], [[0.25]]))
    >>> gs.plot_intervals(found.summary()).savefig("intervals.png")
    """
    from matplotlib.figure import Figure

    if np.shape(summary)[1:] != (4,) or not len(summary):
        raise InputError("`summary` must hold rows of the table that `Fit.summary()` returns.")
    shown = summary.iloc[:_MAX_ROWS]
    mean, _, low, high = shown.to_numpy().T
    sizes, places = np.abs([mean, low, high]).max(axis=0), np.arange(len(shown))
    shared = sizes.max() <= _COMPARABLE * sizes.min()
    unit = 1.0 if shared else np.where(sizes > 0, sizes, 1)

    figure = Figure(figsize=(9, 1.5 + 0.26 * len(shown)), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.axvline(0, color="k", linewidth=0.8)
    axes.hlines(places, low / unit, high / unit, linewidth=2)
    axes.plot(mean / unit, places, "o", markersize=5, markerfacecolor="white")
    names = [n if len(n) <= _MAX_NAME else n[: _MAX_NAME - 1] + "…" for n in map(str, shown.index)]
    axes.set_yticks(places, names, parse_math=False)
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.grid(axis="y", alpha=0.25)
    numbers = [f"{m:.4g}  [{a:.4g}, {b:.4g}]" for m, a, b in zip(mean, low, high, strict=True)]
    right = axes.secondary_yaxis("right")
    right.set_yticks(places, numbers, fontsize=9)
    right.tick_params(length=0)

    label = f"mean, and interval from {shown.columns[2]} to {shown.columns[3]}"
    if not shared:
        axes.set(xlim=(-1.05, 1.05), xticks=[0])
        label += "; each row has its own scale"
    if len(shown) < len(summary):
        label += f"\nthe first {len(shown)} of {len(summary)} parameters"
    axes.set_xlabel(label)
    figure.suptitle(textwrap.fill(title, 95, max_lines=2), fontsize=10, parse_math=False)
    return figure
