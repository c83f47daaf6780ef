"""The largest of N scores at each of many points: the inner loop of the sampled engine.

XLA's argmax runs forty times slower than this. Positive floats order as their bits do, so the
site's index rides in the lowest bits of its score, and one integer maximum finds both.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .problem import ABSENT, PerSite, Points

Samples = Float[Array, "d m"]
PerSample = Float[Array, " m"]
Owners = Int[Array, " m"]

# Up to this dimension, unrolled sums on a few sites at a time beat a matrix product.
_UNROLLED = 8


def tagged(score: Float[Array, "..."], index: Int[Array, "..."], count: int) -> Int[Array, "..."]:
    """`score` as an integer, with `index`, which is below `count`, in its lowest bits."""
    bits = lax.bitcast_convert_type(score, f"int{8 * score.itemsize}")
    return (bits & -(1 << (count - 1).bit_length())) | index.astype(bits.dtype)


def untagged(tag: Int[Array, "..."], count: int) -> tuple[Float[Array, "..."], Int[Array, "..."]]:
    """The score and the index."""
    index = jnp.minimum(tag & ((1 << (count - 1).bit_length()) - 1), count - 1)
    return lax.bitcast_convert_type(tag, f"float{8 * tag.itemsize}"), index.astype(jnp.int32)


def project(y: Float[Array, "n d"], z: Samples) -> Float[Array, "n m"]:
    """y @ z."""
    if len(z) > _UNROLLED:
        return y @ z
    return sum((y[:, k, None] * z[None, k] for k in range(1, len(z))), y[:, :1] * z[:1])


def largest(
    scores: Callable[[Float[Array, "n d"], Float[Array, "n 1"]], tuple[Float[Array, "n m"], ...]],
    y: Points,
    psi: PerSite,
) -> list[tuple[PerSample, Owners]]:
    """For each array that `scores(y, ψ)` returns, its positive maximum over sites, and where."""
    count, dim = y.shape
    unrolled = dim <= _UNROLLED
    width = min(count, 4 if unrolled else 32)
    padding = (0, -count % width)
    blocks = (
        jnp.pad(y, (padding, (0, 0))).reshape(-1, width, dim),
        jnp.pad(psi, padding, constant_values=ABSENT).reshape(-1, width, 1),
        jnp.arange(count + padding[1]).reshape(-1, width, 1),
    )

    def fold(best: tuple, block: tuple) -> tuple[tuple, None]:
        parts = [[x[k : k + 1] for x in block] for k in range(width)] if unrolled else [block]
        for y, psi, index in parts:
            tags = (tagged(score, index, count).max(axis=0) for score in scores(y, psi))
            best = tuple(map(jnp.maximum, best, tags))
        return best, None

    shapes = jax.eval_shape(scores, y[:1], psi[:1, None])
    start = tuple(jnp.zeros(shape.shape[1], f"int{8 * shape.dtype.itemsize}") for shape in shapes)
    return [untagged(tag, count) for tag in lax.scan(fold, start, blocks)[0]]


def locate(y: Points, psi: PerSite, z: Samples) -> tuple[PerSample, Owners]:
    """maxᵢ(⟨z, yᵢ⟩ - ψᵢ) and its site. With Σ wy = 0 and Σ wψ = 0, it is never below 0."""
    [(best, owner)] = largest(lambda y, psi: (project(y, z) - psi,), y, psi - 1)
    return best - 1, owner
