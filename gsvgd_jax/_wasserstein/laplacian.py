"""Newton steps for ψ. The Hessian is the Laplacian of the graph of neighbouring cells."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_solve
from jaxtyping import Array, Float, Int

from .._compile import on_cpu
from .problem import PerSite, Points
from .sites import Sites

Columns = Float[Array, "N k"]

# Up to this many sites, a dense Cholesky factor is faster than conjugate gradients.
_DENSE = 600
_BLOCK = 32


class Faces(NamedTuple):
    """Pieces of the faces between cells i and j, each with its area over |yᵢ - yⱼ|."""

    i: Int[Array, " F"]
    j: Int[Array, " F"]
    conductance: Float[Array, " F"]

    def degrees(self, count: int) -> PerSite:
        """The Hessian's diagonal."""
        return jnp.zeros(count).at[self.i].add(self.conductance).at[self.j].add(self.conductance)

    def net(self, count: int, flux: Float[Array, "F *k"]) -> Float[Array, "N *k"]:
        """What each cell gains when `flux` passes from j to i."""
        return jnp.zeros((count, *flux.shape[1:])).at[self.i].add(flux).at[self.j].add(-flux)

    def moment_change(self, moments: Float[Array, "F d"], step: PerSite) -> Points:
        """How the cells' first moments change, to first order, when ψ takes this step.

        `moments` holds each piece's conductance times its centre.
        """
        return self.net(len(step), moments * (step[self.j] - step[self.i])[:, None])


def blocks_of(sites: Sites) -> Int[Array, "blocks size"] | None:
    """Equal groups of nearby sites, from a k-d tree; None where the solve is dense.

    Indices from N up are padding.
    """
    count = len(sites.y)
    if count <= _DENSE:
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


def _assemble(i: Array, j: Array, conductance: Array, ground: Array) -> Float[Array, "n n"]:
    """The lower triangle of a Laplacian, laid out as LAPACK wants it."""
    size, links = len(ground), jnp.where(i == j, 0.0, conductance)
    diagonal = ground.at[i].add(links).at[j].add(links)
    flat = jnp.zeros(size**2).at[jnp.minimum(i, j) * size + jnp.maximum(i, j)].add(-links)
    return flat.at[jnp.arange(size) * (size + 1)].set(diagonal).reshape(size, size).T


def _cholesky(matrix: Float[Array, "*b n n"]) -> tuple[Float[Array, "*b n n"], bool]:
    return lax.linalg.cholesky(matrix, symmetrize_input=False), True


def solve_laplacian(
    faces: Faces, sites: Sites, blocks: Int[Array, "blocks size"] | None, rhs: Columns
) -> Columns:
    """H⁻¹ rhs, for columns that sum to zero."""
    count = len(rhs)
    degrees = faces.degrees(count)
    # H is singular along constants. This ground is too weak to matter in any other direction.
    ground = jnp.where(sites.present, 1e-7 * sites.weights + 1e-14 * jnp.abs(degrees), 1.0)
    if blocks is None:
        return cho_solve(_cholesky(_assemble(*faces, ground)), rhs)

    # Two levels precondition the iteration: each block exactly, and the blocks as single nodes.
    number, size = blocks.shape
    padding = (0, blocks.size - count)
    position = jnp.zeros(blocks.size, int).at[blocks.ravel()].set(jnp.arange(blocks.size))[:count]
    block, slot = position // size, position % size
    i, j, conductance = faces
    inside = jnp.where(block[i] == block[j], conductance, 0.0)
    local = jnp.zeros((number, size, size)).at[block[i], slot[i], slot[j]].add(-inside)
    diagonal = jnp.pad(degrees + ground, padding, constant_values=1.0)[blocks]
    local = local + local.mT + diagonal[:, :, None] * jnp.eye(size)[None]
    # In a study on every core of a CPU, jaxlib can stall on a batch of factorisations.
    together = None if on_cpu() else number
    local = lax.map(lambda a: cho_solve(_cholesky(a), jnp.eye(size)), local, batch_size=together)
    live = sites.present[:, None]
    weak = jnp.full(number, 1e-12).at[block].add(ground * sites.present)
    coarse = _cholesky(_assemble(block[i], block[j], conductance, weak))

    def precondition(r: Columns) -> Columns:
        grouped = jnp.pad(r * live, (padding, (0, 0)))[blocks]
        x = local @ grouped + cho_solve(coarse, grouped.sum(axis=1))[:, None, :]
        return x[block, slot] * live

    def hessian(x: Columns) -> Columns:
        return faces.net(count, conductance[:, None] * (x[i] - x[j])) + ground[:, None] * x

    return jax.scipy.sparse.linalg.cg(hessian, rhs * live, tol=1e-3, maxiter=500, M=precondition)[0]
