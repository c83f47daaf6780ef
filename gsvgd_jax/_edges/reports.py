"""What the subcommands do and print."""

import argparse
import importlib.util
import itertools
import json
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .._fit import Fit, fit
from .._models.intervals import plot_intervals
from .._potentials.cosine import CosineSum
from .._potentials.quadratic import Quadratic
from .._results import InputError
from .._studies.figure import plot_rate
from .._studies.run import FIGURE, FailedReplicatesWarning, study
from .._studies.summary import describe_failures
from .targets import load_start, load_target

if TYPE_CHECKING:
    import pandas as pd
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


def _unused_figure_path(command: str) -> Path:
    numbered = (f"gsvgd-{command}-{k}.png" for k in itertools.count(2))
    names = itertools.chain([f"gsvgd-{command}.png"], numbered)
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
        plot_rate(data, title).savefig(figure := _unused_figure_path("study"))
    else:
        figure = args.out / FIGURE
        print(f"Results: {args.out.resolve()}")
    print(f"Figure: {figure.resolve()}")
    if failures := describe_failures(data):
        print(f"gsvgd: {failures}", file=sys.stderr)
    return 3 if failures else 0


def _fit_json(found: Fit, summary: "pd.DataFrame") -> str:
    scalars = ["energy", "elbo", "residual", "quadrature_error", "num_steps"]
    record = {
        "names": found.names,
        "mean": found.gaussian.mean.tolist(),
        "cov": found.gaussian.cov.tolist(),
        **{name: getattr(found, name).item() for name in scalars},
        "summary": {name: row.to_dict() for name, row in summary.iterrows()},
    }
    if found.khat is not None:
        record["khat"] = found.khat.item() if np.isfinite(found.khat) else None
    return json.dumps(record)


def _fit_table(found: Fit, summary: "pd.DataFrame") -> str:
    numbers = {str(name): _formatted(values, "#.5g") for name, values in summary.items()}
    facts = f"ELBO {found.elbo:.3f}; residual {found.residual:.1e} after {found.num_steps} passes"
    if found.quadrature_error > 0:
        facts += f"; quadrature error {found.quadrature_error:.1e}"
    if found.khat is not None:
        verdict = "a good fit" if found.khat < 0.7 else "the Gaussian misses the target's tails"
        facts += f".\nPSIS k-hat {found.khat:.2f}: {verdict}"
    return f"{_columns({'': list(summary.index)} | numbers)}\n\n{facts}."


def run_fit(args: argparse.Namespace) -> int:
    """`gsvgd fit`. With --json, nothing else is printed, and only --out writes files."""
    potential, title, _ = load_target(args)
    if args.khat and importlib.util.find_spec("arviz") is None:
        raise InputError("--khat needs ArviZ. Install it with: pip install 'gsvgd_jax[arviz]'")
    if args.out is not None:
        args.out.mkdir(parents=True, exist_ok=True)
    found = fit(potential, khat=args.khat)
    summary = found.summary()
    print(_fit_json(found, summary) if args.json else f"{title}\n\n{_fit_table(found, summary)}")
    if args.out is not None:
        (args.out / "fit.json").write_text(_fit_json(found, summary) + "\n", encoding="utf-8")
    if args.out is not None or not args.json:
        figure = _unused_figure_path("fit") if args.out is None else args.out / "intervals.png"
        plot_intervals(summary, title).savefig(figure)
        print(f"Figure: {figure.resolve()}", file=sys.stderr if args.json else sys.stdout)
    return 0
