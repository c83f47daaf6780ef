"""The Hessian of the sampled engine, from rays through the cells.

A cell is the union of the cones from its centre c over its faces. A point z = c + τ(x - c) lies in
the cone of the face where its ray leaves, at x. In these coordinates dz = τᵈ⁻¹ dτ × height × area,
so a weight of (d - k) τ⁻ᵏ φ(x) / φ(z), over the height, gives the faces' Gaussian areas without
bias, for any k < d. It needs no bandwidth, so it serves slabs and clusters as well as round cells.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._compile import on_cpu
from .._control import if_any, staged
from .._linalg import sum_rows
from .laplacian import Faces
from .lattice import Seed, random_points
from .problem import PerSite, Points, Scalar
from .search import (
    Owners,
    PerSample,
    Samples,
    in_precision,
    lanes_for,
    largest,
    locate,
    project,
    smallest_in_rows,
)
from .sites import Sites

_RAYS_PER_SITE, _BATCH = 16, 2048
# Rows whose length is a power of two would all compete for the same few lines of a CPU's cache.
_SKEW = 32
_GROUPS = 8


def _columns(table: Float[Array, "N k"], rows: Owners) -> Float[Array, "k m"]:
    """table[rows].T, entry by entry: XLA would gather rows, and transpose them for each use."""
    width = table.shape[1]
    places = width * rows[None, :] + jnp.arange(width, dtype=rows.dtype)[:, None]
    return table.ravel().at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _exits(
    y: Points, psi: PerSite, centres: Points, divided: Float[Array, " d"], z: Samples
) -> tuple[Owners, Owners, PerSample, PerSample]:
    """Each point's cell; the next on its ray; that face's conductance; and z's score."""
    dim, owner = divided.sum(), locate(y, psi, z)
    # Rounding must not let the owner overtake itself.
    slack = 30 * jnp.finfo(y.dtype).eps
    own, centre, height = staged(lambda: (_columns(y, owner), _columns(centres, owner), psi[owner]))

    def ray() -> tuple[Samples, PerSample, PerSample]:
        return z - centre, sum_rows(own * (z - centre)), sum_rows(own * centre) - height

    along, slope, top = staged(ray)

    def lead(y: Array, psi: Array) -> Array:
        return abs(top[None, :] + psi - project(y, centre)) + slack

    tau, other = largest(lambda y, psi: (project(y, along) - slope[None, :]) / lead(y, psi), y, psi)
    rival, rival_height = staged(lambda: (_columns(y, other), psi[other]))

    def weigh() -> PerSample:
        # Height times |yᵢ - yⱼ| is the owner's lead at the centre.
        ahead = abs(top + rival_height - sum_rows(rival * centre)) + slack
        fraction = jnp.clip(tau, 1e-2, 1)
        x = z + divided[:, None] * along * (1 / fraction - 1)[None, :]
        # This k offsets the slope of the density, so that the weight varies little along a ray.
        k = 0.8 * jnp.clip(sum_rows(divided[:, None] * (x - centre) * x), 0, dim - jnp.sqrt(dim))
        weight = (dim - k) * jnp.exp(sum_rows(z**2 - x**2) / 2 - k * jnp.log(fraction))
        return jnp.where((other != owner) & (tau > 1e-2), weight / ahead, 0)

    return owner, other, staged(weigh), top + slope


def _shares(sites: Sites, masses: PerSite, i: Owners, j: Owners, dim: Int[Array, ""]) -> PerSample:
    """What each ray from cell i into cell j counts for."""
    count = len(masses)
    # It stands for its part of its cell's mass, which is known better than its count.
    parts = masses / jnp.maximum(jnp.zeros(count).at[i].add(1.0), 1)
    # A face is met from both sides, and the heavier cell has the more rays.
    says = jnp.sqrt(masses) + 1e-30
    # Faces grow or shrink as the masses go to their targets; but a sliver's are large already.
    growth = jnp.minimum(0.55 + 0.45 * sites.weights / (masses + 1e-30), 1.8)
    # The inverse of a noisy H is too large on average.
    growth = growth * (1 + 0.05 * jnp.minimum(dim, 10) * count / len(i))
    shares = (parts * says)[i] / (says[i] + says[j]) * (growth[i] + growth[j]) / 2
    return jnp.where(sites.present[j], shares, 0.0)


def _lifelines(
    sites: Sites,
    psi: PerSite,
    starving: Bool[Array, " N"],
    z: Samples,
    best: PerSample,
    owner: Owners,
) -> tuple[Int[Array, "groups N"], Float[Array, "groups N"]]:
    """In each group, the cell where each starving site comes closest to winning, and how close."""
    count, batch = len(psi), min(len(psi), 8 if on_cpu() else 64)
    groups = [jnp.stack(jnp.split(x, _GROUPS, axis=-1)) for x in (z, best, owner)]
    queue = jnp.nonzero(starving, size=count + batch, fill_value=count)[0]

    def rescue(index: Int[Array, ""], found: tuple) -> tuple:
        starved = lax.dynamic_slice(queue, (index * batch,), (batch,))
        y, heights = (x.at[starved].get(mode="clip") for x in (sites.y, psi))

        def closest(group: list) -> tuple[Array, Array]:
            z, best, owner = group
            least, where = smallest_in_rows(abs(best[None, :] + heights[:, None] - y @ z) + 1e-300)
            return owner[where], least

        new = lax.map(closest, groups, batch_size=None if on_cpu() else _GROUPS)
        return tuple(a.at[:, starved].set(b, mode="drop") for a, b in zip(found, new, strict=True))

    blank = jnp.zeros((_GROUPS, count), jnp.int32), jnp.ones((_GROUPS, count))
    return lax.fori_loop(0, -(-starving.sum() // batch), rescue, blank)


def estimate_faces(
    sites: Sites,
    psi: PerSite,
    masses: PerSite,
    centres: Points,
    seed: Seed,
    double: Bool[Array, ""],
) -> tuple[Faces, Scalar]:
    """The faces of the cells of ψ, and what starved cells may add to the gap.

    A cell that is empty, or nearly, has no faces to speak of. It gets links to the cells where it
    comes closest to winning, as strong as a secant through that shortfall.
    """
    count = len(psi)
    # A small cloud gets up to twice its share, since its Hessian's errors average out less.
    batches = -(-_RAYS_PER_SITE * count // _BATCH)
    size = min(_BATCH, -(-2 * _RAYS_PER_SITE * count // (batches * 512)) * 512) + _SKEW
    lanes = lanes_for(batches, 16 * size * count)
    size, batches = lanes * size, -(-batches // lanes)

    # Along an axis that the cells do not divide they are cylinders, and its weight is only noise.
    spreads = masses @ centres**2
    divided = spreads >= 0.06 * spreads.max()

    def batch(first: Int[Array, ""]) -> tuple:
        # Too few for a lattice, whose planes would miss some faces every time.
        z = random_points(seed, first, size)
        return *in_precision(double, _exits, sites.y, psi, centres, divided, z), z

    found = lax.map(batch, size * jnp.arange(batches))
    i, j, conductance, best, z = (jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1) for x in found)
    faces = Faces(i, j, conductance * _shares(sites, masses, i, j, divided.sum()))
    degrees = faces.degrees(count)
    starving = sites.present & ((masses < 0.25 * sites.weights) | (degrees == 0))
    guests = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32), (_GROUPS, count))

    def rescue() -> tuple[Array, Array, Scalar]:
        hosts, shortfalls = _lifelines(sites, psi, starving, z.astype(float), best, i)
        # The nearest of a group's n points is where a cell would hold about 1/n of the mass.
        secant = _GROUPS / len(i) / jnp.maximum(shortfalls.mean(axis=0), 1e-12)
        links = jnp.where(starving, jnp.maximum(secant - degrees, 0) / _GROUPS, 0.0)
        doubt = jnp.where(starving, shortfalls.mean(axis=0), 0.0) @ sites.weights
        return hosts, jnp.where(hosts == guests, 0.0, links[None, :]), doubt

    blank = guests, jnp.zeros(guests.shape), jnp.zeros(())
    hosts, links, doubt = if_any(starving.any(), rescue, lambda: blank)
    extra = Faces(guests.ravel(), hosts.ravel(), links.ravel())
    return jax.tree.map(lambda *x: jnp.concatenate(x), faces, extra), doubt
