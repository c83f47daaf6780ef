"""Newton steps for ψ. The Hessian is the Laplacian of the graph of neighbouring cells."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Bool, Float, Int

from .._control import IN_BOUNDS
from .problem import PerSite
from .sites import Sites

Columns = Float[Array, "N k"]

# Up to this many sites, a dense Cholesky factor is faster than conjugate gradients.
DENSE = 600
_BLOCK = 32


class Faces(NamedTuple):
    """Pieces of the faces between cells i and j, each with its area over |yᵢ - yⱼ|.

    A piece with i = j is padding, and has no conductance.
    """

    i: Int[Array, " F"]
    j: Int[Array, " F"]
    conductance: Float[Array, " F"]

    def degrees(self, count: int) -> PerSite:
        """The Hessian's diagonal."""
        own = jnp.zeros(count).at[self.i].add(self.conductance, **IN_BOUNDS)
        return own.at[self.j].add(self.conductance, **IN_BOUNDS)

    def net(self, count: int, flux: Float[Array, "F *k"]) -> Float[Array, "N *k"]:
        """What each cell gains when `flux` passes from j to i."""
        return jnp.zeros((count, *flux.shape[1:])).at[self.i].add(flux).at[self.j].add(-flux)


def blocks_of(sites: Sites) -> Int[Array, "blocks size"] | None:
    """Equal groups of nearby sites, from a k-d tree; None where the solve is dense.

    Indices from N up are padding.
    """
    count = len(sites.y)
    if count <= DENSE:
        return None
    depth = int(np.ceil(np.log2(count / _BLOCK)))
    total = -(-count // 2**depth) * 2**depth
    y = jnp.pad(sites.y, ((0, total - count), (0, 0)), mode="wrap")

    def split(level: Int[Array, ""], order: Int[Array, " total"]) -> Int[Array, " total"]:
        group, points = jnp.arange(total) // (total >> level), y[order]
        sums = jax.ops.segment_sum(jnp.stack([points, points**2], 1), group, 2**depth)
        widest = jnp.argmax(sums[:, 1] - sums[:, 0] ** 2 / (total >> level), axis=1)
        return lax.sort((group, points[jnp.arange(total), widest[group]], order), num_keys=2)[2]

    return lax.fori_loop(0, depth, split, jnp.arange(total)).reshape(2**depth, -1)


def _assemble(faces: Faces, ground: Float[Array, " n"]) -> Float[Array, "n n"]:
    """The lower triangle of a Laplacian, laid out as LAPACK wants it."""
    size, (i, j, conductance) = len(ground), faces
    diagonal = ground + faces.degrees(size)
    places = jnp.minimum(i, j) * size + jnp.maximum(i, j)
    flat = jnp.zeros(size**2).at[places].add(-conductance, **IN_BOUNDS)
    return flat.at[jnp.arange(size) * (size + 1)].set(diagonal).reshape(size, size).T


def _cholesky(matrix: Float[Array, "*b n n"]) -> tuple[Float[Array, "*b n n"], bool]:
    return lax.linalg.cholesky(matrix, symmetrize_input=False), True


def _dense_inverse(faces: Faces, ground: Float[Array, " n"]) -> Callable[[Columns], Columns]:
    factor = _cholesky(_assemble(faces, ground))
    return lambda r: cho_solve(factor, r)


def _preconditioner(
    faces: Faces, ground: Float[Array, " n"], live: Bool[Array, " n"], size: int
) -> Callable[[Columns], Columns]:
    """About H⁻¹: each run of `size` nodes exactly, plus the same for the graph of those runs."""
    count = len(ground)
    if count <= DENSE:
        return _dense_inverse(faces, ground)
    number, (i, j, conductance) = count // size, faces
    inside = jnp.where(i // size == j // size, conductance, 0.0)
    local = jnp.zeros((count, size)).at[i, j % size].add(-inside).reshape(number, size, size)
    diagonal = (faces.degrees(count) + ground).reshape(number, size, 1)
    local = local + local.mT + diagonal * jnp.eye(size)[None]
    local = jax.vmap(lambda a: cho_solve(_cholesky(a), jnp.eye(size)))(local)
    runs = Faces(i // size, j // size, conductance - inside)
    weak = 1e-12 + (ground * live).reshape(number, size).sum(axis=1)
    coarse = _preconditioner(runs, weak, jnp.ones(number, bool), _BLOCK)

    def apply(r: Columns) -> Columns:
        grouped = (r * live[:, None]).reshape(number, size, -1)
        x = local @ grouped + coarse(grouped.sum(axis=1))[:, None, :]
        return x.reshape(count, -1) * live[:, None]

    return apply


def solve_laplacian(
    faces: Faces, sites: Sites, blocks: Int[Array, "blocks size"] | None, rhs: Columns
) -> Columns:
    """H⁻¹ rhs, for columns that sum to zero."""
    count = len(rhs)
    # H is singular along constants. This ground is too weak to matter in any other direction.
    ground = 1e-7 * sites.weights + 1e-14 * jnp.abs(faces.degrees(count))
    ground = jnp.where(sites.present, ground, 1.0)
    if blocks is None:
        return _dense_inverse(faces, ground)(rhs)

    # In the blocks' order, neighbours are also near in memory.
    order, total = blocks.ravel(), blocks.size
    place = jnp.zeros(total, jnp.int32).at[order].set(jnp.arange(total, dtype=jnp.int32))
    faces = Faces(place[faces.i], place[faces.j], faces.conductance)
    live = sites.present.at[order].get(mode="fill", fill_value=False)
    ground = ground.at[order].get(mode="fill", fill_value=1.0)
    rhs = rhs.at[order].get(mode="fill", fill_value=0.0) * live[:, None]

    def hessian(x: Columns) -> Columns:
        flux = faces.conductance[:, None] * (x[faces.i] - x[faces.j])
        return faces.net(total, flux) + ground[:, None] * x

    inverse = _preconditioner(faces, ground, live, blocks.shape[1])
    return jax.scipy.sparse.linalg.cg(hessian, rhs, tol=1e-2, maxiter=500, M=inverse)[0][
        place[:count]
    ]
