"""Derivatives of a solved path, in both modes and to any order.

The accepted steps are run again with their sizes held fixed. A Radau step is differentiated through
its stage equations, never through the iteration that solved them.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._control import frozen, if_any, pinned
from .._potentials.base import AbstractPotential
from .._recurrence import recurrence_sum
from .collocation import StepPolynomial, knot_values
from .explicit import tsit5_step
from .members import States, over_members, vector_field
from .path import Path
from .radau import implicit_stages

AtTimes = Float[Array, "T d d+1 *members"]


def _step(
    varied: tuple[AbstractPotential, Float[Array, " T"]],
    path: Path,
    y: States,
    index: Int[Array, ""],
) -> tuple[States, AtTimes]:
    """The end of one step, and the states at those of the times that fall within it."""
    potential, ts = varied

    def field(y: States) -> States:
        return vector_field(0.0, y, potential)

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
        return over_members(lambda y, z: implicit_stages(field, potential, y, z, h), y, solved)

    def explicit() -> Array:
        return tsit5_step(field, y, field(y), jnp.where(live & ~stiff, t1 - t0, 0.0))[0]

    stages = if_any(stiff, implicit, lambda: still) + if_any(~stiff, explicit, lambda: still)
    knots = pinned(known, knot_values(y, stages))
    states = jax.vmap(StepPolynomial(t0, t1, knots).evaluate)(jnp.where(within, times, t0))
    return knots[-1], jnp.where(within.reshape(-1, *(1,) * y.ndim), states, 0.0)


def _evaluate(varied: tuple[AbstractPotential, Float[Array, " T"]], path: Path) -> AtTimes:
    return jax.vmap(path.evaluate)(varied[1])


class Replay(eqx.Module):
    """A path, as a differentiable function of the potential and start that it was solved for."""

    parameters: AbstractPotential
    structure: AbstractPotential = eqx.field(static=True)
    start: States
    path: Path

    def __init__(self, potential: AbstractPotential, start: States, path: Path):
        self.parameters, self.structure = eqx.partition(potential, eqx.is_array)
        self.start, self.path = start, frozen(path)

    def at(self, ts: Float[Array, " T"]) -> AtTimes:
        """The states at the increasing times `ts`."""
        varied, path = (eqx.combine(self.parameters, self.structure), ts), self.path
        count = path.locate(frozen(ts[-1]))[1] + 1
        return recurrence_sum(_step, _evaluate, varied, path, self.start, count, len(path.knots))
