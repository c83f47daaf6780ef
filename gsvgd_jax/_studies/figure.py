"""The figure of a study: its error against N, beside r_d(N)."""

from typing import TYPE_CHECKING

import numpy as np

from .summary import NORMAL_975, rate
from .sweeps import parts_of

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_RATES = {1: r"(1+\log\log(e^e+N))/N", 2: r"(1+\log N)^2/N"}
_MEAN = "mean, with 95% interval"


def _describe_one(axes: "Axes", data: "xr.Dataset") -> None:
    """What would crowd the figure of a sweep: the spread of the replicates, and the slope."""
    low, high = data["sup_quantile"].sel(level=[0.05, 0.95]).to_numpy().T
    axes.fill_between(
        data["N"], low, high, alpha=0.15, linewidth=0, label="5% to 95% of replicates"
    )
    if np.isfinite(data["slope_low"]):
        slope, first, last = (float(data[name]) for name in ("slope", "slope_low", "slope_high"))
        axes.set_title(f"slope {slope:.3f}, 95% interval [{first:.3f}, {last:.3f}]", fontsize=10)


def plot_rate(data: "xr.Dataset", title: str | None = None) -> "Figure":
    """A matplotlib figure of a study's E sup W₂² against N, and of its ratio to r_d(N).

    >>> data = gs.study(gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]]), [8, 64], 100)
    >>> gs.plot_rate(data).savefig("rate.png")
    """
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    data, dim = data.sortby("N"), int(data.attrs["dim"])
    sizes = data["N"].to_numpy()
    figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))

    parts = parts_of(data)
    for k, (label, part) in enumerate(parts):
        means, ratios = (part[name].to_numpy() for name in ("sup_mean", "ratio"))
        margin = NORMAL_975 * part["sup_standard_error"].to_numpy()
        colour = colormaps["viridis"](0.85 * k / max(len(parts) - 1, 1)) if label else "C0"
        style = {"fmt": "o-", "capsize": 3, "color": colour}
        named = label if k % -(-len(parts) // 8) == 0 else None
        left.errorbar(sizes, means, margin, label=named if label else _MEAN, **style)
        right.errorbar(sizes, ratios, margin / part["rate"].to_numpy(), **style)
    if len(parts) == 1:
        _describe_one(left, parts[0][1])
    if np.isfinite(ratios := data["ratio"].to_numpy()).any():
        constant = np.exp(np.nanmean(np.log(ratios)))
        grid = np.geomspace(sizes[0], sizes[-1], 64)
        formula = _RATES.get(dim, f"N^{{-2/{dim}}}")
        label = rf"{constant:.3g} $r_{{{dim}}}(N)$,  $r_{{{dim}}}(N)={formula}$"
        left.plot(grid, constant * rate(grid, dim), "k--", linewidth=1, label=label)
        left.set_yscale("log")
    left.set_ylabel(r"$\sup_t\,W_2^2$(particles, mean field)")
    left.legend(frameon=False, loc="lower left")

    right.set_ylabel(rf"mean / $r_{{{dim}}}(N)$")
    right.set_ylim(0, 1.1 * right.get_ylim()[1])
    for axes in (left, right):
        axes.set(xscale="log", xlabel="particles, N")
        if len(sizes) <= 10:
            axes.set_xticks(sizes, [str(size) for size in sizes])
            axes.set_xticks([], minor=True)
        axes.grid(alpha=0.25)

    failed = int(data["failed"].sum())
    heading = title or data.attrs.get("title") or f"{data.attrs.get('potential', 'V')}, d = {dim}"
    note = f" ({failed} failed replicates left out)" if failed else ""
    figure.suptitle(heading + note, parse_math=False, wrap=False)
    return figure
