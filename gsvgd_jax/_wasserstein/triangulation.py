"""Which cells meet: the lower convex hull of the lifted sites (yᵢ, ψᵢ), by Qhull on the host."""

import contextlib
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy.spatial import ConvexHull, QhullError

from .._control import if_any, on_host
from .flips import Mesh, link, mend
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


def empty_mesh(sites: Sites) -> Mesh:
    """A mesh with room for any diagram of these sites."""
    dim = sites.y.shape[1]
    count = len(sites.y) + 2 * dim
    # A plane has fewer than 2n triangles. Space has about 6.8n tetrahedra, but no linear bound.
    corners = jnp.zeros((dim + 1, 2 * count if dim == 2 else 8 * count + 512), jnp.int32)
    return Mesh(corners, corners[: 3 * (dim == 2)], jnp.array(False))


def _lower_hull(points: np.ndarray, capacity: int) -> Mesh:
    """On the host. On failure the mesh is empty."""
    present, width = np.flatnonzero(points[:, -1] < ABSENT), points.shape[1]
    corners, neighbours = np.zeros((width, capacity), np.int32), np.full((width, capacity), -1)
    # Q12 accepts the wide merged facets of grids; the caller checks that each cell closes.
    # Q7 goes depth first, which keeps a large hull in cache.
    with contextlib.suppress(QhullError, ValueError):
        hull = ConvexHull(points[present], qhull_options="Q5 Q7 Q12")
        is_lower = hull.equations[:, -2] < -1e-3
        if (used := np.count_nonzero(is_lower)) <= capacity:
            corners[:, :used] = present[hull.simplices[is_lower].T]
            places = np.where(is_lower, np.cumsum(is_lower) - 1, -1)
            neighbours[:, :used] = places[hull.neighbors[is_lower].T]
    found = link(points, corners, neighbours) if width == 3 else (corners, corners[:0], np.False_)
    return Mesh(*(np.asarray(x, t) for x, t in zip(found, "ii?", strict=True)))  # pyright: ignore[reportArgumentType]


def triangulate(lifted: Float[Array, "n d+1"], earlier: Mesh) -> Mesh:
    """The mesh of these lifted sites. In a plane, an `earlier` one is mended if it can be."""

    capacity = earlier.corners.shape[1]

    def afresh() -> Mesh:
        return on_host(functools.partial(_lower_hull, capacity=capacity), earlier, lifted)

    if lifted.shape[1] > 3:
        return afresh()
    mesh, mended = mend(lifted, earlier)
    return if_any(~mended, afresh, lambda: mesh)
