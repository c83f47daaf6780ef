"""Derivatives of a solved path, in both modes and to any order.

The accepted steps are run again with their sizes held fixed. A Radau step is differentiated through
its stage equations, never through the iteration that solved them.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._control import if_any, pinned, scan_prefix
from .._potentials.base import AbstractPotential
from .collocation import knot_values
from .explicit import tsit5_step
from .members import States, over_members, vector_field
from .path import Path
from .radau import implicit_stages


def replay(potential: AbstractPotential, start: States, path: Path) -> Path:
    """`path`, which was solved from `start`, as a differentiable function of the other two."""

    def field(y: States) -> States:
        return vector_field(0.0, y, potential)

    def step(y: States, index: Int[Array, ""]) -> tuple[States, Float[Array, "6 *y"]]:
        # Under vmap a member also runs the steps, and the method, that only others need. With a
        # size of zero those change nothing.
        live, index = index < path.count, jnp.clip(index, 0, path.count - 1)
        h, stiff = path.ts[index + 1] - path.ts[index], path.stiff[index]
        known = path.knots[index]
        y = pinned(known[0], y)
        still = jnp.zeros_like(known[1:])

        def implicit() -> Array:
            size = jnp.where(live & stiff, h, 0.0)
            solved = jnp.where(live & stiff, known[1:] - known[:1], 0.0)
            return over_members(
                lambda y, z: implicit_stages(field, potential, y, z, size), y, solved
            )

        def explicit() -> Array:
            return tsit5_step(field, y, field(y), jnp.where(live & ~stiff, h, 0.0))[0]

        stages = if_any(stiff, implicit, lambda: still) + if_any(~stiff, explicit, lambda: still)
        knots = pinned(known, knot_values(y, stages))
        return knots[-1], knots

    _, knots = scan_prefix(step, start, path.count, len(path.knots))
    return Path(path.ts, knots, path.stiff, path.count, path.horizon)
