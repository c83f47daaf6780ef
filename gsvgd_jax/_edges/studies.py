"""`gsvgd study`."""

import argparse
import functools
import sys
import warnings
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._designs.draws import GivenDesign
from .._designs.optimal import OptimalDesign
from .._potentials.cosine import CosineSum
from .._potentials.quadratic import Quadratic
from .._results import InputError
from .._studies.figure import plot_rate
from .._studies.hosts import Team
from .._studies.run import FIGURE, FailedReplicatesWarning, study
from .._studies.summary import describe_failures, summary_table
from .._studies.sweeps import parts_of
from .output import columns, formatted, require_figure, require_file, unused_figure_path
from .targets import Target, load_start, load_target
from .variants import describe, load_design, load_estimator, load_kernel

if TYPE_CHECKING:
    import xarray as xr

_OF_TARGET, _OF_START = ("epsilon", "prior_scale", "noise_scale"), ("start_mean", "start_scale")
_SWEPT = (*_OF_TARGET, *_OF_START, "nu", "step_size")


def _study_table(data: "xr.Dataset") -> str:
    quantiles = data["sup_quantile"]
    table = {
        "N": formatted(data["N"], "d"),
        "E sup W2^2": formatted(data["sup_mean"], "#.4g"),
        "std error": formatted(data["sup_standard_error"], ".1e"),
        **{f"{q:.0%}": formatted(quantiles.sel(level=q), "#.3g") for q in (0.05, 0.5, 0.95)},
        "r_d(N)": formatted(data["rate"], "#.3g"),
        "ratio": formatted(data["ratio"], "#.3g"),
        "replicates": formatted(data["completed"], "d"),
        "failed": formatted(data["failed"], "d"),
    }
    slope, low, high, expected = (
        float(data[name]) for name in ("slope", "slope_low", "slope_high", "rate_slope")
    )
    fitted = (
        f"\n\nSlope on log axes: {slope:.3f}, 95% interval [{low:.3f}, {high:.3f}]. "
        f"Over these sizes r_d(N) has slope {expected:.3f}."
    )
    return columns(table) + (fitted if np.isfinite(slope) else "")


def _sweep(words: list[str] | None) -> dict[str, list[float]]:
    """--sweep, as `study` takes it."""
    if words is None:
        return {}
    if (name := words[0].replace("-", "_")) not in _SWEPT:
        known = ", ".join(_SWEPT).replace("_", "-")
        raise InputError(f"--sweep cannot vary {words[0]!r}; choose from {known}.")
    try:
        first, *others = map(float, words[1:])
    except ValueError:
        raise InputError(f"--sweep {words[0]} needs its values, as numbers.") from None
    return {name: [first, *others]}


def _with(args: argparse.Namespace, name: str, value: object) -> argparse.Namespace:
    return argparse.Namespace(**vars(args) | {name: value})


def _problem(args: argparse.Namespace, sweep: dict) -> tuple[Target, dict[str, Any]]:
    """The target, and the arguments of `study` that describe the problem; one may be swept."""
    name, values = next(iter(sweep.items()), ("", []))
    if name and name not in _OF_START and getattr(args, name) is not None:
        raise InputError(f"Give --{name.replace('_', '-')} or sweep it, not both.")

    def at(x: float) -> argparse.Namespace:
        return _with(args, name, [float(x)] if name in _OF_START else float(x))

    target_at = functools.cache(lambda x: load_target(at(x)))
    target = target_at(values[0]) if name in _OF_TARGET else load_target(args)
    dim, title = target.potential.dim, target.title + describe(args)
    problem = {
        "V": target.potential,
        "rho0": load_start(args, dim),
        "design": load_design(args),
        "kernel": load_kernel(args),
        "step_size": args.step_size,
        "estimator": load_estimator(args),
    }
    if name in _OF_TARGET:
        problem["V"] = lambda x: target_at(float(x)).potential
        title = title.replace(f", {name} = {values[0]:g}", "")
    elif name in _OF_START:
        problem["rho0"] = lambda x: load_start(at(x), dim)
    elif name == "nu":
        problem["kernel"] = lambda x: load_kernel(at(x))
    elif name == "step_size":
        problem["step_size"] = float
    return target._replace(title=title), problem


def _default_extent(target: Target, problem: dict[str, Any]) -> tuple[list[int], int]:
    """Sizes and replicates that take about a minute: costlier clouds are fewer and smaller."""
    dim, design = target.potential.dim, problem["design"]
    if isinstance(design, GivenDesign):
        return [len(design.points)], 1
    plain = problem["step_size"] is None and problem["estimator"] is None
    cheap = plain and isinstance(target.potential, CosineSum | Quadratic)
    first = max(8, 1 << (2 * dim - 1).bit_length())
    sizes = [first * 4**k for k in range(5 if dim == 1 else 3)]
    if isinstance(design, OptimalDesign):
        return sizes, 8
    return sizes, 64 if not cheap else 10_000 if dim == 1 else 200


def _show(message: Warning | str, *_: object) -> None:
    print(f"gsvgd: {message}", file=sys.stderr)


def run_study(args: argparse.Namespace) -> int:
    """`gsvgd study`. The status is 3 if any replicate failed."""
    sweep, leading = _sweep(args.sweep), jax.process_index() == 0
    with Team().together():
        if leading and args.csv is not None:
            require_file(args.csv, "--csv")
        if leading and args.out is None:
            require_figure("study")
        target, problem = _problem(args, sweep)
    (sizes, replicates), title = _default_extent(target, problem), target.title
    if leading:
        print(title, flush=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FailedReplicatesWarning)
        warnings.showwarning = _show  # pyright: ignore[reportAttributeAccessIssue]
        data = study(
            **problem,
            sizes=args.sizes or sizes,
            replicates=replicates if args.replicates is None else args.replicates,
            seed=args.seed,
            out=args.out,
            rtol=args.rtol,
            method=args.method,
            sweep=sweep or None,
            batch_size=args.batch_size,
            progress=True,
            title=title,
        )
    failures = describe_failures(data)
    if leading:
        _report(args, data)
        if failures:
            _show(failures)
    return 3 if failures else 0


def _report(args: argparse.Namespace, data: "xr.Dataset") -> None:
    for label, part in parts_of(data):
        print(f"\n{label}\n" if label else "", _study_table(part), sep="\n")
    print()
    if args.csv is not None:
        summary_table(data).to_csv(args.csv)
        print(f"Summary: {args.csv.resolve()}")
    if args.out is None:
        plot_rate(data).savefig(figure := unused_figure_path("study"))
    else:
        figure = args.out / FIGURE
        print(f"Results: {args.out.resolve()}")
    print(f"Figure: {figure.resolve()}")
