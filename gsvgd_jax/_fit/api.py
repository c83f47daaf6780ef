"""`fit`."""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from .._compile import bulk_jit, light_jit
from .._control import frozen
from .._gaussian import Gaussian, as_gaussian
from .._geometry import State, unpack
from .._inputs import as_count, as_tolerance, count_numbers, dynamic, key_or_default
from .._linalg import symmetrise
from .._models.posterior import pareto_khat
from .._potentials.base import AbstractPotential, as_potential
from .._potentials.function import with_rules
from .._results import blank_unless, deliver, first_failure
from .implicit import differentiable
from .result import Fit
from .search import search
from .steps import Scalar


def _as_law(state: State, condition: Scalar) -> Gaussian:
    mean, factor = unpack(state)
    cov, ulps = symmetrise(factor @ factor.T), 8 * len(mean) * jnp.finfo(float).eps
    # Σ has the square of L's condition number. Where float64 cannot hold that, as for a repeated
    # column in large units, rounding the variances upwards keeps Σ positive definite.
    padding = jnp.where(condition**2 * ulps > 1, ulps, 0)
    return Gaussian(mean, cov * (1 + padding * jnp.eye(len(mean))))


def _fit(
    potential: AbstractPotential, start: Gaussian | None, rtol: Scalar, max_steps: Int[Array, ""]
) -> Fit:
    end, error, level, result = search(*frozen((potential, start)), rtol, max_steps)
    result = first_failure(potential.check(), *([] if start is None else [start.check()]), result)
    found = differentiable(potential.at_level(level), end.best.point.state, end.best.energy)
    state, energy = blank_unless(result, found)
    entropy = potential.dim * (1 + math.log(2 * math.pi)) / 2
    law = _as_law(found[0], end.best.scale.condition)
    return Fit(
        gaussian=blank_unless(result, law),
        energy=energy,
        residual=end.best.left,
        quadrature_error=error,
        num_steps=end.steps,
        result=result,
        elbo=entropy - energy + potential.log_constant,
        root=unpack(state)[1],
        last=frozen(law),
    )


_fit_small, _fit_large = light_jit(_fit), bulk_jit(_fit)


def fit(
    V: AbstractPotential,
    *,
    start: Gaussian | None = None,
    rtol: float = 1e-9,
    max_steps: int = 2000,
    khat: bool = False,
    key: PRNGKeyArray | None = None,
    throw: bool = True,
) -> Fit:
    """The Gaussian ρ* that minimises KL(ρ ‖ exp(-V)), as `.gaussian` of a `Fit`.

    It chooses its own start, steps and quadrature rule, and stops when the whitened residual is
    below `rtol`, or at its rounding floor. `start` is a warm start. If V is not convex, the
    minimum is a local one, and `start` chooses which. Derivatives are implicit.

    `khat=True` also measures how far ρ* is from the target, by ArviZ's PSIS on 4,000 draws from
    `key`. Below 0.7 is good; above it, the target has tails that ρ* misses.

    >>> gs.fit(gs.Quadratic([3.0], [[0.25]])).gaussian.mean.round(9).tolist()
    [3.0]
    """
    V = as_potential(V)
    start = None if start is None else as_gaussian(start, "start", V.dim)
    limits = as_tolerance(rtol, least=1e-15), as_count(max_steps, "max_steps")
    # A small model takes far longer to compile than to fit.
    small = count_numbers(V) < 200_000 and (V.num_levels == 1 or V.dim <= 16)
    found = (_fit_small if small else _fit_large)(with_rules(V), start, *map(dynamic, limits))
    found = deliver(found, found.result, throw)
    shape = pareto_khat(V, found.gaussian.mean, found.root, key_or_default(key)) if khat else None
    if shape is None and V.layout is None:
        return found
    return dataclasses.replace(found, khat=shape, layout=V.layout)
