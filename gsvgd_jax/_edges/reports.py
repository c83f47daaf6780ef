"""`gsvgd fit`."""

import argparse
import json
import sys
from typing import TYPE_CHECKING

import numpy as np

from .._fit import Fit, fit
from .._models.intervals import plot_intervals
from .._models.optional import optional
from .._results import InputError
from .output import columns, formatted, make_folder, require_figure, unused_figure_path
from .targets import load_target

if TYPE_CHECKING:
    import pandas as pd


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
        record["khat"] = found.khat.item() if np.isfinite(found.khat.item()) else None
    return json.dumps(record)


def _fit_table(found: Fit, summary: "pd.DataFrame") -> str:
    numbers = {str(name): formatted(values, "#.5g") for name, values in summary.items()}
    facts = f"ELBO {found.elbo:.3f}; residual {found.residual:.1e} after {found.num_steps} passes"
    if found.quadrature_error > 0:
        facts += f"; quadrature error {found.quadrature_error:.1e}"
    if found.khat is not None:
        verdict = "a good fit" if found.khat < 0.7 else "the Gaussian misses the target's tails"
        facts += f".\nPSIS k-hat {found.khat:.2f}: {verdict}"
    return f"{columns({'': list(summary.index)} | numbers)}\n\n{facts}."


def run_fit(args: argparse.Namespace) -> int:
    """`gsvgd fit`. With --json, nothing else is printed, and only --out writes files."""
    potential, title, _ = load_target(args)
    if args.khat:
        try:
            optional("arviz")
        except ModuleNotFoundError as error:
            raise InputError(f"--khat: {error}") from None
    if args.out is not None:
        make_folder(args.out)
    elif not args.json:
        require_figure("fit")
    found = fit(potential, khat=args.khat)
    summary = found.summary()
    print(_fit_json(found, summary) if args.json else f"{title}\n\n{_fit_table(found, summary)}")
    if args.out is not None:
        (args.out / "fit.json").write_text(_fit_json(found, summary) + "\n", encoding="utf-8")
    if args.out is not None or not args.json:
        figure = unused_figure_path("fit") if args.out is None else args.out / "intervals.png"
        plot_intervals(summary, title).savefig(figure)
        print(f"Figure: {figure.resolve()}", file=sys.stderr if args.json else sys.stdout)
    return 0
