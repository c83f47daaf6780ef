"""Gaussian expectations of softplus and its derivatives, at any variance.

Gauss–Hermite needs about 20 sd² nodes here, and the sd reaches 1e4 on raw features. Instead, a
logistic variable is a normal one scaled by c, twice a Kolmogorov variable, so that
sigmoid(u) = E Φ(u/c). Each Φ has a closed-form Gaussian expectation, and 16 values of c give
3e-11 at every sd.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._control import if_any

Rows = Float[Array, " n"]

_SCALES = 16
# Where every row's variance is below _NARROW, Gauss–Hermite is as accurate and five times cheaper.
_NARROW = 0.5
_HERMITE_NODES = 18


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


def _by_scale_mixture(mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    def add(sums: tuple, node: tuple) -> tuple[tuple, None]:
        square, weight = node
        precision = lax.rsqrt(variance + square)
        u = mean * precision
        cdf = lax.erfc(-u / math.sqrt(2)) / 2
        density = precision * jnp.exp(-(u**2) / 2) / math.sqrt(2 * math.pi)
        terms = (mean * cdf + (variance + square) * density, cdf, density)
        return tuple(s + weight * term for s, term in zip(sums, terms, strict=True)), None

    return lax.scan(add, (jnp.zeros_like(mean + variance),) * 3, _scale_rule())[0]


def _by_hermite(mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_NODES)
    # The floor keeps the derivative finite on a row of zeros.
    sd = jnp.sqrt(variance + 1e-30)

    def add(sums: tuple, node: tuple) -> tuple[tuple, None]:
        u = mean + node[0] * sd
        half = jnp.tanh(u / 2) / 2
        terms = (jax.nn.softplus(u), 0.5 + half, 0.25 - half**2)
        return tuple(s + node[1] * term for s, term in zip(sums, terms, strict=True)), None

    return lax.scan(add, (jnp.zeros_like(mean + sd),) * 3, (nodes, weights / weights.sum()))[0]


def softplus_expectations(mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    """E softplus(u), E sigmoid(u) and E sigmoid′(u), for u ~ N(mean, variance) in each row."""
    return if_any(
        jnp.any(variance > _NARROW),
        lambda: _by_scale_mixture(mean, variance),
        lambda: _by_hermite(mean, variance),
    )
