"""One pass of the sampled engine over a lattice: the objective, and each cell's integrals."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._control import staged
from .._linalg import sum_rows
from .lattice import SIDE, SQUARES, Lattice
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


def _across(even: Side, odd: Side) -> tuple[Square, Square]:
    """What depends on one side only, at each point of the squares."""
    shape = SIDE, SIDE, even.shape[1]
    return lax.broadcast_in_dim(even, shape, (0, 2)), lax.broadcast_in_dim(odd, shape, (1, 2))


def _row_length(dim: int) -> int:
    """XLA scatters a row fastest if its length divides by four."""
    return dim // 4 * 4 + 4


def _rows(sides: Float[Array, "d side m"], weights: tuple[Side, Side]) -> Float[Array, "points k"]:
    """w[1, z, 0, ...] at each point."""
    dim, length = len(sides), _row_length(len(sides))

    def factor(half: int) -> Side:
        one = jnp.ones_like(sides[0])
        columns = [one, *(sides[k] if k % 2 == half else one for k in range(dim))]
        columns += [0 * one] * (length - len(columns))
        return jnp.stack([weights[half] * column for column in columns], axis=-1).reshape(SIDE, -1)

    factors = factor(0), factor(1)
    return staged(lambda: jnp.multiply(*_across(*factors))).reshape(-1, length)


def _coverage(chunks: Array, dim: int) -> Scalar:
    """Fitted to the worst of eleven kinds of cloud. A lattice gains less if small, or in high d."""
    return 3.4 * dim / (dim + 14) + 1.6 / chunks


def _margin(sums: Float[Array, "2 side side"], chunks: Int[Array, ""], dim: int) -> Scalar:
    """What the error of the two shifts' mean stays under 99 times in 100.

    `sums` adds up the integrand at each place in a square. Its Fourier transform sorts the
    integrand's frequencies into side² classes. The rule's error is the class at the origin, which
    the lattice was built to make the weakest, so the typical size of the others bounds it. That
    takes a fraction of the points that the spread of many shifts would.
    """
    roots = jnp.sqrt(abs(jnp.fft.fft2(sums)))
    # The classes on the edges hold what varies along one side alone.
    inner, even, odd = (x.mean() ** 4 for x in (roots[:, 1:, 1:], roots[:, 1:, 0], roots[:, 0, 1:]))
    typical = jnp.sqrt((inner + 0.36 * (even + odd)) / 2)
    return jnp.hypot(_coverage(chunks, dim) * typical, (sums[0].sum() - sums[1].sum()) / 2)


def chunks_for(ratio: Scalar, chunks: Scalar, dim: int) -> Scalar:
    """How many chunks would give a margin `ratio` times smaller than so many did."""
    order = min(1.05, 0.5 + 1.45 / dim)
    needed = chunks * ratio ** (1 / order)
    for _ in range(2):
        change = _coverage(jnp.maximum(needed, 1), dim) / _coverage(chunks, dim)
        needed = chunks * (ratio * change) ** (1 / order)
    return needed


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
    # Sampling wider and weighting makes the integrand periodic, as a lattice wants. In many
    # dimensions the weights would cost more than that gains.
    width = 1 + min(0.37, 1.55 / dim)

    def measure(sides: Array, real: Array, half: int) -> tuple[Side, Side]:
        squares = sides[half::2] ** 2
        weight = jnp.exp((width**-2 - 1) * sum_rows(squares) / 2) * real[None, :]
        return weight, sum_rows(curvature[half::2, None, None] * (squares.astype(float) + 1)) / 2

    def add(index: Int[Array, ""], carry: tuple[Square, Array]) -> tuple[Square, Array]:
        totals, integrals = carry
        sides, real = rule.chunk(index)
        sides = width * sides
        best, owner = in_precision(double, locate_in_squares, sites.y, psi, reach, sides)
        weights, known = staged(
            lambda: tuple(zip(*(measure(sides, real, half) for half in (0, 1)), strict=True))
        )

        def gain() -> tuple[Square, Array]:
            weight = jnp.multiply(*_across(*weights)).astype(float)
            second = lax.broadcasted_iota(jnp.int32, owner.shape, 2) >= SQUARES
            rest = best - jnp.add(*_across(*known))
            return totals + weight * rest, length * jnp.where(second, owner + count, owner)

        totals, places = staged(gain)
        blank, rows = jnp.zeros(integrals.shape, jnp.float32), _rows(sides, weights)
        sums = lax.scatter_add(blank, places.reshape(-1, 1), rows, _INTO_FLAT, mode="promise_in_bounds")
        return totals, integrals + sums.astype(float)

    start = jnp.zeros((SIDE, SIDE, 2 * SQUARES)), jnp.zeros(2 * count * length)
    totals, integrals = lax.fori_loop(0, rule.chunks, add, start)
    integrals = integrals.reshape(2, count, -1)
    masses, moments = integrals[:, :, 0], integrals[:, :, 1 : dim + 1].sum(axis=0)
    weights = masses.sum(axis=1)
    sums = sum_rows(totals.reshape(SIDE**2, 2, SQUARES).T) / weights[:, None]
    objective = curvature.sum() + sums.sum() / 2
    margin = _margin(sums.reshape(2, SIDE, SIDE), rule.chunks, dim)
    return Pass(objective, margin, masses / weights[:, None], moments / weights.sum())
