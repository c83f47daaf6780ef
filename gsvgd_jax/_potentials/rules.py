"""Ladders of quadrature rules for N(0, I), from coarse to fine.

Every rule is symmetric and has unit covariance, so it integrates a quadratic exactly. Of each pair
of nodes ±z only one is stored, with the weight of either.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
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


def is_tensor(dim: int) -> bool:
    """Whether the rules in `dim` dimensions are tensor grids, and not Sobol points."""
    return dim in _TENSOR


def _tensor_rules(dim: int) -> Iterator[Rule]:
    order, growth = _TENSOR[dim]
    coarsest, radius = order, 9.0
    while order < _MAX_ORDER:
        # Five nodes put over half the weight on the mean, and a Cauchy target has no optimum.
        axis, axis_weights = special.roots_hermitenorm(6 if order == 5 > coarsest else order)
        nodes, weights = np.zeros((1, 0)), np.ones(1)
        for _ in range(dim):
            # Far nodes carry no weight, and V may overflow there.
            rows, new = np.nonzero(np.sum(nodes**2, axis=1)[:, None] + axis**2 < radius**2)
            nodes = np.column_stack([nodes[rows], axis[new]])
            weights = weights[rows] * axis_weights[new]
        if len(nodes) > _MAX_NODES:
            return
        # In this order the second half mirrors the first, and a middle node is its own image.
        shares = np.clip(len(nodes) / 2 - np.arange((len(nodes) + 1) // 2), 0, 1)
        yield nodes[: len(shares)], shares * weights[: len(shares)] / weights.sum()
        # The radius grows too, so that two levels disagree when the tails matter.
        order, radius = round(order * growth), radius + 0.25


def _sobol_rules(dim: int) -> Iterator[Rule]:
    from scipy.stats import qmc

    power = max(7, (2 * dim).bit_length())
    for level in range(max(2, (17 - power) // 2)):
        z = qmc.Sobol(dim, rng=level).random_base2(power + 2 * level)
        z += 2.0**-31
        special.ndtri(z, out=z)
        values, vectors = np.linalg.eigh(z.T @ z / len(z))
        yield z @ (vectors / np.sqrt(values) @ vectors.T), np.full(len(z), 0.5 / len(z))


@functools.cache
def ladder(dim: int) -> Ladder:
    """The rules for N(0, I) in `dim` dimensions."""
    chunk = {1: 16, 2: 32}.get(dim, 128)
    nodes, weights = [], []
    for points, masses in _tensor_rules(dim) if is_tensor(dim) else _sobol_rules(dim):
        if missing := -len(masses) % chunk:
            # Padding repeats real nodes, as V need not be finite at the mean itself.
            points = np.pad(points, ((0, missing), (0, 0)), mode="wrap")
        nodes.append(points.reshape(-1, chunk, dim))
        weights.append(np.pad(masses, (0, missing)).reshape(-1, chunk))
    starts = np.cumsum([0] + [len(level) for level in weights])
    return Ladder(np.concatenate(nodes), np.concatenate(weights), starts)


@functools.cache
def ladder_on_device(dim: int) -> Ladder:
    """`ladder(dim)`, copied to the device once."""
    with jax.ensure_compile_time_eval():
        return jax.device_put(ladder(dim))


def default_tolerance(dim: int) -> float:
    """What the ladder for `dim` can reach on a smooth potential at a moderate cost."""
    return 1e-4 if dim <= 2 else 1e-3 if is_tensor(dim) else LOOSEST
