"""Steps towards ρ*, whitened by the iterate's Cholesky factor L.

There the residual [LᵀΓL - I | Lᵀm] is the natural gradient, and the energy's Hessian is the
identity for a Gaussian target. A step [H | u] moves Σ by about -LHLᵀ and μ by about -Lu.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float

from .._control import if_any, select
from .._geometry import State, pack, unpack
from .._linalg import Matrix
from .._potentials.base import AbstractPotential

Scalar = Float[Array, ""]
Tangent = Float[Array, "d d+1"]


class Point(NamedTuple):
    """A Gaussian as [L | μ], with L⁻¹."""

    state: State
    inverse: Matrix


class Move(NamedTuple):
    """Where a step leads, by how much [L | μ] falls, and the step's precision along its way.

    `stretch` is the size of the relative change in L.
    """

    point: Point
    fall: State
    stretch: Scalar
    curvature: Scalar


def size(x: Float[Array, "*s"]) -> Scalar:
    """The Frobenius norm."""
    return jnp.sqrt(jnp.sum(x**2))


def halved(tangent: Tangent) -> Tangent:
    """[T | u] for the tangent [H | u]: T is lower triangular, and T + Tᵀ = H."""
    rows, columns = (lax.broadcasted_iota(int, tangent.shape, axis) for axis in (0, 1))
    kept = (rows > columns) | (columns == len(tangent))
    return jnp.where(kept, tangent, jnp.where(rows == columns, tangent / 2, 0))


def doubled(change: Tangent) -> Tangent:
    """The inverse of `halved`."""
    shift, lower = unpack(change)
    return pack(shift, lower + lower.T)


def energy_and_residual(potential: AbstractPotential, state: State) -> tuple[Scalar, Tangent]:
    """F and [LᵀΓL - I | Lᵀm], in one pass over V."""
    mean, factor = unpack(state)
    value, slope, curvature = potential.whitened(mean, factor)
    log_det = jnp.sum(jnp.log(jnp.diagonal(factor)))
    return value - log_det, pack(slope, curvature - jnp.eye(len(mean)))


def distance(a: Point, b: Point) -> Scalar:
    """About √KL between two nearby Gaussians."""
    shift, stretch = unpack(doubled(b.inverse @ (a.state - b.state)))
    return jnp.sqrt(jnp.sum(shift**2) / 2 + jnp.sum(stretch**2) / 4)


def rounding(at: Point) -> Scalar:
    """A bound on the rounding error of the residual near ρ*, where |Γᵢⱼ|² ≤ Σ⁻¹ᵢᵢ Σ⁻¹ⱼⱼ."""
    mean, factor = unpack(jnp.sqrt(jnp.sum(at.inverse**2, axis=0)) @ jnp.abs(at.state))
    bound = 2 * jnp.finfo(float).eps * (jnp.sum(factor**2) + size(factor) * mean)
    # Without the cap, a covariance that runs away would pass for converged.
    return jnp.minimum(bound, 1e-3)


def move(at: Point, step: Tangent, straight: Bool[Array, ""]) -> Move:
    """Take a step [H | u].

    A natural step goes to the whitened precision P = I + H and the mean -P⁻¹u. For the residual
    itself that is Σ⁻¹ ← Γ and μ ← μ - Σm, which is exact on a Gaussian target from any start. A
    `straight` one goes along a line in [L | μ], where the energy is convex if V is.
    """
    (mean, factor), (slope, excess) = unpack(at.state), unpack(step)
    identity = jnp.eye(len(mean))

    def lower_root(precision: Matrix) -> Matrix:
        # P = RᵀR with R lower triangular, so that L R⁻¹ is a Cholesky factor again.
        flipped = lax.linalg.cholesky(precision[::-1, ::-1], symmetrize_input=False)
        return flipped[::-1, ::-1].T

    def reflected() -> Matrix:
        # Where V is concave, the size of its curvature still gives the scale of a safe step.
        values, vectors = jnp.linalg.eigh(identity + excess, symmetrize_input=False)
        sizes = jnp.maximum(jnp.abs(values), 1e-12 * jnp.maximum(jnp.abs(values).max(), 1))
        return jnp.where(definite, plain, lower_root((vectors * sizes[None, :]) @ vectors.T))

    plain = jnp.where(straight, identity - halved(step)[:, :-1], lower_root(identity + excess))
    definite = ~jnp.isnan(plain[0, 0])
    one = if_any(~definite, reflected, lambda: plain)
    other = solve_triangular(one, identity, lower=True)
    stretch, shrink = select(straight, (one, other), (other, one))
    shift = jnp.where(straight, slope, stretch @ (slope @ stretch))
    fall = factor @ pack(shift, identity - stretch)
    moved = Point(pack(mean - fall[:, -1], factor @ stretch), shrink @ at.inverse)
    # Along the mean's step if that is long, and otherwise along the axis that widens most.
    gain = slope @ shift
    curvature = jnp.where(gain > 1, gain / (shift @ shift), 1 / jnp.maximum(stretch**2, 1).max())
    return Move(moved, fall, size(identity - stretch), jnp.where(straight, 1.0, curvature))
