"""Links for cells that are empty, or nearly, and so have no faces to speak of.

A starving site's spare slots link it to the cells where it comes closest to winning, as strongly as
a secant through that shortfall.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._compile import on_cpu
from .._linalg import sum_rows
from .picks import Owners, PerPick, Picks
from .problem import ABSENT, PerSite, Scalar
from .search import project, smallest_in_rows
from .sites import Sites


def _closest(
    sites: Sites, psi: PerSite, starving: Bool[Array, " N"], picks: Picks
) -> tuple[Owners, PerPick]:
    """In each slot, the cell at whose point a starving site is closest to winning, and by what."""
    count, batch = len(psi), min(len(psi), 4 if on_cpu() else 64)
    z = picks.z.astype(float)
    best = jnp.where(picks.parts > 0, sum_rows(sites.y.T[:, None] * z) - psi[None], ABSENT)
    queue = jnp.nonzero(starving, size=count + batch, fill_value=count)[0]

    def search(index: Int[Array, ""], found: tuple) -> tuple:
        starved = lax.dynamic_slice(queue, (index * batch,), (batch,))
        y, heights = (x.at[starved].get(mode="clip") for x in (sites.y, psi))
        shortfalls = abs(best[None] + heights[:, None, None] - project(y, z)) + 1e-300
        new = smallest_in_rows(shortfalls.reshape(-1, count))[::-1]
        return tuple(
            a.at[:, starved].set(b.reshape(batch, -1).T.astype(a.dtype), mode="drop")
            for a, b in zip(found, new, strict=True)
        )

    blank = jnp.zeros(best.shape, jnp.int32), jnp.full(best.shape, ABSENT)
    return lax.fori_loop(0, -(-starving.sum() // batch), search, blank)


def _move(least: PerSite, typical: PerSite, share: PerSite, slots: PerSite, dim: Scalar) -> PerSite:
    """How far ψ must fall for a cell to hold this `share` of its hosts' mass.

    A fall of `typical` wins one point in a slot, which stands for a host's whole mass, and a fall
    of `least` wins one in all the `slots`. From its onset, mass grows as the power `dim`.
    """
    ratio = jnp.maximum(slots, 2) ** (-1 / dim)
    onset = jnp.maximum(least - ratio * typical, 0) / (1 - ratio)
    return jnp.maximum(onset + (typical - onset) * share ** (1 / dim), 0.3 * least)


def lifelines(
    sites: Sites,
    psi: PerSite,
    masses: PerSite,
    degrees: PerSite,
    picks: Picks,
    spare: Bool[Array, "slots N"],
    dim: Scalar,
) -> tuple[Owners, PerPick, Scalar]:
    """Each slot's host and its link's conductance, and what starving sites may add to the gap.

    `spare` marks the free slots of starving sites. No other slot gets any conductance.
    """
    hosts, shortfalls = _closest(sites, psi, spare.any(axis=0), picks)
    linked = spare & (hosts != jnp.arange(len(psi))[None]) & (shortfalls < ABSENT / 2)
    number = jnp.maximum(linked.sum(axis=0), 1)
    typical = jnp.where(linked, shortfalls, 0.0).sum(axis=0) / number
    least = jnp.minimum(jnp.where(linked, shortfalls, ABSENT).min(axis=0), typical)
    held = jnp.where(linked, masses[hosts], 0.0).sum(axis=0) / number
    move = _move(least, typical, sites.weights / (held + 1e-300), number, dim)
    secant = sites.weights / jnp.maximum(move, 1e-12)
    # Its own few faces may lead only to other starving sites.
    lack = jnp.maximum(secant - degrees, secant / 4)
    # Like a face, a link is an area of at most φ(0) over a distance. If not, a starving site would
    # short-circuit two clusters.
    distance = jnp.linalg.norm(sites.y[hosts] - sites.y[None], axis=2)
    nearness = jnp.where(linked, 1 / (distance + 1e-300), 0.0)
    area = jnp.minimum(lack / (nearness.sum(axis=0) + 1e-300), 0.4 / number)
    # A cell that is small and yet too heavy needs only to be tied in. No perimeter is below this.
    area = jnp.where(masses > sites.weights, masses / number, area)
    doubt = jnp.maximum(sites.weights - masses, 0) @ jnp.maximum(move, least)
    return hosts, nearness * area[None], doubt
