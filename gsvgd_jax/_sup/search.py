"""The sup from few solves: solve where the bounds peak, until they meet the best solved value."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from .._control import select
from .._flow.integrate import Outcome, Settings
from .._geometry import State
from .._potentials.base import AbstractPotential
from .._results import RESULTS, first_failure, require, succeeded
from .._wasserstein.engines import Method
from .._wasserstein.problem import Goal, Points, Scalar, rounding
from .bounds import STRIDE, Pair, bound, find_peak, offset_and_stretch
from .solves import Memory, solve_stretched

# Quadrature may take its share of `rtol`. What it leaves goes to each solve and to the bounds' last
# gap; the flow has the rest.
_QUADRATURE_SHARE, _SOLVE_SHARE, _GAP_SHARE = 0.25, 0.91, 0.04
_MAX_SOLVES = 24


def flow_settings(
    potential: AbstractPotential, count: Int[ArrayLike, ""], rtol: Scalar, steps: int, on_line: bool
) -> Settings:
    """Tolerances for the flow, which may also use the solves' share if W₂² has its closed form."""
    # W₂ can be as small as sd / √N, so an error in the flow counts √N times over.
    tolerance = jnp.clip((0.04 if on_line else 0.004) * rtol / jnp.sqrt(count), 1e-13, 1e-5)
    quadrature = jnp.minimum(potential.tolerance, _QUADRATURE_SHARE * rtol)
    return Settings(tolerance, quadrature, -(-steps // STRIDE) * STRIDE)


class Peak(NamedTuple):
    """The sup along one path. `ends` is the shape error and W₂² at 0 and ∞, if they were solved."""

    value: Scalar
    error: Scalar
    time: Scalar
    ends: Float[Array, " 3"]
    moments: Points
    num_solves: Int[Array, ""]
    result: RESULTS


def _spread(field: State, cloud: State) -> Scalar:
    """tr Σ + tr Σ̂."""
    return jnp.sum(field[:, :-1] ** 2 + cloud[:, :-1] ** 2)


def flow_error(field: State, cloud: State, value: Scalar, tolerance: Scalar) -> Scalar:
    """The effect on W₂² of moving the particles by twice the flow's tolerance, in sds."""
    spread = _spread(field, cloud)
    return 4 * tolerance * jnp.sqrt(value * spread / 2) + rounding(spread)


def conclude(peak: Peak, pair: Pair, outcome: Outcome, tolerance: Scalar, rtol: Scalar) -> Peak:
    """Add the errors of the flow, which was solved to `tolerance`, and judge the total."""
    error = peak.error + flow_error(*pair.at(peak.time), peak.value, tolerance)
    error = error + outcome.quadrature_error * peak.value
    accurate = require(error <= rtol * peak.value, RESULTS.sup_not_converged)
    return peak._replace(error=error, result=first_failure(outcome.result, peak.result, accurate))


def peak_on_line(pair: Pair, coupling: Float[Array, "1 1"], rtol: Scalar) -> Peak:
    """In one dimension the sorted coupling is optimal at every time, so its bound is the curve."""

    def curve(t: Scalar) -> Scalar:
        return bound(*pair.at(t), coupling)

    time, height = find_peak(
        pair,
        lambda stride: pair.bounds_at_knots(coupling, stride)[None],
        curve,
        lambda height: _GAP_SHARE * rtol * height / 2,
    )
    initial, final = curve(jnp.zeros(())), curve(jnp.array(jnp.inf))
    value = jnp.where(time == 0, initial, jnp.where(time == jnp.inf, final, height))
    # A tie may have gone to the lower end.
    value = jnp.maximum(value, jnp.maximum(initial, final))
    ends = jnp.array([2 - 2 * coupling[0, 0], initial, final])
    return Peak(
        value, height - value, time, ends, jnp.zeros((0, 1)), jnp.ones((), int), RESULTS.successful
    )


class _Solves(NamedTuple):
    """What each solve left behind."""

    values: Float[Array, " solves"]
    couplings: Float[Array, "solves d d"]
    bounds: Float[Array, "solves 6 steps"]
    memory: Memory


def peak_by_solves(
    pair: Pair,
    shape: Points,
    rtol: Scalar,
    method: Method,
    key: PRNGKeyArray,
    valid: Bool[Array, ""],
    with_ends: bool,
) -> Peak:
    """The sup for the standardised cloud `shape`. Nothing is solved unless the path is `valid`."""
    dim = shape.shape[1]
    wider = jnp.where(_spread(*pair.at(jnp.inf)) > _spread(*pair.at(0.0)), jnp.inf, 0.0)
    # The shape error's turn is marked by a negative time. Alone, the wider end is the best guess.
    forced = jnp.array([-1, 0, jnp.inf] if with_ends else [wider], float)

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        best, _, height, _, _ = carry
        is_open = height - best.value > _GAP_SHARE * rtol * best.value
        wanted = (best.num_solves < len(forced)) | (is_open & (best.num_solves < _MAX_SOLVES))
        return valid & succeeded(best.result) & wanted

    def solve(carry: tuple[Peak, _Solves, Scalar, Scalar, Scalar]) -> tuple:
        best, solves, _, time, ceiling = carry
        k = best.num_solves
        time = jnp.where(k < len(forced), forced[jnp.minimum(k, len(forced) - 1)], time)
        standard = jnp.array(2.0 * dim), jnp.eye(dim)
        offset, stretch = select(time < 0, standard, offset_and_stretch(*pair.at(time)))
        goal = Goal(offset, _SOLVE_SHARE * rtol)
        found, coupling, memory = solve_stretched(shape, stretch, goal, method, key, solves.memory)
        value = offset - 2 * found.h

        def fill(stride: Int[Array, ""], bounds: Array) -> Array:
            values = pair.bounds_at_knots(coupling, stride)
            return lax.dynamic_update_slice(bounds, values[None], (k, 0 * k, stride * STRIDE))

        solves = _Solves(
            solves.values.at[k].set(value),
            solves.couplings.at[k].set(coupling),
            lax.fori_loop(0, pair.num_strides, fill, solves.bounds),
            memory,
        )

        def least(t: Scalar) -> Scalar:
            states = pair.at(t)

            def lower(i: Int[Array, ""], low: Scalar) -> Scalar:
                return jnp.minimum(low, bound(*states, solves.couplings[i]))

            return lax.fori_loop(0, k + 1, lower, jnp.inf)

        following, height = find_peak(
            pair,
            lambda stride: lax.dynamic_slice_in_dim(solves.bounds, stride * STRIDE, STRIDE, axis=2),
            least,
            lambda height: _GAP_SHARE * rtol * height / 2,
        )
        ceiling = jnp.where(time < 0, ceiling, jnp.maximum(ceiling, value + 2 * found.error))
        new = best._replace(value=value, time=time, moments=found.moments)
        best = select((time >= 0) & (value > best.value), new, best)
        best = best._replace(num_solves=k + 1, result=found.result)
        return best, solves, height, following, ceiling

    zero = jnp.zeros(())
    best = Peak(
        zero,
        zero,
        zero,
        jnp.zeros(3),
        jnp.zeros_like(shape),
        jnp.zeros((), int),
        RESULTS.successful,
    )
    solves = _Solves(
        jnp.zeros(_MAX_SOLVES),
        jnp.zeros((_MAX_SOLVES, dim, dim)),
        jnp.full((_MAX_SOLVES, 6, len(pair.field.knots)), 1e300, float),
        Memory.empty(shape),
    )
    best, solves, height, _, ceiling = lax.while_loop(
        unfinished, solve, (best, solves, zero, zero, zero)
    )
    error = ceiling - best.value + jnp.maximum(height - best.value, 0)
    return best._replace(error=error, ends=solves.values[:3])
