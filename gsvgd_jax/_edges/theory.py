"""`gsvgd constants` and `gsvgd reproduce`."""

import argparse
import json
import math
import sys
from pathlib import Path

import jax
import numpy as np

from .._results import InputError, SolverError
from .._stability.api import check_assumptions, stability_constants
from .._stability.constants import FIGURES, LOGARITHMS
from .._studies.draws import as_seed
from .._wasserstein.engines import MAX_DIM
from .output import require_file
from .targets import load_start, load_target
from .variants import describe, load_kernel

REPORT = Path("gsvgd-report.html")


def _radius(args: argparse.Namespace, dim: int) -> object:
    """--R, or the start to take it from."""
    if args.start_mean is None and args.start_scale is None:
        return 1.0 if args.R is None else args.R
    if args.R is not None:
        raise InputError("Give --R or a start to take it from, not both.")
    start = {"start_mean": args.start_mean or [0.0], "start_scale": args.start_scale or [1.0]}
    return load_start(argparse.Namespace(**start), dim)


def run_constants(args: argparse.Namespace) -> int:
    """`gsvgd constants`."""
    target, key = load_target(args), jax.random.key(as_seed(args.seed))
    V = target.potential
    options = {"key": key, "kernel": load_kernel(args), "alpha": args.alpha, "beta": args.beta}
    found = stability_constants(V, _radius(args, V.dim), **options)
    if not args.json:
        print(f"{target.title}{describe(args)}\n\n{found}")
        return 0
    numbers = {name: float(getattr(found, name)) for name in (*FIGURES, *LOGARITHMS.values())}
    # JSON has no infinity.
    document: dict = {name: x if math.isfinite(x) else None for name, x in numbers.items()}
    attained = {
        name: {"mean": np.asarray(at[0]).tolist(), "cov": np.asarray(at[1]).tolist()}
        if isinstance(at, tuple)
        else {"x": np.asarray(at).tolist()}
        for name, at in found.attained.items()
    }
    print(
        json.dumps({"names": target.names, **document, "kinds": found.kinds, "attained": attained})
    )
    return 0


def run_reproduce(args: argparse.Namespace) -> int:
    """`gsvgd reproduce`. The status is 3 if a claim fails, or if its experiment could not run."""
    from .._claims.catalogue import CLAIMS
    from .._claims.lab import Lab
    from .._claims.paper import Paper
    from .._claims.report import render
    from .._claims.verdicts import Check, Finding

    if args.list:
        print("\n".join(f"{name:20}{claim.source}" for name, claim in CLAIMS.items()))
        return 0
    names = list(dict.fromkeys(args.claims or CLAIMS))
    if unknown := [name for name in names if name not in CLAIMS]:
        raise InputError(f"Unknown claim {unknown[0]!r}; choose from {', '.join(CLAIMS)}.")
    require_file(report := args.report or REPORT, "--report")

    target, epsilon = load_target(args), 0.1 if args.epsilon is None else args.epsilon
    if target.potential.dim > MAX_DIM:
        raise InputError(
            f"The claims are limited to d <= {MAX_DIM}, but d = {target.potential.dim}."
        )
    any_dim = args.target is None and args.dim is None
    own = None if any_dim else target.potential
    lab = Lab(own, epsilon=epsilon, full=args.size == "full", seed=args.seed)
    if any(CLAIMS[name].uses_target for name in names):
        check_assumptions(target.potential)
    title = target.title.removesuffix(", d = 1") if any_dim else target.title
    print(f"{title}\n", flush=True)

    findings, broken = {}, False
    for name in names:
        try:
            finding = CLAIMS[name].experiment(lab, Paper())
        except (InputError, SolverError) as error:
            # One experiment's limits must not cost the others their results.
            failure = Check("the experiment ran", str(error), "undecided")
            finding, broken = Finding("It could not be run.", [failure], None), True
            print(f"gsvgd: {name}:", *str(error).split(), file=sys.stderr)
        findings[name] = finding
        print(f"{finding.verdict:11}{name:20}{CLAIMS[name].source}", flush=True)
    setting = f"Target: {title}. Size: {args.size}. Seed: {args.seed}."
    report.write_text(render(findings, setting), encoding="utf-8")
    print(f"\nReport: {report.resolve()}")
    return 3 if broken or any(f.verdict == "fails" for f in findings.values()) else 0
