"""What every figure shares."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def canvas(
    columns: int = 1, title: str | None = None, rows: int = 1, **shared: bool
) -> tuple["Figure", list["Axes"]]:
    """A figure and its panels, by rows. The title is plain text."""
    from matplotlib.figure import Figure

    width = 6.4 if columns == 1 else 10.0
    figure = Figure(figsize=(width, 0.7 + 3.3 * rows), dpi=110, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **shared).ravel())  # pyright: ignore
    for axes in panels:
        axes.grid(alpha=0.25)
    if title:
        figure.suptitle(title, parse_math=False, wrap=False)
    return figure, panels


def legend(axes: "Axes", **options: Any) -> None:
    """A small legend that lets the lines beneath it show."""
    axes.legend(fontsize=8.5, framealpha=0.8, edgecolor="none", **options)


def time_axis(axes: "Axes", ts: np.ndarray) -> None:
    """Label the time, on a log scale if the times are spread over decades."""
    positive = ts[np.isfinite(ts) & (ts > 0)]
    if len(positive) > 2 and positive[-1] > 10 * np.median(positive):
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive[0])))
        axes.set_xlim(left=ts[0])
    axes.set_xlabel("time, t")
