"""Which cells meet: the lower convex hull of the lifted sites (yᵢ, ψᵢ), by Qhull on the host."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.spatial import ConvexHull, QhullError

from .problem import ABSENT, PerSite
from .sites import Sites

# Beyond this radius N(0, I) has a mass of under 1e-15.
_REACH = 8.7


def with_fence(sites: Sites, psi: PerSite) -> Float[Array, "N+2d d+1"]:
    """The lifted sites, and 2d more that own everything far out.

    They make every real cell bounded, and give a collinear or coplanar cloud a solid hull.
    """
    dim = sites.y.shape[1]
    extent = jnp.max(jnp.linalg.norm(sites.y, axis=1) * sites.present, initial=1.0)
    fence = 4 * extent * jnp.concatenate([jnp.eye(dim), -jnp.eye(dim)])
    height = jnp.full(2 * dim, 5 * extent * _REACH + psi.min())
    return jnp.vstack([jnp.column_stack([sites.y, psi]), jnp.column_stack([fence, height])])


def triangulate(lifted: Float[Array, "n d+1"]) -> Int[Array, "simplices d+1"]:
    """The sites that meet at each vertex of the diagram. Unused rows, or all on failure, are 0."""
    count, width = lifted.shape
    # A plane has fewer than 2n triangles. Space has about 6.8n tetrahedra, but no linear bound.
    capacity = 2 * count if width == 3 else 8 * count + 512

    def lower_hull(lifted: np.ndarray) -> np.ndarray:
        points = np.asarray(lifted)
        present = np.flatnonzero(points[:, -1] < ABSENT)
        simplices = np.zeros((capacity, width), np.int32)
        try:
            # Q12 accepts the wide merged facets of grids; the caller checks that each cell closes.
            # Q7 goes depth first, which keeps a large hull in cache.
            hull = ConvexHull(points[present], qhull_options="Q5 Q7 Q12")
        except (QhullError, ValueError):
            return simplices
        lower = present[hull.simplices[hull.equations[:, -2] < -1e-3]]
        if len(lower) <= capacity:
            simplices[: len(lower)] = lower
        return simplices

    shape = jax.ShapeDtypeStruct((capacity, width), jnp.int32)
    return jax.pure_callback(lower_hull, shape, lifted, vmap_method="sequential")
