"""∇F, D²F, f, Df and P as vectors and operators, in coordinates that keep the paper's norm.

A point q = (μ, A), with A = Σ^½, or a vector (u, H), is flattened to n = d + d(d + 1)/2 numbers:
the first part, then the upper triangle of the second by rows, with off-diagonal entries times √2.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.tree_util import Partial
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
    return _flatten(u, as_array(H, "H", len(u), len(u)))


@jax.jit
def _flatten(u: Vector, H: Matrix) -> Flat:
    rows, columns, weights = _triangle(len(u))
    return jnp.concatenate([u, weights * symmetrise(H)[rows, columns]])


def from_flat(flat: object) -> tuple[Vector, Matrix]:
    """The pair (u, H) with these coordinates.

    >>> [part.tolist() for part in gs.from_flat([1.0, 2.0])]
    [[1.0], [[2.0]]]
    """
    flat = as_array(flat, "flat", "n")
    dim = (math.isqrt(8 * len(flat) + 9) - 3) // 2
    if dim * (dim + 3) != 2 * len(flat):
        raise InputError(f"`flat` has {len(flat)} entries, which is not d + d(d + 1)/2 for any d.")
    return _unflatten(flat, dim)


@functools.partial(jax.jit, static_argnums=1)
def _unflatten(flat: Flat, dim: int) -> tuple[Vector, Matrix]:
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
def _derivative(function: Callable[[Flat], Flat], q: Flat, v: Flat) -> Flat:
    return jax.jvp(function, (q,), (v,))[1]


@light_jit
def _coordinates(rho: Gaussian) -> Flat:
    return to_flat(rho.mean, spd_root(rho.cov))


def _point(V: AbstractPotential, rho: Gaussian) -> Flat:
    checked = expectations(V, rho, throw=False).result
    return deliver(_coordinates(rho), checked, throw=True)


def _operator(product: Partial, q: Flat, *tags: object) -> lx.AbstractLinearOperator:
    # `product` is a pytree, so lineax need not trace it to find its arrays.
    shape = jax.ShapeDtypeStruct(q.shape, q.dtype)
    return lx.FunctionLinearOperator(product, shape, tags, closure_convert=False)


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
    return _operator(Partial(_derivative, Partial(flat_gradient, V), q), q, lx.symmetric_tag)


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
    q = _point(V, rho)
    return _operator(Partial(_derivative, Partial(flat_field, V, as_kernel(kernel)), q), q)


def mobility_operator(
    rho: Gaussian, *, kernel: AbstractKernel | None = None
) -> lx.AbstractLinearOperator:
    """P at `rho`, as an operator like that of `energy_hessian`.

    >>> gs.mobility_operator(gs.Gaussian([0.0], [[1.0]])).as_matrix().tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    q = _coordinates(as_gaussian(rho, "rho"))
    product = Partial(flat_mobility, q, kernel=as_kernel(kernel))
    return _operator(product, q, lx.positive_semidefinite_tag)
