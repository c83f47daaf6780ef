"""Gaussian expectations of softplus and its derivatives, at any variance.

Gauss–Hermite needs about 20 sd² nodes here, and the sd reaches 1e4 on raw features. Instead, a
logistic variable is a normal one scaled by c, twice a Kolmogorov variable, so that
sigmoid(u) = E Φ(u/c). Each Φ has a closed-form Gaussian expectation, and 16 values of c give
3e-11 at every sd.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from .smoothing import Rows, Triple, by_width, smoothed, sum_nodes
from .tails import mills_ratio

_SCALES = 16


@functools.cache
def _scale_rule() -> tuple[np.ndarray, np.ndarray]:
    """The Gauss rule in log c, by Lanczos on a fine grid: values of c², and their weights."""
    grid = np.linspace(math.log(0.38), math.log(11.0), 2000)
    c, k = np.exp(grid), np.arange(1, 60)[:, None]
    density = c**2 * np.sum((-1.0) ** (k - 1) * k**2 * np.exp(-((k * c) ** 2) / 2), axis=0)
    krylov = [np.sqrt(np.maximum(density, 0) / density.sum())]
    for _ in range(_SCALES - 1):
        basis, vector = np.array(krylov), grid * krylov[-1]
        for _ in range(2):
            vector = vector - basis.T @ (basis @ vector)
        krylov.append(vector / np.linalg.norm(vector))
    basis = np.array(krylov)
    nodes, vectors = np.linalg.eigh((basis * grid) @ basis.T)
    return np.exp(2 * nodes), vectors[0] ** 2


def _by_scale_mixture(order: int, mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    def term(node: Int[Array, ""], mean: Rows) -> Triple:
        square, weight = jnp.asarray(np.column_stack(_scale_rule()))[node]
        precision = lax.rsqrt(variance + square)
        u = mean * precision
        bell = weight / math.sqrt(2 * math.pi) * jnp.exp(-(u**2) / 2)
        tail = bell * mills_ratio(jnp.abs(u))
        cdf, density = jnp.where(u < 0, tail, weight - tail), precision * bell
        return mean * cdf + (variance + square) * density, cdf, density

    return sum_nodes(term, 0, _SCALES, order, mean)


def _softplus(u: Rows) -> Triple:
    half = jnp.tanh(u / 2) / 2
    return jnp.maximum(u, 0) - jnp.log(0.5 + jnp.abs(half)), 0.5 + half, 0.25 - half**2


def _smoother(order: int, mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    return by_width(_softplus, _by_scale_mixture, 1.0, order, mean, variance)


def softplus_expectations(mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    """E softplus(u), E sigmoid(u) and E sigmoid′(u), for u ~ N(mean, variance) in each row."""
    return smoothed(_smoother, 2, mean, variance)
