"""An approximation of (I - τ Df)⁻¹ in O(d³), where the Jacobian Df has d⁴ entries.

Write a change of the state as δB = XB and δμ = u. Σ has a root F for which F⁻¹ΓF⁻ᵀ = diag(g), even
where Γ and Σ do not commute. With N = F⁻¹F⁻ᵀ, δΣ = F⁻ᵀSF⁻¹ and δμ = F⁻ᵀu, the system for δΣ is

    NSN + τ(gᵢ + gⱼ)Sᵢⱼ = Rᵢⱼ - τ(Qᵢⱼuᵢ + Qⱼᵢuⱼ).

Its left side is inverted entry by entry, with one correction for the off-diagonal part of N.
Eliminating S then leaves one d × d system for u. The expectations are held fixed, so this is a
preconditioner rather than an inverse.

A kernel's weight W changes only the frame: F is then a root of ΣW.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Complex, Float

from .._geometry import Vector, pack, unpack
from .._linalg import Matrix, inverse, matmul, matvec, symmetrise
from .._potentials.base import Expectations
from .system import System

Stack = Float[Array, "s d d+1"]
Squares = Complex[Array, "k d d"]

# The largest d at which a dense Jacobian is worth its O(d⁶).
_DENSE = 16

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

    def first(self) -> Resolvent:
        """That of the first τ alone."""
        return self._replace(tau=self.tau[:1], D=self.D[:1], M_inverse=self.M_inverse[:1])


class _Reweighted(NamedTuple):
    """A resolvent in the frame of ΣW, for changes that are whitened by Σ. E = W^-½ joins them."""

    inner: Resolvent
    E: Matrix
    E_inverse: Matrix

    def solve(self, whitened: Complex[Array, "k d d+1"]) -> Complex[Array, "k d d+1"]:
        def between(E: Matrix, x: Array) -> Array:
            return _times(_times(x, _bordered(E, 0 * E[0])).mT, E).mT

        return between(self.E_inverse, self.inner.solve(between(self.E, whitened)))

    def first(self) -> _Reweighted:
        return self._replace(inner=self.inner.first())


class _Dense(NamedTuple):
    """The resolvents as matrices, for a flow whose cloud also turns, which S does not see."""

    inverses: Complex[Array, "k n n"]

    def solve(self, whitened: Complex[Array, "k d d+1"]) -> Complex[Array, "k d d+1"]:
        return (self.inverses @ whitened.reshape(len(whitened), -1, 1)).reshape(whitened.shape)

    def first(self) -> _Dense:
        return _Dense(self.inverses[:1])


AnyResolvent = Resolvent | _Reweighted | _Dense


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


def _factor(
    F: Matrix, W: Matrix, offsets: tuple[Vector, Vector], m: Vector, gamma: Matrix, taus: Array
) -> Resolvent:
    """In the frame F, whose inverse is W. `offsets` holds μ - c, plain and weighted."""
    N, g = matmul(W, W.T), jnp.sum(matmul(W, gamma) * W, axis=1)
    mu, dual, m = matvec(W, offsets[1]), matvec(F.T, offsets[0]), matvec(W, m)
    tau, masses = taus[:, None, None], jnp.outer(jnp.diagonal(N), jnp.diagonal(N))[None]
    D = 1 / (masses + tau * (g[:, None] + g[None, :])[None])
    # Before its correction, S = a∘u + (a∘u)ᵀ; the equation for u reads the row sums of b∘S / D.
    a = -tau * D * (jnp.outer(g, dual) + m[None, :])[None]
    weights = tau * jnp.outer(g, mu)[None]
    b = weights * D
    aN, bN = _times(jnp.concatenate([a, b]), N).reshape(2, *a.shape)
    direct = weights + masses * b
    diagonal = tau * (g * (1 + jnp.sum(offsets[0] * offsets[1])))[None, :, None]
    diagonal = diagonal + jnp.sum(direct * a, axis=2, keepdims=True)
    M = (
        N[None] * (1 - _each(bN, a.mT))
        + diagonal * jnp.eye(len(g))[None]
        + tau * jnp.outer(m, mu)[None]
        + direct * a.mT
        - aN.mT * bN
    )
    return Resolvent(N, g, mu, dual, m, tau, D, jax.vmap(inverse)(M))


def _dense(system: System, state: Array, middle: Frame, taus: Complex[Array, " k"]) -> _Dense:
    def field(flat: Array) -> Array:
        moved = state + middle.colour(flat.reshape(1, *state.shape))[0]
        return middle.whiten(system.velocity(moved)[None]).ravel()

    jacobian, identity = jax.jacfwd(field)(jnp.zeros(state.size)), jnp.eye(state.size)
    return _Dense(jnp.linalg.inv(identity[None] - taus[:, None, None] * jacobian[None]))


def resolvent(
    system: System, stages: Stack, at: Expectations, taus: Complex[Array, " k"]
) -> tuple[Frame, AnyResolvent]:
    """Factor the resolvent for each of `taus` at the middle stage, whose expectations are `at`."""
    (means, roots), middle, kernel = unpack(stages), len(stages) // 2, system.kernel
    offsets, whitenings = kernel.offset(means), jax.vmap(inverse)(roots)
    offset, root, whitening = offsets[middle], roots[middle], whitenings[middle]
    turns = system.estimator is not None and not system.estimator.symmetric and len(root) > 1
    gamma, gains = symmetrise(at.hessian) if turns else at.hessian, jnp.ones((len(root), 1))
    if kernel.weighted:
        # On the axes of Σ, W is diagonal.
        vectors, sds, _ = jnp.linalg.svd(root)
        root, whitening = vectors * sds[None, :], vectors.T / sds[:, None]
        gains = jnp.exp(jax.vmap(kernel.log_weight)(sds) / 2)[:, None]
    axes = _axes(whitening / gains, gamma)
    F, W = matmul(root, axes), matmul(axes.T, whitening)

    def place(root: Matrix, whitening: Matrix, shift: Vector) -> tuple[Array, Array]:
        forth = _bordered(matmul(W, root), matvec(W, shift))
        return forth, _bordered(matmul(whitening, F), -matvec(whitening, shift))

    frame = Frame(F, W, *jax.vmap(place)(roots, whitenings, offsets - offset[None, :]))
    if turns and len(root) <= _DENSE:
        alone = Frame(F, W, frame.placements[middle][None], frame.inverses[middle][None])
        return frame, _dense(system, stages[middle], alone, taus)
    # m pulls on the cloud's shape only as μ - c changes.
    m = jnp.zeros_like(offset) if kernel.centred else at.gradient
    both = offset, kernel.weigh(root, offset[:, None])[:, 0]
    if not kernel.weighted:
        return frame, _factor(F, W, both, m, gamma, taus)
    F, W = matmul(root, gains * axes), matmul(axes.T, whitening / gains)
    joins = matmul(axes.T, axes / gains), matmul(axes.T, axes * gains)
    return frame, _Reweighted(_factor(F, W, both, m, gamma, taus), *joins)
