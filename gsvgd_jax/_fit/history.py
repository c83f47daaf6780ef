"""L-BFGS in the entries of [L | μ], with the Fisher metric as its first guess at the Hessian.

Natural steps alone crawl where the mean and the covariance pull on each other, as they do when
classes are nearly separated.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._geometry import State
from .steps import Point, Scalar, Tangent, doubled, halved

# The last steps, newest first, beside their changes in the gradient; each product is scaled to 1.
History = Float[Array, "memory 2 d d+1"]

MEMORY = 12


def remember(history: History, step: State, change: State, keep: Bool[Array, ""]) -> History:
    """`history` with a new pair, if `keep` holds and the step met positive curvature."""
    product = jnp.sum(step * change)
    pair = jnp.stack([step, change]) * lax.rsqrt(product)
    return jnp.where(keep & (product > 0), jnp.concatenate([pair[None], history[:-1]]), history)


def heading(at: Point, gradient: State, history: History) -> Tangent:
    """The whitened quasi-Newton step."""

    def back(q: State, pair: Array) -> tuple[State, Scalar]:
        share = jnp.sum(pair[0] * q)
        return q - share * pair[1], share

    def forth(q: State, item: tuple) -> tuple[State, None]:
        pair, share = item
        return q + (share - jnp.sum(pair[1] * q)) * pair[0], None

    factor = at.state[:, :-1]
    reduced, shares = lax.scan(back, gradient, history)
    newest = factor.T @ history[0, 1]
    scale = jnp.clip(1 / jnp.sum(newest * halved(newest)), 0.01, 1)
    guess = scale * factor @ halved(factor.T @ reduced)
    return doubled(at.inverse @ lax.scan(forth, guess, (history, shares), reverse=True)[0])
