"""How many chunks of points the sampled engine's next pass takes."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .lattice import CHUNK
from .margin import coarseness
from .problem import Scalar

_POINTS_PER_SITE = 128
# The share of the budget that a last pass aims at.
_AIM = 0.83
# About what `model_error` is near the end.
_MODEL_ERROR = 0.32


def fewest_chunks(count: int, dim: int) -> int:
    """A smaller lattice would save little of a pass, and leave more for the next."""
    return max(math.ceil(_POINTS_PER_SITE * count / CHUNK), 2 if dim <= 3 else 3)


def opening_chunks(count: int, dim: int, rtol: Scalar) -> Scalar:
    """What the first pass of a cold start takes.

    In a few dimensions it is only good for its step, and in many a loose `rtol` asks for little.
    """
    usual = fewest_chunks(count, dim)
    spare = _POINTS_PER_SITE * count <= (usual - 1) * CHUNK
    return jnp.where(spare & ((dim <= 3) | (rtol > 6e-3)), usual - 1.0, usual)


def _chunks_for(ratio: Scalar, chunks: Scalar, dim: int) -> Scalar:
    """About how many chunks would give a margin `ratio` times smaller than so many did."""
    order = 0.5 + 0.9 / max(dim, 3)
    needed = chunks * ratio ** (1 / order)
    for _ in range(3):
        change = coarseness(jnp.maximum(needed, 1), dim) / coarseness(chunks, dim)
        needed = needed**0.3 * (chunks * (ratio * change) ** (1 / order)) ** 0.7
    return needed


def plan_next(
    chunks: Scalar, margin: Scalar, gap: Scalar, jitter: Scalar, error: Scalar, dim: int
) -> tuple[Scalar, Scalar]:
    """How many chunks would bring one pass's noise within the budget, and how many to take next.

    The last pass had so many `chunks`. Its figures, and the pooled `error`, are in budgets.
    """
    noise = jnp.hypot(margin, _MODEL_ERROR * jitter)
    needed = _chunks_for(noise / _AIM, chunks, dim)
    # The bias that the next pass is likely to have, and the error that it may have, being pooled.
    left = _MODEL_ERROR * (0.1 * abs(gap) + 0.8 * jitter)
    allowed = lax.rsqrt(jnp.maximum(_AIM**-2 - 0.7 / error**2, 0.3))
    last = _chunks_for(noise / jnp.sqrt(jnp.maximum(allowed**2 - left**2, 0.4)), chunks, dim)
    # A pass can only be the last if the one before left little.
    following = jnp.where(left < 1, last, 0.8 * jnp.sqrt(needed * chunks))
    least = jnp.where(error < 1.5, 0.4, jnp.where(gap < jitter, 1.5, 1))
    following = jnp.clip(following, least * chunks, 64 * chunks)
    # While the gap dwarfs the noise, more points are wasted.
    return needed, jnp.where((left < 3) | (gap < 3 * jitter + margin), following, chunks)


def whole_chunks(
    planned: Scalar, needed: Scalar, steps: Int[Array, ""], fewest: int, most: float
) -> Int[Array, ""]:
    """What a pass takes. Steps that go on and on are lost in the noise, so late passes grow."""
    least = jnp.minimum(fewest * 1.3 ** (steps - 3.0), jnp.minimum(3 * needed, most))
    return jnp.floor(jnp.maximum(planned, least) + 0.7).astype(int)
