"""L-BFGS in the entries of [L | μ], with the Fisher metric as its first guess at the Hessian.

Natural steps alone crawl where the mean and the covariance pull on each other, as they do when
classes are nearly separated.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from .._control import select
from .._geometry import State
from .steps import Point, Scalar, Tangent, doubled, halved

MEMORY = 12


class History(NamedTuple):
    """The last steps, newest first, and their changes in the gradient, scaled to a product of 1.

    `scale` multiplies the first guess. Unused rows are zero.
    """

    steps: Float[Array, "memory entries"]
    changes: Float[Array, "memory entries"]
    scale: Scalar


def empty(like: State) -> History:
    """No history."""
    return History(jnp.zeros((MEMORY, like.size)), jnp.zeros((MEMORY, like.size)), jnp.ones(()))


def remember(
    history: History,
    step: State,
    change: State,
    product: Scalar,
    length: Scalar,
    keep: Bool[Array, ""],
) -> History:
    """`history` with a new pair, if `keep` holds and their `product` is positive.

    `length` is the change's squared natural length.
    """

    def pushed(rows: Array, row: State) -> Array:
        return jnp.concatenate([row.reshape(1, -1) / jnp.sqrt(product), rows[:-1]])

    scale = jnp.clip(product / length, 0.01, 1)
    longer = History(pushed(history.steps, step), pushed(history.changes, change), scale)
    return select(keep & (product > 0), longer, history)


def heading(at: Point, gradient: State, history: History) -> Tangent:
    """The whitened quasi-Newton step. Each of L-BFGS's two loops is one triangular solve."""
    (steps, changes, scale), factor = history, at.state[:, :-1]
    substitute = functools.partial(
        solve_triangular, steps @ changes.T, lower=True, unit_diagonal=True
    )
    shares = substitute(steps @ gradient.ravel())
    reduced = gradient - (shares @ changes).reshape(gradient.shape)
    guess = factor @ (scale * halved(factor.T @ reduced))
    corrections = substitute(shares - changes @ guess.ravel(), trans="T")
    return doubled(at.inverse @ (guess + (corrections @ steps).reshape(guess.shape)))
