"""The diffrax solver for the flow: explicit while that is cheap, and Radau IIA once it is not."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import diffrax as dfx
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from .._control import if_any, select
from .collocation import StepPolynomial, knot_values
from .explicit import tsit5_step
from .radau import constant_slope, end_slope, radau_step
from .system import States, System, system_of


def is_crawling(t: Float[ArrayLike, ""], h: Float[ArrayLike, ""]) -> Bool[Array, ""]:
    """Whether explicit steps of size h, at time t, have stopped paying.

    A Radau step costs about ten explicit ones, and can double t. Every flow has a rate of about 2,
    so a tiny h also means that most of the way is still ahead.
    """
    t, h = jnp.asarray(t), jnp.asarray(h)
    return (h < t / 64) | ((h < t / 16) & (h < 1 / 64))


class _Memory(NamedTuple):
    """The last accepted step."""

    stiff: Bool[Array, ""]
    slope: States
    stages: Float[Array, "5 d d+1 *members"]
    h: Float[Array, ""]


class Interpolation(StepPolynomial):
    """A step, and whether it was implicit."""

    stiff: Bool[Array, ""]


def dense_output(start: States, stages: Array, stiff: Bool[Array, ""], probed: bool) -> dict:
    """The fields of an `Interpolation`. A probe, the last member, only shapes the steps."""
    knots = knot_values(start, stages)
    return {"knots": knots[..., :-1] if probed else knots, "stiff": stiff}


class StructuredRadau(dfx.AbstractAdaptiveSolver):
    """Five-stage Radau IIA for `vector_field`, of order 9 and L-stable, at O(d³) a step.

    The state is [B | μ] and `args` is V or (V, kernel), whose structure preconditions the stage
    equations; they are solved to a fifth of `rtol` in the whitened norm. With `explicit_start`,
    it takes Tsit5 steps until the problem shows itself to be stiff.

    >>> V, rho0 = gs.Quadratic([100.0], [[1e-4]]), gs.Gaussian([0.0], [[1.0]])
    >>> flow = gs.solve_moments(V, rho0, [jnp.inf], solver=gs.StructuredRadau())
    >>> round(float(flow.mean[0, 0]), 6)
    100.0
    """

    rtol: Float[ArrayLike, ""] = 1e-7
    explicit_start: bool = eqx.field(default=False, static=True)
    _probed: bool = eqx.field(default=False, static=True)

    term_structure: ClassVar = dfx.AbstractTerm
    interpolation_cls: ClassVar[Callable[..., Interpolation]] = Interpolation

    def order(self, terms: dfx.AbstractTerm) -> int:
        return 9

    def error_order(self, terms: dfx.AbstractTerm) -> int:
        return 6

    def func(self, terms: dfx.AbstractTerm, t0: Any, y0: States, args: Any) -> States:
        return terms.vf(t0, y0, args)

    def init(self, terms: dfx.AbstractTerm, t0: Any, t1: Any, y0: States, args: Any) -> _Memory:
        slope, h = terms.vf(t0, y0, args), jnp.asarray(t1 - t0, float)
        stiff = jnp.array(not self.explicit_start)
        return _Memory(stiff, slope, constant_slope(slope, h), h)

    # diffrax traces a step four times; an inner jit makes three of them free.
    @eqx.filter_jit
    def step(
        self,
        terms: dfx.AbstractTerm,
        t0: Any,
        t1: Any,
        y0: States,
        args: Any,
        solver_state: _Memory,
        made_jump: Any,
    ) -> tuple[States, States, dict, _Memory, dfx.RESULTS]:
        last, h = solver_state, t1 - t0

        def field(y: States) -> States:
            return terms.vf(t0, y, args)

        def member(system: System, y: Array, slope: Array, stages: Array) -> tuple:
            return radau_step(system, y, slope, stages, h / last.h, h, self.rtol)

        def implicit() -> tuple:
            stages, error = system_of(args).over_members(member, y0, last.slope, last.stages)
            return stages, error, end_slope(stages, h)

        def explicit() -> tuple:
            return tsit5_step(field, y0, last.slope, h)

        def neither() -> tuple:
            return last.stages, y0, y0

        if self.explicit_start:
            taken = select(
                last.stiff,
                if_any(last.stiff, implicit, neither),
                if_any(~last.stiff, explicit, neither),
            )
        else:
            taken = implicit()
        stages, error, slope = taken
        state = _Memory(last.stiff | is_crawling(t1, h), slope, stages, h)
        dense = dense_output(y0, stages, last.stiff, self._probed)
        return y0 + stages[-1], error, dense, state, dfx.RESULTS.successful
