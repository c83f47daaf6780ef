"""Upper bounds on the curve t ↦ W₂²(ζ_t, ρ_t), and where they peak.

The particles are μ̂_t + B̂_t zᵢ and the mean field is N(μ_t, B_t B_tᵀ), so W₂² = offset - 2h(M_t)
with M_t = B̂_tᵀB_t. Any coupling of the zᵢ with Z ~ N(0, I) has a cross moment K = E[z Zᵀ], and
may be rotated at will, so h(M) ≥ ‖MᵀK‖_nuclear. One solve thus bounds the whole curve, and the
bound is tight at the time that was solved.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._flow.collocation import combine, lagrange_weights
from .._flow.path import Path
from .._geometry import unpack
from .._linalg import Matrix, matmul, nuclear_norm
from .._wasserstein.problem import Scalar

# The states of the mean field and of the cloud, in that order.
Pair = Float[Array, "d d+1 2"]

# A path is scanned STRIDE steps at a time, at _GRID + 1 times in each.
STRIDE = 8
_GRID = 12


def offset_and_stretch(pair: Pair) -> tuple[Scalar, Matrix]:
    """|μ̂ - μ|² + tr Σ + tr Σ̂, and M."""
    (mean, root), (centre, spread) = unpack(pair[..., 0]), unpack(pair[..., 1])
    return jnp.sum((centre - mean) ** 2) + jnp.sum(root**2 + spread**2), matmul(spread.T, root)


def bound(pair: Pair, coupling: Matrix) -> Scalar:
    """The cost of the coupling K, at its best rotation."""
    offset, stretch = offset_and_stretch(pair)
    return offset - 2 * nuclear_norm(matmul(stretch.T, coupling))


def bounds_at_knots(path: Path, coupling: Matrix, stride: Int[Array, ""]) -> Float[Array, "s 6"]:
    """`bound` at the knots of one stride of steps."""
    knots = lax.dynamic_slice_in_dim(path.knots, stride * STRIDE, STRIDE)
    # Padding is infinite, which LAPACK does not take kindly.
    knots = jnp.where(jnp.isfinite(knots), knots, 0.0)
    return jax.vmap(jax.vmap(lambda pair: bound(pair, coupling)))(knots)


def num_strides(path: Path) -> Int[Array, ""]:
    """How many strides cover the path."""
    return (path.count + STRIDE - 1) // STRIDE


def _vertex(
    left: Array, middle: Array, right: Array, low: object, high: object
) -> tuple[Array, Array]:
    """The top, within [low, high], of the parabola through values at -1, 0 and 1."""
    slope, bend = (right - left) / 2, jnp.maximum(2 * middle - left - right, 1e-300)
    x = jnp.clip(slope / bend, jnp.asarray(low), jnp.asarray(high))
    return x, middle + x * (slope - bend * x / 2)


def find_peak(
    path: Path,
    at_knots: Callable[[Int[Array, ""]], Float[Array, "bounds s 6"]],
    at_time: Callable[[Scalar], Scalar],
    tie: Callable[[Scalar], Scalar],
) -> tuple[Scalar, Scalar]:
    """The time and height of the highest point of the least of several bounds.

    `at_knots` gives each bound on a stride of steps, and `at_time` their least at any time. The
    solver's steps resolve the path, so a grid within each step finds every peak. The time is 0 or
    ∞ if that end comes within `tie(height)` of the top.
    """
    fractions = np.arange(-1, _GRID + 2) / _GRID
    weights = jax.vmap(lagrange_weights)(fractions)
    # A vertex stays nearest to its own grid point, and inside its step.
    reach = np.append(np.full(_GRID, 0.5), 0.0)[:, None]

    def profile(values: Float[Array, "bounds s 6"]) -> tuple[Array, Array]:
        grid = combine(weights, jnp.moveaxis(values, -1, 0)).min(axis=1)
        return _vertex(grid[:-2], grid[1:-1], grid[2:], -reach[::-1], reach)

    def scan(stride: Int[Array, ""], best: tuple) -> tuple:
        steps, values = stride * STRIDE + jnp.arange(STRIDE), at_knots(stride)
        heights = jnp.where(steps < path.count, profile(values)[1].max(axis=0), -jnp.inf)
        higher = heights > best[0]
        return (
            jnp.where(higher, heights, best[0]),
            jnp.where(higher, steps, best[1]),
            jnp.where(higher[None, :, None], values, best[2]),
        )

    blank = jnp.zeros_like(jax.eval_shape(at_knots, path.count))
    start = jnp.full(STRIDE, -jnp.inf, float), jnp.zeros(STRIDE, int), blank
    heights, steps, values = lax.fori_loop(0, num_strides(path), scan, start)
    lane = jnp.argmax(heights)
    shifts, heights = profile(values[:, lane, None])
    point, step = jnp.argmax(heights[:, 0]), steps[lane]
    spacing = (path.ts[step + 1] - path.ts[step]) / _GRID
    time = path.ts[step] + (point + shifts[point, 0]) * spacing

    # The grid only interpolates the bound, so the peak is settled on the bound itself.
    width = spacing / 64
    centre = jnp.clip(time, width, path.end - width)
    around = lax.map(at_time, centre + width * jnp.array([-1.0, 0.0, 1.0]))
    time = jnp.clip(centre + width * _vertex(*around, -16, 16)[0], 0, path.end)
    first, top, last = lax.map(at_time, jnp.array([0.0, time, jnp.inf]))
    time, top = jnp.where(top >= around[1], time, centre), jnp.maximum(top, around[1])
    height = jnp.maximum(top, jnp.maximum(first, last))
    near = height - tie(height)
    return jnp.where(first >= near, 0.0, jnp.where(last >= near, jnp.inf, time)), height
