"""A quadratic with cosine ripples: not Gaussian, yet every expectation has a closed form."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._inputs import as_array, as_count, check_finite, check_positive_definite
from .._linalg import matmul, matvec, symmetrise
from .._results import RESULTS, first_failure, raise_if_known
from .base import AbstractPotential, Expectations, check_potential
from .quadratic import QuadraticForm


class CosineSum(AbstractPotential):
    """V(x) = (x - c)ᵀQ(x - c) / 2 + Σₖ aₖ cos(wₖᵀx + φₖ) + constant. Moments are exact.

    `precision` is Q (d, d), `center` is c (d,), `amplitudes` and `phases` are (K,), and
    `frequencies` is (K, d). V is strongly convex when `alpha` is positive.

    >>> V = gs.CosineSum([[1.0]], [0.0], [0.25], [[1.0]], [0.0])
    >>> float(V.alpha), float(V.beta)
    (0.75, 1.25)
    """

    precision: Float[Array, "d d"]
    center: Float[Array, " d"]
    amplitudes: Float[Array, " K"]
    frequencies: Float[Array, "K d"]
    phases: Float[Array, " K"]
    constant: Float[Array, ""]

    def __init__(
        self,
        precision: object,
        center: object,
        amplitudes: object,
        frequencies: object,
        phases: object,
        *,
        constant: object = 0.0,
    ):
        self.center = as_array(center, "center", "d")
        dim = as_count(len(self.center), "len(center)")
        self.precision = as_array(precision, "precision", dim, dim)
        self.amplitudes = as_array(amplitudes, "amplitudes", "K")
        self.frequencies = as_array(frequencies, "frequencies", len(self.amplitudes), dim)
        self.phases = as_array(phases, "phases", len(self.amplitudes))
        self.constant = as_array(constant, "constant")

    def __check_init__(self) -> None:
        raise_if_known(check_potential(self), "CosineSum: ")

    @property
    def dim(self) -> int:
        return self.center.shape[-1]

    @property
    def alpha(self) -> Float[Array, ""]:
        return jnp.linalg.eigvalsh(self._hessian(jnp.abs(self.amplitudes)))[0]

    @property
    def beta(self) -> Float[Array, ""]:
        return jnp.linalg.eigvalsh(self._hessian(-jnp.abs(self.amplitudes)))[-1]

    def _hessian(self, cosines: Float[Array, " K"]) -> Float[Array, "d d"]:
        ripple = matmul(self.frequencies.T, cosines[:, None] * self.frequencies)
        return symmetrise(self.precision) - ripple

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        point = as_array(x, "x", self.dim)
        return self.expectations(point, jnp.zeros((self.dim, 1))).value

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        bowl = QuadraticForm(symmetrise(self.precision), self.center).expectations(mean, root)
        angles = matvec(self.frequencies, mean) + self.phases
        variances = jnp.sum(matmul(self.frequencies, root) ** 2, axis=1)
        damped = self.amplitudes * jnp.exp(-variances / 2)
        cosines, sines = damped * jnp.cos(angles), damped * jnp.sin(angles)
        return Expectations(
            bowl.value + jnp.sum(cosines) + self.constant,
            bowl.gradient - matvec(self.frequencies.T, sines),
            self._hessian(cosines),
        )

    def check(self) -> RESULTS:
        return first_failure(check_finite(self), check_positive_definite(self.precision))


def cosine_example(epsilon: object, dim: int = 1) -> CosineSum:
    """Example 9.1 in each coordinate: V(x) = Σⱼ xⱼ² / 2 + ε(1 + cos xⱼ).

    >>> float(gs.cosine_example(0.1, dim=2)([0.0, 0.0]))
    0.4
    """
    size, dim = as_array(epsilon, "epsilon"), as_count(dim, "dim")
    identity, zeros = jnp.eye(dim), jnp.zeros(dim)
    return CosineSum(identity, zeros, size + zeros, identity, zeros, constant=dim * size)
