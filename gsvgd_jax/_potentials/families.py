"""The losses of a GLM's rows, as functions of the linear predictor u."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from .logistic import Rows, softplus_expectations


class AbstractFamily(eqx.Module):
    """A loss b(u) - yu, or one that differs from it by a function of y."""

    responses: ClassVar[str]
    curvature: ClassVar[tuple[float, float | None]]

    @abc.abstractmethod
    def accepts(self, y: Rows) -> Bool[Array, " n"]:
        """Which responses this family can have produced."""

    @abc.abstractmethod
    def loss(self, u: Rows, y: Rows) -> Rows:
        """Each row's negative log likelihood, less its constant."""

    @abc.abstractmethod
    def expected(self, mean: Rows, variance: Rows, y: Rows) -> tuple[Rows, Rows, Rows]:
        """The expectations of the loss and of its first two derivatives, for a Gaussian u."""


class Logistic(AbstractFamily):
    """y is 1 with probability sigmoid(u)."""

    responses: ClassVar[str] = "0 or 1"
    curvature: ClassVar[tuple[float, float | None]] = (0.0, 0.25)

    def accepts(self, y: Rows) -> Bool[Array, " n"]:
        return (y == 0) | (y == 1)

    def loss(self, u: Rows, y: Rows) -> Rows:
        return jax.nn.softplus(u) - y * u

    def expected(self, mean: Rows, variance: Rows, y: Rows) -> tuple[Rows, Rows, Rows]:
        softplus, sigmoid, slope = softplus_expectations(mean, variance)
        return softplus - y * mean, sigmoid - y, slope


class Poisson(AbstractFamily):
    """y is a count with mean exp(u)."""

    responses: ClassVar[str] = "a count (0, 1, 2, ...)"
    curvature: ClassVar[tuple[float, float | None]] = (0.0, None)

    def accepts(self, y: Rows) -> Bool[Array, " n"]:
        return (y >= 0) & (y == jnp.round(y))

    def loss(self, u: Rows, y: Rows) -> Rows:
        return jnp.exp(u) - y * u

    def expected(self, mean: Rows, variance: Rows, y: Rows) -> tuple[Rows, Rows, Rows]:
        rate = jnp.exp(mean + variance / 2)
        return rate - y * mean, rate - y, rate


class Linear(AbstractFamily):
    """y is u plus standard normal noise."""

    responses: ClassVar[str] = "a finite number"
    curvature: ClassVar[tuple[float, float | None]] = (1.0, 1.0)

    def accepts(self, y: Rows) -> Bool[Array, " n"]:
        return jnp.isfinite(y)

    def loss(self, u: Rows, y: Rows) -> Rows:
        return (u - y) ** 2 / 2

    def expected(self, mean: Rows, variance: Rows, y: Rows) -> tuple[Rows, Rows, Rows]:
        return self.loss(mean, y) + variance / 2, mean - y, jnp.ones_like(mean)


FAMILIES: dict[str, AbstractFamily] = {
    "logistic": Logistic(),
    "poisson": Poisson(),
    "linear": Linear(),
}
