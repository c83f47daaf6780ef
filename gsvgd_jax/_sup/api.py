"""`sup_w2_squared`."""

import functools

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from .._compile import tuned_jit
from .._control import envelope, frozen, no_derivative, with_derivative
from .._flow.cloud import as_cloud, whiten
from .._flow.integrate import default_steps, solve_path
from .._flow.system import System, as_system
from .._gaussian import Gaussian, as_gaussian
from .._geometry import pack
from .._inputs import as_count, as_tolerance, dynamic, key_or_default
from .._kernels import AbstractKernel
from .._linalg import matmul
from .._potentials.base import AbstractPotential, as_potential
from .._potentials.estimators import AbstractEstimator
from .._results import RESULTS, blank_unless, deliver, first_failure, succeeded
from .._wasserstein.api import DEFAULT_RTOL
from .._wasserstein.engines import Method, choose_method
from .._wasserstein.line import match_on_line
from .._wasserstein.problem import Points, Scalar
from .bounds import Pair, offset_and_stretch
from .search import conclude, flow_settings, peak_by_solves, peak_on_line

LEAST_RTOL = 1e-9


class Sup(eqx.Module):
    """The sup as `value`, within `error` of the truth at least 99 times in 100.

    `num_solves` counts transport problems.
    """

    value: Scalar
    error: Scalar
    _time: Scalar
    num_solves: Int[Array, ""]
    result: RESULTS

    @property
    def time(self) -> Scalar:
        """When the sup is attained; it may be 0 or inf."""
        return no_derivative(self._time, self.value)


def _search(
    system: System,
    points: Points,
    rho0: Gaussian,
    key: PRNGKeyArray,
    rtol: Scalar,
    method: Method,
    max_steps: int,
    sharp: bool,
) -> Sup:
    count, dim = points.shape
    state, shape, spanning = whiten(points)
    valid = first_failure(system.check(), rho0.check(), spanning)
    rtol, on_line = frozen(rtol), dim == 1 and method == "exact"
    settings = flow_settings(system.potential, count, rtol, max_steps, on_line)
    if sharp:
        # The value is stationary in the time and the cells, but its derivative is not.
        settings = settings._replace(tolerance=jnp.minimum(settings.tolerance, 1e-7))
    start = jnp.stack([pack(rho0.mean, rho0.root), state], axis=-1)
    system = system.carrying(shape[None], after_mean_field=True)
    replay, outcome = solve_path(system, start, jnp.array(jnp.inf), settings, probed=sharp)

    aim = (
        jnp.array(1e-10) if sharp and method == "exact" else rtol - frozen(outcome.quadrature_error)
    )
    fixed, z = Pair(replay.path.members(0), replay.path.members(1)), frozen(shape)
    if on_line:
        line = match_on_line(z[:, 0], None)
        # B and B̂ keep their positive signs, so the order of the sites is that of z.
        peak = peak_on_line(fixed, line.h.reshape(1, 1), aim)._replace(moments=line.moments)
    else:
        solvable = succeeded(first_failure(valid, outcome.result))
        peak = peak_by_solves(fixed, z, aim, method, key, solvable, with_ends=False)
    peak = conclude(peak, fixed, frozen(outcome), settings.tolerance, rtol)

    offset, stretch = offset_and_stretch(*jnp.unstack(replay.at(peak.time[None])[0], axis=-1))
    value = envelope(peak.value, offset - 2 * jnp.sum(matmul(shape, stretch) * peak.moments))
    result = first_failure(valid, peak.result)
    return Sup(*blank_unless(result, (value, peak.error, peak.time)), peak.num_solves, result)


@tuned_jit
def _sup(*args: object) -> Sup:
    plain, sharp = (functools.partial(_search, sharp=flag) for flag in (False, True))
    return with_derivative(plain, sharp, *args)


def as_problem(
    V: AbstractPotential, points: object, rho0: Gaussian, rtol: float, method: Method | None
) -> tuple[Points, float, Method]:
    """The cloud, the tolerance and the engine, once the arguments are known to fit together."""
    as_gaussian(rho0, "rho0", as_potential(V).dim)
    cloud, rtol = as_cloud(points, V.dim), as_tolerance(rtol, least=LEAST_RTOL)
    return cloud, rtol, choose_method(method, len(cloud), V.dim, rtol)


def sup_w2_squared(
    V: AbstractPotential,
    points: object,
    rho0: Gaussian,
    *,
    key: PRNGKeyArray | None = None,
    rtol: float = DEFAULT_RTOL,
    method: Method | None = None,
    kernel: AbstractKernel | None = None,
    step_size: object = None,
    estimator: AbstractEstimator | None = None,
    max_steps: int | None = None,
    throw: bool = True,
) -> Sup:
    """The sup over t in [0, ∞] of W₂² from the flow of `points` (N, d) to the flow of `rho0`.

    On success `.error` ≤ `rtol` × `.value`; it covers the transport, the search over time, the
    flow and any quadrature. `method` is as for `w2_squared`, and `kernel`, `step_size`, `estimator`
    and `max_steps` as for `solve_particles`. The mean field always has its exact moments.

    >>> V, rho0 = gs.Quadratic([0.0], [[4.0]]), gs.Gaussian([0.0], [[1.0]])
    >>> found = gs.sup_w2_squared(V, [[-1.0], [1.0]], rho0)
    >>> round(float(found.value), 3), float(found.time)  # 4 (2 - 2√(2/π)), in the limit
    (1.617, inf)
    """
    cloud, rtol, method = as_problem(V, points, rho0, rtol, method)
    system = as_system(V, kernel, estimator, step_size)
    max_steps = as_count(
        default_steps(system, True) if max_steps is None else max_steps, "max_steps"
    )
    found = _sup(system, cloud, rho0, key_or_default(key), dynamic(rtol), method, max_steps)
    return deliver(found, found.result, throw)
