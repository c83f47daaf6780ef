"""The largest of N scores at each of many points: the inner loop of the sampled engine.

On a CPU, XLA's argmax runs forty times slower than this. Positive floats order as their bits do, so
a site's place in its block can ride in the lowest bits of its score, and one integer maximum finds
both. An accelerator does best with one plain reduction over all the sites.

Scores are in 32 bits wherever the tolerance allows, which is several times faster.
"""

from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, DTypeLike, Float, Int

from .._compile import on_cpu
from .._control import if_any, select, staged
from .._linalg import sum_rows
from .lattice import across, points_of
from .problem import ABSENT, PerSite, Points, Scalar

# Up to this dimension, unrolled sums on a few sites at a time beat a matrix product.
_UNROLLED = 12
# One kernel takes _WIDTH sites. A larger block would hide more of a score behind its tag.
_WIDTH, _BLOCK = 8, 64
# With Σ wy = 0 and Σ wψ = 0 the largest score is never below 0, so this keeps it positive.
_LIFT = 1 / 16


def stores_scores(dim: int) -> bool:
    """Whether scores come from a matrix product, whose result no kernel can keep to itself."""
    return dim > _UNROLLED


def lanes_for(wanted: int, scores: int) -> int:
    """How many searches of so many `scores` to run side by side: on a CPU, one."""
    return 1 if on_cpu() else max(min(wanted, 2**31 // scores), 1)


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
    if stores_scores(len(z)):
        return jnp.tensordot(y, z, 1, precision="highest")
    shape = len(y), *z.shape[1:]
    terms = [lax.broadcast_in_dim(y[:, k], shape, (0,)) * z[k : k + 1] for k in range(len(z))]
    return reduce(jnp.add, terms)


def _row(x: Array, index: Int[Array, ""]) -> Array:
    return lax.dynamic_slice_in_dim(x, index, 1, allow_negative_indices=False)


def in_precision[T](double: Bool[Array, ""], search: Callable[..., T], *arrays: Array) -> T:
    """`search(*arrays)` in float64 or in float32, with its floats returned in float64."""

    def run(dtype: str) -> T:
        found = search(*(x.astype(dtype) for x in arrays))
        return jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, found)

    return if_any(double, lambda: run("float64"), lambda: run("float32"))


def _first_largest(scores: Float[Array, "n *m"]) -> tuple[Float[Array, "*m"], Int[Array, "*m"]]:
    """The maximum and the argmax from one reduction, so that the scores are never stored."""

    def better(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        return select((a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1])), a, b)

    sites = lax.broadcasted_iota(jnp.int32, scores.shape, 0)
    return lax.reduce((scores, sites), (jnp.zeros((), scores.dtype), jnp.int32(0)), better, (0,))


def _leading(
    prepare: Callable[[Array, Array], tuple], few: Callable[..., Array], y: Points, psi: PerSite
) -> tuple[Int[Array, "*s"], Int[Array, "*s"]]:
    """The largest of all the sites' positive tagged scores, and its site.

    `prepare(y, ψ)` gives the parts of a block of sites, along their first axis. `few(first, parts)`
    gives the largest among those from `first` on, from a list of each one's parts. A reshape within
    it would keep the loop from vectorising.
    """
    count = len(y)
    blocks = -(-count // _BLOCK)
    size = -(-count // (blocks * _WIDTH)) * _WIDTH
    padding = (0, blocks * size - count)
    y = jnp.pad(y, (padding, (0, 0))).reshape(blocks, size, -1)
    psi = jnp.pad(psi, padding, constant_values=ABSENT).reshape(blocks, size, 1)

    def some(first: Int[Array, ""], parts: tuple) -> Array:
        return few(first, [[_row(x, first + k) for x in parts] for k in range(_WIDTH)])

    def fold(leader: tuple[Array, Array], block: tuple) -> tuple[tuple, None]:
        parts = staged(lambda: prepare(*block[1:]))

        def more(top: Array, first: Int[Array, ""]) -> tuple[Array, None]:
            return jnp.maximum(top, some(first, parts)), None

        top = lax.scan(more, leader[0], jnp.arange(0, size, _WIDTH, dtype=jnp.int32))[0]
        # Blocks come in rising order, and a `where` would not vectorise.
        return (top, jnp.maximum(leader[1], (top != leader[0]) * block[0])), None

    like = jax.eval_shape(lambda: some(jnp.int32(0), prepare(y[0], psi[0])))
    start = jnp.zeros_like(like), jnp.zeros(like.shape, jnp.int32)
    tags, first = lax.scan(fold, start, (jnp.arange(blocks, dtype=jnp.int32) * size, y, psi))[0]
    owner = (tags & _mask(_BLOCK)).astype(jnp.int32) + (first if blocks > 1 else 0)
    return tags[0], jnp.minimum(owner, count - 1)[0]


def largest(
    y: Points,
    psi: PerSite,
    z: Float[Array, "d slots n"],
    floor: Float[Array, "slots n"],
    scale: Callable[[Array, Array], Float[Array, "sites 1 n"]],
) -> tuple[Float[Array, "slots n"], Int[Array, "slots n"]]:
    """The most that (⟨y, z⟩ - floor) scale(y, ψ) is for any site, if over 0; and that site."""

    def score(y: Array, factor: Array) -> Array:
        return (project(y, z) - floor[None]) * factor

    if not on_cpu():
        return _first_largest(score(y, scale(y, psi[:, None])))
    unrolled = not stores_scores(y.shape[1])

    def prepare(y: Array, psi: Array) -> tuple[Array, ...]:
        return (y, scale(y, psi)) if unrolled else (score(y, scale(y, psi)),)

    def few(first: Int[Array, ""], parts: list) -> Array:
        scores = (score(*own) if unrolled else own[0] for own in parts)
        return reduce(jnp.maximum, (_tagged(x, k, _BLOCK) for k, x in enumerate(scores))) | first

    tags, owner = _leading(prepare, few, y, psi)
    return _as_float(tags), owner


def score_range(y: Points, psi: PerSite) -> Scalar:
    """What a score, or its part from some of the axes, exceeds with a chance of under 1e-10."""
    return 6.5 * jnp.sqrt(jnp.max(sum_rows(y.T**2) * (psi < ABSENT / 2))) - psi.min() + _LIFT


def _units(dtype: DTypeLike) -> float:
    """How many steps of a whole-number score span `score_range`."""
    return 2.0 ** (jnp.finfo(dtype).nmant - 1)


def single_rounding(y: Points, psi: PerSite) -> Scalar:
    """What `locate_in_squares` may be off by in float32."""
    return score_range(y, psi) / _units(jnp.float32)


def locate_in_squares(
    y: Points, psi: PerSite, reach: Scalar, sides: Float[Array, "d side m"]
) -> tuple[Float[Array, "side side m"], Int[Array, "side side m"]]:
    """The largest score at every point of the squares, and its site.

    On a CPU the two parts of a score are integers in units of `reach` / 2²², or 2⁵¹ in float64. The
    first carries the tag, so a score takes one addition and one maximum.
    """
    dim, side, squares = sides.shape
    if not on_cpu():
        heights = (psi - _LIFT)[:, None, None, None]
        if not stores_scores(dim):
            scores = project(y, lax.optimization_barrier(points_of(sides)))
        else:
            scores = jnp.add(*across(*(project(y[:, k::2], sides[k::2]) for k in (0, 1))))
        best, owner = _first_largest(scores - heights)
        return best - _LIFT, owner
    half, bits = _units(y.dtype), _mask(_BLOCK).bit_length()
    unit = reach / half
    even, odd = (sides[k::2].reshape(-1, side * squares) for k in (0, 1))

    def whole(x: Array) -> Array:
        # The addition rounds x into the lowest bits. XLA's own conversion does not vectorise.
        rounded = _as_bits(jnp.clip(x, -half, half) + 3 * half)
        return (rounded - _as_bits(jnp.array(3 * half, x.dtype))) << bits

    def halves(y: Array, psi: Array) -> tuple[Array, Array]:
        first = whole(project(y[:, 0::2], even) - psi)
        tags = lax.broadcasted_iota(first.dtype, first.shape, 0)
        return first | tags, whole(project(y[:, 1::2], odd))

    def prepare(y: Array, psi: Array) -> tuple[Array, ...]:
        return tuple(x.reshape(-1, side, squares) for x in staged(lambda: halves(y, psi)))

    def few(_: Int[Array, ""], parts: list) -> Array:
        return reduce(jnp.maximum, (jnp.add(*across(*own)) for own in parts))

    y = jnp.where(psi[:, None] < ABSENT / 2, y / unit, 0)
    tags, owner = _leading(prepare, few, y, jnp.minimum((psi - _LIFT) / unit, 4 * half))
    return (tags >> bits).astype(y.dtype) * unit - _LIFT, owner
