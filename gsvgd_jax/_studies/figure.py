"""The figure of a study: its error against N, beside r_d(N)."""

from typing import TYPE_CHECKING

import numpy as np

from .summary import NORMAL_975, rate

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

_RATES = {1: r"(1+\log\log(e^e+N))/N", 2: r"(1+\log N)^2/N"}


def plot_rate(data: "xr.Dataset", title: str | None = None) -> "Figure":
    """A matplotlib figure of a study's E sup W₂² against N, and of its ratio to r_d(N).

    >>> data = gs.study(gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]]), [8, 64], 100)
    >>> gs.plot_rate(data).savefig("rate.png")
    """
    from matplotlib.figure import Figure

    data, dim = data.sortby("N"), int(data.attrs["dim"])
    sizes, means, ratios = (data[name].to_numpy() for name in ("N", "sup_mean", "ratio"))
    margin = NORMAL_975 * data["sup_standard_error"].to_numpy()
    figure = Figure(figsize=(10, 4.2), dpi=130, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))

    low, high = data["sup_quantile"].sel(level=[0.05, 0.95]).to_numpy().T
    left.fill_between(sizes, low, high, alpha=0.15, linewidth=0, label="5% to 95% of replicates")
    left.errorbar(sizes, means, margin, fmt="o-", capsize=3, label="mean, with 95% interval")
    if np.isfinite(ratios).any():
        constant = np.exp(np.nanmean(np.log(ratios)))
        grid = np.geomspace(sizes[0], sizes[-1], 64)
        formula = _RATES.get(dim, f"N^{{-2/{dim}}}")
        label = rf"{constant:.3g} $r_{{{dim}}}(N)$,  $r_{{{dim}}}(N)={formula}$"
        left.plot(grid, constant * rate(grid, dim), "k--", linewidth=1, label=label)
        left.set_yscale("log")
    left.set_ylabel(r"$\sup_t\,W_2^2$(particles, mean field)")
    if np.isfinite(data["slope_low"]):
        slope, first, last = (float(data[name]) for name in ("slope", "slope_low", "slope_high"))
        left.set_title(f"slope {slope:.3f}, 95% interval [{first:.3f}, {last:.3f}]", fontsize=10)
    left.legend(frameon=False, loc="lower left")

    right.errorbar(sizes, ratios, margin / data["rate"].to_numpy(), fmt="o-", capsize=3)
    right.set_ylabel(rf"mean / $r_{{{dim}}}(N)$")
    right.set_ylim(0, 1.1 * right.get_ylim()[1])
    for axes in (left, right):
        axes.set(xscale="log", xlabel="particles, N")
        if len(sizes) <= 10:
            axes.set_xticks(sizes, [str(size) for size in sizes])
            axes.set_xticks([], minor=True)
        axes.grid(alpha=0.25)

    failed = int(data["failed"].sum())
    heading = title or f"{data.attrs['potential']}, d = {dim}"
    note = f" ({failed} failed replicates left out)" if failed else ""
    figure.suptitle(heading + note, parse_math=False, wrap=False)
    return figure
