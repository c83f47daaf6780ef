"""The cloud as the iterative engines want it: unit size, principal axes, no duplicates."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .line import match_on_line, sorting_order
from .problem import ABSENT, Goal, Matching, PerSite, Points, Scalar


class Sites(NamedTuple):
    """Sites with Σ w|y|² = 1, widest axis first. A merged or weightless site has weight 0."""

    y: Points
    weights: PerSite
    start: PerSite
    spreads: Float[Array, " d"]
    widths: Float[Array, " d"]  # the least sd that cells can have on each axis
    closest: Scalar  # the distance between the nearest two, if they are very near

    @property
    def shrinkage(self) -> Float[Array, " d"]:
        """About the sd of the cells' centres on each axis; it is fitted to iid clouds."""
        return 1 - 0.38 * self.widths - 0.25 * self.widths**2

    @property
    def relevance(self) -> Float[Array, " d"]:
        """1 for an axis that the cells divide, and less as the cloud is too thin there for that."""
        return jnp.minimum(
            (self.spreads + 1e-100) / (self.widths[0] ** 2 * self.spreads[0] + 1e-100), 1
        )

    @property
    def bures(self) -> PerSite:
        """The ψ of the linear map between the two covariances, for a cloud that spans."""
        return self.y**2 @ (self.shrinkage / self.spreads) / 2

    @property
    def present(self) -> Bool[Array, " N"]:
        return self.weights > 0

    def normalise(self, psi: PerSite) -> PerSite:
        """ψ with Σ wψ = 0, and the absent sites out of the way."""
        psi = jnp.where(self.present, psi, 0.0)
        return jnp.where(self.present, psi - self.weights @ psi, ABSENT)


class Frame(NamedTuple):
    """How `Sites` came from a cloud, and the most that this changed h."""

    scale: Scalar
    axes: Float[Array, "d d"]
    leader: Int[Array, " N"]
    share: PerSite
    slack: Scalar

    def goal(self, goal: Goal) -> Goal:
        """The same accuracy, in the units of the sites."""
        return Goal(goal.offset / self.scale, 0.98 * goal.rtol)

    def restore(self, found: Matching) -> Matching:
        """The solution for the original cloud."""
        return found._replace(
            h=self.scale * found.h,
            error=self.scale * (found.error + self.slack),
            psi=self.scale * found.psi[self.leader],
            moments=(self.share[:, None] * found.moments[self.leader]) @ self.axes.T,
        )


def _widths(spreads: Float[Array, " d"], weights: PerSite) -> Float[Array, " d"]:
    """By reverse water-filling, which shares the weights' entropy among the axes."""
    logs = jnp.log(jnp.maximum(spreads, 1e-100))
    entropy = -jnp.sum(jax.scipy.special.xlogy(weights, weights))
    water = jnp.max((jnp.cumsum(logs) - 2 * entropy) / jnp.arange(1.0, len(logs) + 1))
    return jnp.exp(jnp.minimum(water - logs, 0) / 2)


def _leaders(y: Points, radius: Scalar) -> tuple[Int[Array, " N"], Scalar]:
    """For each site, the first of those within `radius`; and the least distance above that.

    A generic axis makes near sites adjacent.
    """
    direction = np.random.default_rng(0).uniform(0.5, 1.0, y.shape[1])
    order = sorting_order(y @ direction)
    gaps = jnp.linalg.norm(jnp.diff(y[order], axis=0), axis=1)
    apart = gaps > radius
    firsts = lax.cummax(jnp.pad(jnp.where(apart, jnp.arange(1, len(y)), 0), (1, 0)))
    return jnp.zeros_like(order).at[order].set(order[firsts]), gaps.min(where=apart, initial=1.0)


def _separable_start(sites: Sites, weights: PerSite | None) -> PerSite:
    """The sum of the exact potentials of the cloud's marginals.

    It is convex in y, so no cell is empty, and it spreads clusters and heavy tails by rank.
    """
    marginals = jax.vmap(lambda axis: match_on_line(axis, weights).psi)(sites.y.T)
    return sites.normalise(sites.shrinkage @ marginals)


def prepare(y: Points, given: PerSite | None, resolution: Scalar) -> tuple[Sites, Frame]:
    """Sites for the centred cloud y. Detail finer than `resolution`, of its size, is dropped."""
    count, dim = y.shape
    weights = jnp.full(count, 1 / count, float) if given is None else given
    variances, axes = jnp.linalg.eigh(y.T @ (weights[:, None] * y))
    variances, axes = jnp.maximum(variances[::-1], 0), axes[:, ::-1]
    scale = jnp.sqrt(variances.sum())
    scale = jnp.where(scale > 0, scale, 1.0)
    y, spreads = y @ axes / scale, jnp.sqrt(variances) / scale

    leader, closest = _leaders(y, resolution)
    merged = jnp.zeros(count).at[leader].add(weights)
    share = weights / jnp.maximum(merged[leader], 1e-300)
    light = merged < jnp.maximum(resolution / count, 1e-15)
    moved = jnp.sqrt(dim * weights @ jnp.sum((y - y[leader]) ** 2, axis=1))
    dropped = jnp.where(light, merged, 0.0) @ (10 + 10 * jnp.linalg.norm(y, axis=1))
    merged = jnp.where(light, 0.0, merged)
    merged = merged / merged.sum()
    sites = Sites(y, merged, jnp.zeros(count), spreads, _widths(spreads, merged), closest)
    frame = Frame(scale, axes, leader, share, moved + dropped)
    return sites._replace(start=_separable_start(sites, None if given is None else merged)), frame
