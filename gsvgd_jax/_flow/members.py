"""Several flows as one state. They share steps, and lie along the last axis."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jaxtyping import Array, ArrayLike, Float

from .._geometry import velocity
from .._potentials.base import AbstractPotential

T = TypeVar("T")
States = Float[Array, "d d+1 *members"]


def over_members(function: Callable[..., T], states: States, *more: object) -> T:
    """Map `function` over the last axis of its arguments, if `states` has one."""
    if states.ndim == 2:
        return function(states, *more)
    if states.shape[-1] == 1:
        only = jax.tree.map(lambda x: x[..., 0], (states, *more))
        return jax.tree.map(lambda x: x[..., None], function(*only))
    return jax.vmap(function, in_axes=-1, out_axes=-1)(states, *more)


def vector_field(t: ArrayLike, y: States, args: AbstractPotential) -> States:
    """The flow in diffrax's convention: y is [B | μ], of shape (d, d + 1), and args the potential.

    >>> gs.vector_field(0.0, jnp.array([[2.0, 1.0]]), gs.Quadratic([0.0], [[1.0]])).tolist()
    [[-8.0, -5.0]]
    """
    return over_members(lambda state: velocity(args, state), y)
