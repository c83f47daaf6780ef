"""The energy and the vector field.

The flow's state is Y = [B | μ], of shape (d, d + 1), with Σ = BBᵀ. Integrating B rather than Σ
keeps Σ positive definite, and carries the particles as μ + Bz.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from ._compile import bulk_jit
from ._control import frozen
from ._gaussian import Gaussian, as_gaussian
from ._inputs import all_finite
from ._kernels import AbstractKernel
from ._linalg import Matrix, matmul, matvec
from ._potentials.base import AbstractPotential, Expectations, as_potential
from ._potentials.levels import level_for
from ._results import RESULTS, blank_unless, deliver, first_failure, require

Vector = Float[Array, " d"]
State = Float[Array, "d d+1"]


def pack(mean: Vector, root: Matrix) -> State:
    """Y = [B | μ]."""
    return jnp.concatenate([root, mean[:, None]], axis=1)


def unpack(state: Float[Array, "*t d d+1"]) -> tuple[Float[Array, "*t d"], Float[Array, "*t d d"]]:
    """μ and B."""
    return state[..., -1], state[..., :-1]


def expectations_at(potential: AbstractPotential, state: State) -> Expectations:
    """E V, m and Γ under the Gaussian of `state`."""
    return potential.expectations(*unpack(state))


def velocity(potential: AbstractPotential, kernel: AbstractKernel, state: State) -> State:
    """Ẏ = CW[B | μ - c] - [0 | m], with C = I - ΓΣ - m(μ - c)ᵀ. For K₁ this is (2.5)."""
    (mean, root), (_, m, gamma) = unpack(state), expectations_at(potential, state)
    about = pack(kernel.offset(mean), root) if kernel.centred else state
    # ΓΣ + m(μ - c)ᵀ = [ΓB | m] [B | μ - c]ᵀ. The identity comes off before the next product, since
    # μ may be far larger than the velocity.
    drift = jnp.eye(len(m)) - matmul(pack(m, matmul(gamma, root)), about.T)
    return matmul(drift, kernel.weigh(root, about)) - pack(m, jnp.zeros_like(gamma))


def whitened_residual(state: State, at: Expectations) -> Float[Array, "d d+1"]:
    """[BᵀΓB - I | Bᵀm]: zero at ρ*, and near it about the whitened distance to ρ*."""
    root = state[:, :-1]
    whitened = matmul(root.T, pack(at.gradient, matmul(at.hessian, root)))
    return whitened - jnp.eye(len(root), len(root) + 1)


def reachable(tolerance: Float[ArrayLike, ""], state: State, at: Expectations) -> Float[Array, ""]:
    """`tolerance`, or the rounding error of `whitened_residual` where that is larger."""
    mean, root = unpack(state)
    in_products = matmul(abs(root.T), matmul(abs(at.hessian), abs(root)))
    worst = pack(matvec(abs(matmul(root.T, at.hessian)), abs(mean)), in_products)
    floor = 2 * jnp.finfo(float).eps * jnp.sqrt(jnp.sum(worst**2))
    # Without the cap, a covariance that runs away would pass for converged.
    return jnp.maximum(tolerance, jnp.minimum(floor, 1e-3))


class Integrals(NamedTuple):
    """The expectations under one Gaussian, with the estimate of their quadrature error."""

    value: Float[Array, ""]
    gradient: Vector
    hessian: Matrix
    quadrature_error: Float[Array, ""]
    result: RESULTS


@bulk_jit
def _integrate(potential: AbstractPotential, rho: Gaussian) -> Integrals:
    root = rho.root
    level, error = level_for(*frozen((potential, rho.mean, root)))
    found = potential.at_level(level).expectations(rho.mean, root)
    result = first_failure(
        potential.check(),
        rho.check(),
        require(all_finite(found), RESULTS.overflow),
        require(error <= potential.tolerance, RESULTS.quadrature_inaccurate),
    )
    return Integrals(*blank_unless(result, found), error, result)


def expectations(V: AbstractPotential, rho: Gaussian, *, throw: bool = True) -> Integrals:
    """E V, m and Γ under `rho`, as `.value`, `.gradient` (d,) and `.hessian` (d, d).

    `.quadrature_error` is 0 for exact moments. Otherwise it estimates the largest entry of Lᵀδm
    and LᵀδΓL, with LLᵀ = Σ, relative to the largest of Lᵀm, LᵀΓL and 1.

    >>> float(gs.expectations(gs.Quadratic([0.0], [[1.0]]), gs.Gaussian([2.0], [[1.0]])).value)
    2.5
    """
    found = _integrate(as_potential(V), as_gaussian(rho, "rho", V.dim))
    return deliver(found, found.result, throw)


def moments(V: AbstractPotential, rho: Gaussian, *, throw: bool = True) -> tuple[Vector, Matrix]:
    """m = E ∇V, of shape (d,), and Γ = E ∇²V, of shape (d, d), under `rho` (2.2).

    >>> m, Gamma = gs.moments(gs.Quadratic([0.0], [[0.25]]), gs.Gaussian([1.0], [[1.0]]))
    >>> float(m[0]), float(Gamma[0, 0])
    (4.0, 4.0)
    """
    found = expectations(V, rho, throw=throw)
    return found.gradient, found.hessian


def energy(V: AbstractPotential, rho: Gaussian, *, throw: bool = True) -> Float[Array, ""]:
    """F = E V - (log det Σ) / 2 (2.7): KL(rho ‖ target), up to a constant.

    >>> float(gs.energy(gs.Quadratic([0.0], [[1.0]]), gs.Gaussian([0.0], [[1.0]])))
    0.5
    """
    return expectations(V, rho, throw=throw).value - jnp.sum(jnp.log(jnp.diagonal(rho.root)))
