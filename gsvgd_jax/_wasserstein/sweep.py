"""One pass of the sampled engine over a lattice: the objective, and each cell's integrals."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._linalg import sum_rows
from .lattice import CHUNK, Lattice
from .problem import PerSite, Points
from .search import in_precision, locate_in_squares
from .sites import Sites

_UNCHECKED: dict = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Pass(NamedTuple):
    """What each group of points measured; the first moments are of all together."""

    objectives: Float[Array, " groups"]
    masses: Float[Array, "groups N"]
    moments: Points


def _weighted(
    sides: Float[Array, "d side m"], real: Array, curvature: Float[Array, " d"], width: float
) -> tuple[Float[Array, " side²m"], Float[Array, "side²m d"], Float[Array, " m"]]:
    """Each point's weight w and its wz, and each square's sum of w Σₖ curvatureₖ (zₖ² - 1) / 2."""
    dim, side, _ = sides.shape

    def on(axes: slice) -> tuple[Array, Array]:
        squares = sides[axes] ** 2
        weight = jnp.exp((width**-2 - 1) * sum_rows(squares) / 2) * real[None, :]
        return weight, weight * sum_rows(curvature[axes, None, None] * (squares - 1)) / 2

    if side == 1:
        weight, quadratic = on(slice(None))
        return weight[0], (weight * sides[:, 0]).T, quadratic[0]
    # A point takes its even axes from one place on a side, and its odd axes from another.
    (even, first), (odd, second) = on(slice(0, None, 2)), on(slice(1, None, 2))
    is_even, rows = (np.arange(dim) % 2 == 0)[None, None, :], sides.transpose(1, 2, 0)
    left, right = (
        w[..., None] * jnp.where(own, rows, 1) for w, own in ((even, is_even), (odd, ~is_even))
    )
    quadratic = sum_rows(first) * sum_rows(odd) + sum_rows(even) * sum_rows(second)
    return (
        (even[:, None] * odd[None]).ravel(),
        (left[:, None] * right[None]).reshape(-1, dim),
        quadratic,
    )


def sweep(
    sites: Sites,
    psi: PerSite,
    curvature: Float[Array, " d"],
    rule: Lattice,
    double: Bool[Array, ""],
) -> Pass:
    """The maximum is close to a quadratic of this `curvature`, whose mean is known to be 0."""
    count, dim = sites.y.shape
    side, groups = rule.first.shape[1], rule.groups
    group = np.tile(np.repeat(np.arange(groups, dtype=np.int32), CHUNK // side**2), side**2)
    # Sampling wider and weighting makes the integrand periodic, as a lattice wants. In many
    # dimensions the weights would cost more than that gains.
    width = 1 + 0.35 * min(1, (5 / dim) ** 2)

    def add(index: Int[Array, ""], carry: tuple) -> tuple:
        # Points come from the carry, or XLA would make them again inside each of their uses.
        (sides, real), totals, known, masses, moments = carry
        best, owner = in_precision(double, locate_in_squares, sites.y, psi, sides)
        weight, moment, quadratic = _weighted(sides.astype(float), real, curvature, width)
        return (
            rule.chunk(index + 1, width),
            totals + weight * best,
            known + quadratic,
            masses.at[group * count + owner].add(weight, **_UNCHECKED),
            moments.at[owner].add(moment, **_UNCHECKED),
        )

    shapes = len(group), len(group) // side**2, groups * count, (count, dim)
    start = rule.first_chunk(width), *map(jnp.zeros, shapes)
    _, totals, known, masses, moments = lax.fori_loop(0, rule.chunks, add, start)
    masses = masses.reshape(groups, count)
    weights = masses.sum(axis=1)
    sums = (totals.reshape(side**2, -1).sum(axis=0) - known).reshape(groups, -1).sum(axis=1)
    return Pass(sums / weights, masses / weights[:, None], moments / weights.sum())
