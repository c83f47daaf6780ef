"""The kernel, the estimator and the start design that a command line names."""

import argparse
from pathlib import Path

import numpy as np

from .._designs.base import AbstractDesign
from .._designs.draws import AntitheticDesign, GivenDesign, IIDDesign, MomentMatchedDesign
from .._designs.optimal import OptimalDesign
from .._designs.sobol import SobolDesign
from .._kernels import (
    AbstractKernel,
    BilinearKernel,
    BuresWassersteinKernel,
    CentredKernel,
    RegularisedKernel,
)
from .._potentials.estimators import AbstractEstimator, GradientEstimator, HessianEstimator
from .._results import InputError

_KERNELS = {
    "bilinear": BilinearKernel,
    "centred": CentredKernel,
    "bures-wasserstein": BuresWassersteinKernel,
    "regularised": RegularisedKernel,
}
_ESTIMATORS = {"gradients": GradientEstimator, "hessians": HessianEstimator}
_DESIGNS = {
    "iid": IIDDesign,
    "antithetic": AntitheticDesign,
    "moment-matched": MomentMatchedDesign,
    "sobol": SobolDesign,
    "optimal": OptimalDesign,
}


def load_kernel(args: argparse.Namespace) -> AbstractKernel:
    """--kernel, with its --nu."""
    if args.nu is None:
        return _KERNELS[args.kernel or "bilinear"]()
    if args.kernel not in (None, "regularised"):
        raise InputError("--nu applies only to --kernel regularised.")
    return RegularisedKernel(args.nu)


def load_estimator(args: argparse.Namespace) -> AbstractEstimator | None:
    """--estimator."""
    return None if args.estimator is None else _ESTIMATORS[args.estimator]()


def _read_cloud(path: Path) -> np.ndarray:
    with path.open("rb") as stream:
        try:
            points = np.lib.format.read_array(stream)
        except ValueError as error:
            raise InputError(f"{path} is not an array saved by numpy.save: {error}") from None
    return points[:, None] if points.ndim == 1 else points


def load_design(args: argparse.Namespace) -> AbstractDesign:
    """--design, or --cloud."""
    if args.cloud is None:
        return _DESIGNS[args.design or "iid"]()
    return GivenDesign(_read_cloud(args.cloud))


def describe(args: argparse.Namespace) -> str:
    """The end of a title: the options that leave the paper's setting."""
    names = ("kernel", "nu", "step_size", "estimator", "design", "cloud")
    given = {name: value for name in names if (value := vars(args).get(name)) is not None}
    return "".join(f", {name.replace('_', ' ')} {value}" for name, value in given.items())
