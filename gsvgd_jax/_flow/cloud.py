"""A cloud as its moments and its shape: xᵢ = μ + Bzᵢ, where the zᵢ have unit covariance."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._control import frozen
from .._geometry import State, pack, unpack
from .._inputs import as_array, check_finite, require_enough_points
from .._linalg import matmul
from .._results import RESULTS, first_failure, require

Points = Float[Array, "N d"]


class Whitened(NamedTuple):
    """The state [B | μ] of a cloud, its standardised points z, and whether it can flow."""

    state: State
    shape: Points
    result: RESULTS


def as_cloud(points: object, dim: int) -> Points:
    """`points` as an (N, dim) array with N > dim."""
    cloud = as_array(points, "points", "N", dim)
    require_enough_points(len(cloud), dim)
    return cloud


def whiten(points: Points) -> Whitened:
    """Split a cloud by QR, which does not square its condition number as its covariance would."""
    count, dim = points.shape
    mean = points.mean(axis=0)
    centred = (points - mean[None, :]) / math.sqrt(count)
    spread = jnp.sqrt(jnp.sum(centred**2, axis=0))
    q, r = (centred / spread[None, :], spread[None, :]) if dim == 1 else jnp.linalg.qr(centred)
    # A direction counts if it stands clear of the rounding in the coordinates themselves.
    noise = 16 * dim * jnp.finfo(float).eps * (jnp.abs(mean) + spread)
    smallest = (
        jnp.abs(r / noise[None, :])[0, 0] if dim == 1 else _least_singular(r / noise[None, :])
    )
    result = first_failure(check_finite(points), require(smallest > 1, RESULTS.not_spanning))
    return Whitened(pack(mean, r.T), q * math.sqrt(count), result)


def _least_singular(a: Float[Array, "d d"]) -> Float[Array, ""]:
    return jnp.linalg.svdvals(jnp.nan_to_num(frozen(a)))[-1]


def place(state: State, shape: Points) -> Points:
    """The points μ + Bz (6.13)."""
    mean, root = unpack(state)
    return mean[None, :] + matmul(shape, root.T)
