"""Steps towards ρ*, whitened by the iterate's Cholesky factor L.

There the residual [LᵀΓL - I | Lᵀm] is the natural gradient, and the energy's Hessian is the
identity for a Gaussian target. A step [H | u] moves Σ by about -LHLᵀ and μ by about -Lu.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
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


def totals(*arrays: Array | np.ndarray, axis: int | None = None) -> tuple[Array, ...]:
    """The sums of arrays of one shape.

    XLA compiles three kernels for each plain sum and one for all of these, and it is the number
    of kernels that sets the time of a first call.
    """
    axes = range(arrays[0].ndim) if axis is None else [axis]
    operands = tuple(array.astype(float) for array in arrays)
    return lax.reduce(
        operands, (0.0,) * len(arrays), lambda a, b: tuple(map(lax.add, a, b, strict=True)), axes
    )


def halved(tangent: Tangent) -> Tangent:
    """[T | u] for the tangent [H | u]: T is lower triangular, and T + Tᵀ = H."""
    dim = len(tangent)
    return tangent * np.column_stack([np.tri(dim) - np.eye(dim) / 2, np.ones(dim)])


def doubled(change: Tangent) -> Tangent:
    """The inverse of `halved`."""
    shift, lower = unpack(change)
    return pack(shift, lower + lower.T)


def energy_and_residual(potential: AbstractPotential, state: State) -> tuple[Scalar, Tangent]:
    """F and [LᵀΓL - I | Lᵀm], in one pass over V."""
    mean, factor = unpack(state)
    value, slope, curvature = potential.whitened(mean, factor)
    log_det = jnp.sum(jnp.log(factor.ravel()[:: len(mean) + 1]))
    return value - log_det, pack(slope, curvature - np.eye(len(mean)))


def distance(a: Point, b: Point) -> Scalar:
    """About √KL between two nearby Gaussians."""
    change = b.inverse @ (a.state - b.state)
    on_diagonal, everywhere = totals(change**2 * np.eye(len(change), len(change) + 1), change**2)
    return jnp.sqrt((on_diagonal + everywhere) / 2)


class Scale(NamedTuple):
    """A Gaussian's size, a bound on L's condition number, and the residual's rounding."""

    extent: Scalar
    condition: Scalar
    rounding: Scalar


def scale_of(at: Point) -> Scale:
    """The rounding is that near ρ*, where |Γᵢⱼ|² ≤ Σ⁻¹ᵢᵢ Σ⁻¹ⱼⱼ."""
    mean, factor = unpack(at.state)
    variances, precisions = totals(factor**2, at.inverse.T**2, axis=1)
    square, condition, offset = totals(
        variances + mean**2, jnp.sqrt(variances * precisions), jnp.sqrt(precisions) * abs(mean)
    )
    bound = 2 * np.finfo(float).eps * condition * (condition + offset)
    # Without the cap, a covariance that runs away would pass for converged.
    return Scale(jnp.sqrt(square), condition, jnp.minimum(bound, 1e-3))


def move(at: Point, step: Tangent, straight: Bool[Array, ""], reflect: bool) -> Move:
    """Take a step [H | u].

    A natural step goes to the whitened precision P = I + H and the mean -P⁻¹u. For the residual
    itself that is Σ⁻¹ ← Γ and μ ← μ - Σm, which is exact on a Gaussian target from any start. A
    `straight` one goes along a line in [L | μ], where the energy is convex if V is. A P that is
    not positive definite gives NaN, unless `reflect` is set.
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
        sizes = jnp.maximum(jnp.abs(values), 1e-12 * (1 + abs(values[0]) + abs(values[-1])))
        return jnp.where(definite, plain, lower_root((vectors * sizes[None, :]) @ vectors.T))

    plain = jnp.where(straight, identity - halved(step)[:, :-1], lower_root(identity + excess))
    definite = ~jnp.isnan(plain[0, 0])
    one = if_any(~definite, reflected, lambda: plain) if reflect else plain
    other = solve_triangular(one, identity, lower=True)
    stretch, shrink = select(straight, (one, other), (other, one))
    shift = jnp.where(straight, slope, stretch @ (slope @ stretch))
    change = pack(shift, identity - stretch)
    fall = factor @ change
    moved = Point(pack(mean - fall[:, -1], factor @ stretch), shrink @ at.inverse)
    last = np.arange(len(mean) + 1)[None, :] == len(mean)
    gain, length, spread = totals(step * change * last, change**2 * last, change**2 * ~last)
    # Along the mean's step if that is long, and otherwise along the axes that widen.
    curvature = jnp.where(gain > 1, gain / length, 1 / (1 + spread))
    known = ~straight & ~jnp.isnan(curvature)
    return Move(moved, fall, jnp.sqrt(spread), jnp.where(known, jnp.maximum(curvature, 1e-15), 1))
