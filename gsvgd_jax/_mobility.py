"""The mobility: the operator that turns the energy's gradient into a kernel's flow."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ._gaussian import Gaussian, as_gaussian
from ._inputs import as_array
from ._kernels import AbstractKernel, as_kernel
from ._linalg import Matrix, matvec, solve_sylvester, symmetrise
from ._results import blank_unless, deliver, first_failure

Vector = Float[Array, " d"]


class SteinMobility(eqx.Module):
    """The operator P(q) with which the flow of `kernel` is q̇ = -P(q) ∇F(q); for K₁, (4.10).

    A point is q = (μ, A) with A = Σ^½, and a vector is (u, H) with H symmetric.

    >>> u, H = gs.SteinMobility()(([0.0], [[1.0]]), ([2.0], [[3.0]]))
    >>> float(u[0]), float(H[0, 0])
    (2.0, 3.0)
    """

    kernel: AbstractKernel

    def __init__(self, kernel: AbstractKernel | None = None):
        self.kernel = as_kernel(kernel)

    def __call__(
        self, q: tuple[object, object], v: tuple[object, object], *, throw: bool = True
    ) -> tuple[Vector, Matrix]:
        """P(q) v = J⁻¹ M J⁻ᵀ v, where J(u, H) = (u, AH + HA)."""
        point, (u, H) = Gaussian(*q), _as_tangent(v, len(as_array(q[0], "mu", "d")))
        A = symmetrise(point.cov)
        du, dS = self._apply(point.mean, A @ A, A, u, solve_sylvester(A, H))
        result = first_failure(point.check(), self.kernel.check())
        return deliver(blank_unless(result, (du, solve_sylvester(A, dS))), result, throw)

    def in_covariance(self, rho: Gaussian, v: tuple[object, object]) -> tuple[Vector, Matrix]:
        """M(a, B): the same operator in the coordinates (μ, Σ); for K₁, (4.3)."""
        rho = as_gaussian(rho, "rho")
        return self._apply(rho.mean, rho.cov, rho.root, *_as_tangent(v, rho.dim))

    def _apply(
        self, mean: Vector, cov: Matrix, root: Matrix, a: Vector, B: Matrix
    ) -> tuple[Vector, Matrix]:
        offset = self.kernel.offset(mean)
        GW = self.kernel.weigh(root, (2 * B @ cov + jnp.outer(a, offset)).T).T
        return matvec(GW, offset) + a, 2 * symmetrise(GW @ cov)


def _as_tangent(v: tuple[object, object], dim: int) -> tuple[Vector, Matrix]:
    return as_array(v[0], "u", dim), symmetrise(as_array(v[1], "H", dim, dim))
