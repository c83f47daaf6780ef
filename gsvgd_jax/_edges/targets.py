"""The potential and the start that a command line names."""

import argparse
import runpy
import sys
import traceback
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np

from .._gaussian import Gaussian
from .._models.formulas import ROW_OPTIONS, from_formula
from .._potentials.base import AbstractPotential
from .._potentials.cosine import cosine_example
from .._potentials.function import FunctionPotential
from .._potentials.layout import numbered
from .._results import InputError

# The example holds dense d × d matrices.
_MAX_DIM = 2000
_POSITIVE = {"dim", "prior_scale", "noise_scale", "alpha", "beta"}
_OPTIONS = {
    "the example": {"dim", "epsilon"},
    "a table": {"formula", "family", "prior_scale", "noise_scale", *ROW_OPTIONS},
    "a Python file": {"dim"},
}


class Target(NamedTuple):
    """A potential, a line that describes it, and the names of its coordinates."""

    potential: AbstractPotential
    title: str
    names: list[str]


def _described(potential: AbstractPotential, title: str) -> Target:
    names = list((potential.layout or numbered(potential.dim)).names)
    return Target(potential, f"{title}, d = {potential.dim}", names)


def _from_table(path: Path, args: argparse.Namespace) -> Target:
    if args.formula is None:
        raise InputError('A table needs --formula, such as --formula "y ~ dose".')
    family = args.family or "logistic"
    if (family == "linear") != (args.noise_scale is not None):
        raise InputError("--family linear needs --noise-scale, and no other family takes it.")
    if family == "binomial" and args.trials is None:
        raise InputError("--family binomial needs --trials, the column with each row's trials.")
    given = {name: getattr(args, name) for name in _OPTIONS["a table"] - {"formula", "family"}}
    options = {name: value for name, value in given.items() if value is not None}
    potential = from_formula(args.formula, path, family, **options)
    title = f"{path.name}: {args.formula} ({family}, {len(potential.response)} rows)"
    return _described(potential, title)


def _rehearse(V: AbstractPotential) -> None:
    """Trace what a solver will, so that a fault in the user's code shows before any work."""
    x = jax.ShapeDtypeStruct((V.dim,), float)
    if isinstance(V, FunctionPotential):
        eqx.filter_eval_shape(jax.grad(V.__call__), x)
    else:
        eqx.filter_eval_shape(V.__call__, x)
        eqx.filter_eval_shape(V.expectations, x, jax.ShapeDtypeStruct((V.dim, V.dim), float))


def _cause(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, jax.errors.JAXTypeError):
        advice = "JAX traces this function: use jax.numpy, and jnp.where in place of `if`."
        return f"{type(error).__name__}: {advice}"
    return f"{type(error).__name__}: {error}"


def _from_python(target: str, dim: int | None) -> Target:
    file, _, name = target.rpartition(":")
    if not (file and name):
        example = f"{file or target}:potential"
        raise InputError(f"Name the potential in the file too, as in {example}.")
    path = Path(file).resolve(strict=True)
    sys.path.insert(0, str(path.parent))
    try:
        found = runpy.run_path(str(path)).get(name)
        if isinstance(found, type):
            raise InputError(f"{name} is a class; name an instance of it.")
        if callable(found) and not isinstance(found, AbstractPotential) and dim is not None:
            found = FunctionPotential(found, dim)
        if isinstance(found, AbstractPotential):
            _rehearse(found)
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise InputError(f"{file}{where}: {_cause(error)}") from None
    if not callable(found):
        raise InputError(f"{file} defines no potential or function named {name!r}.")
    if not isinstance(found, AbstractPotential):
        raise InputError(f"{target} is a plain function, so give its dimension with --dim.")
    if dim not in (None, found.dim):
        raise InputError(f"--dim is {dim}, but {target} has dimension {found.dim}.")
    return _described(found, f"{path.name}:{name}")


def _check_numbers(args: argparse.Namespace) -> None:
    """The library would refuse these too, but later, and without the flag's name."""
    for option, given in vars(args).items():
        flag = f"--{option.replace('_', '-')}"
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, float) and not np.isfinite(value):
                raise InputError(f"{flag} must be finite, not {value}.")
            if option in _POSITIVE and value is not None and value <= 0:
                raise InputError(f"{flag} must be positive, not {value}.")


def load_target(args: argparse.Namespace) -> Target:
    """The target of a command. An option that it would ignore is an error."""
    _check_numbers(args)
    is_python = args.target is not None and (".py:" in args.target or args.target.endswith(".py"))
    kind = "the example" if args.target is None else "a Python file" if is_python else "a table"
    for option in sorted(set().union(*_OPTIONS.values()) - _OPTIONS[kind]):
        if getattr(args, option) is not None:
            raise InputError(f"--{option.replace('_', '-')} does not apply to {kind}.")
    if args.target is None:
        if (args.dim or 1) > _MAX_DIM:
            raise InputError(f"The example is limited to --dim {_MAX_DIM}, not {args.dim}.")
        epsilon = 0.1 if args.epsilon is None else args.epsilon
        potential = cosine_example(epsilon, 1 if args.dim is None else args.dim)
        return _described(potential, f"Example 9.1, epsilon = {epsilon:g}")
    return (
        _from_python(args.target, args.dim) if is_python else _from_table(Path(args.target), args)
    )


def load_start(args: argparse.Namespace, dim: int) -> Gaussian:
    """N(--start-mean, diag(--start-scale²)); each is one number, or one for each coordinate."""
    for option, values in (("mean", args.start_mean), ("scale", args.start_scale)):
        if len(values) not in (1, dim):
            raise InputError(f"--start-{option} takes 1 or d = {dim} numbers, not {len(values)}.")
    if not all(scale > 0 and 0 < scale * scale < np.inf for scale in args.start_scale):
        raise InputError("--start-scale must be positive, with a square that float64 can hold.")
    mean, scale = (np.broadcast_to(x, dim) for x in (args.start_mean, args.start_scale))
    return Gaussian(mean, np.diag(scale**2))
