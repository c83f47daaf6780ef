"""What the subcommands do and print."""

import argparse
import itertools
import json
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._fit import fit
from .._potentials.cosine import CosineSum
from .._potentials.quadratic import Quadratic
from .._studies.figure import plot_rate
from .._studies.run import FIGURE, FailedReplicatesWarning, study
from .._studies.summary import NORMAL_975, describe_failures
from .targets import load_start, load_target

if TYPE_CHECKING:
    import xarray as xr


def _columns(table: dict[str, list[str]]) -> str:
    padded = [
        [cell.rjust(max(map(len, [name, *cells]))) for cell in (name, *cells)]
        for name, cells in table.items()
    ]
    return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def _formatted(values: object, spec: str) -> list[str]:
    return [format(value, spec) for value in np.asarray(values)]


def _study_table(data: "xr.Dataset") -> str:
    quantiles = data["sup_quantile"]
    table = {
        "N": _formatted(data["N"], "d"),
        "E sup W2^2": _formatted(data["sup_mean"], "#.4g"),
        "std error": _formatted(data["sup_standard_error"], ".1e"),
        **{f"{q:.0%}": _formatted(quantiles.sel(level=q), "#.3g") for q in (0.05, 0.5, 0.95)},
        "r_d(N)": _formatted(data["rate"], "#.3g"),
        "ratio": _formatted(data["ratio"], "#.3g"),
        "replicates": _formatted(data["completed"], "d"),
        "failed": _formatted(data["failed"], "d"),
    }
    slope, low, high, expected = (
        float(data[name]) for name in ("slope", "slope_low", "slope_high", "rate_slope")
    )
    fitted = (
        f"\n\nSlope on log axes: {slope:.3f}, 95% interval [{low:.3f}, {high:.3f}]. "
        f"Over these sizes r_d(N) has slope {expected:.3f}."
    )
    return _columns(table) + (fitted if np.isfinite(slope) else "")


def _unused_figure_path() -> Path:
    numbered = (f"gsvgd-study-{k}.png" for k in itertools.count(2))
    names = itertools.chain(["gsvgd-study.png"], numbered)
    return next(Path(name) for name in names if not Path(name).exists())


def run_study(args: argparse.Namespace) -> int:
    """`gsvgd study`. The status is 3 if any replicate failed."""
    potential, title, _ = load_target(args)
    dim, cheap = potential.dim, isinstance(potential, CosineSum | Quadratic)
    # Defaults that take about a minute: costlier replicates come in fewer and smaller clouds.
    first = max(8, 1 << (2 * dim - 1).bit_length())
    sizes = [first * 4**k for k in range(5 if dim == 1 else 3)]
    replicates = 64 if not cheap else 10_000 if dim == 1 else 200
    rho0 = load_start(args, dim)
    print(title, flush=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FailedReplicatesWarning)
        data = study(
            potential,
            rho0,
            args.sizes or sizes,
            replicates if args.replicates is None else args.replicates,
            args.seed,
            args.out,
            rtol=args.rtol,
            method=args.method,
            progress=True,
            title=title,
        )
    print(f"\n{_study_table(data)}\n")
    if args.out is None:
        plot_rate(data, title).savefig(figure := _unused_figure_path())
    else:
        figure = args.out / FIGURE
        print(f"Results: {args.out.resolve()}")
    print(f"Figure: {figure.resolve()}")
    if failures := describe_failures(data):
        print(f"gsvgd: {failures}", file=sys.stderr)
    return 3 if failures else 0


def run_fit(args: argparse.Namespace) -> int:
    """`gsvgd fit`."""
    potential, title, names = load_target(args)
    found = fit(potential)
    mean, cov = np.asarray(found.gaussian.mean), np.asarray(found.gaussian.cov)
    if args.json:
        extras = {k: float(getattr(found, k)) for k in ("energy", "residual", "quadrature_error")}
        print(json.dumps({"names": names, "mean": mean.tolist(), "cov": cov.tolist(), **extras}))
        return 0
    sd = np.sqrt(np.diag(cov))
    numbers = {
        "mean": mean,
        "sd": sd,
        "2.5%": mean - NORMAL_975 * sd,
        "97.5%": mean + NORMAL_975 * sd,
    }
    table = {"": names} | {name: _formatted(values, "#.5g") for name, values in numbers.items()}
    print(f"{title}\n\n{_columns(table)}")
    return 0
