"""One pass of the sampled engine over a lattice: the objective, and each cell's integrals."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._control import staged
from .._linalg import sum_rows
from .lattice import SIDE, SQUARES, Lattice, across
from .margin import margin_of
from .problem import PerSite, Points, Scalar
from .search import in_precision, locate_in_squares, score_range
from .sites import Sites

Side = Float[Array, "side m"]
Square = Float[Array, "side side m"]

# Rows are added into a flat array. With any other layout XLA would copy them first.
_INTO_FLAT = lax.ScatterDimensionNumbers((1,), (), (0,))


class Pass(NamedTuple):
    """The objective within its margin, each shift's masses, and the cells' first moments."""

    objective: Scalar
    margin: Scalar
    masses: Float[Array, "2 N"]
    moments: Points


def _row_length(dim: int) -> int:
    """XLA scatters a row fastest if its length divides by four."""
    return dim // 4 * 4 + 4


def _rows(sides: Float[Array, "d side m"], weights: tuple[Side, Side]) -> Float[Array, "points k"]:
    """w[1, z, 1, ...] at each point."""
    dim, length = len(sides), _row_length(len(sides))
    padded = jnp.pad(sides, ((1, length - dim - 1), (0, 0), (0, 0)), constant_values=1)

    def factor(half: int) -> Side:
        own = (np.arange(-1, length - 1) % 2 == half)[:, None, None]
        columns = staged(lambda: weights[half][None] * jnp.where(own, padded, 1))
        return columns.transpose(1, 2, 0).reshape(SIDE, -1)

    factors = factor(0), factor(1)
    return staged(lambda: jnp.multiply(*across(*factors))).reshape(-1, length)


def sweep(
    sites: Sites,
    psi: PerSite,
    curvature: Float[Array, " d"],
    rule: Lattice,
    double: Bool[Array, ""],
) -> Pass:
    """The maximum is close to Σₖ curvatureₖ (zₖ² + 1) / 2, whose mean is known."""
    count, dim = sites.y.shape
    reach, length = score_range(sites.y, psi), _row_length(dim)
    # Sampling wider and weighting makes the integrand periodic, as a lattice wants. On many axes,
    # or on one that hardly matters, the weights would cost more than that gains.
    widening = 1 + sites.relevance * jnp.minimum(0.37, 1.55 / sites.relevance.sum())
    widening = widening.astype(jnp.float32)[:, None, None]

    def measure(sides: Array, real: Array, half: int) -> tuple[Side, Side]:
        squares = sides[half::2] ** 2
        weight = jnp.exp(sum_rows((widening[half::2] ** -2 - 1) * squares) / 2) * real[None, :]
        return weight, sum_rows(curvature[half::2, None, None] * (squares.astype(float) + 1)) / 2

    def add(index: Int[Array, ""], carry: tuple[Square, Array]) -> tuple[Square, Array]:
        totals, integrals = carry
        sides, real = rule.chunk(index)
        sides = widening * sides
        best, owner = in_precision(double, locate_in_squares, sites.y, psi, reach, sides)
        weights, known = staged(
            lambda: tuple(zip(*(measure(sides, real, half) for half in (0, 1)), strict=True))
        )

        def gain() -> tuple[Square, Array]:
            weight = jnp.multiply(*across(*weights)).astype(float)
            second = lax.broadcasted_iota(jnp.int32, owner.shape, 2) >= SQUARES
            rest = best - jnp.add(*across(*known))
            return totals + weight * rest, length * jnp.where(second, owner + count, owner)

        totals, places = staged(gain)
        blank, rows = jnp.zeros(integrals.shape, jnp.float32), _rows(sides, weights)
        sums = lax.scatter_add(
            blank, places.reshape(-1, 1), rows, _INTO_FLAT, mode="promise_in_bounds"
        )
        return totals, integrals + sums.astype(float)

    start = jnp.zeros((SIDE, SIDE, 2 * SQUARES)), jnp.zeros(2 * count * length)
    totals, integrals = lax.fori_loop(0, rule.chunks, add, start)
    integrals = integrals.reshape(2, count, -1)
    masses, moments = integrals[:, :, 0], integrals[:, :, 1 : dim + 1].sum(axis=0)
    weights = masses.sum(axis=1)
    sums = sum_rows(totals.reshape(SIDE**2, 2, SQUARES).T) / weights[:, None]
    objective = curvature.sum() + sums.sum() / 2
    margin = margin_of(sums.reshape(2, SIDE, SIDE), rule.chunks.astype(float), dim)
    return Pass(objective, margin, masses / weights[:, None], moments / weights.sum())
