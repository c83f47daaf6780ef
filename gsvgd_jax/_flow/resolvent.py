"""An approximation of (I - τ Df)⁻¹ in O(d³), where the Jacobian Df has d⁴ entries.

Write a change of the state as δB = XB and δμ = u. Σ has a root F for which F⁻¹ΓF⁻ᵀ = diag(g), even
where Γ and Σ do not commute. With N = F⁻¹F⁻ᵀ, δΣ = F⁻ᵀSF⁻¹ and δμ = F⁻ᵀu, the system for δΣ is

    NSN + τ(gᵢ + gⱼ)Sᵢⱼ = Rᵢⱼ - τ(Qᵢⱼuᵢ + Qⱼᵢuⱼ).

Its left side is inverted entry by entry, with one correction for the off-diagonal part of N.
Eliminating S then leaves one d × d system for u. The expectations are held fixed, so this is a
preconditioner rather than an inverse.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Complex, Float

from .._geometry import Vector, pack, unpack
from .._linalg import Matrix, inverse, matmul, matvec
from .._potentials.base import Expectations

Stack = Float[Array, "s d d+1"]
Squares = Complex[Array, "k d d"]

_each = jax.vmap(matmul)
_each_after = jax.vmap(matmul, in_axes=(None, 0))


class Frame(NamedTuple):
    """Whitened coordinates [F⁻¹XF | F⁻¹u] for a change of each stage.

    A stage's change is read as an affine map of that stage's own particles, so one resolvent serves
    all the stages, however far the mean moves during a step.
    """

    root: Matrix  # F
    root_inverse: Matrix
    placements: Float[Array, "s d+1 d+1"]  # each stage as an affine map, in the frame F
    inverses: Float[Array, "s d+1 d+1"]

    def whiten(self, changes: Stack) -> Stack:
        return _each(_each_after(self.root_inverse, changes), self.inverses)

    def colour(self, whitened: Stack) -> Stack:
        return _each(_each_after(self.root, whitened), self.placements)


def _times(a: Squares, b: Matrix, both_sides: bool = False) -> Squares:
    """ab, or else baᵀb for symmetric b, by real products."""

    def product(parts: Array) -> Array:
        return matmul(parts.reshape(-1, len(b)), b).reshape(parts.shape)

    parts = product(jnp.stack([a.real, a.imag]))
    return lax.complex(*(product(parts.mT) if both_sides else parts))


class Resolvent(NamedTuple):
    """The factors for several complex τ at one state, in the frame F."""

    N: Matrix
    g: Vector
    mu: Vector  # F⁻¹μ
    dual: Vector  # Fᵀμ
    m: Vector  # F⁻¹m
    tau: Complex[Array, "k 1 1"]
    D: Squares
    M_inverse: Squares

    def _corrected(self, R: Squares) -> Squares:
        """The S with NSN + τ(gᵢ + gⱼ)S = R, for symmetric R."""
        S, n = self.D * R, jnp.diagonal(self.N)
        if len(n) == 1:
            return S
        return S - self.D * (_times(S, self.N, both_sides=True) - jnp.outer(n, n)[None] * S)

    def solve(self, whitened: Complex[Array, "k d d+1"]) -> Complex[Array, "k d d+1"]:
        """The resolvent of each τ, on its own whitened right-hand side."""
        g, m = self.g[None, :, None], self.m[None, None, :]
        mu, dual = self.mu[None, None, :], self.dual[None, None, :]
        X, r = whitened[..., :-1], whitened[..., -1:]
        S = self._corrected(X + X.mT)
        v = r - self.tau * g * jnp.sum(S * mu, axis=2, keepdims=True)
        u = jnp.sum(self.M_inverse * v.mT, axis=2, keepdims=True)
        pull = self.tau * (g * u * dual + m.mT * u.mT)
        S = S - self._corrected(pull + pull.mT)
        moved = jnp.sum(self.N[None] * u.mT, axis=2, keepdims=True)
        return jnp.concatenate([X - self.tau * g * S - pull, moved], axis=2)


def _axes(whitening: Matrix, gamma: Matrix) -> Matrix:
    """The eigenvectors of B⁻¹ΓB⁻ᵀ, from its root: its own condition may pass 1e16."""
    if len(gamma) == 1:
        return jnp.ones((1, 1))
    root = jnp.linalg.cholesky(gamma)
    # Where Γ is indefinite, the axes are those of Σ.
    root = jnp.where(jnp.isfinite(root[-1, -1]), root, jnp.eye(len(gamma)))
    return jnp.linalg.svd(matmul(whitening, root))[0]


def _bordered(linear: Matrix, shift: Vector) -> Float[Array, "d+1 d+1"]:
    return jnp.concatenate([pack(shift, linear), jnp.eye(len(shift) + 1)[-1:]])


def resolvent(
    stages: Stack, at: Expectations, taus: Complex[Array, " k"]
) -> tuple[Frame, Resolvent]:
    """Factor the resolvent for each of `taus` at the middle stage, whose expectations are `at`."""
    (means, roots), middle = unpack(stages), len(stages) // 2
    mean, whitenings = means[middle], jax.vmap(inverse)(roots)
    axes = _axes(whitenings[middle], at.hessian)
    F, W = matmul(roots[middle], axes), matmul(axes.T, whitenings[middle])

    def place(root: Matrix, whitening: Matrix, shift: Vector) -> tuple[Array, Array]:
        forth = _bordered(matmul(W, root), matvec(W, shift))
        return forth, _bordered(matmul(whitening, F), -matvec(whitening, shift))

    frame = Frame(F, W, *jax.vmap(place)(roots, whitenings, means - mean[None, :]))

    N, g = matmul(W, W.T), jnp.sum(matmul(W, at.hessian) * W, axis=1)
    mu, dual, m = matvec(W, mean), matvec(F.T, mean), matvec(W, at.gradient)
    tau, masses = taus[:, None, None], jnp.outer(jnp.diagonal(N), jnp.diagonal(N))[None]
    D = 1 / (masses + tau * (g[:, None] + g[None, :])[None])
    # Before its correction, S = a∘u + (a∘u)ᵀ; the equation for u reads the row sums of b∘S / D.
    a = -tau * D * (jnp.outer(g, dual) + m[None, :])[None]
    weights = tau * jnp.outer(g, mu)[None]
    b = weights * D
    aN, bN = _times(jnp.concatenate([a, b]), N).reshape(2, *a.shape)
    direct = weights + masses * b
    diagonal = tau * (g * (1 + jnp.sum(mean**2)))[None, :, None]
    diagonal = diagonal + jnp.sum(direct * a, axis=2, keepdims=True)
    M = (
        N[None] * (1 - _each(bN, a.mT))
        + diagonal * jnp.eye(len(g))[None]
        + tau * jnp.outer(m, mu)[None]
        + direct * a.mT
        - aN.mT * bN
    )
    return frame, Resolvent(N, g, mu, dual, m, tau, D, jax.vmap(inverse)(M))
