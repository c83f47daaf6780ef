"""The paper's statements, kept apart from the experiments so that a false one can be tried too."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._stability import bounds
from .._studies.summary import rate


def _example(epsilon: float, mean: np.ndarray, s: np.ndarray) -> dict[str, np.ndarray]:
    """Example 9.1's formulas, by equation, with the points along the last axis."""
    ripple = epsilon * np.exp(-s / 2)
    cos, sin = ripple * np.cos(mean), ripple * np.sin(mean)
    m, gamma = mean - sin, 1 - cos
    margin = 1 - 8 * np.e**-2 * epsilon - 2 * np.e**-2 * epsilon**2 / (1 - epsilon)
    return {
        "9.2": np.array([m, gamma]),
        "9.3": np.array(
            [(1 - gamma * s) * mean - (1 + mean**2) * m, 2 * s * (1 - gamma * s - mean * m)]
        ),
        "9.4": (mean**2 + s - np.log(s)) / 2 + cos,
        "9.5": np.array([[1 + mean**2, 2 * s * mean], [2 * s * mean, 4 * s**2]]),
        "9.6": np.array([[gamma, sin / 2], [sin / 2, 1 / (2 * s**2) + cos / 4]]),
        "9.7": margin / (2 * s**2),
        "9.8": s * (1 - ripple),
    }


class Paper(NamedTuple):
    """What the paper says. `Paper(rate=...)` is a paper with another rate."""

    oracle: Callable = bounds.oracle_bound
    rate: Callable = rate
    tail: Callable = lambda x, n: x / n
    # Corollary 2.5 asks only for some c > 0. Half the slowest rate at q* is one that should serve.
    last_iterate_rate: Callable = lambda slowest: slowest / 2
    floor: Callable = bounds.floor_bound
    limit_error: Callable = lambda variance, squared_distance: variance * squared_distance
    energy_decay: Callable = bounds.energy_decay_bound
    distance_decay: Callable = bounds.distance_decay_bound
    log_stability: Callable = lambda constants: constants.log_S_R
    least_size: Callable = lambda dim: dim + 1
    scalar_derivative: Callable = lambda g, start, end: g(end) / g(start)
    example: Callable = _example
