"""Moments estimated from the particles, in place of the Gaussian's own."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from .._control import select
from .._linalg import Matrix, inverse, matmul, symmetrise
from .base import AbstractPotential, Expectations

Points = Float[Array, "N d"]


def _at_each[T](function: Callable[[Array], T], points: Points, together: int) -> T:
    """A few points at a time, since each may need as much memory as a GLM's rows."""
    if len(points) <= together:
        return jax.vmap(function)(points)
    return jax.lax.map(function, points, batch_size=together)


class AbstractEstimator(eqx.Module):
    """Estimates of m and Γ from the particles. m is always their average of ∇V."""

    symmetric: ClassVar[bool] = True

    @abc.abstractmethod
    def hessian(
        self, V: AbstractPotential, points: Points, gradients: Points, dual: Points
    ) -> Matrix:
        """Γ, from the points, their centred gradients, and the rows Σ⁻¹(xᵢ - μ)."""


class GradientEstimator(AbstractEstimator):
    """Γ = Cov(∇V, x) Σ⁻¹, from gradients alone and not symmetrised. With K₁ this is plain SVGD.

    >>> V, estimator = gs.Quadratic([0.0], [[4.0]]), gs.GradientEstimator()
    >>> flow = gs.solve_particles(V, [[1.0], [2.0]], [jnp.inf], estimator=estimator)
    >>> flow.points.round(5).ravel().tolist()
    [-2.0, 2.0]
    """

    symmetric: ClassVar[bool] = False

    def hessian(
        self, V: AbstractPotential, points: Points, gradients: Points, dual: Points
    ) -> Matrix:
        return gradients.T @ dual / len(points)


class HessianEstimator(AbstractEstimator):
    """Γ is the particles' average of ∇²V.

    >>> V, estimator = gs.Quadratic([0.0], [[4.0]]), gs.HessianEstimator()
    >>> flow = gs.solve_particles(V, [[1.0], [2.0]], [jnp.inf], estimator=estimator)
    >>> flow.points.round(5).ravel().tolist()
    [-2.0, 2.0]
    """

    def hessian(
        self, V: AbstractPotential, points: Points, gradients: Points, dual: Points
    ) -> Matrix:
        together = max(2048 // V.dim, 1)
        return symmetrise(_at_each(jax.hessian(V.__call__), points, together).mean(axis=0))


class OnCloud(AbstractPotential):
    """`source`, with its expectations estimated at the particles mean + root zᵢ.

    Where `exact` holds it keeps its own, so that a mean field can flow beside the clouds.
    """

    source: AbstractPotential
    estimator: AbstractEstimator
    shape: Points
    exact: Bool[Array, ""] | None

    @property
    def dim(self) -> int:
        return self.source.dim

    @property
    def num_levels(self) -> int:
        return 1 if self.exact is None else self.source.num_levels

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return self.source(x)

    def at_level(self, level: Int[Array, ""]) -> AbstractPotential:
        return OnCloud(self.source.at_level(level), self.estimator, self.shape, self.exact)

    def expectations(self, mean: Float[Array, " d"], root: Matrix) -> Expectations:
        points = mean[None, :] + matmul(self.shape, root.T)
        values, gradients = _at_each(jax.value_and_grad(self.source.__call__), points, 2048)
        m, dual = gradients.mean(axis=0), matmul(self.shape, inverse(root))
        gamma = self.estimator.hessian(self.source, points, gradients - m[None, :], dual)
        estimated = Expectations(jnp.mean(values), m, gamma)
        if self.exact is None:
            return estimated
        return select(self.exact, self.source.expectations(mean, root), estimated)
