"""Ladders of quadrature rules for N(0, I), from coarse to fine.

Every rule is symmetric and has unit covariance, so it integrates a quadratic exactly.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

Rule = tuple[np.ndarray, np.ndarray]

# The coarsest tensor rule's nodes on each axis, and their growth from one level to the next.
# Above five dimensions a tensor grid has too few nodes an axis, and Sobol points take over.
_TENSOR = {1: (12, 3.0), 2: (8, 2.0), 3: (5, 1.7), 4: (4, 1.45), 5: (3, 1.35)}
_MAX_NODES = 100_000
_MAX_ORDER = 100_000
# The default tolerance of the Sobol rules, which are the least accurate.
LOOSEST = 1e-2


class Ladder(NamedTuple):
    """All levels, cut into equal chunks; level l is chunks `starts[l]` to `starts[l + 1]`."""

    nodes: np.ndarray
    weights: np.ndarray
    starts: np.ndarray


def _tensor_rules(dim: int) -> Iterator[Rule]:
    order, growth = _TENSOR[dim]
    radius = 9.0
    while order < _MAX_ORDER:
        axis, axis_weights = special.roots_hermitenorm(order)
        nodes, weights = np.zeros((1, 0)), np.ones(1)
        for _ in range(dim):
            # Far nodes carry no weight, and V may overflow there.
            rows, new = np.nonzero(np.sum(nodes**2, axis=1)[:, None] + axis**2 < radius**2)
            nodes = np.column_stack([nodes[rows], axis[new]])
            weights = weights[rows] * axis_weights[new]
        if len(nodes) > _MAX_NODES:
            return
        yield nodes, weights / weights.sum()
        # The radius grows too, so that two levels disagree when the tails matter.
        order, radius = round(order * growth), radius + 0.25


def _sobol_rules(dim: int) -> Iterator[Rule]:
    from scipy.stats import qmc

    power = max(7, (2 * dim).bit_length())
    for level in range(max(2, (17 - power) // 2)):
        uniform = qmc.Sobol(dim, rng=level).random_base2(power + 2 * level)
        half = special.ndtri(uniform + 2.0**-31)
        values, vectors = np.linalg.eigh(half.T @ half / len(half))
        half = half @ (vectors / np.sqrt(values)) @ vectors.T
        yield np.concatenate([half, -half]), np.full(2 * len(half), 0.5 / len(half))


@functools.cache
def ladder(dim: int) -> Ladder:
    """The rules for N(0, I) in `dim` dimensions."""
    chunk = {1: 32, 2: 64}.get(dim, 256)
    nodes, weights = [], []
    for points, masses in _tensor_rules(dim) if dim in _TENSOR else _sobol_rules(dim):
        padding = (0, -len(masses) % chunk)
        # Padding repeats real nodes, as V need not be finite at the mean itself.
        nodes.append(np.pad(points, (padding, (0, 0)), mode="wrap").reshape(-1, chunk, dim))
        weights.append(np.pad(masses, padding).reshape(-1, chunk))
    starts = np.cumsum([0] + [len(level) for level in weights])
    return Ladder(np.concatenate(nodes), np.concatenate(weights), starts)


def default_tolerance(dim: int) -> float:
    """What the ladder for `dim` can reach on a smooth potential at a moderate cost."""
    return 1e-4 if dim <= 2 else 1e-3 if dim in _TENSOR else LOOSEST
