"""The sublevel K_R = {F - F* ≤ R}: a chart of it, and its extremes M_R, a_R and b_R."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._compile import light_jit
from .._control import frozen
from .._geometry import Vector
from .._linalg import Matrix
from .landscape import Landscape, Scalar
from .search import POOL, Parameters, crossing, maximise, with_gradient

# An axis this far below its width at q*, in logarithms, adds nothing more to E V, and a quadrature
# rule can still factor the covariance.
NARROW = -9.0


class Point(NamedTuple):
    """N(mean, BBᵀ) with B = frame diag(exp(log_scales)).

    K_R holds widths as small as exp(-R), which only a logarithm can keep.
    """

    mean: Vector
    frame: Matrix
    log_scales: Vector

    def root(self, least: float = -math.inf) -> Matrix:
        """B, with no log scale below `least`."""
        return self.frame * jnp.exp(jnp.maximum(self.log_scales, least))[None, :]

    def moments(self) -> tuple[Vector, Matrix]:
        root = self.root()
        return self.mean, root @ root.T

    def log_narrowest(self) -> Scalar:
        """log λ_min(A), from the norm of B⁻¹."""
        least = frozen(self.log_scales.min())
        inverse = jnp.exp(least - self.log_scales)[:, None] * jnp.linalg.inv(self.frame)
        return least - jnp.log(jnp.linalg.svdvals(inverse)[0])


def log_scale(w: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """The log of the factor on a width that costs a Gaussian target an energy of about w² / 2."""
    return jnp.arcsinh(w / math.sqrt(2)) + jnp.minimum(w, 0) ** 3 / (2 * (4 + abs(w)))


def rotation(entries: Float[Array, " d*d"]) -> Matrix:
    """An orthogonal matrix from d² free numbers."""
    dim = math.isqrt(len(entries))
    return jnp.eye(1) if dim == 1 else jnp.linalg.qr(entries.reshape(dim, dim))[0]


def gap(land: Landscape, point: Point) -> Scalar:
    """F - F*."""
    value = land.potential.expectations(point.mean, point.root(NARROW)).value
    return value - land.value - point.log_scales.sum()


def _on_ray(land: Landscape, x: Parameters, radius: Scalar) -> Point:
    d = land.dim
    shift, widths = jnp.split(radius * x[: 2 * d] / jnp.linalg.norm(x[: 2 * d]), 2)
    frame = land.root @ rotation(x[2 * d : -1])
    return Point(land.mean + land.root @ shift, frame, log_scale(widths))


def chart(land: Landscape, R: Scalar, x: Parameters, boundary: bool = False) -> Point:
    """The point of K_R for 2d numbers that aim a ray, d² that turn its axes, and a depth.

    In these coordinates K_R is nearly a ball, whatever the target's scales and however large R is.
    """
    # A smaller gap would drown in the rounding of F; that near q*, it is quadratic.
    resolved = jnp.maximum(R, 1e-8 * (1 + abs(land.value)))

    def excess(x: Parameters, log_radius: Scalar) -> Scalar:
        return gap(land, _on_ray(land, x, jnp.exp(log_radius))) / resolved - 1

    radius = jnp.exp(crossing(excess, x, jnp.log(2 * resolved) / 2, 1e-9))
    depth = 1.0 if boundary else jnp.sin(x[-1]) ** 2
    return _on_ray(land, x, depth * radius * jnp.sqrt(R / resolved))


def draw_parameters(
    land: Landscape, key: PRNGKeyArray, count: int = POOL
) -> Float[Array, "count p"]:
    """Starts for `chart`.

    Extremes spend the energy on few coordinates, often along the axes of Σ*, so many of these do.
    """
    d = land.dim
    normal = jax.random.normal(key, (count, 4 * d + d**2 + 2))
    shift, widths, spread, focus, balance, depth, turn = jnp.split(
        normal, [d, 2 * d, 3 * d, 4 * d, 4 * d + 1, 4 * d + 2], axis=1
    )
    axes = jnp.linalg.eigh(land.root)[1]
    shift = (shift * jnp.exp(balance + spread - 1.5) / math.sqrt(d)) @ axes.T
    ray = jnp.concatenate([shift, widths * jax.nn.softmax(3 * focus, axis=1)], axis=1)
    ray = ray * math.sqrt(1 + d) / jnp.linalg.norm(ray, axis=1, keepdims=True)
    turn = turn.at[::2].set(math.sqrt(1 + d) * axes.reshape(1, -1) + 0.1 * turn[::2])
    return jnp.concatenate([ray, turn, math.pi / 2 + 0.3 * depth], axis=1)


@light_jit
def sample_sublevel(land: Landscape, R: Scalar, key: PRNGKeyArray, count: int) -> tuple:
    """The means and covariances of `count` random points of K_R, most of them near its boundary."""
    starts = draw_parameters(land, key, count)
    return jax.vmap(lambda x: chart(land, R, x).moments())(starts)


@light_jit
def extremes(land: Landscape, R: Scalar, key: PRNGKeyArray) -> tuple[Float[Array, " 3"], tuple]:
    """M_R, -log a_R and b_R, and the moments that attain each.

    Each is the maximum of a convex function, and so lies on the boundary.
    """
    pool = draw_parameters(land, key)

    def search(which: Array) -> tuple:
        def size(x: Parameters) -> tuple[Scalar, tuple]:
            point = chart(land, R, x, boundary=True)
            reach = jnp.sqrt(jnp.sum(point.mean**2) + 1e-300)
            sizes = jnp.array([reach, -point.log_narrowest(), jnp.linalg.svdvals(point.root())[0]])
            return sizes[which], point.moments()

        return maximise(with_gradient(size), pool)

    return jax.lax.map(search, jnp.arange(3))
