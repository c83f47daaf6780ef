"""The Hessian of the sampled engine, from chords through the cells.

Through each sample point runs a line in a random direction, which leaves the point's cell by two
faces. By Crofton's formula, weighting each exit by the density there over the chord's mass gives
the faces' Gaussian areas without bias. It needs no bandwidth, so it serves slabs and clusters as
well as round cells.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._linalg import sum_rows
from .laplacian import Faces
from .lattice import CHUNK, lattice
from .line import normal_density
from .problem import PerSite, Points, Scalar
from .search import (
    SINGLE_ERROR,
    Owners,
    PerSample,
    Samples,
    in_precision,
    largest,
    locate,
    project,
    smallest_in_rows,
)
from .sites import Sites

_CHORDS_PER_SITE = 16
_DIRECTIONS = 64
_GROUPS = 8


@functools.cache
def _directions(dim: int) -> np.ndarray:
    """(d, 64): the axes of a few frames, which are better spread than independent directions."""
    frames = np.linalg.qr(np.random.default_rng(0).normal(size=(-(-_DIRECTIONS // dim), dim, dim)))
    return np.hstack(list(frames[0]))[:, :_DIRECTIONS]


def _overtakers(y: Points, psi: PerSite, z: Samples, u: Samples) -> tuple[tuple, tuple]:
    """z's score and cell; then ahead and behind on z + tu, 1 / |t| at the first new cell, and it.

    The points share a few directions, so that each site's slope along them is found only once.
    """
    best, owner = locate(y, psi, z)
    own, shape = y[owner].T, (1, 2, z.shape[1] // _DIRECTIONS, _DIRECTIONS)
    # Rounding must not let the owner overtake itself.
    slack = 1e-12 if y.dtype == jnp.float64 else SINGLE_ERROR
    top, slope = (
        x.reshape(1, *shape[2:])
        for x in (sum_rows(own * z) - psi[owner] + slack, sum_rows(own * u))
    )
    grid, signs = z.reshape(len(z), *shape[2:]), jnp.array([1, -1], y.dtype)

    def prepare(y: Array, psi: Array) -> tuple[Array, Array]:
        lead = abs(top + psi[:, :, None] - project(y, grid)) + 1e-20
        gain = project(y, u[:, :_DIRECTIONS])
        return 1 / lead, gain

    def spread(x: Array, *axes: int) -> Array:
        return lax.broadcast_in_dim(x, shape, axes)

    def nearness(closeness: Array, gain: Array) -> Array:
        rise = spread(gain, 0, 3) - spread(slope, 0, 2, 3)
        return rise * spread(signs, 1) * spread(closeness, 0, 2, 3)

    return (best, owner), largest(prepare, nearness, y, psi)


def _exits(
    sites: Sites, psi: PerSite, z: Samples, u: Samples, double: Bool[Array, ""]
) -> tuple[Faces, PerSample, Owners]:
    """The two faces on each line z + tu, scaled as one sample; and z's score and cell."""
    y, dim = sites.y, len(z)
    (best, owner), (rates, others) = in_precision(double, _overtakers, y, psi, z, u)
    own, others = y[owner].T, others.reshape(2, -1)
    ts = jnp.array([[1.0], [-1.0]]) / jnp.maximum(rates.reshape(2, -1), 1e-2)
    along = ts + sum_rows(z * u)[None, :]
    cdf = lax.erf(along / math.sqrt(2)) / 2
    mean_cosine = math.exp(math.lgamma(dim / 2) - math.lgamma((dim + 1) / 2)) / math.sqrt(math.pi)
    # Each face is met from both of its sides.
    areas = normal_density(along) / (2 * mean_cosine * jnp.maximum(cdf[:1] - cdf[1:], 1e-9))
    distances = jnp.sqrt(sum_rows((y.T[:, others] - own[:, None, :]) ** 2))
    conductance = jnp.where(sites.present[others] & (distances > 0), areas / distances, 0.0)
    moment = conductance[..., None] * (z.T[None] + ts[..., None] * u.T[None])
    faces = Faces(jnp.tile(owner, 2), others.ravel(), conductance.ravel(), moment.reshape(-1, dim))
    return faces, best, owner


def _lifelines(
    sites: Sites,
    psi: PerSite,
    starved: Int[Array, " k"],
    z: Float[Array, "d groups n"],
    best: Float[Array, "groups n"],
    owner: Int[Array, "groups n"],
) -> tuple[Int[Array, "groups k"], Float[Array, "groups k"]]:
    """In each group, the cell where each starved site comes closest to winning, and by how much."""

    def closest(group: tuple) -> tuple[Array, Array]:
        z, best, owner = group
        shortfall = abs(best[None, :] + psi[starved, None] - sites.y[starved] @ z) + 1e-300
        least, where = smallest_in_rows(shortfall)
        return owner[where], least

    return lax.map(closest, (z.swapaxes(0, 1), best, owner))


def estimate_faces(
    sites: Sites,
    psi: PerSite,
    masses: PerSite,
    shifts: Float[Array, "d 2"],
    double: Bool[Array, ""],
) -> tuple[Faces, Scalar]:
    """The faces of the cells of ψ, and what the starved cells may add to the objective's gap.

    A cell that is empty, or nearly, has no faces to speak of. It gets links to the cells where it
    comes closest to winning, as strong as a secant through that shortfall.
    """
    count, dim = sites.y.shape
    chunks = max(2, -(-_CHORDS_PER_SITE * count // CHUNK))
    together = min(chunks, 4)
    chunks = -(-chunks // together) * together
    rule = lattice(chunks, shifts, side=1)

    def next_chunk(points: Array, index: Int[Array, ""]) -> tuple[Array, Array]:
        # Written straight into the stack, the points would not be vectorised.
        return rule.chunk(index + 1)[0], points

    z = lax.scan(next_chunk, rule.chunk(jnp.zeros((), int))[0], jnp.arange(chunks))[1].astype(float)
    z = z.reshape(-1, together, dim, CHUNK).swapaxes(1, 2).reshape(-1, dim, together * CHUNK)
    u = jnp.asarray(np.tile(_directions(dim), z.shape[2] // _DIRECTIONS))

    faces, best, owner = lax.map(lambda z: _exits(sites, psi, z, u, double), z)
    i, j, conductance, moment = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), faces)
    # A chord stands for its share of its own cell's mass, which is known better than its count.
    # The mass is taken part of the way to its target, as the faces will grow or shrink with it.
    chords = jnp.maximum(jnp.zeros(count).at[owner.ravel()].add(1.0), 1)
    shares = ((0.55 * masses + 0.45 * sites.weights) / chords)[i]
    faces = Faces(i, j, conductance * shares, moment * shares[:, None])

    degrees = faces.degrees(count)
    starving = sites.present & ((masses < 0.25 * sites.weights) | (degrees == 0))
    groups, total, batch = _GROUPS, chunks * CHUNK, min(count, 8)
    # Consecutive points of a lattice lie in a slab, so a group takes every eighth.
    grouped = [x.reshape(*x.shape[:-2], -1, groups).mT for x in (z.swapaxes(0, 1), best, owner)]
    queue = jnp.nonzero(starving, size=count + batch, fill_value=count)[0]

    def rescue(index: Int[Array, ""], found: tuple) -> tuple:
        starved = lax.dynamic_slice(queue, (index * batch,), (batch,))
        new = _lifelines(sites, psi, jnp.minimum(starved, count - 1), *grouped)
        return tuple(a.at[:, starved].set(b, mode="drop") for a, b in zip(found, new, strict=True))

    blank = jnp.zeros((groups, count), jnp.int32), jnp.ones((groups, count))
    hosts, shortfalls = lax.fori_loop(0, -(-starving.sum() // batch), rescue, blank)
    # The nearest of a group's n points is where a cell would hold about 1/n of the mass.
    secant = groups / total / jnp.maximum(shortfalls.mean(axis=0), 1e-12)
    guests = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), hosts.shape)
    links = jnp.where(starving, jnp.maximum(secant - degrees, 0) / groups, 0.0)
    links = jnp.where(hosts == guests, 0.0, links[None, :])
    extra = Faces(guests.ravel(), hosts.ravel(), links.ravel(), jnp.zeros((hosts.size, dim)))
    doubt = jnp.where(starving, shortfalls.mean(axis=0), 0.0) @ sites.weights
    return jax.tree.map(lambda *x: jnp.concatenate(x), faces, extra), doubt
