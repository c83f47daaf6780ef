"""Clouds of least shape error.

For standardised points z, W₂²(η_N, γ_d) = 2d - 2h(z). h is convex, and its gradient is the cells'
first moments. So moving to the standardised cloud nearest to those moments never lowers h: this is
Lloyd's iteration with the mean and covariance held.
"""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._compile import tuned_jit
from .._gaussian import Gaussian, as_gaussian
from .._inputs import as_count, key_or_default
from .._results import RESULTS, blank_unless, deliver, first_failure, succeeded
from .._wasserstein.engines import Hint, choose_method, match
from .._wasserstein.line import slice_edges, slice_moments
from .._wasserstein.problem import Goal
from .base import AbstractDesign, Points, standard_law, standardise
from .sobol import SobolDesign

STEPS = 32
_MOMENTUM = 0.8
# The last steps take no momentum and finer cells, so that the cloud comes to rest.
_SETTLING = 4
_ROUGH, _FINE = 1e-2, 2e-3


def _least_shape(count: int, dim: int, steps: int, key: PRNGKeyArray) -> tuple[Points, RESULTS]:
    if dim == 1:
        return standardise(slice_moments(slice_edges(count))[:, None]), RESULTS.successful
    method, keys = choose_method(None, count, dim, _FINE), jax.random.split(key)

    def improve(k: Int[Array, ""], carry: tuple) -> tuple:
        z, before, detail, result = carry
        settling = k >= steps - _SETTLING
        goal = Goal(jnp.array(2.0 * dim), jnp.where(settling, _FINE, _ROUGH))
        subkey = jax.random.fold_in(keys[1], k)
        found, detail = match(z, None, goal, method, subkey, Hint(detail, relative=True))
        moved = standardise(jnp.where(succeeded(found.result), found.moments, z))
        push = jnp.where(settling, 0, jnp.minimum(_MOMENTUM, k / (k + 3)))
        result = first_failure(result, found.result)
        return standardise(moved + push * (moved - before)), moved, detail, result

    start = standardise(SobolDesign().place(standard_law(dim), count, keys[0]))
    carry = start, start, jnp.full(count, jnp.nan, float), RESULTS.successful
    z, _, _, result = lax.fori_loop(0, steps, improve, carry)
    return z, result


@tuned_jit
def _design(rho: Gaussian, count: int, steps: int, key: PRNGKeyArray) -> tuple[Points, RESULTS]:
    z, result = _least_shape(count, rho.dim, steps, key)
    result = first_failure(rho.check(), result)
    return blank_unless(result, rho.from_standard(z)), result


class OptimalDesign(AbstractDesign):
    """The clouds of `design_cloud`, as a design for a study.

    >>> gs.OptimalDesign().draw(gs.Gaussian([0.0], [[1.0]]), 2, jax.random.key(0)).round(9).tolist()
    [[-1.0], [1.0]]
    """

    ordered: ClassVar[bool] = True
    steps: int = eqx.field(static=True)

    def __init__(self, steps: int = STEPS):
        self.steps = as_count(steps, "steps")

    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        return _design(rho, n, self.steps, key)[0]

    def require(self, n: int, dim: int) -> None:
        super().require(n, dim)
        choose_method(None, n, dim, _FINE)

    def fingerprint(self, rho: Gaussian) -> Float[Array, " k"]:
        # A long search magnifies rounding, so its draws differ between machines.
        return jnp.array([self.steps], float)


def design_cloud(
    rho: Gaussian,
    n: int,
    *,
    key: PRNGKeyArray | None = None,
    steps: int = STEPS,
    throw: bool = True,
) -> Points:
    """`n` points, (n, d), with exactly the moments of `rho` and the least shape error found.

    In d = 1 that is the closed form. Above, it is near a local minimum: `steps` transport solves
    improve Sobol points that `key` scrambles. It needs n > d, and is differentiable in `rho`.

    >>> gs.design_cloud(gs.Gaussian([0.0], [[1.0]]), 3).round(3).ravel().tolist()
    [-1.225, 0.0, 1.225]
    """
    design = OptimalDesign(steps)
    design.require(n := as_count(n, "n"), as_gaussian(rho, "rho").dim)
    return deliver(*_design(rho, n, design.steps, key_or_default(key)), throw)
