"""Euler's method with a fixed step, and the test of its stability.

A step x ← x + hẋ of every particle is affine, so it is exactly Y ← Y + hẎ.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax as dfx
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._geometry import State
from .._linalg import determinant, inverse, matmul
from .._results import RESULTS, first_failure, require, succeeded
from .controller import Goals, Standing, worst_of
from .radau import constant_slope
from .solver import Interpolation, dense_output
from .system import States, System

Scalar = Float[Array, ""]


class Euler(dfx.AbstractSolver):
    """Its state is the field at the last point. Between two points it takes part of a step."""

    probed: bool = eqx.field(default=False, static=True)

    term_structure: ClassVar = dfx.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Interpolation]] = Interpolation

    def func(self, terms: dfx.AbstractTerm, t0: Any, y0: States, args: Any) -> States:
        return terms.vf(t0, y0, args)

    def init(self, terms: dfx.AbstractTerm, t0: Any, t1: Any, y0: States, args: Any) -> States:
        return terms.vf(t0, y0, args)

    @eqx.filter_jit
    def step(
        self,
        terms: dfx.AbstractTerm,
        t0: Any,
        t1: Any,
        y0: States,
        args: Any,
        solver_state: States,
        made_jump: Any,
    ) -> tuple[States, None, dict, States, dfx.RESULTS]:
        stages = constant_slope(solver_state, args.step_size)
        dense, y1 = dense_output(y0, stages, jnp.array(False), self.probed), y0 + stages[-1]
        return y1, None, dense, terms.vf(t1, y1, args), dfx.RESULTS.successful


class _Progress(NamedTuple):
    steps: Int[Array, ""]
    gradients: States
    quadrature_error: Scalar
    result: RESULTS


class FixedSteps(dfx.AbstractStepSizeController):
    """Accepts every step, and ends the solve at the first unstable one.

    A step is unstable if it turns the cloud inside out, or if the energy's slopes at its two ends
    add up to a rise. Near ρ* that is hλ > 2, for a mode of rate λ, as soon as that mode leads.
    """

    goals: Goals

    def wrap(self, direction: Any) -> FixedSteps:
        return self

    def _look(self, system: System, state: State) -> tuple[Standing, State]:
        """How a member stands, and ∇F in Y."""
        standing = self.goals.standing(system, state, system.expectations(state))
        return standing, matmul(inverse(state[:, :-1]).T, standing.whitened)

    def init(
        self,
        terms: Any,
        t0: Any,
        t1: Any,
        y0: States,
        dt0: Any,
        args: Any,
        func: Callable,
        error_order: Any,
    ) -> tuple[Scalar, _Progress]:
        standing, gradients = args.over_members(self._look, y0)
        residual, error = worst_of((standing.residual, standing.quadrature_error))
        result = require(jnp.isfinite(residual), RESULTS.overflow)
        return t0 + args.step_size, _Progress(jnp.ones((), int), gradients, error, result)

    @eqx.filter_jit
    def adapt_step_size(
        self,
        t0: Any,
        t1: Any,
        y0: States,
        y1_candidate: States,
        args: Any,
        y_error: Any,
        error_order: Any,
        controller_state: _Progress,
    ) -> tuple[bool, Scalar, Scalar, bool, _Progress, dfx.RESULTS]:
        def member(system: System, state: State, before: State, slope: State) -> tuple:
            standing, gradient = self._look(system, state)
            falls = (jnp.sum((slope + gradient) * (state - before)) <= 0) | (standing.residual <= 1)
            upright = determinant(matmul(inverse(before[:, :-1]), state[:, :-1])) > 0
            return (standing.residual, standing.quadrature_error), falls & upright, gradient

        old = controller_state
        figures, stable, gradients = args.over_members(member, y1_candidate, y0, old.gradients)
        residual, error = worst_of(figures)
        error = jnp.maximum(old.quadrature_error, error)
        result = first_failure(
            old.result,
            require(stable.all() & jnp.isfinite(residual), RESULTS.euler_unstable),
            self.goals.judge_quadrature(error),
        )
        # A last time that is a multiple of the step, up to rounding, needs no step beyond it.
        over = (residual <= 1) | (t1 >= self.goals.horizon * (1 - 1e-14)) | ~succeeded(result)
        signal = dfx.RESULTS.where(over, dfx.RESULTS.event_occurred, dfx.RESULTS.successful)
        progress = _Progress(old.steps + 1, gradients, error, result)
        return True, t1, progress.steps * args.step_size, False, progress, signal
