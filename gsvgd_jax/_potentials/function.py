"""Any JAX function as a potential, by quadrature."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from .._control import frozen, scan_prefix, with_derivative
from .._inputs import as_array, as_count, as_tolerance, require_x64
from .._linalg import matmul, symmetrise
from .._results import RESULTS, InputError
from .base import AbstractPotential, Expectations
from .levels import level_for
from .rules import default_tolerance, ladder

MAX_DIM = 1000


class FunctionPotential(AbstractPotential):
    """V(x) = fn(x), for a JAX function or Equinox module that maps shape (dim,) to a scalar.

    Expectations come from tensor Gauss–Hermite rules for dim ≤ 5, and from Sobol points above.
    Each call refines the rule until its estimated error is below `rtol`, reports that error, and
    fails if the finest rule is not enough. The default is 1e-4 for dim ≤ 2, 1e-3 for dim ≤ 5 and
    1e-2 above; on a smooth V a tensor rule's true error is far below its estimate.

    >>> V = gs.FunctionPotential(lambda x: jnp.sum(x**4) / 4, dim=1)
    >>> m, Gamma = gs.moments(V, gs.Gaussian([0.0], [[2.0]]))
    >>> round(float(Gamma[0, 0]), 9)
    6.0
    """

    fn: Callable[[Float[Array, " d"]], Float[Array, ""]]
    size: int = eqx.field(static=True)
    rtol: float = eqx.field(static=True)

    def __init__(self, fn: Callable, dim: int, *, rtol: float | None = None):
        require_x64()
        self.size = as_count(dim, "dim")
        if dim > MAX_DIM:
            raise InputError(f"A FunctionPotential has at most {MAX_DIM} dimensions, not {dim}.")
        self.rtol = as_tolerance(default_tolerance(dim) if rtol is None else rtol)
        if not callable(fn):
            raise InputError(f"`fn` must be a function, not {type(fn).__name__}.")
        point = jnp.zeros(dim)
        traced, shape = jax.make_jaxpr(lambda x: fn(x), return_shape=True)(point)
        if getattr(shape, "shape", None) != ():
            raise InputError(f"`fn` must map shape ({dim},) to a scalar, but it returns {shape}.")
        # Derivative rules see only a module's leaves, so traced values in a closure become leaves.
        leaves = {id(leaf) for leaf in jax.tree.leaves(fn)}
        hidden = any(isinstance(c, Tracer) and id(c) not in leaves for c in traced.consts)
        self.fn = eqx.filter_closure_convert(lambda x: fn(x), point) if hidden else _as_tree(fn)

    @property
    def dim(self) -> int:
        return self.size

    @property
    def num_levels(self) -> int:
        return len(ladder(self.dim).starts) - 1

    @property
    def tolerance(self) -> float:
        return self.rtol

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return jnp.asarray(self.fn(as_array(x, "x", self.dim)), dtype=jnp.float64)

    def at_level(self, level: Int[Array, ""]) -> AbstractPotential:
        return _Discretised(self, level)

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        level, _ = level_for(*frozen((self, mean, root)))
        return self.at_level(level).expectations(mean, root)

    def check(self) -> RESULTS:
        # A function may hold infinite bounds or NaN masks on purpose; its values are checked.
        return RESULTS.successful


def _as_tree(fn: Callable) -> Callable:
    """A bare function is no valid leaf for jax.jit or jax.grad, so it moves to the structure."""
    return jax.tree_util.Partial(fn) if jax.tree.leaves(fn) == [fn] else fn


class _Discretised(AbstractPotential):
    """A FunctionPotential under one rule.

    The nodes are μ + Lz with L the Cholesky factor, so they depend on the law alone. m and Γ are
    the exact derivatives of the discretised E V, so the discretised energy falls along the flow.
    """

    source: FunctionPotential
    level: Int[Array, ""]

    @property
    def dim(self) -> int:
        return self.source.dim

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return self.source(x)

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        factor = jnp.linalg.cholesky(matmul(root, root.T))
        value, gradient, cross = with_derivative(_sum, _smooth_sum, self, mean, factor)
        # The chain rule through the Cholesky factor reads only the lower triangle.
        lower = jnp.tril(matmul(factor.T, cross))
        whitened = lower + jnp.tril(lower, -1).T
        inverse = solve_triangular(factor, jnp.eye(self.dim), lower=True)
        return Expectations(
            value, gradient, symmetrise(matmul(inverse.T, matmul(whitened, inverse)))
        )


def _summand(
    rule: _Discretised, mean: Float[Array, " d"], factor: Float[Array, "d d"]
) -> tuple[Callable, tuple, Int[Array, ""]]:
    """The running sums of V, ∇V and ∇V zᵀ: how a chunk adds to them, their zero, the chunks."""
    nodes, weights, starts = map(jnp.asarray, ladder(rule.dim))
    first = starts[rule.level]
    count = starts[rule.level + 1] - first

    def add(index: Int[Array, ""], sums: tuple) -> tuple:
        chunk = first + jnp.minimum(index, count - 1)
        z, w = nodes[chunk], weights[chunk] * (index < count)
        points = mean[None, :] + matmul(z, factor.T)
        values, gradients = jax.vmap(jax.value_and_grad(rule.source.__call__))(points)
        terms = (w @ values, w @ gradients, gradients.T @ (w[:, None] * z))
        return jax.tree.map(jnp.add, sums, terms)

    return add, (jnp.zeros(()), jnp.zeros_like(mean), jnp.zeros_like(factor)), count


def _sum(rule: _Discretised, mean: Float[Array, " d"], factor: Float[Array, "d d"]) -> tuple:
    add, zero, count = _summand(rule, mean, factor)
    return lax.fori_loop(0, count, add, zero)


def _smooth_sum(rule: _Discretised, mean: Float[Array, " d"], factor: Float[Array, "d d"]) -> tuple:
    add, zero, count = _summand(rule, mean, factor)
    starts = ladder(rule.dim).starts
    longest = int(starts[-1] - starts[-2])
    return scan_prefix(lambda sums, index: (add(index, sums), None), zero, count, longest)[0]
