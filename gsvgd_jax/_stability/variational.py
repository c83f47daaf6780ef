"""The flow together with its tangents, by a linearly implicit method that suits stiff targets.

The method is Rang and Angermann's ROS34PW2. It keeps its third order whatever matrix stands in for
the Jacobian, so that matrix can be held fixed under differentiation: one inverse a step serves the
state and every derivative of it.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._control import frozen, select
from .._geometry import State, unpack
from .._linalg import inverse, spd_root
from .._operators import Flat, to_flat
from .landscape import Landscape, Scalar

Tangents = Float[Array, "k d d+1"]

_GAMMA = 0.435866521508459
_ALPHAS = np.array(
    [
        [0, 0, 0, 0],
        [0.87173304301691801, 0, 0, 0],
        [0.84457060015369423, -0.11299064236484185, 0, 0],
        [0, 0, 1, 0],
    ]
)
_GAMMAS = np.array(
    [
        [_GAMMA, 0, 0, 0],
        [-0.87173304301691801, _GAMMA, 0, 0],
        [-0.90338057013044082, 0.054180672388095326, _GAMMA, 0],
        [0.24212380706095346, -1.2232505839045147, 0.54526025533510214, _GAMMA],
    ]
)
_WEIGHTS = _ALPHAS[-1] + _GAMMAS[-1]
_EMBEDDED = np.array([0.37810903145369372, -0.096042292212423178, 0.5, 0.2179332607542295])
# In the unknowns Γk, a stage needs no product with the Jacobian.
_TO_STAGES = np.linalg.inv(_GAMMAS)
_STAGES = np.stack([_ALPHAS @ _TO_STAGES, -np.tril(_TO_STAGES, -1)], axis=1)
_RESULT = np.stack([_WEIGHTS, _WEIGHTS - _EMBEDDED]) @ _TO_STAGES


def coordinates(state: State) -> Flat:
    """q = (μ, A) for Y = [B | μ]."""
    mean, root = unpack(state)
    cov = root @ root.T
    # Rounding may leave Σ singular while one axis is still very narrow.
    return to_flat(mean, spd_root(cov + 1e-15 * jnp.trace(cov) * jnp.eye(len(mean))))


def push(function: Callable, state: State, tangents: Tangents) -> tuple[Array, Array]:
    """`function(state)`, and its derivative along each tangent."""
    return jax.vmap(lambda v: jax.jvp(function, (state,), (v,)), out_axes=(None, 0))(tangents)


def _step(land: Landscape, h: Scalar, state: State) -> Float[Array, "2 d d+1"]:
    """The increment of one step, and its error."""

    def field(y: Array) -> Array:
        return land.velocity(y.reshape(state.shape)).ravel()

    y = state.ravel()
    resolvent = inverse(jnp.eye(len(y)) / (_GAMMA * h) - jax.jacfwd(field)(frozen(y)))

    def stage(known: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        shift, carried = row[1] @ known
        return known.at[row[0]].set(resolvent @ (field(y + shift) + carried / h)), None

    stages = lax.scan(stage, jnp.zeros((4, len(y))), (jnp.arange(4), jnp.asarray(_STAGES)))[0]
    return jnp.matmul(_RESULT, stages).reshape(2, *state.shape)


def integrate[T](
    land: Landscape,
    start: tuple[State, Tangents],
    until: Scalar,
    tolerance: Scalar,
    watch: Callable[[T, Scalar, State, Tangents], tuple[T, Bool[Array, ""], Scalar]],
    notes: T,
) -> tuple[tuple[State, Tangents], T, Bool[Array, ""]]:
    """Flow a state and its tangents until a time, or until `watch` has seen enough.

    After each step `watch` returns new notes, whether to stop, and the whitened length that the
    state's error is relative to. The last result is whether the steps sufficed.
    """
    limit, whiten = 300 / jnp.cbrt(tolerance), inverse(land.root)

    def unfinished(carry: tuple) -> Array:
        _, _, _, _, done, _, count = carry
        return ~done & (count < limit)

    def advance(carry: tuple) -> tuple:
        t, h, (state, tangents), notes, _, length, count = carry
        last = t + h >= until
        h = jnp.where(last, until - t, h)
        (change, error), moved = push(lambda y: _step(land, h, y), state, tangents)
        new = state + change, tangents + moved[:, 0]
        # At q* the state has no error to limit the step, but its tangents do.
        in_tangents = jnp.linalg.norm(moved[:, 1]) / (jnp.linalg.norm(tangents) + 1e-100)
        # Each column of B is held to its own size, however narrow; the mean, to at least one sd.
        sizes = jnp.linalg.norm(whiten @ state.at[:, -1].add(-land.mean), axis=0).at[-1].add(1)
        in_state = jnp.linalg.norm(whiten @ error / sizes[None, :]) / (length + 1e-11 / tolerance)
        ratio = frozen(jnp.nan_to_num(jnp.maximum(in_state, in_tangents) / tolerance, nan=1e9))
        seen, enough, scale = watch(notes, t + h, *new)
        after = t + h, new, seen, enough | last, scale
        t, pair, notes, done, length = select(
            ratio <= 1, after, (t, (state, tangents), notes, False, length)
        )
        return t, h * jnp.clip(0.85 / jnp.cbrt(ratio), 0.1, 3), pair, notes, done, length, count + 1

    # The first step is short beside the fastest rate, so that no early peak is stepped over.
    first = 0.3 * jnp.cbrt(tolerance) / land.fastest_rate
    carry = jnp.zeros(()), first, start, notes, until <= 0, jnp.ones(()), 0
    _, _, end, notes, done, _, _ = lax.while_loop(unfinished, advance, carry)
    return end, notes, done
