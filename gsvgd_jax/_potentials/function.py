"""Any JAX function as a potential, by quadrature."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, Int

from .._control import frozen
from .._inputs import as_array, as_count, as_tolerance, require_x64
from .._linalg import matmul, symmetrise
from .._results import RESULTS, InputError
from .base import AbstractPotential, Expectations
from .layout import AbstractLayout
from .levels import level_for
from .quadrature import as_scalar_function, sum_over_rule
from .rules import LOOSEST, Ladder, default_tolerance, ladder, ladder_on_device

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
    _strict: bool = eqx.field(static=True)
    _layout: AbstractLayout | None
    _rules: Ladder | None

    def __init__(
        self,
        fn: Callable,
        dim: int,
        *,
        rtol: float | None = None,
        layout: AbstractLayout | None = None,
    ):
        require_x64()
        self.size = as_count(dim, "dim")
        if dim > MAX_DIM:
            raise InputError(f"A FunctionPotential has at most {MAX_DIM} dimensions, not {dim}.")
        self.rtol = as_tolerance(default_tolerance(dim) if rtol is None else rtol)
        self.fn = as_scalar_function(fn, "`fn`", dim)
        self._strict, self._layout, self._rules = rtol is not None, layout, None

    @property
    def dim(self) -> int:
        return self.size

    @property
    def num_levels(self) -> int:
        return len(ladder(self.dim).starts) - 1

    @property
    def tolerance(self) -> float:
        return self.rtol

    @property
    def fit_tolerance(self) -> float:
        return self.rtol if self._strict else LOOSEST

    @property
    def layout(self) -> AbstractLayout | None:
        return self._layout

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


def with_rules(potential: AbstractPotential) -> AbstractPotential:
    """`potential` with its nodes as leaves, for one call of a compiled solver.

    As constants of the program, they would take XLA a second for every seven megabytes.
    """

    def is_function(node: object) -> bool:
        return isinstance(node, FunctionPotential)

    def supplied(V: FunctionPotential) -> FunctionPotential:
        rules = ladder_on_device(V.dim)
        return eqx.tree_at(lambda V: V._rules, V, rules, is_leaf=lambda node: node is None)

    if potential.num_levels == 1:
        return potential
    return jax.tree.map(
        lambda node: supplied(node) if is_function(node) else node, potential, is_leaf=is_function
    )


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

    def _sums(self, mean: Float[Array, " d"], factor: Float[Array, "d d"]) -> tuple:
        """E V, m and LᵀΓL."""
        zero = jnp.zeros(()), jnp.zeros_like(mean), jnp.zeros_like(factor)
        value, gradient, cross = sum_over_rule(
            _terms, self.dim, self.level, zero, self.source, mean, factor, rules=self.source._rules
        )
        # The chain rule through the Cholesky factor reads only the lower triangle.
        lower = jnp.tril(matmul(factor.T, cross))
        return value, gradient, lower + jnp.tril(lower, -1).T

    def whitened(self, mean: Float[Array, " d"], factor: Float[Array, "d d"]) -> Expectations:
        value, gradient, curvature = self._sums(mean, factor)
        return Expectations(value, gradient @ factor, curvature)

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        factor = jnp.linalg.cholesky(matmul(root, root.T))
        value, gradient, curvature = self._sums(mean, factor)
        inverse = solve_triangular(factor, jnp.eye(self.dim), lower=True)
        return Expectations(
            value, gradient, symmetrise(matmul(inverse.T, matmul(curvature, inverse)))
        )


def _terms(
    z: Float[Array, "k d"],
    w: Float[Array, " k"],
    source: FunctionPotential,
    mean: Float[Array, " d"],
    factor: Float[Array, "d d"],
) -> tuple:
    """What the nodes z add to the sums of V, ∇V and ∇V zᵀ."""
    points = mean[None, :] + matmul(z, factor.T)
    values, gradients = jax.vmap(jax.value_and_grad(source.__call__))(points)
    return w @ values, w @ gradients, gradients.T @ (w[:, None] * z)
