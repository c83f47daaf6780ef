"""Upper bounds on the curve t ↦ W₂²(ζ_t, ρ_t), and where they peak.

The particles are μ̂_t + B̂_t zᵢ and the mean field is N(μ_t, B_t B_tᵀ), so W₂² = offset - 2h(M_t)
with M_t = B̂_tᵀB_t. Any coupling of the zᵢ with Z ~ N(0, I) has a cross moment K = E[z Zᵀ], and
may be rotated at will, so h(M) ≥ ‖MᵀK‖_nuclear. One solve thus bounds the whole curve, and the
bound is tight at the time that was solved.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._flow.collocation import combine, lagrange_weights
from .._flow.path import Path
from .._geometry import State, unpack
from .._linalg import Matrix, matmul, nuclear_norm
from .._wasserstein.problem import Scalar

# A path is scanned STRIDE steps at a time, at _GRID + 1 times in each.
STRIDE = 8
_GRID = 10
_WEIGHTS = [lagrange_weights(k / _GRID) for k in range(-1, _GRID + 2)]


def offset_and_stretch(field: State, cloud: State) -> tuple[Scalar, Matrix]:
    """|μ̂ - μ|² + tr Σ + tr Σ̂, and M."""
    (mean, root), (centre, spread) = unpack(field), unpack(cloud)
    return jnp.sum((centre - mean) ** 2) + jnp.sum(root**2 + spread**2), matmul(spread.T, root)


def bound(field: State, cloud: State, coupling: Matrix) -> Scalar:
    """The cost of the coupling K, at its best rotation."""
    offset, stretch = offset_and_stretch(field, cloud)
    return offset - 2 * nuclear_norm(matmul(stretch.T, coupling))


class Pair(NamedTuple):
    """The paths of the mean field and of a cloud, which share their steps."""

    field: Path
    cloud: Path

    @property
    def num_strides(self) -> Int[Array, ""]:
        return (self.field.count + STRIDE - 1) // STRIDE

    def at(self, t: Float[ArrayLike, ""]) -> tuple[State, State]:
        return self.field.evaluate(t), self.cloud.evaluate(t)

    def bounds_at_knots(self, coupling: Matrix, stride: Int[Array, ""]) -> Float[Array, "6 s"]:
        """`bound` at the knots of one stride of steps."""
        states = (lax.dynamic_slice_in_dim(path.knots, stride * STRIDE, STRIDE) for path in self)
        # Padding is infinite, which LAPACK does not take kindly.
        states = (jnp.where(jnp.isfinite(knots), knots, 0.0) for knots in states)
        return jax.vmap(jax.vmap(lambda a, b: bound(a, b, coupling)), in_axes=1)(*states)


def _vertex(
    left: Array, middle: Array, right: Array, low: float, high: float
) -> tuple[Array, Array]:
    """The top, within [low, high], of the parabola through values at -1, 0 and 1."""
    slope, bend = (right - left) / 2, jnp.maximum(2 * middle - left - right, 1e-300)
    x = jnp.clip(slope / bend, low, high)
    return x, middle + x * (slope - bend * x / 2)


def _tops(bounds: Float[Array, "bounds 6 s"]) -> tuple[Float[Array, " s"], Float[Array, " s"]]:
    """The highest point of the least bound within each step, and the fraction at which it lies."""
    knots = jnp.moveaxis(bounds, 1, 0)
    # Unrolled, since XLA reduces slowly over a short axis.
    grid = [combine(weights, knots).min(axis=0) for weights in _WEIGHTS]
    height, position = grid[1], jnp.zeros_like(grid[1])
    for k in range(_GRID + 1):
        shift, top = _vertex(grid[k], grid[k + 1], grid[k + 2], -0.5 * (k > 0), 0.5 * (k < _GRID))
        height, position = jnp.maximum(top, height), jnp.where(top > height, k + shift, position)
    return height, position / _GRID


def find_peak(
    pair: Pair,
    at_knots: Callable[[Int[Array, ""]], Float[Array, "bounds 6 s"]],
    at_time: Callable[[Scalar], Scalar],
    tie: Callable[[Scalar], Scalar],
) -> tuple[Scalar, Scalar]:
    """The time and height of the highest point of the least of several bounds.

    `at_knots` gives each bound on a stride of steps, and `at_time` their least at any time. The
    solver's steps resolve the path, so a grid within each step finds every peak. The time is 0 or
    ∞ if that end comes within `tie(height)` of the top.
    """
    path = pair.field

    def scan(stride: Int[Array, ""], best: tuple[Array, Array]) -> tuple[Array, Array]:
        steps, (heights, fractions) = stride * STRIDE + jnp.arange(STRIDE), _tops(at_knots(stride))
        higher = (steps < path.count) & (heights > best[0])
        return jnp.where(higher, heights, best[0]), jnp.where(higher, steps + fractions, best[1])

    start = jnp.full(STRIDE, -jnp.inf, float), jnp.zeros(STRIDE)
    heights, positions = lax.fori_loop(0, pair.num_strides, scan, start)
    position = positions[jnp.argmax(heights)]
    step = jnp.minimum(position.astype(int), path.count - 1)
    length = path.ts[step + 1] - path.ts[step]
    time = path.ts[step] + (position - step) * length

    # The grid only interpolates the bound, so the peak is settled on the bound itself.
    width = length / 500
    centre = jnp.clip(time, width, path.end - width)
    around = lax.map(at_time, centre + width * jnp.array([-1.0, 0.0, 1.0]))
    time = jnp.clip(
        centre + width * _vertex(around[0], around[1], around[2], -16, 16)[0], 0, path.end
    )
    first, top, last = lax.map(at_time, jnp.array([0.0, time, jnp.inf]))
    time, top = jnp.where(top >= around[1], time, centre), jnp.maximum(top, around[1])
    height = jnp.maximum(top, jnp.maximum(first, last))
    near = height - tie(height)
    return jnp.where(first >= near, 0.0, jnp.where(last >= near, jnp.inf, time)), height
