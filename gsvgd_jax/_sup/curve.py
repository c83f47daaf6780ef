"""`w2_curve`: W₂² at many times from few solves, squeezed between two bounds.

Above, each solve's coupling bounds the whole curve. Below: with P = (MMᵀ)^½, W₂² is the Bures
distance plus 2S(P), where S(P) = tr P - h(P). S is concave, 1-homogeneous and never negative, so
S(P) ≥ aS(P₁) + bS(P₂) whenever P ⪰ aP₁ + bP₂.
"""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._compile import tuned_jit
from .._flow.api import as_times, check_times
from .._flow.cloud import whiten
from .._flow.integrate import default_steps, solve_at
from .._flow.system import System, as_system
from .._gaussian import Gaussian
from .._geometry import pack
from .._inputs import dynamic, key_or_default
from .._kernels import AbstractKernel
from .._linalg import Matrix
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
from .._wasserstein.api import DEFAULT_RTOL
from .._wasserstein.engines import Method
from .._wasserstein.problem import Goal, Points, Scalar
from .api import as_problem
from .bounds import bound, offset_and_stretch
from .search import flow_error, flow_settings
from .solves import Memory, solve_stretched

Series = Float[Array, " T"]

_SOLVE_SHARE = 0.4


class Curve(eqx.Module):
    """W₂² as `value` (T,) at the times `ts`, each within its `error` (T,)."""

    ts: Series
    value: Series
    error: Series
    num_solves: Int[Array, ""]
    result: RESULTS


def _polar(stretch: Matrix) -> tuple[Matrix, Matrix]:
    """P, and a W with WPWᵀ = I."""
    vectors, values, _ = jnp.linalg.svd(stretch)
    return (vectors * values[None, :]) @ vectors.T, vectors.T / jnp.sqrt(values)[:, None]


def _least_deficit(whitening: Matrix, ends: Float[Array, "2 d d"], deficits: Array) -> Scalar:
    """A lower bound on S(P), from the multiple of the nearest blend of `ends` that fits under P."""
    whitened = whitening @ ends @ whitening.T
    traces = jnp.trace(whitened, axis1=1, axis2=2)
    first, second = whitened / traces[:, None, None]
    step, identity = second - first, jnp.eye(len(whitening)) / len(whitening)
    share = jnp.clip(jnp.sum(step * (identity - first)) / (jnp.sum(step**2) + 1e-300), 0, 1)
    blend = jnp.array([1 - share, share]) / traces
    return blend @ deficits / jnp.linalg.eigvalsh(first + share * step)[-1]


@tuned_jit
def _curve(
    system: System,
    points: Points,
    rho0: Gaussian,
    ts: Series,
    key: PRNGKeyArray,
    rtol: Scalar,
    method: Method,
    to_optimum: bool,
) -> Curve:
    system, points, rho0, ts = eqxi.nondifferentiable(
        (system, points, rho0, ts), msg="w2_curve has no derivative; use w2_squared on a flow."
    )
    state, shape, spanning = whiten(points)
    valid = first_failure(system.check(), rho0.check(), spanning, check_times(ts))
    steps = default_steps(system, stored=False)
    settings = flow_settings(system.potential, len(points), rtol, steps, on_line=False)
    times = jnp.where(succeeded(valid), ts, 0.0)
    times = jnp.append(times, jnp.inf) if to_optimum else times
    start = jnp.stack([pack(rho0.mean, rho0.root), state], axis=-1)
    states, outcome = solve_at(
        system.carrying(shape[None], after_mean_field=True), start, times, settings
    )
    clouds = states[: len(ts), ..., 1]
    fields = jnp.broadcast_to(states[-1:, ..., 0], clouds.shape) if to_optimum else states[..., 0]

    offsets, stretches = jax.vmap(offset_and_stretch)(fields, clouds)
    polars, whitenings = jax.vmap(_polar)(stretches)
    traces, index = jnp.trace(polars, axis1=1, axis2=2), jnp.arange(len(ts))

    def estimate(lower: Series, upper: Series) -> tuple[Series, Series]:
        value = (lower + upper) / 2
        extra = jax.vmap(flow_error, (0, 0, 0, None))(fields, clouds, value, settings.tolerance)
        return value, abs(upper - lower) / 2 + extra + outcome.quadrature_error * value

    def excess(lower: Series, upper: Series, solved: Bool[Array, " T"]) -> Series:
        value, error = estimate(lower, upper)
        return jnp.where(solved, 0.0, error / (rtol * value))

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        lower, upper, solved, _, _, result = carry
        return succeeded(result) & (excess(lower, upper, solved).max() > 1)

    def solve(carry: tuple) -> tuple:
        lower, upper, solved, deficits, memory, _ = carry
        k = jnp.argmax(excess(lower, upper, solved))
        goal = Goal(offsets[k], _SOLVE_SHARE * rtol)
        found, coupling, memory = solve_stretched(shape, stretches[k], goal, method, key, memory)
        solved = solved.at[k].set(True)
        deficits = deficits.at[k].set(traces[k] - found.h - found.error)
        # The solve's own error is carried to other times in proportion to their size.
        margin = 2 * found.error * traces / traces[k]
        above = jax.vmap(bound, (0, 0, None))(fields, clouds, coupling) + margin
        before = lax.cummax(jnp.where(solved, index, jnp.argmax(solved)))
        after = lax.cummin(jnp.where(solved, index, before[-1]), reverse=True)
        nearest = jnp.stack([before, after], axis=1)
        least = jax.vmap(_least_deficit)(whitenings, polars[nearest], deficits[nearest])
        lower = jnp.maximum(lower, offsets - 2 * traces + 2 * least)
        return lower, jnp.minimum(upper, above), solved, deficits, memory, found.result

    result, unsolved = first_failure(valid, outcome.result), jnp.zeros(len(ts), bool)
    carry = offsets - 2 * traces, offsets, unsolved, 0 * offsets, Memory.empty(shape), result
    lower, upper, _, _, memory, result = lax.while_loop(unfinished, solve, carry)
    value, error = estimate(lower, upper)
    result = first_failure(
        result, require(jnp.all(error <= rtol * value), RESULTS.sup_not_converged)
    )
    return Curve(ts, *blank_unless(result, (value, error)), memory.solved, result)


def w2_curve(
    V: AbstractPotential,
    points: object,
    rho0: Gaussian,
    ts: object,
    *,
    against: str = "mean_field",
    key: PRNGKeyArray | None = None,
    rtol: float = DEFAULT_RTOL,
    method: Method | None = None,
    kernel: AbstractKernel | None = None,
    step_size: object = None,
    estimator: AbstractEstimator | None = None,
    throw: bool = True,
) -> Curve:
    """W₂² from the flow of `points` (N, d) to that of `rho0`: `.value` (T,) at the times `ts`.

    With `against="optimum"` the distance is to ρ* instead. Each value is within `rtol`. The number
    of solves follows how much the covariances change shape, not the number of times. The
    other options are those of `sup_w2_squared`.

    >>> V, rho0 = gs.Quadratic([0.0], [[4.0]]), gs.Gaussian([0.0], [[1.0]])
    >>> gs.w2_curve(V, [[-1.0], [1.0]], rho0, [0.0, jnp.inf]).value.round(3).tolist()
    [0.404, 1.617]
    """
    if against not in ("mean_field", "optimum"):
        raise InputError(f'`against` must be "mean_field" or "optimum", not {against!r}.')
    cloud, rtol, method = as_problem(V, points, rho0, rtol, method)
    options = key_or_default(key), dynamic(rtol), method, against == "optimum"
    found = _curve(as_system(V, kernel, estimator, step_size), cloud, rho0, as_times(ts), *options)
    return deliver(found, found.result, throw)
