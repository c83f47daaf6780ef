"""The statistics of a study, for each N and across them."""

import math
from typing import TYPE_CHECKING

import numpy as np

from .._results import NAMES, RESULTS

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
NORMAL_975 = 1.959963984540054


def rate(n: object, dim: int) -> np.ndarray:
    """r_d(N) of (2.11), the order of E sup W₂² for iid clouds of `n` points.

    It is (1 + log log(eᵉ + N)) / N for d = 1, (1 + log N)² / N for d = 2, and N^(-2/d) above.

    >>> round(float(gs.rate(1000, dim=3)), 9)
    0.01
    """
    size = np.asarray(n, float)
    if dim == 1:
        return (1 + np.log(np.log(math.e**math.e + size))) / size
    return (1 + np.log(size)) ** 2 / size if dim == 2 else size ** (-2 / dim)


def _statistics(sups: np.ndarray) -> np.ndarray:
    """The mean, its standard error and the quantiles."""
    if len(sups) == 0:
        return np.full(2 + len(QUANTILES), np.nan)
    error = sups.std(ddof=1) / math.sqrt(len(sups)) if len(sups) > 1 else np.nan
    return np.array([sups.mean(), error, *np.quantile(sups, QUANTILES)])


def with_summary(data: "xr.Dataset") -> "xr.Dataset":
    """`data` with its summary variables."""
    sizes, status = data["N"].to_numpy(), data["status"].to_numpy()
    sups = data["sup_w2_squared"].to_numpy()
    rows = np.array([_statistics(row[codes == 0]) for row, codes in zip(sups, status, strict=True)])
    means, errors, rates = rows[:, 0], rows[:, 1], rate(sizes, data.attrs["dim"])

    # Least squares in the logarithms. Sizes are independent, so the means' errors carry straight
    # into the slope's.
    known = np.isfinite(means)
    slope = half = rate_slope = np.nan
    if known.sum() > 1:
        centred = np.log(sizes[known]) - np.log(sizes[known]).mean()
        weights = centred / (centred @ centred)
        slope, rate_slope = weights @ np.log(means[known]), weights @ np.log(rates[known])
        half = NORMAL_975 * np.linalg.norm(weights * (errors / means)[known])

    def described(dims: tuple, values: object, meaning: str) -> tuple:
        return dims, values, {"long_name": meaning}

    return data.assign_coords(level=list(QUANTILES)).assign(
        completed=described(("N",), (status == 0).sum(axis=1), "replicates in the statistics"),
        failed=described(("N",), (status > 0).sum(axis=1), "replicates that failed"),
        sup_mean=described(("N",), means, "mean of sup_w2_squared"),
        sup_standard_error=described(("N",), errors, "standard error of sup_mean"),
        sup_quantile=described(("N", "level"), rows[:, 2:], "quantiles of sup_w2_squared"),
        rate=described(("N",), rates, "r_d(N)"),
        ratio=described(("N",), means / rates, "sup_mean / r_d(N)"),
        slope=described((), slope, "least-squares slope of log sup_mean on log N"),
        slope_low=described((), slope - half, "lower end of the slope's 95% interval"),
        slope_high=described((), slope + half, "upper end of the slope's 95% interval"),
        rate_slope=described((), rate_slope, "the same slope for r_d(N)"),
    )


def summary_table(data: "xr.Dataset") -> "pd.DataFrame":
    """A study's summary as a data frame, with a row for each N and each value of a sweep.

    >>> data = gs.study(gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]]), [8, 64], 100)
    >>> gs.summary_table(data).to_csv("summary.csv")
    """
    quantiles = {f"sup_q{100 * q:02.0f}": data["sup_quantile"].sel(level=q) for q in QUANTILES}
    columns = data.assign({name: x.drop_vars("level") for name, x in quantiles.items()})
    names = ["sup_mean", "sup_standard_error", *quantiles, "rate", "ratio", "completed", "failed"]
    names += ["slope", "slope_low", "slope_high"]
    return columns[names].to_dataframe(data["sup_mean"].dims)


def describe_failures(data: "xr.Dataset") -> str:
    """A sentence that counts the failed replicates by cause; empty if there are none."""
    status = data["status"].to_numpy()
    codes, counts = np.unique(status[status > 0], return_counts=True)
    if len(codes) == 0:
        return ""
    causes = " ".join(
        f"{count} x {NAMES[code]}: {RESULTS[getattr(RESULTS, NAMES[code])]}"
        for code, count in zip(codes, counts, strict=True)
    )
    total = f"{counts.sum()} of {(status >= 0).sum()} replicates failed"
    return f"{total}, and the statistics leave them out, which may bias them. {causes}"
