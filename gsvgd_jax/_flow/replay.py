"""Derivatives of a solved path, in both modes and to any order.

The accepted steps are run again with their sizes held fixed. A Radau step is differentiated through
its stage equations, never through the iteration that solved them.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._control import frozen, if_any, pinned
from .._recurrence import recurrence_sum
from .collocation import StepPolynomial, knot_values
from .explicit import tsit5_step
from .path import Path
from .radau import constant_slope, implicit_stages
from .system import States, System, vector_field

AtTimes = Float[Array, "T d d+1 *members"]


def _step(
    varied: tuple[System, Float[Array, " T"]],
    path: Path,
    y: States,
    index: Int[Array, ""],
) -> tuple[States, AtTimes]:
    """The end of one step, and the states at those of the times that fall within it."""
    system, ts = varied

    def field(y: States) -> States:
        return vector_field(0.0, y, system)

    # Under vmap a member also runs the steps, and the method, that only others need. With a size
    # of zero those change nothing.
    times, steps = jax.vmap(path.locate)(ts)
    within, live = steps == index, index <= steps[-1]
    index = jnp.minimum(index, steps[-1])
    t0, t1 = path.ts[index], path.ts[index + 1]
    known, stiff = path.knots[index], path.stiff[index]
    y, still = pinned(known[0], y), jnp.zeros_like(known[1:])

    def implicit() -> Array:
        h = jnp.where(live & stiff, t1 - t0, 0.0)
        solved = jnp.where(live & stiff, known[1:] - known[:1], 0.0)
        return system.over_members(functools.partial(implicit_stages, h=h), y, solved)

    def explicit() -> Array:
        return tsit5_step(field, y, field(y), jnp.where(live & ~stiff, t1 - t0, 0.0))[0]

    if system.step_size is None:
        stages = if_any(stiff, implicit, lambda: still) + if_any(~stiff, explicit, lambda: still)
    else:
        stages = constant_slope(field(y), jnp.where(live, t1 - t0, 0.0))
    knots = pinned(known, knot_values(y, stages))
    states = jax.vmap(StepPolynomial(t0, t1, knots).evaluate)(jnp.where(within, times, t0))
    return knots[-1], jnp.where(within.reshape(-1, *(1,) * y.ndim), states, 0.0)


def _evaluate(varied: tuple[System, Float[Array, " T"]], path: Path) -> AtTimes:
    return jax.vmap(path.evaluate)(varied[1])


class Replay(eqx.Module):
    """A path, as a differentiable function of the system and start that it was solved for."""

    parameters: System
    structure: System = eqx.field(static=True)
    start: States
    path: Path

    def __init__(self, system: System, start: States, path: Path):
        self.parameters, self.structure = eqx.partition(system, eqx.is_array)
        self.start, self.path = start, frozen(path)

    def at(self, ts: Float[Array, " T"]) -> AtTimes:
        """The states at the increasing times `ts`."""
        varied, path = (eqx.combine(self.parameters, self.structure), ts), self.path
        count = path.locate(frozen(ts[-1]))[1] + 1
        return recurrence_sum(_step, _evaluate, varied, path, self.start, count, len(path.knots))
