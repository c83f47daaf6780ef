"""An approximation of (I - τ Df)⁻¹ in O(d³), where the Jacobian Df has d⁴ entries.

In a frame U where Γ and Σ are both diagonal, with diagonals g and s, Df couples each entry of δΣ
only to δμ. Eliminating δΣ leaves one d × d system for δμ. The two rarely commute exactly, and the
expectations are held fixed, so this is a preconditioner rather than an inverse.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from .._geometry import State, Vector, pack, unpack
from .._linalg import Matrix, inverse, matmul, matvec
from .._potentials.base import Expectations


class Resolvent(NamedTuple):
    """The factors for several complex τ at one state [B | μ]; μ and m are rotated by Uᵀ."""

    left: Matrix  # Uᵀ
    right: Float[Array, "d+1 d+1"]  # B⁻¹U, bordered so that it leaves the mean's column alone
    back: Float[Array, "d+1 d+1"]  # UᵀB, bordered likewise
    g: Vector
    s: Vector
    mu: Vector
    m: Vector
    Q: Matrix
    tau: Complex[Array, " k"]
    D: Complex[Array, "k d d"]
    M_inverse: Complex[Array, "k d d"]

    def rotate(self, r: State) -> State:
        """[UᵀRB⁻¹U | Uᵀr] for a change [R | r] of the state."""
        return matmul(matmul(self.left, r), self.right)

    def whiten(self, x: State) -> State:
        """The inverse of `rotate`, times B⁻¹ on the left."""
        return matmul(matmul(self.right[:-1, :-1], x), self.back)

    def solve(self, rotated: Complex[Array, "k d d+1"]) -> Complex[Array, "k d d+1"]:
        """The resolvents of the first k values of τ, each on its own rotated right-hand side."""
        k = len(rotated)
        return jax.vmap(self._solve)(rotated, self.tau[:k], self.D[:k], self.M_inverse[:k])

    def _solve(self, rotated: Array, tau: Array, D: Array, M_inverse: Array) -> Array:
        g, s, mu, m, Q = (x.astype(complex) for x in (self.g, self.s, self.mu, self.m, self.Q))
        r, X = unpack(rotated)
        R = X * s[None, :] + X.T * s[:, None]
        v = r - tau * g * jnp.sum(D * R * mu[None, :], axis=1)
        u = jnp.sum(M_inverse * v[None, :], axis=1)
        S = D * (R - tau * (Q * u[:, None] + Q.T * u[None, :]))
        return pack(u, X - tau * (g[:, None] * S + jnp.outer(g * u, mu) + jnp.outer(m, u)))


def _bordered(a: Matrix) -> Float[Array, "d+1 d+1"]:
    return jax.scipy.linalg.block_diag(a, jnp.ones((1, 1)))


def _frame(gamma: Matrix, cov: Matrix) -> Matrix:
    """The eigenvectors of Γ or of Σ, whichever leave the other much less correlated."""
    if len(cov) == 1:
        return jnp.ones((1, 1))
    # A little of the other settles the directions in which one is isotropic.
    overlap = 1e-3 * jnp.sum(gamma * cov)
    blends = gamma - overlap / jnp.trace(cov) ** 2 * cov, cov
    frames = jnp.linalg.eigh(jnp.stack(blends))[1]
    others = frames.mT @ jnp.stack([cov, gamma]) @ frames
    # log det of a correlation matrix; NaN, where Γ is indefinite, keeps Γ's frame.
    pivots = jnp.diagonal(jnp.linalg.cholesky(others), axis1=1, axis2=2) ** 2
    fit = jnp.sum(jnp.log(pivots / jnp.diagonal(others, axis1=1, axis2=2)), axis=1)
    return jnp.where(fit[1] > fit[0] + 1, frames[1], frames[0])


def resolvent(state: State, at: Expectations, taus: Complex[Array, " k"]) -> Resolvent:
    """Factor the resolvent at `state`, where the expectations are `at`, for each of `taus`."""
    mean, B = unpack(state)
    cov, gamma = matmul(B, B.T), at.hessian
    U = _frame(gamma, cov)
    back = matmul(U.T, B)
    g, s = jnp.sum(U * matmul(gamma, U), axis=0), jnp.sum(back**2, axis=1)
    mu, m = matvec(U.T, mean), matvec(U.T, at.gradient)
    Q = jnp.outer(g, mu * s) + jnp.outer(s, m)
    rates = jnp.outer(g, s) + jnp.outer(s, g)

    def factor(tau: Array) -> tuple[Array, Array]:
        g_, mu_, m_, Q_, rates_ = (x.astype(complex) for x in (g, mu, m, Q, rates))
        D = 1 / (1 + tau * rates_)
        coupling = jnp.sum(D * Q_ * mu_[None, :], axis=1)
        diagonal = 1 + tau * g_ * (1 + jnp.sum(mu_**2) - tau * coupling)
        M = jnp.diag(diagonal) + tau * jnp.outer(m_, mu_) - tau**2 * jnp.outer(g_, mu_) * D * Q_.T
        return D, inverse(M)

    right = _bordered(inverse(back))
    return Resolvent(U.T, right, _bordered(back), g, s, mu, m, Q, taus, *jax.vmap(factor)(taus))
