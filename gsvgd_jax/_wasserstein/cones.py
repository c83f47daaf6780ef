"""The Hessian of the sampled engine, from rays through the cells.

A cell is the union of the cones from its centre c over its faces. A point z = c + τ(x - c) lies in
the cone of the face where its ray leaves, at x. In these coordinates dz = τᵈ⁻¹ dτ × height × area,
so a weight of (d - k) τ⁻ᵏ φ(x) / φ(z), over the height, gives the faces' Gaussian areas without
bias, for any k < d. It needs no bandwidth, so it serves slabs and clusters as well as round cells.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._control import IN_BOUNDS, if_any, staged
from .._linalg import sum_rows
from .laplacian import Faces
from .lifelines import lifelines
from .picks import Owners, PerPick, Picks
from .problem import PerSite, Points, Scalar
from .search import in_precision, lanes_for, largest, project
from .sites import Sites

# So many cells' rays fit a CPU's cache.
_CELLS = 128


def _lookup(table: Array, places: Int[Array, "..."]) -> Array:
    return table.at[places].get(**IN_BOUNDS)


def _columns(table: Float[Array, "N k"], rows: Owners) -> Float[Array, "k slots n"]:
    """The columns of table[rows], entry by entry: XLA would transpose whole rows for each use."""
    width = table.shape[1]
    places = width * rows[None] + jnp.arange(width, dtype=rows.dtype)[:, None, None]
    return _lookup(table.ravel(), places)


def _exits(
    y: Points,
    psi: PerSite,
    divided: Float[Array, " d"],
    own: Float[Array, "d 1 n"],
    height: Float[Array, "1 n"],
    centre: Float[Array, "d 1 n"],
    z: Float[Array, "d slots n"],
) -> tuple[Owners, PerPick]:
    """For the rays of n cells: the next cell on each, and that face's conductance."""
    dim, divided = divided.sum(), divided[:, None, None]
    # Rounding must not let a site overtake itself.
    slack = 30 * jnp.finfo(y.dtype).eps

    def ray() -> tuple[Array, PerPick, Array]:
        return z - centre, sum_rows(own * (z - centre)), sum_rows(own * centre) - height

    along, slope, top = staged(ray)

    def nearness(y: Array, psi: Array) -> Array:
        return 1 / (abs(top[None] + psi[:, None] - project(y, centre)) + slack)

    tau, other = largest(y, psi, along, slope, nearness)
    rival, rival_height = staged(lambda: (_columns(y, other), _lookup(psi, other)))

    def weigh() -> PerPick:
        # Height times |yᵢ - yⱼ| is the cell's lead at its centre.
        ahead = abs(top + rival_height - sum_rows(rival * centre)) + slack
        fraction = jnp.clip(tau, 1e-2, 1)
        x = z + divided * along * (1 / fraction - 1)[None]
        # This k offsets the slope of the density, so that the weight varies little along a ray.
        k = 0.8 * jnp.clip(sum_rows(divided * (x - centre) * x), 0, dim - jnp.sqrt(dim))
        weight = (dim - k) * jnp.exp(sum_rows(z**2 - x**2) / 2 - k * jnp.log(fraction))
        return jnp.where(tau > 1e-2, weight / ahead, 0)

    return other, staged(weigh)


def _all_exits(
    y: Points, psi: PerSite, divided: Float[Array, " d"], centres: Points, z: Array
) -> tuple[Owners, PerPick]:
    count = len(y)
    batches = -(-count // _CELLS)
    batches = -(-batches // lanes_for(batches, 16 * _CELLS * z[0].size))
    size = -(-count // (8 * batches)) * 8

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, batches * size - count)])
        return jnp.moveaxis(x.reshape(*x.shape[:-1], batches, size), -2, 0)

    cells = [split(x) for x in (y.T[:, None], psi[None], centres.T[:, None], z)]
    found = lax.map(lambda batch: _exits(y, psi, divided, *batch), cells)
    other, conductance = (x.swapaxes(0, 1).reshape(z.shape[1], -1)[:, :count] for x in found)
    return other, conductance


def _growth(masses: PerSite, weights: PerSite, dim: Scalar) -> PerSite:
    """How much larger a cell's faces are, on average, as its mass goes to its weight.

    This is exact for a cell whose faces move out together, so that its mass is its size to the
    power `dim`. One that is far too heavy may lose its mass through one face, and shrink less.
    """
    change = jnp.clip(jnp.log(weights / (masses + 1e-30) + 1e-30), -0.3, 3) + 1e-6
    return jnp.expm1(change) / (dim * jnp.expm1(change / dim))


def _shares(sites: Sites, masses: PerSite, rays: PerSite, j: Owners, dim: Scalar) -> PerPick:
    """What a cell's measure of its face with j counts for."""

    def per_cell() -> tuple[PerSite, PerSite]:
        # The inverse of a noisy H is too large on average.
        caution = jnp.sqrt(1 + 0.04 * jnp.minimum(dim, 10) / len(j))
        growth = jnp.where(sites.present, caution * _growth(masses, sites.weights, dim), 0.0)
        # A face is met from both sides, and the lighter cell's rays are the denser.
        return rays / (masses + 1e-30) ** 0.7 + 1e-30, growth

    say, growth = staged(per_cell)
    other_say, other_growth = staged(lambda: (_lookup(say, j), _lookup(growth, j)))
    shares = (masses * say * growth)[None] * other_growth / (say[None] + other_say)
    return jnp.where(j != jnp.arange(len(masses), dtype=j.dtype)[None], shares, 0.0)


def _listed(j: Owners, conductance: PerPick) -> Faces:
    """A face for each slot of each cell, slot by slot."""
    i = lax.broadcasted_iota(j.dtype, j.shape, 1)
    return Faces(i.ravel(), j.ravel(), conductance.ravel())


def estimate_faces(
    sites: Sites,
    psi: PerSite,
    masses: PerSite,
    centres: Points,
    picks: Picks,
    double: Bool[Array, ""],
) -> tuple[Faces, Scalar]:
    """The faces of the cells of ψ, and what starved cells may add to the gap."""
    count, filled = len(psi), picks.parts > 0
    # Along an axis that the cells do not divide they are cylinders, and its weight is only noise.
    spreads = masses @ centres**2
    divided = spreads >= 0.06 * spreads.max()
    j, conductance = in_precision(double, _all_exits, sites.y, psi, divided, centres, picks.z)
    rays, dim = sum_rows(filled.astype(float)), divided.sum(dtype=float)
    shares = picks.parts * _shares(sites, masses, rays, j, dim)
    conductance = jnp.where(shares > 0, conductance * shares, 0.0)
    scarce = sites.present & (rays < 4)
    blind = sites.present & (sum_rows(conductance) == 0)

    def rescue() -> tuple[Owners, PerPick, Scalar]:
        degrees = _listed(j, conductance).degrees(count)
        starving = scarce | (blind & (degrees == 0))
        spare = starving[None] & (conductance == 0)
        hosts, links, doubt = lifelines(sites, psi, masses, degrees, picks, spare, dim)
        return jnp.where(links > 0, hosts, j), conductance + links, doubt

    j, conductance, doubt = if_any(
        (scarce | blind).any(), rescue, lambda: (j, conductance, jnp.zeros(()))
    )
    return _listed(j, conductance), doubt


def carried(centres: Points, weights: PerSite, faces: Faces, step: PerSite) -> Points:
    """The cells' first moments after the step, if mass crosses midway between two centres.

    `faces` must be as `estimate_faces` lists them.
    """
    j, conductance = (x.reshape(-1, len(step)) for x in faces[1:])
    flux = staged(lambda: conductance * (_lookup(step, j) - step[None]) / 2)
    change = flux[:, :, None] * (_lookup(centres, j) - centres[None])
    return (weights[:, None] * centres + sum_rows(change)).at[j].add(change, **IN_BOUNDS)
