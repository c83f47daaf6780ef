"""The losses of a GLM's rows, as functions of the linear predictor u.

`y` is the response. `trials` is None unless the response counts successes out of several.
"""

import abc
import math
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Bool, Float, Int

from .logistic import softplus_expectations
from .probit import probit_expectations, probit_loss
from .quadrature import sum_over_rule
from .smoothing import Rows, Triple


class AbstractFamily(eqx.Module):
    """A row's negative log likelihood. `curvature` bounds its second derivative, for one trial."""

    responses: ClassVar[str] = "a finite number"
    curvature: ClassVar[tuple[float | None, float | None]] = (None, None)

    def accepts(self, y: Rows, trials: Rows | None) -> Bool[Array, " n"]:
        """Which responses this family can have produced."""
        return jnp.isfinite(y)

    def log_constant(self, y: Rows, trials: Rows | None) -> Rows:
        """What the log likelihood has beyond -`loss`."""
        return jnp.zeros_like(y)

    @abc.abstractmethod
    def loss(self, u: Rows, y: Rows, trials: Rows | None) -> Rows:
        """Each row's negative log likelihood, less its constant."""

    @abc.abstractmethod
    def expected(self, mean: Rows, variance: Rows, y: Rows, trials: Rows | None) -> Triple:
        """The expectations of the loss and of its first two derivatives, for a Gaussian u."""


def _is_count(y: Rows) -> Bool[Array, " n"]:
    return (y >= 0) & (y == jnp.round(y))


class AbstractSuccesses(AbstractFamily):
    """y is 0 or 1, or the number of successes in `trials`."""

    responses: ClassVar[str] = "0 or 1"

    def accepts(self, y: Rows, trials: Rows | None) -> Bool[Array, " n"]:
        return (y == 0) | (y == 1) if trials is None else _is_count(y) & _is_count(trials - y)

    def log_constant(self, y: Rows, trials: Rows | None) -> Rows:
        if trials is None:
            return jnp.zeros_like(y)
        whole, won, lost = gammaln(1 + jnp.stack([trials, y, trials - y]))
        return whole - won - lost


class Logistic(AbstractSuccesses):
    """A trial succeeds with probability sigmoid(u)."""

    curvature: ClassVar[tuple[float | None, float | None]] = (0.0, 0.25)

    def loss(self, u: Rows, y: Rows, trials: Rows | None) -> Rows:
        return (1 if trials is None else trials) * jax.nn.softplus(u) - y * u

    def expected(self, mean: Rows, variance: Rows, y: Rows, trials: Rows | None) -> Triple:
        # Counting the rarer outcome spares a well predicted row from cancellation.
        total = 1 if trials is None else trials
        sign = jnp.where(2 * y > total, -1.0, 1.0)
        rarer = jnp.where(sign < 0, total - y, y)
        softplus, sigmoid, slope = softplus_expectations(sign * mean, variance)
        value = total * softplus - rarer * sign * mean
        return value, sign * (total * sigmoid - rarer), total * slope


class Probit(AbstractSuccesses):
    """A trial succeeds with probability Φ(u)."""

    curvature: ClassVar[tuple[float | None, float | None]] = (0.0, 1.0)

    @staticmethod
    def _outcomes(y: Rows, trials: Rows | None) -> tuple[Float[Array, "k n"], Float[Array, "k n"]]:
        """The sign that each outcome gives to u, and how often it came."""
        if trials is None:
            return 2 * y[None] - 1, jnp.ones_like(y[None])
        return jnp.array([[1.0], [-1.0]]), jnp.stack([y, trials - y])

    def loss(self, u: Rows, y: Rows, trials: Rows | None) -> Rows:
        signs, counts = self._outcomes(y, trials)
        return jnp.sum(counts * probit_loss(signs * u[None])[0], axis=0)

    def expected(self, mean: Rows, variance: Rows, y: Rows, trials: Rows | None) -> Triple:
        signs, counts = self._outcomes(y, trials)
        spread = jnp.broadcast_to(variance, counts.shape)
        value, slope, curvature = probit_expectations(signs * mean[None], spread)
        return (counts * value).sum(0), (counts * signs * slope).sum(0), (counts * curvature).sum(0)


class Poisson(AbstractFamily):
    """y is a count with mean exp(u)."""

    responses: ClassVar[str] = "a count (0, 1, 2, ...)"
    curvature: ClassVar[tuple[float | None, float | None]] = (0.0, None)

    def accepts(self, y: Rows, trials: Rows | None) -> Bool[Array, " n"]:
        return _is_count(y)

    def log_constant(self, y: Rows, trials: Rows | None) -> Rows:
        return -gammaln(y + 1)

    def loss(self, u: Rows, y: Rows, trials: Rows | None) -> Rows:
        return jnp.exp(u) - y * u

    def expected(self, mean: Rows, variance: Rows, y: Rows, trials: Rows | None) -> Triple:
        rate = jnp.exp(mean + variance / 2)
        return rate - y * mean, rate - y, rate


class Linear(AbstractFamily):
    """y is u plus standard normal noise."""

    curvature: ClassVar[tuple[float | None, float | None]] = (1.0, 1.0)

    def log_constant(self, y: Rows, trials: Rows | None) -> Rows:
        return jnp.full_like(y, -math.log(2 * math.pi) / 2)

    def loss(self, u: Rows, y: Rows, trials: Rows | None) -> Rows:
        return (u - y) ** 2 / 2

    def expected(self, mean: Rows, variance: Rows, y: Rows, trials: Rows | None) -> Triple:
        return self.loss(mean, y, trials) + variance / 2, mean - y, jnp.ones_like(mean)


class OwnLoss(AbstractFamily):
    """A user's `fn(u, y)`, integrated along each row by the rule at `level`."""

    fn: Callable[[Float[Array, ""], Float[Array, ""]], Float[Array, ""]]
    level: Int[Array, ""] | None = None

    def loss(self, u: Rows, y: Rows, trials: Rows | None) -> Rows:
        return jax.vmap(lambda u, y: self.fn(u, y))(u, y)

    def expected(self, mean: Rows, variance: Rows, y: Rows, trials: Rows | None) -> Triple:
        assert self.level is not None
        # The floor keeps the quotient finite on a row of zeros.
        sd, zero = jnp.sqrt(variance + 1e-30), (jnp.zeros_like(mean),) * 3
        value, slope, cross = sum_over_rule(_terms, 1, self.level, zero, self.fn, mean, sd, y)
        # E f″ = E[f′ z] / sd holds at a kink too, and is the derivative of the discretised E f.
        return value, slope, cross / sd


def _terms(
    z: Float[Array, "k 1"], w: Float[Array, " k"], fn: Callable, mean: Rows, sd: Rows, y: Rows
) -> Triple:
    over_rows = jax.vmap(jax.value_and_grad(lambda u, y: fn(u, y)))
    values, slopes = jax.vmap(over_rows, (0, None))(mean[None, :] + z * sd[None, :], y)
    return w @ values, w @ slopes, (w * z[:, 0]) @ slopes


FAMILIES: dict[str, AbstractFamily] = {
    "logistic": Logistic(),
    "binomial": Logistic(),
    "probit": Probit(),
    "poisson": Poisson(),
    "linear": Linear(),
}
