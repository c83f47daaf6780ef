"""`w2_squared`, from a cloud to a Gaussian."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._compile import brisk_jit
from .._control import envelope, frozen, no_derivative
from .._gaussian import Gaussian, as_gaussian
from .._inputs import (
    as_array,
    as_count,
    as_operand,
    as_tolerance,
    check_finite,
    kept,
    key_or_default,
)
from .._linalg import matmul
from .._results import RESULTS, blank_unless, deliver, first_failure, require, succeeded
from .engines import Hint, Method, choose_method, match
from .problem import Goal, PerSite, Points, Scalar, rounding

DEFAULT_RTOL = 1e-3
_EXACT_RTOL = 1e-8


class W2(eqx.Module):
    """W₂² as `value`. The truth is within `error` of it at least 99 times in 100."""

    value: Scalar
    error: Scalar
    _potentials: PerSite
    _centroids: Points
    points: Points
    num_steps: Int[Array, ""]
    result: RESULTS

    @property
    def potentials(self) -> PerSite:
        """The dual potentials g (N,): x is sent to the point i with the least |x - xᵢ|² - gᵢ."""
        return no_derivative(self._potentials, self.value)

    @property
    def centroids(self) -> Points:
        """The mean (N, d) of the part of the Gaussian that is sent to each point."""
        return no_derivative(self._centroids, self.value)

    def assign(self, x: object) -> Int[Array, " M"]:
        """The index of the point that each row of `x` (M, d) is sent to."""
        centre = self.points.mean(axis=0, keepdims=True)
        x, points = as_array(x, "x", "M", centre.shape[1]) - centre, self.points - centre
        heights = jnp.sum(points**2, axis=1) - self._potentials
        return jax.lax.map(lambda row: jnp.argmin(heights - 2 * points @ row), x, batch_size=256)

    def transport(self, x: object) -> Float[Array, "M d"]:
        """The optimal map from the Gaussian to the cloud, at each row of `x` (M, d)."""
        return self.points[self.assign(x)]


def normalised(weights: PerSite | None, count: int) -> tuple[PerSite, RESULTS]:
    """Weights that sum to 1, equal by default, and whether the given ones made sense."""
    if weights is None:
        return jnp.full(count, 1 / count, float), RESULTS.successful
    sound = require((weights.min() >= 0) & (weights.sum() > 0), RESULTS.bad_weights)
    return weights / weights.sum(), first_failure(check_finite(weights), sound)


@brisk_jit("method")
def _w2_squared(
    points: Points,
    rho: Gaussian,
    weights: PerSite | None,
    init: PerSite | None,
    key: PRNGKeyArray,
    rtol: Scalar,
    method: Method,
) -> W2:
    masses, sound = normalised(weights, len(points))
    valid = first_failure(rho.check(), check_finite(points), sound)
    root, shifted = rho.root, points - rho.mean[None, :]
    squares = jnp.sum(shifted**2, axis=1)
    offset = masses @ squares + jnp.sum(root**2)
    y = matmul(shifted - (masses @ shifted)[None, :], root)

    # Bad input is swapped for a trivial problem, so that it cannot hold up a batch.
    ok = succeeded(valid)
    problem = frozen(
        (
            jnp.where(ok, y, 0.0),
            None if weights is None else jnp.where(ok, masses, 1 / len(points)),
            Goal(jnp.where(ok, offset, 1.0), rtol),
        )
    )
    hint = None if init is None else Hint(frozen(squares - init) / 2, relative=False)
    found, _ = match(*problem, method, key, hint)

    value = frozen(offset) - 2 * found.h
    # The cells are optimal, so only the sites and their weights move the value.
    present = found.psi < 1e20 * jnp.sqrt(frozen(offset))
    surrogate = offset - 2 * jnp.sum(found.moments * y)
    if weights is not None:
        surrogate = surrogate - 2 * masses @ jnp.where(present, found.psi, jnp.nan)
    result = first_failure(valid, found.result)
    cells = found.moments / masses[:, None]
    outputs = (
        envelope(value, surrogate),
        *frozen(
            (
                2 * found.error + rounding(offset),
                jnp.where(present, squares - 2 * found.psi, -jnp.inf),
                rho.from_standard(cells),
            )
        ),
    )
    return W2(*blank_unless(result, outputs), points, found.num_steps, result)


def w2_squared(
    points: object,
    rho: Gaussian,
    *,
    key: PRNGKeyArray | None = None,
    rtol: float | None = None,
    method: Method | None = None,
    weights: object = None,
    init: object = None,
    throw: bool = True,
) -> W2:
    """The squared Wasserstein distance from `points` (N, d) to the continuous Gaussian `rho`.

    On success `.error` ≤ `rtol` × `.value`, down to the rounding of the inputs' squares. `rtol`
    defaults to 1e-8 in d ≤ 2 or with `method="exact"`, and to 1e-3 otherwise. `method` is "exact"
    (d ≤ 3), "sampled" or "ott"; the default is the fastest that meets `rtol`. `weights` (N,) are
    normalised. `init` takes the `.potentials` of a similar problem as a warm start.

    >>> found = gs.w2_squared([[-1.0], [1.0]], gs.Gaussian([0.0], [[1.0]]))
    >>> round(float(found.value), 6)  # 2 - 2√(2/π)
    0.404231
    """
    rho = as_gaussian(rho, "rho")
    points = as_operand(points, "points", "N", rho.dim)
    count = as_count(len(points), "len(points)")
    if rtol is None:
        exact = method == "exact" or (method is None and rho.dim <= 2)
        rtol = _EXACT_RTOL if exact else DEFAULT_RTOL
    method = choose_method(method, count, rho.dim, as_tolerance(rtol))
    weights = None if weights is None else as_array(weights, "weights", count)
    init = None if init is None else as_array(init, "init", count)
    found = _w2_squared(points, rho, weights, init, key_or_default(key), kept(float(rtol)), method)
    return deliver(found, found.result, throw)
