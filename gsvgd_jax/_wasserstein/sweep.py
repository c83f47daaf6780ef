"""One pass of the sampled engine over a lattice: the objective, and each cell's integrals."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._compile import on_cpu
from .._control import accumulate, staged
from .._linalg import sum_rows
from .lattice import CHUNK, SIDE, SQUARES, Lattice, across, points_of
from .margin import margin_of
from .picks import Picks, no_tickets, offer, redeem
from .problem import PerSite, Points, Scalar
from .schedule import fewest_chunks
from .search import in_precision, locate_in_squares, score_range
from .sites import Sites

Side = Float[Array, "side m"]
Square = Float[Array, "side side m"]

# Rows are added into a flat array. With any other layout XLA would copy them first.
_INTO_FLAT = lax.ScatterDimensionNumbers((1,), (), (0,))


class Pass(NamedTuple):
    """The objective within its margin, each shift's masses, and each cell's moment and points."""

    objective: Scalar
    margin: Scalar
    masses: Float[Array, "2 N"]
    moments: Points
    picks: Picks


def _row_length(dim: int) -> int:
    """A CPU scatters a row fastest if its length divides by four."""
    return dim // 4 * 4 + 4 if on_cpu() else dim + 1


def _factors(sides: Float[Array, "d side m"], weights: tuple[Side, Side]) -> list[Array]:
    """Each side's factor of w[1, z, 1, ...], with the squares' rows end to end."""
    dim, length = len(sides), _row_length(len(sides))
    padded = jnp.pad(sides, ((1, length - dim - 1), (0, 0), (0, 0)), constant_values=1)

    def factor(half: int) -> Float[Array, "side k"]:
        own = (np.arange(-1, length - 1) % 2 == half)[:, None, None]
        columns = staged(lambda: weights[half][None] * jnp.where(own, padded, 1))
        return columns.transpose(1, 2, 0).reshape(SIDE, -1)

    return [factor(0), factor(1)]


def _integrate(
    sides: Float[Array, "d side m"],
    weights: tuple[Side, Side],
    cells: Int[Array, "..."],
    count: int,
) -> Float[Array, " flat"]:
    """The sum of w[1, z, ...] over the points of each of `count` cells, end to end."""
    length = _row_length(len(sides))
    if not on_cpu():
        points = jnp.pad(points_of(sides), ((1, 0), (0, 0), (0, 0), (0, 0)), constant_values=1)
        rows = (jnp.multiply(*across(*weights))[None] * points).reshape(length, -1).T
        return jnp.zeros((count, length), rows.dtype).at[cells.ravel()].add(rows).ravel()
    even, odd = _factors(sides, weights)

    # The rows of a whole chunk would push everything else out of the cache.
    def add(total: Array, line: tuple[Array, Array]) -> tuple[Array, None]:
        rows = staged(lambda: line[0][None, :] * odd).reshape(-1, length)
        places = length * line[1].reshape(-1, 1)
        return lax.scatter_add(total, places, rows, _INTO_FLAT, mode="promise_in_bounds"), None

    return lax.scan(add, jnp.zeros(count * length, jnp.float32), (even, cells))[0]


def sweep(
    sites: Sites,
    psi: PerSite,
    curvature: Float[Array, " d"],
    rule: Lattice,
    double: Bool[Array, ""],
    lanes: int,
) -> Pass:
    """The maximum is close to Σₖ curvatureₖ (zₖ² + 1) / 2, whose mean is known."""
    count, dim = sites.y.shape
    per_site = fewest_chunks(count, dim) * CHUNK // count
    reach, length = score_range(sites.y, psi), _row_length(dim)
    # Sampling wider and weighting makes the integrand periodic, as a lattice wants. On many axes,
    # or on one that hardly matters, the weights would cost more than that gains.
    widening = 1 + sites.relevance * jnp.minimum(0.37, 1.55 / sites.relevance.sum())
    widening = widening.astype(jnp.float32)[:, None, None]

    # A point that weighs less is offered less often, so that the picks have nearly equal weights.
    ample = jnp.exp(jnp.sum(widening**-2 - 1) / 4)

    def weigh(z: Float[Array, "d a b"], axes: slice) -> Float[Array, "a b"]:
        return jnp.exp(sum_rows((widening[axes] ** -2 - 1) * z[axes] ** 2) / 2)

    def measure(sides: Array, real: Array, half: int) -> tuple[Side, Side]:
        weight, squares = weigh(sides, slice(half, None, 2)) * real[None, :], sides[half::2] ** 2
        return weight, sum_rows(curvature[half::2, None, None] * (squares.astype(float) + 1)) / 2

    def add(index: Int[Array, ""], carry: tuple[Square, Array, Array]) -> tuple:
        totals, integrals, tickets = carry
        sides, real = rule.chunk(index)
        sides = widening * sides
        weights, known = staged(
            lambda: tuple(zip(*(measure(sides, real, half) for half in (0, 1)), strict=True))
        )

        def gain(*problem: Array) -> tuple[Square, Array]:
            best, owner = locate_in_squares(*problem)
            weight = jnp.multiply(*across(*weights)).astype(float)
            second = lax.broadcasted_iota(jnp.int32, owner.shape, 2) >= SQUARES
            rest = best.astype(float) - jnp.add(*across(*known))
            return totals + weight * rest, owner + count * second

        totals, cells = in_precision(double, gain, sites.y, psi, reach, sides)
        integrals += _integrate(sides, weights, cells, 2 * count).astype(float)
        chances = weights[0] / ample, weights[1]
        return totals, integrals, offer(tickets, rule.labels(index), cells, chances, per_site)

    start = (
        jnp.zeros((SIDE, SIDE, 2 * SQUARES)),
        jnp.zeros(2 * count * length),
        no_tickets(count, dim),
    )
    totals, integrals, tickets = accumulate(add, rule.chunks, start, lanes)
    integrals = integrals.reshape(2, count, -1)
    masses, moments = integrals[:, :, 0], integrals[:, :, 1 : dim + 1].sum(axis=0)
    weights = masses.sum(axis=1)
    sums = sum_rows(totals.reshape(SIDE**2, 2, SQUARES).T) / weights[:, None]
    objective = curvature.sum() + sums.sum() / 2
    margin = margin_of(sums.reshape(2, SIDE, SIDE), rule.chunks.astype(float), dim)
    z, filled = redeem(tickets, rule)
    z = widening * z
    parts = staged(lambda: filled * jnp.maximum(weigh(z, slice(None)), ample))
    picks = Picks(z, (parts / (sum_rows(parts)[None] + 1e-37)).astype(float))
    return Pass(objective, margin, masses / weights[:, None], moments / weights.sum(), picks)
