"""One dimension, in closed form: the sorted sites take consecutive slices of the Gaussian."""

import math

import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float

from .._results import RESULTS
from .problem import Matching, PerSite


def normal_density(z: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """φ(z)."""
    return jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def slice_edges(count: int, weights: PerSite | None = None) -> Float[Array, " N-1"]:
    """The quantiles between slices with these weights, or with equal ones."""
    if weights is None:
        below = jnp.arange(1.0, count) / count
        above = below[::-1]
    else:
        below, above = jnp.cumsum(weights)[:-1], jnp.cumsum(weights[::-1])[::-1][1:]
    # Each tail is measured from its own end, where it keeps its precision.
    edges = ndtri(jnp.clip(jnp.minimum(below, above), 1e-300, 0.5))
    return jnp.where(below < above, edges, -edges)


def slice_moments(edges: Float[Array, " N-1"]) -> PerSite:
    """E[Z; Z in slice i]."""
    return -jnp.diff(jnp.pad(normal_density(edges), 1))


def match_on_line(y: PerSite, weights: PerSite | None) -> Matching:
    """The exact solution for centred sites on a line."""
    order = jnp.argsort(y)
    edges = slice_edges(len(y), None if weights is None else weights[order])
    gaps, blank = jnp.diff(y[order]), jnp.zeros_like(y)
    psi = blank.at[order].set(jnp.pad(jnp.cumsum(gaps * edges), (1, 0)))
    moments = blank.at[order].set(slice_moments(edges))
    # Summed by parts, h has only positive terms.
    h = jnp.sum(gaps * normal_density(edges))
    return Matching(h, jnp.zeros(()), psi, moments[:, None], jnp.zeros((), int), RESULTS.successful)
