"""From a study to a plan: which N and t give a stated error with a stated confidence."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._compile import light_jit
from .._flow.api import solve_particles
from .._gaussian import Gaussian
from .._inputs import as_array
from .._potentials.base import AbstractPotential, as_potential
from .._results import RESULTS, InputError, first_failure_in, raise_if_known
from .draws import replicate_points
from .identity import PLAIN, differences, of_potential
from .summary import rate

if TYPE_CHECKING:
    import xarray as xr

# The part of the distance W₂, and of the risk, that is left to the flow's not having arrived.
_TRANSIENT = 0.1
_ASSURANCE = 0.95
_LARGEST = 10**15
_TIMES = np.concatenate([[0], np.geomspace(1e-12, 1e14, 26 * 24 + 1), [np.inf]])


class Requirement(NamedTuple):
    """`n` particles, from `time` on, meet the error.

    `extrapolated` says that `n` exceeds every size of the study, and rests on the rate r_d(N).
    """

    n: int
    time: float
    extrapolated: bool


def _upper_quantile(errors: np.ndarray, level: float) -> float:
    """An order statistic that exceeds the true quantile 95 times in 100, whatever the law."""
    from scipy.stats import binom

    rank = int(binom.ppf(_ASSURANCE, len(errors), level))
    if rank >= len(errors):
        needed = math.ceil(math.log(1 - _ASSURANCE) / math.log(level))
        raise InputError(
            f"This confidence needs at least {needed:,} replicates; the study has {len(errors):,}."
        )
    # A failed replicate is NaN and sorts last, so it counts as a miss.
    return float(np.nan_to_num(np.sort(errors)[rank], nan=np.inf, posinf=np.inf))


def _least_size(sizes: np.ndarray, bounds: np.ndarray, allowed: float, dim: int) -> int:
    """The N from which on `bounds` stay within `allowed`."""
    if bounds[-1] > allowed:
        if not np.isfinite(bounds[-1]):
            raise InputError("Too many of the study's replicates failed for this confidence.")
        grid = np.geomspace(sizes[-1], _LARGEST, 20_000)
        enough = bounds[-1] * rate(grid, dim) / rate(sizes[-1], dim) <= allowed
        if not enough.any():
            raise InputError(f"This error needs more than {_LARGEST:.0e} particles in d = {dim}.")
        return math.ceil(grid[enough.argmax()])
    missed = np.flatnonzero(bounds > allowed)
    if len(missed) == 0:
        return int(sizes[0])
    (small, large), (above, below) = (x[missed[-1] : missed[-1] + 2] for x in (sizes, bounds))
    share = math.log(above / allowed) / math.log(above / below) if np.isfinite(above) else 1.0
    return min(math.ceil(small * (large / small) ** share), int(large))


@light_jit
def _arrivals(
    V: AbstractPotential, clouds: Float[Array, "K N d"], near: Array
) -> tuple[Array, RESULTS]:
    """When each cloud comes within `near` of its own limit for good, particle by particle."""

    def one(cloud: Array) -> tuple[Array, RESULTS]:
        flow = solve_particles(V, cloud, _TIMES, throw=False)
        squares = jnp.sum((flow.mean - flow.mean[-1:]) ** 2, axis=1)
        squares += jnp.sum((flow.root - flow.root[-1:]) ** 2, axis=(1, 2))
        return jnp.where(squares[:-1] > near**2, _TIMES[1:], 0).max(), flow.result

    times, results = jax.lax.map(one, clouds)
    return times, first_failure_in(results)


def size_and_time_for(
    V: AbstractPotential,
    data: "xr.Dataset",
    error: float,
    confidence: float = 0.95,
    *,
    against: str = "optimum",
) -> Requirement:
    """The `.n` and `.time` from which W₂²(particles, ρ*) ≤ `error`, with probability `confidence`.

    `data` is a study of `V`, and the particles start as its did. With `against="mean_field"` the
    distance is to ρ_t over all time, and `.time` is 0. The answer errs on the safe side. Between
    the study's sizes it interpolates; past them it follows r_d(N), and says so; it never goes below
    them.

    >>> V = gs.cosine_example(0.1)
    >>> data = gs.study(V, gs.Gaussian([2.0], [[1.0]]), [64, 512], 1000)
    >>> plan = gs.size_and_time_for(V, data, error=0.02)
    >>> 64 < plan.n < 512, 1 < plan.time < 10, plan.extrapolated
    (True, True, False)
    """
    if against not in ("mean_field", "optimum"):
        raise InputError(f'`against` must be "mean_field" or "optimum", not {against!r}.')
    error, confidence = float(as_array(error, "error")), float(as_array(confidence, "confidence"))
    if not 0 < error < math.inf:
        raise InputError(f"`error` must be positive and finite, not {error:g}.")
    if not 0 < confidence < 1:
        raise InputError(f"`confidence` must lie between 0 and 1, not {confidence:g}.")
    attrs = getattr(data, "attrs", {})
    if "potential_fingerprint" not in attrs:
        raise InputError("`data` must be the dataset of a study.")
    dim = int(attrs["dim"])
    rho0 = Gaussian(np.ravel(attrs["start_mean"]), np.reshape(attrs["start_cov"], (dim, dim)))
    if as_potential(V).dim != dim or differences(attrs, attrs | of_potential(V, rho0)):
        raise InputError("`data` is a study of a different potential.")
    if changed := differences(attrs, attrs | PLAIN):
        raise InputError(
            f"This plan rests on the theorem, which does not cover the study's {changed[0]}."
        )

    data, risk = data.sortby("N"), 1 - confidence
    spare = _TRANSIENT if against == "optimum" else 0.0
    errors = data["final_w2_squared" if spare else "sup_w2_squared"].to_numpy()
    sizes, ran = data["N"].to_numpy(), data["status"].to_numpy() >= 0
    level = 1 - (1 - spare) * risk
    bounds = np.array([_upper_quantile(row[r], level) for row, r in zip(errors, ran, strict=True)])
    n = _least_size(sizes, bounds, (1 - spare) ** 2 * error, dim)
    if not spare:
        return Requirement(n, 0.0, bool(n > sizes[-1]))

    # A new cloud is later than all of K others with probability 1 / (K + 1). Small clouds stray
    # further from the mean field, so they stand in safely for large ones.
    count = max(min(n, 256 * dim), dim + 1)
    draws = range(math.ceil(1 / (spare * risk)))
    clouds = np.array([replicate_points(rho0, count, k, int(attrs["seed"])) for k in draws])
    times, result = _arrivals(V, jnp.asarray(clouds), jnp.asarray(spare * math.sqrt(error)))
    raise_if_known(result)
    return Requirement(n, float(times.max()), bool(n > sizes[-1]))
