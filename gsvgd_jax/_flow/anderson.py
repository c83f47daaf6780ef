"""Anderson acceleration. On a linear problem it is GMRES."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float


def anderson(
    correction: Callable[[Array], Array],
    x: Float[Array, "*x"],
    tolerance: Float[ArrayLike, ""],
    *,
    memory: int,
    max_steps: int,
) -> tuple[Float[Array, "*x"], Float[Array, "*x"]]:
    """Accelerate x ← x + correction(x) until the correction is below `tolerance`.

    Returns x and the correction that remained.
    """
    shape = x.shape

    def unfinished(carry: tuple) -> Array:
        return (carry[0] == 0) | (carry[0] < max_steps) & (jnp.sum(carry[2] ** 2) > tolerance**2)

    def step(carry: tuple) -> tuple:
        count, x, _, last_f, last_end, changes, moves = carry
        f = correction(x.reshape(shape)).ravel()
        # A row of `changes` is a change in f, and that of `moves` the matching change in x + f.
        # The first are kept orthonormal, which turns the least-squares problem into a projection.
        slot, change, end = (count - 1) % memory, f - last_f, x + f
        overlaps = jnp.where(jnp.arange(memory) == slot, 0.0, changes @ change)
        change, move = change - overlaps @ changes, end - last_end - overlaps @ moves
        norm = jnp.sqrt(jnp.sum(change**2))
        scale = jnp.where((count > 0) & (norm > 0), 1 / norm, 0.0)
        changes, moves = changes.at[slot].set(scale * change), moves.at[slot].set(scale * move)
        weights = changes @ f
        return count + 1, end - weights @ moves, f - weights @ changes, f, end, changes, moves

    blank = jnp.zeros((memory, x.size))
    start = (jnp.zeros((), int), x.ravel(), blank[0], blank[0], blank[0], blank, blank)
    _, x, left, *_ = lax.while_loop(unfinished, step, start)
    return x.reshape(shape), left.reshape(shape)
