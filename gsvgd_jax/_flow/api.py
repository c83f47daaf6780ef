"""`solve_moments` and `solve_particles`."""

import diffrax as dfx
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._compile import light_jit
from .._fit import fit
from .._gaussian import Gaussian, as_gaussian
from .._geometry import pack, unpack
from .._inputs import as_array, as_count, as_tolerance, dynamic
from .._kernels import AbstractKernel
from .._linalg import matmul
from .._potentials.base import AbstractPotential
from .._potentials.estimators import AbstractEstimator
from .._results import (
    RESULTS,
    InputError,
    blank_unless,
    deliver,
    first_failure,
    require,
    succeeded,
)
from .cloud import Points, as_cloud, place, whiten
from .integrate import Settings, solve_at, solve_densely
from .replay import Replay
from .solver import StructuredRadau
from .system import System, as_system

DEFAULT_RTOL = 1e-7


class Flow(eqx.Module):
    """A flow at the times `ts` (T,): `mean` (T, d), `cov` (T, d, d) and B_t, `root` (T, d, d).

    A flow of particles also has `points` (T, N, d), formed when asked for from their `shape`
    (N, d), which never changes. `stats` counts the steps. `quadrature_error` is the largest met
    along the way, and is 0 for exact moments.
    """

    ts: Float[Array, " T"]
    mean: Float[Array, "T d"]
    cov: Float[Array, "T d d"]
    root: Float[Array, "T d d"]
    shape: Points | None
    quadrature_error: Float[Array, ""]
    stats: dict[str, Int[Array, ""]]
    result: RESULTS
    replay: Replay | None

    @property
    def points(self) -> Float[Array, "T N d"]:
        """The particles μ_t + B_t zᵢ: one matrix product for each time."""
        if self.shape is None:
            raise AttributeError("Only the result of solve_particles has points.")
        return _points(self.mean, self.root, self.shape)

    def energy_gap(self, V: AbstractPotential) -> Float[Array, " T"]:
        """F(q_t) - F(q*) at each time, where V is the potential that this flow was solved for."""
        return _energies(V, self.mean, self.root) - fit(V).energy

    def evaluate(self, ts: object, *, throw: bool = True) -> Flow:
        """The same flow at other times, up to the last that was solved for. Needs `dense=True`."""
        if self.replay is None:
            raise InputError("Solve with dense=True to evaluate a flow at other times.")
        flow = _evaluate(self, self.replay, as_times(ts))
        return deliver(flow, flow.result, throw)


@light_jit
def _energies(potential: AbstractPotential, means: Array, roots: Array) -> Array:
    def one(state: tuple[Array, Array]) -> Array:
        return potential.expectations(*state).value - jnp.linalg.slogdet(state[1])[1]

    return jax.lax.map(one, (means, roots))


@jax.jit
def _points(mean: Array, root: Array, shape: Array) -> Array:
    # A vmapped solve leaves leading axes on all three.
    placed = jnp.vectorize(lambda m, b, z: place(pack(m, b), z), signature="(d),(d,d),(n,d)->(n,d)")
    return placed(mean, root, shape[..., None, :, :])


def as_times(ts: object) -> Float[Array, " T"]:
    """`ts` as a vector of at least one time."""
    times = as_array(ts, "ts", "T")
    if len(times) == 0:
        raise InputError("`ts` is empty: give at least one time.")
    return times


def check_times(ts: Float[Array, " T"]) -> RESULTS:
    """Whether `ts` can be reported."""
    ordered = jnp.all(ts[1:] >= ts[:-1]) & (ts[0] >= 0) & jnp.all(jnp.isfinite(ts[:-1]))
    return require(ordered, RESULTS.bad_times)


def _moments(states: Float[Array, "T d d+1 1"], result: RESULTS) -> tuple[Array, Array, Array]:
    mean, root = unpack(blank_unless(result, states[..., 0]))
    return mean, jax.vmap(lambda b: matmul(b, b.T))(root), root


@light_jit
def _evaluate(flow: Flow, replay: Replay, ts: Float[Array, " T"]) -> Flow:
    solved = require(ts[-1] <= replay.path.horizon, RESULTS.past_horizon)
    result = first_failure(flow.result, check_times(ts), solved)
    moments = _moments(replay.at(ts), result)
    return Flow(ts, *moments, flow.shape, flow.quadrature_error, flow.stats, result, replay)


@light_jit
def _solve(
    system: System,
    start: Gaussian | Points,
    ts: Float[Array, " T"],
    rtol: Float[Array, ""],
    solver: dfx.AbstractSolver | None,
    max_steps: int | None,
    dense: bool,
) -> Flow:
    if isinstance(start, Gaussian):
        state, shape, valid = pack(start.mean, start.root), None, start.check()
    else:
        state, shape, valid = whiten(start)
        system = system.carrying(shape[None], after_mean_field=False)
    valid = first_failure(system.check(), valid, check_times(ts))
    # diffrax would raise on bad times, and so take the rest of a batch with it.
    times = jnp.where(succeeded(valid), ts, 0.0)
    settings = Settings(rtol, jnp.asarray(system.potential.tolerance), max_steps, solver)
    if dense:
        replay, outcome = solve_densely(system, state[..., None], times[-1], settings)
        states = replay.at(times)
    else:
        replay, (states, outcome) = None, solve_at(system, state[..., None], times, settings)
    result = first_failure(valid, outcome.result)
    moments = _moments(states, result)
    return Flow(ts, *moments, shape, outcome.quadrature_error, outcome.stats, result, replay)


def _flow(
    system: System,
    start: Gaussian | Points,
    ts: object,
    rtol: float,
    solver: dfx.AbstractSolver | None,
    max_steps: int | None,
    dense: bool,
    throw: bool,
) -> Flow:
    if solver is not None and not isinstance(solver, dfx.AbstractAdaptiveSolver):
        raise InputError(
            "`solver` must be a diffrax solver with an error estimate; for Euler's method, give "
            "`step_size`."
        )
    if solver is not None and system.step_size is not None:
        raise InputError("`step_size` selects Euler's method, so give no `solver` with it.")
    if dense and not isinstance(solver, StructuredRadau | None):
        raise InputError("dense=True needs the default solver or StructuredRadau.")
    max_steps = None if max_steps is None else as_count(max_steps, "max_steps")
    flow = _solve(
        system, start, as_times(ts), dynamic(as_tolerance(rtol)), solver, max_steps, dense
    )
    return deliver(flow, flow.result, throw)


def solve_moments(
    V: AbstractPotential,
    rho0: Gaussian,
    ts: object,
    *,
    kernel: AbstractKernel | None = None,
    step_size: object = None,
    rtol: float = DEFAULT_RTOL,
    solver: dfx.AbstractSolver | None = None,
    max_steps: int | None = None,
    dense: bool = False,
    throw: bool = True,
) -> Flow:
    """The mean-field flow (2.3) from `rho0`: `.mean` (T, d) and `.cov` (T, d, d) at the times `ts`.

    Time starts at 0, and the last time may be `jnp.inf`. `rtol` bounds each step's whitened error;
    the default keeps the whole trajectory within about 1e-6. The default solver suits mild and
    stiff targets alike; `solver` takes any adaptive diffrax solver instead. With `dense=True`,
    `.evaluate(ts)` gives other times without a new solve.

    `kernel` replaces K₁. With `step_size`, Euler steps replace the continuous flow; a time between
    two of them gets part of a step, and an unstable step is a failure.

    >>> V, rho0 = gs.Quadratic([1.0], [[4.0]]), gs.Gaussian([0.0], [[1.0]])
    >>> gs.solve_moments(V, rho0, [0.0, jnp.inf]).cov.round(5).ravel().tolist()
    [1.0, 4.0]
    """
    system = as_system(V, kernel, None, step_size)
    return _flow(
        system, as_gaussian(rho0, "rho0", V.dim), ts, rtol, solver, max_steps, dense, throw
    )


def solve_particles(
    V: AbstractPotential,
    points: object,
    ts: object,
    *,
    kernel: AbstractKernel | None = None,
    step_size: object = None,
    estimator: AbstractEstimator | None = None,
    rtol: float = DEFAULT_RTOL,
    solver: dfx.AbstractSolver | None = None,
    max_steps: int | None = None,
    dense: bool = False,
    throw: bool = True,
) -> Flow:
    """The particle flow (2.5) from `points` (N, d): `.points` (T, N, d), `.mean` and `.cov`.

    The points must span the space, so N > d. They move by one affine map (Lemma 6.1), and the ODE
    does not grow with N. The options are those of `solve_moments`. With an `estimator`, m and Γ
    come from the particles themselves.

    >>> flow = gs.solve_particles(gs.Quadratic([0.0], [[4.0]]), [[1.0], [2.0]], [jnp.inf])
    >>> flow.points.round(5).ravel().tolist()
    [-2.0, 2.0]
    """
    system = as_system(V, kernel, estimator, step_size)
    return _flow(system, as_cloud(points, V.dim), ts, rtol, solver, max_steps, dense, throw)
