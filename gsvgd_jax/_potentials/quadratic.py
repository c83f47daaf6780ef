"""Gaussian targets."""

import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int

from .._gaussian import Gaussian
from .._inputs import as_array, check_finite, check_positive_definite
from .._linalg import matmul, matvec, symmetrise
from .._results import RESULTS, first_failure
from .base import AbstractPotential, Expectations


class QuadraticForm(AbstractPotential):
    """(x - center)ᵀ precision (x - center) / 2, the part that several potentials share."""

    precision: Float[Array, "d d"]
    center: Float[Array, " d"]

    @property
    def dim(self) -> int:
        return self.center.shape[-1]

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        offset = as_array(x, "x", self.dim) - self.center
        return offset @ self.precision @ offset / 2

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        offset = mean - self.center
        gradient = matvec(self.precision, offset)
        value = jnp.sum(offset * gradient) + jnp.sum(root * matmul(self.precision, root))
        return Expectations(value / 2, gradient, self.precision)


class Quadratic(AbstractPotential):
    """V(x) = (x - mean)ᵀ cov⁻¹ (x - mean) / 2, whose target is N(mean, cov). Moments are exact.

    >>> float(gs.Quadratic([1.0], [[4.0]])([3.0]))
    0.5
    """

    mean: Float[Array, " d"]
    cov: Float[Array, "d d"]

    def __init__(self, mean: object, cov: object):
        target = Gaussian(mean, cov)
        self.mean, self.cov = target.mean, target.cov

    @property
    def dim(self) -> int:
        return self.mean.shape[-1]

    @property
    def alpha(self) -> Float[Array, ""]:
        return 1 / jnp.linalg.eigvalsh(self.cov)[-1]

    @property
    def beta(self) -> Float[Array, ""]:
        return 1 / jnp.linalg.eigvalsh(self.cov)[0]

    def form(self) -> QuadraticForm:
        """V with its precision worked out."""
        precision = cho_solve((jnp.linalg.cholesky(self.cov), True), jnp.eye(self.dim))
        return QuadraticForm(symmetrise(precision), self.mean)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return self.form()(x)

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        return self.form().expectations(mean, root)

    def at_level(self, level: Int[Array, ""]) -> AbstractPotential:
        return self.form()

    def check(self) -> RESULTS:
        return first_failure(check_finite(self.mean), check_positive_definite(self.cov))
