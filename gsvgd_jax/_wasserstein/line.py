"""One dimension, in closed form: the sorted sites take consecutive slices of the Gaussian."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, Int
from scipy import special

from .._compile import on_cpu
from .._control import if_any
from .._results import RESULTS
from .problem import Matching, PerSite

_PACKED, _TABULATED = 2**14, 2**12


def normal_density(z: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """φ(z)."""
    return jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def slice_edges(count: int, weights: PerSite | None = None) -> Float[Array, " N-1"]:
    """The quantiles between slices with these weights, or with equal ones."""
    # XLA would compute even constants anew at each call. A long table would slow compilation.
    xp, quantile = (np, special.ndtri) if weights is None and count <= _TABULATED else (jnp, ndtri)
    if weights is None:
        below = xp.arange(1.0, count) / count
        above = below[::-1]
    else:
        below, above = jnp.cumsum(weights)[:-1], jnp.cumsum(weights[::-1])[::-1][1:]
    # Each tail is measured from its own end, where it keeps its precision.
    edges = quantile(xp.clip(xp.minimum(below, above), 1e-300, 0.5))
    return jnp.asarray(xp.where(below < above, edges, -edges))


def slice_moments(edges: Float[Array, " N-1"]) -> PerSite:
    """E[Z; Z in slice i]."""
    return -jnp.diff(jnp.pad(normal_density(edges), 1))


def sorting_order(x: PerSite) -> Int[Array, " N"]:
    """`argsort(x)`. On a CPU, XLA sorts bare integers five times faster than anything else."""
    if not on_cpu() or len(x) > _PACKED:
        return jnp.argsort(x)
    # Each index rides in the lowest bits of its value, which seldom decide the order.
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), jnp.int64)
    keys = jnp.where(bits < 0, ~bits + jnp.iinfo(jnp.int64).min, bits) & -_PACKED
    order = lax.sort(keys | jnp.arange(len(x)), is_stable=False) & (_PACKED - 1)
    return if_any(~jnp.all(jnp.diff(x[order]) >= 0), lambda: jnp.argsort(x), lambda: order)


def match_on_line(y: PerSite, weights: PerSite | None) -> Matching:
    """The exact solution for centred sites on a line."""
    order = sorting_order(y)
    edges = slice_edges(len(y), None if weights is None else weights[order])
    gaps, blank = jnp.diff(y[order]), jnp.zeros_like(y)
    psi = blank.at[order].set(jnp.pad(jnp.cumsum(gaps * edges), (1, 0)))
    moments = blank.at[order].set(slice_moments(edges))
    # Summed by parts, h has only positive terms.
    h = jnp.sum(gaps * normal_density(edges))
    return Matching(h, jnp.zeros(()), psi, moments[:, None], jnp.zeros((), int), RESULTS.successful)
