"""Exact Gaussian integrals over the cells, in two and three dimensions.

A cell is a signed sum of right triangles or tetrahedra, one for each chain face ⊃ edge ⊃ vertex.
From the origin, go a₁ along the face's normal e₁, then a₂ along the edge's normal e₂ within the
face, and so on to the vertex. Each piece's mass is odd in every aₖ, so the signs sort themselves.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._linalg import sum_rows
from .flips import Mesh
from .laplacian import Faces
from .line import normal_density
from .problem import PerSite, Points, Scalar
from .sites import Sites
from .triangulation import triangulate, with_fence

Pieces = Float[Array, " F"]


class Cells(NamedTuple):
    """The diagram of one ψ. `closed` says that every cell's faces enclose it."""

    objective: Scalar
    masses: PerSite
    moments: Points
    faces: Faces
    face_moments: Float[Array, "F d"]  # each piece's conductance times its centre
    mesh: Mesh
    closed: Bool[Array, ""]

    def moments_after(self, step: PerSite) -> Points:
        """The first moments, to first order, once ψ has taken this step."""
        fall = step[self.faces.j] - step[self.faces.i]
        return self.moments + self.faces.net(len(step), self.face_moments * fall[:, None])


def _integrate(integrand: Callable[[Scalar], Pieces], like: Pieces, order: int) -> Pieces:
    """∫₀¹ by Gauss–Legendre."""
    nodes, weights = np.polynomial.legendre.leggauss(order)

    def add(total: Pieces, node: tuple) -> tuple[Pieces, None]:
        return total + node[1] * integrand(node[0]), None

    return lax.scan(add, jnp.zeros_like(like), ((nodes + 1) / 2, weights / 2), unroll=4)[0]


def _segment(a: Pieces) -> Pieces:
    """The mass of [0, a]."""
    return lax.erf(a / math.sqrt(2)) / 2


def _triangle(a: Pieces, b: Pieces) -> Pieces:
    """The mass of the triangle 0, (a, 0), (a, b): Owen's integral, or its rectangle less that."""
    long, short = jnp.maximum(abs(a), abs(b)), jnp.minimum(abs(a), abs(b))
    slope = short / jnp.maximum(long, 1e-300)

    def integrand(x: Scalar) -> Pieces:
        secant = 1 + (slope * x) ** 2
        return (1 - jnp.exp(-(long**2) * secant / 2)) / secant

    flat = slope * _integrate(integrand, slope, 12) / (2 * math.pi)
    mass = jnp.where(abs(b) <= abs(a), flat, _segment(long) * _segment(short) - flat)
    return jnp.sign(a * b) * mass


def _tetrahedron(a: Pieces, b: Pieces, c: Pieces) -> Pieces:
    """The mass of 0, (a, 0, 0), (a, b, 0), (a, b, c): the flux of ∇U, where -∇²U is the density."""

    def newtonian(square: Pieces) -> Pieces:
        radius = jnp.sqrt(square + 1e-200)
        return _segment(radius) / (2 * math.pi * radius)

    foot, span = newtonian(a**2), jnp.arcsinh(c / 2)

    def integrand(x: Scalar) -> Pieces:
        # t = 2 sinh(span x) crowds the nodes near the origin, where U varies.
        growth = jnp.exp(span * x)
        square = b**2 + (growth - 1 / growth) ** 2 + 1e-200
        return (foot - newtonian(a**2 + square)) / square * (growth + 1 / growth)

    return a * b * span * _integrate(integrand, span, 28)


def _chains(corners: Int[Array, "d+1 S"]) -> Int[Array, "d+1 F"]:
    """Each simplex once for each unordered first pair and each order of its other sites."""
    orders = [p for p in itertools.permutations(range(len(corners))) if p[0] < p[1]]
    return corners[np.array(orders).T].reshape(len(corners), -1)


def _legs(lifted: Float[Array, "n d+1"], chains: Int[Array, "d+1 F"]) -> tuple[list, list, list]:
    """Gram–Schmidt along each chain: the legs aₖ, the directions eₖ and the lengths found."""
    corners = [lifted.T[:, sites] for sites in chains]
    legs, directions, lengths = [], [], []
    for k, corner in enumerate(corners[1:], start=1):
        # For a near duplicate, only the difference from its twin is exact. The odd threshold keeps
        # a grid's ties away, which XLA could break differently in each use.
        change = corner - corners[0]
        for earlier in corners[1:k]:
            other = corner - earlier
            nearer = sum_rows(other[:-1] ** 2) < 0.0123 * sum_rows(change[:-1] ** 2)
            change = jnp.where(nearer[None, :], other, change)
        normal, height = change[:-1], change[-1]
        for leg, direction in zip(legs, directions, strict=True):
            along = sum_rows(normal * direction)
            normal, height = normal - along[None, :] * direction, height - along * leg
        lengths.append(jnp.sqrt(sum_rows(normal**2)) + 1e-150)
        directions.append(normal / lengths[-1][None, :])
        legs.append(height / lengths[-1])
    return legs, directions, lengths


def measure_cells(sites: Sites, psi: PerSite, earlier: Mesh) -> Cells:
    """The masses, first moments and faces of the cells of ψ, given the mesh of a nearby ψ."""
    count, dim = sites.y.shape
    lifted = with_fence(sites, psi)
    mesh = triangulate(lifted, earlier)
    chains = _chains(mesh.corners)
    legs, (e1, e2, *_), lengths = _legs(lifted, chains)
    i, j = chains[0], chains[1]
    # Qhull splits a vertex where many cells meet into simplices, some of them flat.
    size = jnp.minimum(jnp.abs(lifted[:, :-1]).max(axis=1), jnp.abs(sites.y).max())[chains].max(0)
    solid = jnp.min(jnp.stack(lengths), axis=0) > 1e-14 * size + 1e-100
    used = solid & (jnp.minimum(i, j) < count)
    a = [jnp.where(used, leg, 0.0) for leg in legs]

    if dim == 2:
        cone, face, rim, plain = _triangle(*a), _segment(a[1]), 1.0, a[1]
    else:
        cone, face, rim, plain = _tetrahedron(*a), _triangle(*a[1:]), _segment(a[2]), a[1] * a[2]
    height = normal_density(a[0]) * used
    area, sideways = height * face, height * normal_density(a[1]) * rim
    moment = (area * a[0])[None, :] * e1 - sideways[None, :] * e2

    pieces = Faces(i, j, area / lengths[0])
    # By the divergence theorem a first moment is a sum over faces, and plain areas sum to nothing.
    fluxes = jnp.concatenate([cone[None, :], -area[None, :] * e1, plain[None, :] * e1]).T
    totals = pieces.net(len(lifted), fluxes)[:count]
    masses, moments, leaks = totals[:, 0], totals[:, 1 : dim + 1], totals[:, dim + 1 :]
    closed = (jnp.abs(leaks).sum(axis=1).max() < 1e-5) & (jnp.abs(masses.sum() - 1) < 1e-9)
    objective = area @ lengths[0] + jnp.where(sites.present, psi, 0.0) @ (sites.weights - masses)

    inner = jnp.maximum(i, j) < count
    faces = Faces(i * inner, j * inner, pieces.conductance * inner)
    return Cells(objective, masses, moments, faces, (moment / lengths[0][None, :]).T, mesh, closed)
