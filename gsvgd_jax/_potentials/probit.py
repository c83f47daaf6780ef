"""Gaussian expectations of -log Φ and its derivatives, at any variance.

The loss bends within a few units of 0, and elsewhere changes on the scale of |u|. So a wide
Gaussian takes the trapezoid rule in t, where u = 3 sinh t: its nodes grow only as log sd.
"""

import math

import equinox.internal as eqxi
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from .smoothing import Rows, Triple, by_width, smoothed, sum_nodes
from .tails import mean_excess

_BEND, _REACH, _STEP = 3.0, 8.0, 0.07
# log Φ's singularities are nearer to the real line than those of softplus.
_MARGIN = 1.5


def probit_loss(u: Rows) -> Triple:
    """-log Φ(u) and its first two derivatives, with no cancellation in either tail."""
    left = u < 0
    x = jnp.where(left, -u, u)
    excess = mean_excess(x)
    density = jnp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi)
    cdf = 1 - density / (x + excess)
    hazard = jnp.where(left, x + excess, density / cdf)
    logarithm = jnp.log(jnp.where(left, math.sqrt(2 * math.pi) * hazard, 1 / cdf))
    value = jnp.where(left, x**2 / 2, 0) + logarithm
    return value, -hazard, hazard * jnp.where(left, excess, hazard + u)


def _by_trapezoid(order: int, mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    # The floor keeps a row of zeros from collapsing the rule, and changes nothing above rounding.
    sd = jnp.maximum(jnp.sqrt(variance), 1e-9 * (_BEND + jnp.abs(mean)))
    low, centre, high = (jnp.arcsinh((mean + z * sd) / _BEND) for z in (-_REACH, 0, _REACH))
    widest = jnp.nan_to_num(high - low, nan=0, posinf=0).max(initial=0)
    count = eqxi.unvmap_max(jnp.maximum(jnp.ceil(widest / _STEP).astype(int), 32))
    step = (high - low) / count

    def term(node: Int[Array, ""], moved: Rows) -> Triple:
        half = (low - centre + (node + 0.5) * step) / 2
        offset = 2 * _BEND * jnp.cosh(centre + half) * jnp.sinh(half)
        width = step * lax.sqrt(_BEND**2 + (mean + offset) ** 2) / sd
        weight = width * jnp.exp(-((offset / sd) ** 2) / 2) / math.sqrt(2 * math.pi)
        value, slope, curvature = probit_loss(moved + offset)
        return weight * value, weight * slope, weight * curvature

    return sum_nodes(term, 0, count, order, mean)


def _smoother(order: int, mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    return by_width(probit_loss, _by_trapezoid, _MARGIN, order, mean, variance)


def probit_expectations(mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    """The expectations of `probit_loss(u)`, for u ~ N(mean, variance) in each row."""
    return smoothed(_smoother, 2, mean, variance)
