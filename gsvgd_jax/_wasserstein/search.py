"""The largest of N scores at each of many points: the inner loop of the sampled engine.

XLA's argmax runs forty times slower than this. Positive floats order as their bits do, so a site's
place in its block can ride in the lowest bits of its score, and one integer maximum finds both.

Scores are float32 wherever the tolerance allows, which is several times faster.
"""

from collections.abc import Callable
from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._control import if_any
from .problem import ABSENT, PerSite, Points

T = TypeVar("T")
Samples = Float[Array, "d m"]
PerSample = Float[Array, " m"]
Owners = Int[Array, " m"]

# What float32 can cost h, by taking near ties for ties, where the sites have unit size.
SINGLE_ERROR = 3e-6
# Up to this dimension, unrolled sums on a few sites at a time beat a matrix product.
_UNROLLED = 12
# One kernel takes _WIDTH sites. A larger block would hide more of a score behind its tag.
_WIDTH, _BLOCK = 8, 64
# With Σ wy = 0 and Σ wψ = 0 the largest score is never below 0, so this keeps it positive.
_LIFT = 1 / 16


def _as_float(bits: Int[Array, "*s"]) -> Float[Array, "*s"]:
    return lax.bitcast_convert_type(bits, f"float{8 * bits.itemsize}")


def _as_bits(score: Float[Array, "*s"]) -> Int[Array, "*s"]:
    return lax.bitcast_convert_type(score, f"int{8 * score.itemsize}")


def _mask(count: int) -> int:
    return (1 << (count - 1).bit_length()) - 1


def _tagged(score: Float[Array, "*s"], index: Int[Array, "*s"] | int, count: int) -> Array:
    bits = _as_bits(score)
    return (bits & ~_mask(count)) | jnp.asarray(index).astype(bits.dtype)


def smallest_in_rows(scores: Float[Array, "k m"]) -> tuple[Float[Array, " k"], Int[Array, " k"]]:
    """The least of each row of positive scores, and where it is."""
    count = scores.shape[1]
    # XLA reduces floats faster than integers.
    least = _as_float(_tagged(scores, jnp.arange(count)[None, :], count)).min(axis=1)
    return least, _as_bits(least) & _mask(count)


def project(y: Float[Array, "n d"], z: Float[Array, "d *m"]) -> Float[Array, "n *m"]:
    """y @ z."""
    if len(z) > _UNROLLED:
        return jnp.tensordot(y, z, 1, precision="highest")
    shape = len(y), *z.shape[1:]
    terms = [lax.broadcast_in_dim(y[:, k], shape, (0,)) * z[k : k + 1] for k in range(len(z))]
    return reduce(jnp.add, terms)


def _row(x: Array, index: Int[Array, ""]) -> Array:
    return lax.dynamic_slice_in_dim(x, index, 1, allow_negative_indices=False)


def in_precision(double: Bool[Array, ""], search: Callable[..., T], *arrays: Array) -> T:
    """`search(*arrays)` in float64 or in float32, with its floats returned in float64."""

    def run(dtype: str) -> T:
        found = search(*(x.astype(dtype) for x in arrays))
        return jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, found)

    return if_any(double, lambda: run("float64"), lambda: run("float32"))


def largest(
    prepare: Callable[[Array, Array], tuple], score: Callable[..., Array], y: Points, psi: PerSite
) -> tuple[PerSample, Owners]:
    """The positive maximum over sites of `score(*parts)`, and its site; both flattened.

    `prepare(y, ψ)` gives the parts of a block of sites, along their first axis, and `score` sees
    one site's. The inner loop makes XLA store those parts, and not make them again for each score.
    A reshape within `score` would keep that loop from vectorising.
    """
    count = len(y)
    blocks = -(-count // _BLOCK)
    size = -(-count // (blocks * _WIDTH)) * _WIDTH
    padding = (0, blocks * size - count)
    y = jnp.pad(y, (padding, (0, 0))).reshape(blocks, size, -1)
    psi = jnp.pad(psi, padding, constant_values=ABSENT).reshape(blocks, size, 1)

    def fold(leader: tuple[Array, Array], block: tuple) -> tuple[tuple, None]:
        parts = prepare(*block[1:])

        def few(top: Array, first: Int[Array, ""]) -> tuple[Array, None]:
            scores = (score(*(_row(x, first + k) for x in parts)) for k in range(_WIDTH))
            tags = (_tagged(each, k, _BLOCK) for k, each in enumerate(scores))
            return jnp.maximum(top, reduce(jnp.maximum, tags) | first), None

        top = lax.scan(few, leader[0], jnp.arange(0, size, _WIDTH, dtype=jnp.int32))[0]
        return (top, jnp.where(top == leader[0], leader[1], block[0])), None

    like = jax.eval_shape(lambda *b: score(*(x[:1] for x in prepare(*b))), y[0], psi[0])
    start = _as_bits(jnp.zeros_like(like)), jnp.zeros(like.shape, jnp.int32)
    tags, first = lax.scan(fold, start, (jnp.arange(blocks, dtype=jnp.int32) * size, y, psi))[0]
    owner = jnp.minimum(first + (tags & _mask(_BLOCK)).astype(jnp.int32), count - 1)
    # The middle of what the tag hides is unbiased.
    return _as_float(_tagged(_as_float(tags), _BLOCK // 2, _BLOCK)).ravel(), owner.ravel()


def locate(y: Points, psi: PerSite, z: Samples) -> tuple[PerSample, Owners]:
    """maxᵢ(⟨z, yᵢ⟩ - ψᵢ) and its site."""

    def score(y: Array, psi: Array) -> Array:
        return project(y, z) - psi

    if len(z) <= _UNROLLED:
        best, owner = largest(lambda *own: own, score, y, psi - _LIFT)
    else:
        best, owner = largest(lambda *block: (score(*block),), lambda own: own, y, psi - _LIFT)
    return best - _LIFT, owner


def locate_in_squares(
    y: Points, psi: PerSite, sides: Float[Array, "d side m"]
) -> tuple[PerSample, Owners]:
    """`locate` at every point of the squares, with one addition for each score."""
    _, side, squares = sides.shape
    if side == 1:
        return locate(y, psi, sides[:, 0])

    def halves(y: Array, psi: Array) -> tuple[Array, Array]:
        return project(y[:, 0::2], sides[0::2]) - psi[:, :, None], project(y[:, 1::2], sides[1::2])

    def score(first: Array, second: Array) -> Array:
        shape = 1, side, side, squares
        even = lax.broadcast_in_dim(first, shape, (0, 1, 3))
        return even + lax.broadcast_in_dim(second, shape, (0, 2, 3))

    best, owner = largest(halves, score, y, psi - _LIFT)
    return best - _LIFT, owner
