"""The error of a cloud over time, and the tail of a study's errors."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from .._results import InputError
from .._sup.curve import Curve
from .canvas import canvas, legend, time_axis

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure


def plot_curve(curves: Curve | Mapping[str, Curve], title: str | None = None) -> "Figure":
    """A figure of W₂² against time, from one result of `w2_curve` or from several by label.

    A band shows each curve's error, and a dotted line its value at t = ∞, if that was asked for.

    >>> V, rho0 = gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]])
    >>> curve = gs.w2_curve(V, [[1.0], [2.0], [4.0]], rho0, jnp.linspace(0, 5, 50))
    >>> gs.plot_curve({"three particles": curve}).savefig("curve.png")
    """
    labelled = curves if isinstance(curves, Mapping) else {"": curves}
    if not labelled or not all(isinstance(c, Curve) and c.ts.ndim == 1 for c in labelled.values()):
        raise InputError("`curves` must be a result of w2_curve, or a mapping from labels to them.")
    figure, (axes,) = canvas(1, title)
    lines = []
    for curve in labelled.values():
        ts, value, error = map(np.asarray, (curve.ts, curve.value, curve.error))
        finite = np.isfinite(ts)
        lines += axes.plot(ts[finite], value[finite], marker="." if len(ts) < 20 else "")
        colour, low, high = lines[-1].get_color(), (value - error)[finite], (value + error)[finite]
        axes.fill_between(ts[finite], low, high, color=colour, alpha=0.2, linewidth=0)
        if not finite[-1]:
            axes.axhline(value[-1], color=colour, linestyle=":", linewidth=1)
    time_axis(axes, np.unique(np.concatenate([c.ts for c in labelled.values()])))
    axes.set(yscale="log", ylabel="$W_2^2$")
    if isinstance(curves, Mapping):
        legend(axes, handles=lines, labels=[str(label) for label in labelled])
        for text in axes.get_legend().get_texts():  # pyright: ignore[reportOptionalMemberAccess]
            text.set_parse_math(False)
    return figure


def plot_tail(data: "xr.Dataset", title: str | None = None) -> "Figure":
    """A figure of the tail of a study's sup W₂² at each N, and of its ratio to Theorem 2.4's scale.

    The ratio is the level exceeded with probability e⁻ˣ over r_d(N) + x/N. It should stay bounded.

    >>> data = gs.study(gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]]), [8, 64], 500)
    >>> gs.plot_tail(data).savefig("tail.png")
    """
    if "sup_w2_squared" not in getattr(data, "data_vars", ()):
        raise InputError("`data` must be the dataset of a study.")
    figure, (left, right) = canvas(2, title)
    for size in np.sort(data["N"].to_numpy()):
        row = data.sel(N=size)
        sups, scale = row["sup_w2_squared"].dropna("replicate").to_numpy(), float(row["rate"])
        if len(sups) == 0:
            continue
        ranks = np.unique(np.geomspace(1, len(sups), 300).round().astype(int))
        levels, chances = np.sort(sups)[-ranks], ranks / len(sups)
        left.plot(levels / scale, chances, label=f"N = {size}")
        x = -np.log(chances)
        steady = ranks >= min(5, len(sups))
        right.plot(x[steady], (levels / (scale + x / size))[steady])
    left.set(yscale="log", xlabel=r"$\sup_t W_2^2\ /\ r_d(N)$", ylabel="probability of exceeding")
    right.set(xlabel="x = −log probability", ylabel=r"level / $(r_d(N) + x/N)$", ylim=(0, None))
    legend(left)
    return figure
