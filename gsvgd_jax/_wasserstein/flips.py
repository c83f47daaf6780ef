"""Mending the triangulation of a plane after the heights of its sites have moved.

An edge is wrong if the far corner of one of its triangles lies below the plane of the other.
Turning it to join the two far corners lowers the surface. A Newton step needs a few rounds of such
flips, each of them over all edges at once.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._control import if_any, staged

Slots = Int[Array, "corners simplices"]

_MAX_ROUNDS = 24


class Mesh(NamedTuple):
    """The sites that meet at each vertex of a diagram. Unused columns are 0.

    If it is `linked`, it is a plane's, corners run anticlockwise, and `twins` gives the flat place
    of the corner across the opposite edge, or a corner's own if there is none.
    """

    corners: Slots
    twins: Slots
    linked: Bool[Array, ""]


def _cross(u: Array | np.ndarray, v: Array | np.ndarray) -> tuple:
    """u × v in the plane, and the size of its terms, which bounds its rounding."""
    return u[0] * v[1] - u[1] * v[0], abs(u[0] * v[1]) + abs(u[1] * v[0])


def link(
    points: np.ndarray, corners: np.ndarray, neighbours: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.bool_]:
    """On the host, a `Mesh` from each corner's opposite triangle, which is -1 if there is none."""
    count, own = corners.shape[1], np.arange(corners.size).reshape(corners.shape)
    a, b, c = points[corners].swapaxes(1, 2)
    area, size = _cross(b - a, c - a)
    corners, neighbours = (np.where(area < 0, x[::-1], x) for x in (corners, neighbours))
    facing = sum(k * (neighbours[k][neighbours] == own[0]) for k in (1, 2))
    twins = np.where(neighbours < 0, own, facing * count + neighbours)
    # Qhull can leave flat or folded triangles where sites nearly coincide.
    agree = corners[[1, 2, 0]].take(twins, mode="clip") == corners[[2, 0, 1]]
    sound = np.all(agree | (twins == own)) & np.all(
        (abs(area) > 1e-14 * size) | (corners[0] == corners[1])
    )
    return corners, twins, sound


def _judge(lifted: Float[Array, "n 3"], mesh: Mesh) -> Slots:
    """For the edge opposite each corner: 1 if it is surely wrong, plus 2 if it cannot be turned."""
    a = staged(lambda: jnp.stack([column[mesh.corners] for column in lifted.T]))
    b, c, d = staged(
        lambda: (
            jnp.roll(a, -1, 1),
            jnp.roll(a, 1, 1),
            jnp.stack([x.ravel()[mesh.twins] for x in a]),
        )
    )

    def verdict() -> Slots:
        u, v, w = b - a, c - a, d - a
        (uv, uv_size), (uw, uw_size), (wv, wv_size) = _cross(u, v), _cross(u, w), _cross(w, v)
        depth = u[2] * wv + v[2] * uw - w[2] * uv
        wrong = depth > 2e-15 * (abs(u[2]) * wv_size + abs(v[2]) * uw_size + abs(w[2]) * uv_size)
        convex = (uw > 1e-12 * uw_size) & (wv > 1e-12 * wv_size)
        return wrong.astype(jnp.int32) + 2 * (~convex).astype(jnp.int32)

    return staged(verdict)


def _flip(mesh: Mesh, wanted: Bool[Array, "3 simplices"]) -> Mesh:
    """Turn as many of the `wanted` edges as share no triangle."""
    corners, twins, _ = mesh
    own = jnp.arange(twins.size, dtype=jnp.int32).reshape(twins.shape)
    # An edge's rank is the same from both sides, and scrambled so that no long queue forms.
    rank = jnp.where(
        wanted, (jnp.minimum(own, twins) + 1).astype(jnp.uint32) * np.uint32(0x9E3779B1), 0
    )
    first = staged(lambda: wanted & (rank == rank.max(axis=0, keepdims=True)))
    turned = staged(lambda: first & first.ravel()[twins])

    # Triangle abc, turned at a towards d, becomes abd. Its edge bd comes from the other triangle.
    onward = (twins + twins.shape[1]) % twins.size
    is_b, is_c = jnp.roll(turned, 1, 0), jnp.roll(turned, -1, 0)
    destination = staged(lambda: jnp.where(is_b, jnp.roll(twins, 1, 0), own).ravel())
    moved = destination[twins.ravel()[jnp.where(turned, onward, own)]]
    return mesh._replace(
        corners=jnp.where(is_c, corners.ravel()[jnp.roll(twins, -1, 0)], corners),
        twins=jnp.where(is_b, jnp.roll(onward, 1, 0), moved),
    )


def mend(lifted: Float[Array, "n 3"], mesh: Mesh) -> tuple[Mesh, Bool[Array, ""]]:
    """The lower hull of `lifted`, and whether flips could reach it from `mesh`.

    They cannot if a site has lost its cell, and in rare cases otherwise.
    """

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        _, _, moving, rounds = carry
        return moving & (rounds < _MAX_ROUNDS)

    def sweep(carry: tuple) -> tuple:
        mesh, _, _, rounds = carry
        verdicts = _judge(lifted, mesh)
        verdicts = staged(lambda: verdicts | verdicts.ravel()[mesh.twins])
        wanted = verdicts == 1
        moving = wanted.any()
        mesh = if_any(moving, lambda: _flip(mesh, wanted), lambda: mesh)
        return mesh, ~jnp.any(verdicts & 1), moving, rounds + 1

    return lax.while_loop(unfinished, sweep, (mesh, jnp.array(False), mesh.linked, 0))[:2]
