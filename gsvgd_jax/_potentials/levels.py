"""The choice of a quadrature level, and the estimate of its error.

A solver needs a smooth vector field, so it holds one level for a whole solve and starts again on
a finer one if that proves too coarse.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .base import AbstractPotential, Expectations

Level = Int[Array, ""]

# Where a kink slows convergence, a rule's error is as large as its gap to the rule before.
_SAFETY = 2.0


def quadrature_error(
    potential: AbstractPotential,
    level: Level,
    mean: Float[Array, " d"],
    root: Float[Array, "d d"],
    fine: Expectations,
) -> Float[Array, ""]:
    """The error of `fine`, the expectations at `level`, from their gap to the level before.

    It is the largest entry of Bᵀδm and BᵀδΓB, with B = `root`, relative to the largest of
    Bᵀm, BᵀΓB and 1.
    """
    if potential.num_levels == 1:
        return jnp.zeros(())
    coarse = potential.at_level(level - 1).expectations(mean, root)

    def size(m: Float[Array, " d"], gamma: Float[Array, "d d"]) -> Float[Array, ""]:
        return jnp.maximum(jnp.abs(root.T @ m).max(), jnp.abs(root.T @ gamma @ root).max())

    gap = size(fine.gradient - coarse.gradient, fine.hessian - coarse.hessian)
    return _SAFETY * gap / jnp.maximum(size(fine.gradient, fine.hessian), 1) + 1e-13


def refine[T](
    potential: AbstractPotential,
    attempt: Callable[[Level, Any], tuple[T, Float[Array, ""]]],
    tolerance: float | Float[Array, ""],
    first: Any = None,
    lowest: int = 1,
) -> tuple[T, Float[Array, ""], Level]:
    """Run `attempt(level, previous output)` on finer levels until its error is within tolerance.

    It begins at level `lowest`, and returns the last output, its error and its level. Nothing here
    can be differentiated.
    """
    coarsest = jnp.zeros((), int)
    if potential.num_levels == 1:
        return *attempt(coarsest, first), coarsest
    if first is None:
        shape = eqx.filter_eval_shape(attempt, coarsest, None)[0]
        first = jax.tree.map(jnp.zeros_like, shape)

    def unfinished(state: tuple) -> Array:
        return (state[1] > tolerance) & (state[2] < potential.num_levels - 1)

    def finer(state: tuple) -> tuple:
        return *attempt(state[2] + 1, state[0]), state[2] + 1

    unknown = jnp.array(jnp.inf, float)
    return lax.while_loop(unfinished, finer, (first, unknown, coarsest + (lowest - 1)))


def level_for(
    potential: AbstractPotential, mean: Float[Array, " d"], root: Float[Array, "d d"]
) -> tuple[Level, Float[Array, ""]]:
    """The coarsest level that is good enough for one Gaussian, and its error."""

    def attempt(level: Level, _: None) -> tuple[None, Float[Array, ""]]:
        fine = potential.at_level(level).expectations(mean, root)
        return None, quadrature_error(potential, level, mean, root, fine)

    _, error, level = refine(potential, attempt, potential.tolerance)
    return level, error
