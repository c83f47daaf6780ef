"""The `gsvgd` command. JAX is imported only once the arguments have been parsed."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def _add_target(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the target").add_argument
    add("target", nargs="?", help="a CSV file, or model.py:name (default: Example 9.1)")
    add("--formula", help='the model for a CSV file, such as "y ~ dose + age"')
    families = ("logistic", "binomial", "probit", "poisson", "linear")
    add("--family", choices=families, help="default: logistic")
    add("--prior-scale", type=float, metavar="SD", help="of each coefficient (default: 5)")
    add("--noise-scale", type=float, metavar="SD", help="of the linear family's noise")
    add("--trials", metavar="COLUMN", help="of which the response counts the successes")
    add("--offset", metavar="COLUMN", help="added to each row's linear predictor")
    add("--exposure", metavar="COLUMN", help="whose log is added to each row's linear predictor")
    add("--weights", metavar="COLUMN", help="multiplies each row's log likelihood")
    add("--dim", type=int, help="the dimension of the example (default: 1), or of a plain function")
    add("--epsilon", type=float, help="the ripple of the example (default: 0.1)")


def _add_kernel(add: Callable) -> None:
    kernels = ("bilinear", "centred", "bures-wasserstein", "regularised")
    add("--kernel", choices=kernels, help="default: bilinear, the paper's x'y + 1")
    add("--nu", type=float, help="of the regularised kernel, from 0 to 1 (default: 0.5)")


def _add_variants(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("past the theorem")
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    _add_kernel(add)
    add("--step-size", type=float, metavar="H", help="take Euler steps of this size")
    add("--estimator", choices=("gradients", "hessians"), help="estimate moments from particles")
    designs = ("iid", "antithetic", "moment-matched", "sobol", "optimal")
    either("--design", choices=designs, help="how the particles start (default: iid)")
    either("--cloud", type=Path, metavar="FILE.npy", help="start from its first N rows")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gsvgd", description="Projected Gaussian SVGD.")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "estimate E sup_t W2^2(particles, mean field) against N"
    study = commands.add_parser("study", help=about, description=about)
    _add_target(study)
    add = study.add_argument
    add("--sizes", type=int, nargs="+", metavar="N", help="numbers of particles, each above d")
    add("--replicates", type=int, help="clouds of each size (default: 64 to 10,000, by cost)")
    add("--seed", type=int, default=0, help="default: 0")
    add("--start-mean", type=float, nargs="+", default=[0.0], metavar="X", help="default: 0")
    add("--start-scale", type=float, nargs="+", default=[1.0], metavar="SD", help="default: 1")
    add("--rtol", type=float, default=1e-3, help="relative accuracy of each sup (default: 0.001)")
    add("--method", choices=("exact", "sampled", "ott"), help="W2 engine (default: the fastest)")
    add("--out", type=Path, metavar="FOLDER", help="store the study here, or resume it")
    add("--csv", type=Path, metavar="FILE", help="write the summary here (--out has summary.csv)")
    swept = "epsilon, prior-scale, noise-scale, start-mean, start-scale, nu or step-size"
    add("--sweep", nargs="+", metavar=("NAME", "VALUE"), help=f"repeat for values of {swept}")
    add("--batch-size", type=int, metavar="K", help="replicates at once (default: by device)")
    _add_variants(study)
    add = study.add_argument_group("several processes").add_argument
    add("--distributed", action="store_true", help="find the others through SLURM or Open MPI")
    add("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    add("--processes", type=int, metavar="P", help="how many there are")
    add("--process-id", type=int, metavar="K", help="this one, from 0")

    about = "find the Gaussian nearest to the target in reverse KL"
    fit = commands.add_parser("fit", help=about, description=about)
    _add_target(fit)
    fit.add_argument("--khat", action="store_true", help="measure the fit by PSIS (needs ArviZ)")
    fit.add_argument("--out", type=Path, metavar="FOLDER", help="for fit.json and intervals.png")
    fit.add_argument("--json", action="store_true", help="print names, mean and cov as JSON")

    about = "compute the stability constants of the flow, beside the sharp ones"
    constants = commands.add_parser("constants", help=about, description=about)
    _add_target(constants)
    add = constants.add_argument
    add("--R", type=float, help="the energy gap (default: that of the start, if given, or 1)")
    add("--start-mean", type=float, nargs="+", metavar="X", help="take R from this start")
    add("--start-scale", type=float, nargs="+", metavar="SD", help="take R from this start")
    add("--alpha", type=float, help="a lower bound on the Hessian of V (default: V's own)")
    add("--beta", type=float, help="an upper bound on the Hessian of V (default: V's own)")
    _add_kernel(add)
    add("--seed", type=int, default=0, help="of the searches (default: 0)")
    add("--json", action="store_true", help="print the constants as JSON")

    about = "test each claim of the paper, and write an HTML report"
    reproduce = commands.add_parser("reproduce", help=about, description=about)
    _add_target(reproduce)
    add = reproduce.add_argument
    add("--claims", nargs="+", metavar="NAME", help="default: all")
    add("--list", action="store_true", help="print the claims' names, and stop")
    add("--size", choices=("quick", "full"), default="quick", help="default: quick")
    add("--seed", type=int, default=0, help="default: 0")
    add("--report", type=Path, metavar="FILE", help="default: gsvgd-report.html")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        return _run(args)
    except KeyboardInterrupt:
        kept = " Run the same command to resume." if args.command == "study" and args.out else ""
        print(f"\ngsvgd: interrupted.{kept}", file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> int:
    import jax

    jax.config.update("jax_enable_x64", True)

    from .._results import InputError, SolverError
    from .._studies.hosts import ProcessLostError
    from .reports import run_fit
    from .runtime import interruptible, join_cluster, keep_compilations
    from .studies import run_study
    from .theory import run_constants, run_reproduce

    commands = {
        "study": run_study,
        "fit": run_fit,
        "constants": run_constants,
        "reproduce": run_reproduce,
    }
    try:
        keep_compilations()
        if args.command == "study":
            join_cluster(args)
        with interruptible():
            return commands[args.command](args)
    except (InputError, SolverError, OSError) as error:
        _complain(error)
        if isinstance(error, ProcessLostError):
            # JAX's own shutdown would wait for the lost process, and then abort.
            os._exit(1)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        _complain(f"Out of memory; try a smaller problem or batch size. {error}")
    return 1


def _complain(error: object) -> None:
    if isinstance(error, OSError) and error.strerror:
        error = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    print("gsvgd: error:", *str(error).split(), file=sys.stderr, flush=True)
