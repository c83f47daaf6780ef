"""The normal law's tail beyond x ≥ 0, as polynomials in 1 / (x + 4).

One polynomial serves every x, and shares its exponential with the density. That is cheaper than
`erfc`, and keeps its relative accuracy where `erfc` underflows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

_SHIFT = 4.0


def _exact_excess(x: np.ndarray) -> np.ndarray:
    """E[Z - x | Z > x], by Laplace's continued fraction where the plain formula cancels."""
    far, near, fraction = np.maximum(x, 2), np.minimum(x, 2), np.zeros_like(x)
    for k in range(200, 0, -1):
        fraction = k / (far + fraction)
    tail = np.array([math.erfc(value / math.sqrt(2)) / 2 for value in near])
    return np.where(x > 2, fraction, np.exp(-(near**2) / 2) / math.sqrt(2 * math.pi) / tail - near)


def _exact_ratio(x: np.ndarray) -> np.ndarray:
    return 1 / (x + _exact_excess(x))


@functools.cache
def _coefficients(exact: Callable, degree: int) -> list[float]:
    def scaled(t: np.ndarray) -> Any:
        shifted = 2 * _SHIFT / (1 + t)
        return shifted * exact(shifted - _SHIFT)

    return chebyshev.cheb2poly(chebyshev.chebinterpolate(scaled, degree))[::-1].tolist()


def _evaluate(exact: Callable, degree: int, x: Float[Array, "*s"]) -> Float[Array, "*s"]:
    inverse = 1 / (x + _SHIFT)
    t = 2 * _SHIFT * inverse - 1
    first, second, *rest = _coefficients(exact, degree)
    total = first * t + second
    for coefficient in rest:
        total = total * t + coefficient
    return inverse * total


def mills_ratio(x: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """Φ(-x) / φ(x)."""
    return _evaluate(_exact_ratio, 18, x)


def mean_excess(x: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """φ(x) / Φ(-x) - x."""
    return _evaluate(_exact_excess, 24, x)
