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
        count, x, _, last, history = carry
        f = correction(x.reshape(shape)).ravel()
        # Each row holds a change in f beside the matching change in x + f. The first halves are
        # kept orthonormal, which turns the least-squares problem into a projection.
        pair, size = jnp.concatenate([f, x + f]), len(f)
        slot = (count - 1) % memory
        history = history.at[slot].set(0.0)
        change = pair - last
        change = change - (history[:, :size] @ change[:size]) @ history
        norm = jnp.sqrt(jnp.sum(change[:size] ** 2))
        history = history.at[slot].set(jnp.where((count > 0) & (norm > 0), change / norm, 0.0))
        best = pair - (history[:, :size] @ f) @ history
        return count + 1, best[size:], best[:size], pair, history

    flat = x.ravel()
    blank = jnp.zeros((memory, 2 * flat.size))
    start = (jnp.zeros((), int), flat, jnp.zeros_like(flat), blank[0], blank)
    _, x, left, _, _ = lax.while_loop(unfinished, step, start)
    return x.reshape(shape), left.reshape(shape)
