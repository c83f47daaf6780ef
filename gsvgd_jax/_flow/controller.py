"""Step-size control in the whitened norm, and the decision to stop."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax as dfx
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._control import select
from .._geometry import State, reachable, unpack, whitened_residual
from .._linalg import inverse, matmul, matvec
from .._potentials.base import AbstractPotential, Expectations
from .._potentials.levels import Level, quadrature_error
from .._results import RESULTS, first_failure, require, succeeded
from .solver import is_crawling
from .system import States, System

Scalar = Float[Array, ""]

# Tsit5 is stable up to hλ = 3.5. Near that edge it stops damping, and the flow never settles.
_DAMPED = 2.7


def _norm(x: Array) -> Scalar:
    return jnp.sqrt(jnp.sum(x**2))


def worst_of[T](figures: T) -> T:
    """The largest of each figure over the members. XLA's own maximum may drop a NaN."""
    return jax.tree.map(lambda x: jnp.where(jnp.isnan(x), jnp.inf, x).max(), figures)


class Standing(NamedTuple):
    """One member's whitened residual, and its norm over the tolerance that rounding allows."""

    whitened: State
    residual: Scalar
    tolerance: Scalar
    quadrature_error: Scalar


class Goals(NamedTuple):
    """What a solve aims for. It integrates `source` by the rule at `level`."""

    tolerance: Scalar
    horizon: Scalar
    source: AbstractPotential
    level: Level
    quadrature_tolerance: Scalar

    def standing(self, system: System, state: State, at: Expectations) -> Standing:
        whitened, tolerance = whitened_residual(state, at), reachable(self.tolerance, state, at)
        error = quadrature_error(system.on(self.source).source, self.level, *unpack(state), at)
        return Standing(whitened, _norm(whitened) / tolerance, tolerance, error)

    def judge_quadrature(self, error: Scalar) -> RESULTS:
        return require(error <= self.quadrature_tolerance, RESULTS.quadrature_inaccurate)


class _Survey(NamedTuple):
    """What one look at the expectations tells about a candidate state."""

    error: Scalar  # of the step that led here, over the tolerance
    leverage: Scalar  # the same, times what the way ahead may multiply it by
    residual: Scalar  # the distance from ρ*, over the tolerance
    rate: Scalar  # the fastest rate of decay
    quadrature_error: Scalar


class Progress(NamedTuple):
    """The controller's state."""

    directions: Float[Array, "2 d *members"]  # the leading eigenvectors of Γ and ΣW, roughly
    stiff: Bool[Array, ""]
    rejected: Bool[Array, ""]
    settled: Bool[Array, ""]
    pace: Scalar  # the size that the last accepted step should have had
    quadrature_error: Scalar
    result: RESULTS


class WhitenedController(dfx.AbstractAdaptiveStepSizeController):
    """Holds ‖B⁻¹ δY‖_F below the tolerance on each step, for every member.

    It ends the solve past the horizon, or when every member is within the tolerance of ρ*. So the
    horizon of t = ∞ follows from the problem's own slowest rate, and nobody has to know that rate.
    """

    goals: Goals
    explicit_start: bool = eqx.field(static=True)

    # diffrax's implicit solvers borrow these three for their Newton iterations.
    @property
    def rtol(self) -> Scalar:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.goals.tolerance / 10

    @property
    def atol(self) -> Scalar:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.goals.tolerance / 1000

    @property
    def norm(self) -> Callable:  # pyright: ignore[reportIncompatibleMethodOverride]
        return _largest

    def wrap(self, direction: Any) -> WhitenedController:
        return self

    def _survey(
        self, system: System, y: States, change: States, directions: Array
    ) -> tuple[_Survey, Array]:
        def member(system: System, state: State, change: State, directions: Array) -> tuple:
            (mean, B), at, kernel = unpack(state), system.expectations(state), system.kernel
            standing = self.goals.standing(system, state, at)
            # One step of the power method for each step of the flow.
            weighted = kernel.weigh(B, directions[1][:, None])[:, 0]
            images = matvec(at.hessian, directions[0]), matvec(B, matvec(B.T, weighted))
            curvature, spread = map(_norm, images)
            error = _norm(matmul(inverse(B), change)) / standing.tolerance
            pull = 0.0 if kernel.centred else _norm(standing.whitened[:, -1])
            survey = _Survey(
                error,
                error * jnp.clip(pull / 5, 1, 300),
                standing.residual,
                curvature * (jnp.maximum(2 * spread, 1) + jnp.sum(kernel.offset(mean) ** 2)),
                standing.quadrature_error,
            )
            turned = jnp.where(curvature > 0, images[0] / curvature, directions[0])
            return survey, jnp.stack([turned, images[1] / spread])

        surveys, directions = system.over_members(member, y, change, directions)
        return worst_of(surveys), directions

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: States,
        dt0: Any,
        args: System,
        func: Callable,
        error_order: Any,
    ) -> tuple[Scalar, Progress]:
        generic = np.cos(np.arange(1.0, len(y0) + 1))
        shaped = (generic / np.linalg.norm(generic)).reshape(1, -1, *(1,) * (y0.ndim - 2))
        directions = jnp.broadcast_to(shaped, (2, len(y0), *y0.shape[2:]))
        survey, directions = self._survey(args, y0, func(terms, t0, y0, args), directions)
        speed = survey.error * self.goals.tolerance + survey.rate + 1
        result = require(jnp.isfinite(speed + survey.residual), RESULTS.overflow)
        no, stiff = jnp.array(False), jnp.array(not self.explicit_start)
        progress = Progress(
            directions, stiff, no, no, jnp.zeros(()), survey.quadrature_error, result
        )
        return t0 + jnp.where(succeeded(result), 0.1 / speed, 1.0), progress

    @eqx.filter_jit
    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: States,
        y1_candidate: States,
        args: System,
        y_error: Any,
        error_order: Any,
        controller_state: Progress,
    ) -> tuple[Array, Scalar, Scalar, bool, Progress, dfx.RESULTS]:
        old, h = controller_state, t1 - t0
        survey, directions = self._survey(args, y1_candidate, y_error, old.directions)
        # Bound for a far mean, K₁'s flow later jumps, and an early error moves the time of that.
        # A Radau step ends far more accurately than its estimate says; an explicit one does not.
        error = jnp.where(old.stiff, survey.error, survey.leverage)
        error = jnp.where(jnp.isfinite(survey.residual), error, jnp.inf)
        keep = error <= 1
        ideal = error ** (-1 / error_order)
        pace = jnp.where(keep & old.stiff, h * jnp.minimum(ideal, 2), old.pace)
        # Gustafsson's rule: where the right step is shrinking, it will go on shrinking.
        trend = jnp.where(pace < old.pace, pace / old.pace, 1)
        growth = jnp.where(old.stiff, 0.9, 0.85) * ideal * trend
        growth = jnp.clip(growth, 0.1, jnp.where(old.rejected, 1, 5))
        stiff = old.stiff | (keep & is_crawling(t1, h))
        t = jnp.where(keep, t1, t0)
        h = jnp.minimum(h * growth, jnp.where(keep & ~stiff, _DAMPED / survey.rate, jnp.inf))

        worst = jnp.maximum(old.quadrature_error, jnp.where(keep, survey.quadrature_error, 0))
        result = first_failure(
            old.result,
            self.goals.judge_quadrature(worst),
            require(h > 1e-14 * t + 1e-290, RESULTS.flow_stalled),
        )
        settled = keep & (survey.residual <= 1)
        directions = select(keep, directions, old.directions)
        progress = Progress(directions, stiff, ~keep, settled, pace, worst, result)
        over = settled | (t > self.goals.horizon) | ~succeeded(result)
        signal = dfx.RESULTS.where(over, dfx.RESULTS.event_occurred, dfx.RESULTS.successful)
        return keep, t, t + h, False, progress, signal  # pyright: ignore[reportReturnType]


def _largest(x: Array) -> Scalar:
    return jnp.max(jnp.abs(x))
