"""The clouds of a study. Each depends only on the seed, N and the replicate's index."""

import jax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from .._compile import tuned_jit
from .._designs.base import AbstractDesign
from .._designs.draws import as_design
from .._gaussian import Gaussian, as_gaussian
from .._inputs import as_count, dynamic
from .._results import InputError


def as_seed(seed: object) -> int:
    """`seed` as an integer that a key can hold."""
    if (value := as_count(seed, "seed", 0)) >= 2**63:
        raise InputError(f"`seed` must be below 2**63, not {seed}.")
    return value


def replicate_keys(seed: Int[ArrayLike, ""], count: int, index: Int[ArrayLike, ""]) -> PRNGKeyArray:
    """Two keys: one for a replicate's cloud, and one for its quadrature points."""
    key = jax.random.key(seed, impl="threefry2x32")
    return jax.random.split(jax.random.fold_in(jax.random.fold_in(key, count), index))


def replicate_points(
    rho0: Gaussian, n: int, replicate: int, seed: int = 0, *, design: AbstractDesign | None = None
) -> Float[Array, "n d"]:
    """The starting cloud, (n, d), of one replicate of a study, to look into it further.

    >>> gs.replicate_points(gs.Gaussian([0.0], [[1.0]]), n=8, replicate=3).shape
    (8, 1)
    """
    rho0, n = as_gaussian(rho0, "rho0"), as_count(n, "n")
    if design is not None:
        as_design(design).require(n, rho0.dim)
    numbers = as_seed(seed), as_count(replicate, "replicate", 0)
    return _points(as_design(design), rho0, n, *map(dynamic, numbers))


@tuned_jit
def _points(
    design: AbstractDesign, rho0: Gaussian, count: int, seed: Int[Array, ""], index: Int[Array, ""]
) -> Float[Array, "n d"]:
    return design.place(rho0, count, replicate_keys(seed, count, index)[0])
