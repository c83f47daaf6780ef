"""∇F, D²F, f, Df and P as vectors and operators, in coordinates that keep the paper's norm.

A point q = (μ, A), with A = Σ^½, or a vector (u, H), is flattened to n = d + d(d + 1)/2 numbers:
the first part, then the upper triangle of the second by rows, with off-diagonal entries times √2.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jaxtyping import Array, Float

from ._compile import light_jit
from ._gaussian import Gaussian, as_gaussian
from ._geometry import Vector, expectations, expectations_at, pack, unpack, velocity
from ._inputs import as_array
from ._kernels import AbstractKernel, as_kernel
from ._linalg import Matrix, solve_sylvester, spd_root, symmetrise
from ._mobility import SteinMobility
from ._potentials.base import AbstractPotential
from ._results import InputError, deliver

Flat = Float[Array, " n"]


def _triangle(dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, columns = np.triu_indices(dim)
    return rows, columns, np.where(rows == columns, 1.0, math.sqrt(2))


def to_flat(u: object, H: object) -> Flat:
    """The coordinates (n,) of (u, H), whose Euclidean norm is √(|u|² + ‖H‖_F²).

    >>> gs.to_flat([1.0, 2.0], [[3.0, 0.0], [0.0, 4.0]]).tolist()
    [1.0, 2.0, 3.0, 0.0, 4.0]
    """
    u = as_array(u, "u", "d")
    rows, columns, weights = _triangle(len(u))
    H = symmetrise(as_array(H, "H", len(u), len(u)))
    return jnp.concatenate([u, weights * H[rows, columns]])


def from_flat(flat: object) -> tuple[Vector, Matrix]:
    """The pair (u, H) with these coordinates.

    >>> [part.tolist() for part in gs.from_flat([1.0, 2.0])]
    [[1.0], [[2.0]]]
    """
    flat = as_array(flat, "flat", "n")
    dim = (math.isqrt(8 * len(flat) + 9) - 3) // 2
    if dim * (dim + 3) != 2 * len(flat):
        raise InputError(f"`flat` has {len(flat)} entries, which is not d + d(d + 1)/2 for any d.")
    rows, columns, weights = _triangle(dim)
    position = np.zeros((dim, dim), int)
    position[rows, columns] = position[columns, rows] = np.arange(len(rows))
    return flat[:dim], (flat[dim:] / weights)[position]


@light_jit
def flat_gradient(potential: AbstractPotential, q: Flat) -> Flat:
    """∇F(q)."""
    mean, A = from_flat(q)
    _, m, gamma = expectations_at(potential, pack(mean, A))
    return to_flat(m, gamma @ A - jnp.linalg.inv(A))


@light_jit
def flat_field(potential: AbstractPotential, kernel: AbstractKernel, q: Flat) -> Flat:
    """f(q)."""
    mean, A = from_flat(q)
    drift, change = unpack(velocity(potential, kernel, pack(mean, A)))
    return to_flat(drift, solve_sylvester(A, 2 * symmetrise(change @ A)))


@light_jit
def flat_mobility(q: Flat, v: Flat, kernel: AbstractKernel | None = None) -> Flat:
    """P(q) v."""
    return to_flat(*SteinMobility(kernel)(from_flat(q), from_flat(v), throw=False))


@light_jit
def _derivative(function: Callable, fixed: tuple, q: Flat, v: Flat) -> Flat:
    return jax.jvp(lambda q: function(*fixed, q), (q,), (v,))[1]


def _point(V: AbstractPotential, rho: Gaussian) -> Flat:
    checked = expectations(V, rho, throw=False).result
    return deliver(to_flat(rho.mean, spd_root(rho.cov)), checked, throw=True)


def _operator(product: Callable[[Flat], Flat], q: Flat, *tags: object) -> lx.AbstractLinearOperator:
    return lx.FunctionLinearOperator(product, jax.ShapeDtypeStruct(q.shape, q.dtype), tags)


def energy_gradient(V: AbstractPotential, rho: Gaussian) -> Flat:
    """∇F at `rho`, in the coordinates of `to_flat`.

    >>> gs.energy_gradient(gs.Quadratic([0.0], [[1.0]]), gs.Gaussian([3.0], [[4.0]])).tolist()
    [3.0, 1.5]
    """
    return flat_gradient(V, _point(V, rho))


def energy_hessian(V: AbstractPotential, rho: Gaussian) -> lx.AbstractLinearOperator:
    """D²F at `rho`: `.mv(v)` costs O(d³), and `.as_matrix()` is the (n, n) matrix.

    >>> V, rho = gs.Quadratic([0.0], [[1.0]]), gs.Gaussian([0.0], [[1.0]])
    >>> gs.energy_hessian(V, rho).as_matrix().tolist()
    [[1.0, 0.0], [0.0, 2.0]]
    """
    q = _point(V, rho)
    return _operator(lambda v: _derivative(flat_gradient, (V,), q, v), q, lx.symmetric_tag)


def flow_field(
    V: AbstractPotential, rho: Gaussian, *, kernel: AbstractKernel | None = None
) -> Flat:
    """f = -P∇F, the velocity of q = (μ, A) at `rho`, in the coordinates of `to_flat`.

    >>> gs.flow_field(gs.Quadratic([0.0], [[1.0]]), gs.Gaussian([1.0], [[4.0]])).tolist()
    [-5.0, -8.0]
    """
    return flat_field(V, as_kernel(kernel), _point(V, rho))


def flow_jacobian(
    V: AbstractPotential, rho: Gaussian, *, kernel: AbstractKernel | None = None
) -> lx.AbstractLinearOperator:
    """Df at `rho`, as an operator like that of `energy_hessian`.

    >>> V, rho = gs.Quadratic([0.0], [[1.0]]), gs.Gaussian([0.0], [[1.0]])
    >>> jnp.diag(gs.flow_jacobian(V, rho).as_matrix()).tolist()
    [-1.0, -2.0]
    """
    q, fixed = _point(V, rho), (V, as_kernel(kernel))
    return _operator(lambda v: _derivative(flat_field, fixed, q, v), q)


def mobility_operator(
    rho: Gaussian, *, kernel: AbstractKernel | None = None
) -> lx.AbstractLinearOperator:
    """P at `rho`, as an operator like that of `energy_hessian`.

    >>> gs.mobility_operator(gs.Gaussian([0.0], [[1.0]])).as_matrix().tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    rho = as_gaussian(rho, "rho")
    q = to_flat(rho.mean, spd_root(rho.cov))
    return _operator(lambda v: flat_mobility(q, v, kernel), q, lx.positive_semidefinite_tag)
