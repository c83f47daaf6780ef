"""The largest of N scores at each of many points: the inner loop of the sampled engine.

XLA's argmax runs forty times slower than this. Positive floats order as their bits do, so a site's
index can ride in the lowest bits of its score, and one integer maximum finds both.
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
_UNROLLED = 12


def _as_float(bits: Int[Array, "*s"]) -> Float[Array, "*s"]:
    return lax.bitcast_convert_type(bits, f"float{8 * bits.itemsize}")


def _as_bits(score: Float[Array, "*s"]) -> Int[Array, "*s"]:
    return lax.bitcast_convert_type(score, f"int{8 * score.itemsize}")


def _mask(count: int) -> int:
    return (1 << (count - 1).bit_length()) - 1


def _tagged(score: Float[Array, "*s"], index: Int[Array, "*s"], count: int) -> Int[Array, "*s"]:
    bits = _as_bits(score)
    return (bits & ~_mask(count)) | index.astype(bits.dtype)


def smallest_in_rows(scores: Float[Array, "k m"]) -> tuple[Float[Array, " k"], Int[Array, " k"]]:
    """The least of each row of positive scores, and where it is."""
    count = scores.shape[1]
    # XLA reduces floats faster than integers.
    least = _as_float(_tagged(scores, jnp.arange(count)[None, :], count)).min(axis=1)
    return least, _as_bits(least) & _mask(count)


def project(y: Float[Array, "n d"], z: Samples) -> Float[Array, "n m"]:
    """y @ z."""
    if len(z) > _UNROLLED:
        return y @ z
    return sum((y[:, k, None] * z[None, k] for k in range(1, len(z))), y[:, :1] * z[:1])


def _untagged(tags: Int[Array, " m"], total: int, count: int) -> tuple[PerSample, Owners]:
    return _as_float(tags), jnp.minimum(tags & _mask(total), count - 1).astype(jnp.int32)


def _blocks(y: Points, psi: PerSite, width: int) -> tuple[Array, Array, Array]:
    """The sites, their ψ and their indices, `width` at a time."""
    padding = (0, -len(y) % width)
    return (
        jnp.pad(y, (padding, (0, 0))).reshape(-1, width, y.shape[1]),
        jnp.pad(psi, padding, constant_values=ABSENT).reshape(-1, width, 1),
        jnp.arange(len(y) + padding[1]).reshape(-1, width, 1),
    )


def largest(
    scores: Callable[[Array, Array], tuple[Float[Array, "n m"], ...]], y: Points, psi: PerSite
) -> list[tuple[PerSample, Owners]]:
    """For each array that `scores(y, ψ)` returns: its positive maximum over sites, and where.

    `scores` sees a block of n sites, with ψ as a column.
    """
    count, dim = y.shape
    unrolled = dim <= _UNROLLED
    width = 4 if unrolled else 64
    blocks = _blocks(y, psi, width)
    total = blocks[2].size

    def fold(best: tuple, block: tuple) -> tuple[tuple, None]:
        parts = [[x[k : k + 1] for x in block] for k in range(width)] if unrolled else [block]
        for y, psi, index in parts:
            tags = (_tagged(score, index, total) for score in scores(y, psi))
            tops = (t[0] if unrolled else _as_bits(_as_float(t).max(axis=0)) for t in tags)
            best = tuple(map(jnp.maximum, best, tops))
        return best, None

    shapes = jax.eval_shape(scores, blocks[0][0], blocks[1][0])
    best, _ = lax.scan(
        fold, tuple(_as_bits(jnp.zeros(s.shape[1], s.dtype)) for s in shapes), blocks
    )
    return [_untagged(tags, total, count) for tags in best]


def locate(y: Points, psi: PerSite, z: Samples) -> tuple[PerSample, Owners]:
    """maxᵢ(⟨z, yᵢ⟩ - ψᵢ) and its site.

    With Σ wy = 0 and Σ wψ = 0 the maximum is never below 0, so adding 1 keeps it positive.
    """
    [(best, owner)] = largest(lambda y, psi: (project(y, z) - psi,), y, psi - 1)
    return best - 1, owner


def locate_in_squares(
    y: Points, psi: PerSite, sides: Float[Array, "d side m"]
) -> tuple[PerSample, Owners]:
    """`locate` at `square_points(sides)`, with one addition for each score."""
    (_, side, squares), width = sides.shape, 8
    y_blocks, heights, indices = _blocks(y, psi - 1, width)
    even, odd = (sides[k::2].reshape(-1, side * squares) for k in (0, 1))

    def halves(y: Array, psi: Array) -> tuple[Array, Array]:
        first, second = project(y[:, 0::2], even) - psi, project(y[:, 1::2], odd)
        return first.reshape(width, side, 1, squares), second.reshape(width, 1, side, squares)

    def fold(carry: tuple, block: tuple) -> tuple[tuple, None]:
        # The halves come from the carry, or XLA would make them again for each score.
        best, (first, second) = carry
        for k in range(width):
            best = jnp.maximum(best, _tagged(first[k] + second[k], block[0][0] + k, indices.size))
        return (best, halves(*block[1:])), None

    start = jnp.zeros((side, side, squares), int), halves(y_blocks[0], heights[0])
    following = (jnp.roll(x, -1, axis=0) for x in (y_blocks, heights))
    tags = lax.scan(fold, start, (indices[:, :, 0], *following))[0][0]
    best, owner = _untagged(tags.ravel(), indices.size, len(y))
    return best - 1, owner
