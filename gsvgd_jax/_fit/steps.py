"""One step towards ρ*: natural gradient, corrected by L-BFGS.

Everything is whitened by the iterate's Cholesky factor L. There the residual [LᵀΓL - I | Lᵀm] is
the natural gradient, and the energy's Hessian is the identity for a Gaussian target.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .._control import if_any
from .._geometry import State, pack, unpack
from .._linalg import Matrix
from .._potentials.base import AbstractPotential

Scalar = Float[Array, ""]
Tangent = Float[Array, "d d+1"]
# The last few steps beside their changes in the residual, scaled so that each product is 1.
History = Float[Array, "memory 2 d d+1"]

MEMORY = 12


class Point(NamedTuple):
    """A Gaussian as [L | μ], with L⁻¹."""

    state: State
    inverse: Matrix


def fisher(a: Tangent, b: Tangent) -> Scalar:
    """The Fisher metric."""
    return jnp.sum(a * b * pack(jnp.ones(len(a)), jnp.full((len(a), len(a)), 0.5)))


def size(tangent: Tangent) -> Scalar:
    """The Frobenius norm."""
    return jnp.sqrt(jnp.sum(tangent**2))


def energy_and_residual(potential: AbstractPotential, state: State) -> tuple[Scalar, Tangent]:
    """F and [LᵀΓL - I | Lᵀm], in one pass over V."""
    mean, factor = unpack(state)
    value, slope, curvature = potential.whitened(mean, factor)
    log_det = jnp.sum(jnp.log(jnp.diagonal(factor)))
    return value - log_det, pack(slope, curvature - jnp.eye(len(mean)))


def distance(a: Point, b: Point) -> Scalar:
    """About √KL between two nearby Gaussians."""
    shift, stretch = unpack(b.inverse @ (a.state - b.state))
    change = pack(shift, stretch + stretch.T)
    return jnp.sqrt(fisher(change, change) / 2)


def direction(residual: Tangent, history: History) -> Tangent:
    """The quasi-Newton step: `residual` itself while the history is empty."""

    def back(q: Tangent, pair: Array) -> tuple[Tangent, Scalar]:
        share = fisher(pair[0], q)
        return q - share * pair[1], share

    def forth(q: Tangent, item: tuple) -> tuple[Tangent, None]:
        pair, share = item
        return q + (share - fisher(pair[1], q)) * pair[0], None

    reduced, shares = lax.scan(back, residual, history)
    return lax.scan(forth, reduced, (history, shares), reverse=True)[0]


def remember(history: History, step: Tangent, change: Tangent) -> History:
    """`history` with a new pair, unless that met no positive curvature."""
    product = fisher(step, change)
    useful = product > 1e-6 * jnp.sqrt(fisher(step, step) * fisher(change, change))
    pair = jnp.stack([step, change]) * lax.rsqrt(product)
    return jnp.where(useful, jnp.concatenate([pair[None], history[:-1]]), history)


def move(at: Point, step: Tangent) -> tuple[Point, Tangent]:
    """The Gaussian of whitened precision P = I + H and mean -P⁻¹u, for a step [H | u].

    For the residual itself this is Σ⁻¹ ← Γ and μ ← μ - Σm, which is exact on a Gaussian target
    from any start. Also returns the step as it was taken, to second order.
    """
    (mean, factor), (slope, excess) = unpack(at.state), unpack(step)
    identity = jnp.eye(len(mean))

    def lower_root(precision: Matrix) -> Matrix:
        # P = RᵀR with R lower triangular, so that L R⁻¹ is a Cholesky factor again.
        flipped = lax.linalg.cholesky(precision[::-1, ::-1], symmetrize_input=False)
        return flipped[::-1, ::-1].T

    def reflected() -> Matrix:
        # Where V is concave, the size of its curvature still gives the scale of a safe step.
        values, vectors = jnp.linalg.eigh(jnp.nan_to_num(identity + excess), symmetrize_input=False)
        sizes = jnp.maximum(jnp.abs(values), 1e-12 * jnp.maximum(jnp.abs(values).max(), 1))
        return jnp.where(definite, plain, lower_root((vectors * sizes[None, :]) @ vectors.T))

    plain = lower_root(identity + excess)
    definite = jnp.isfinite(plain[0, 0])
    shrink = if_any(~definite, reflected, lambda: plain)
    stretch = solve_triangular(shrink, identity, lower=True)
    shift = stretch @ (slope @ stretch)
    moved = Point(pack(mean - factor @ shift, factor @ stretch), shrink @ at.inverse)
    half = (shrink - stretch) / 2
    return moved, pack((shift + shrink @ shift) / 2, half + half.T)
