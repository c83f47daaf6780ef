"""The energy and the flow about q*. Every constant reaches F, f and P through this class."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._gaussian import Gaussian
from .._geometry import State, Vector, velocity
from .._kernels import AbstractKernel
from .._linalg import Matrix, spd_root, symmetrise
from .._operators import Flat, flat_field, flat_gradient, flat_mobility, to_flat
from .._potentials.base import AbstractPotential

Scalar = Float[Array, ""]
Operator = Float[Array, "n n"]


class Landscape(eqx.Module):
    """A potential under one quadrature rule, with q* = (`mean`, `root`) and H* = D²F(q*)."""

    potential: AbstractPotential
    kernel: AbstractKernel
    exact: bool = eqx.field(static=True)
    mean: Vector
    root: Matrix
    value: Scalar  # E V under ρ*
    hessian: Operator
    curvatures: Float[Array, " n"]  # the eigenvalues of H*
    metric: Operator  # H*^½
    inverse_metric: Operator
    kappa: Scalar
    slowest_rate: Scalar
    fastest_rate: Scalar

    def __init__(
        self, potential: AbstractPotential, kernel: AbstractKernel, optimum: Gaussian, exact: bool
    ):
        self.potential, self.kernel, self.exact = potential, kernel, exact
        self.mean, self.root = optimum.mean, spd_root(optimum.cov)
        self.value = potential.expectations(self.mean, self.root).value
        q = to_flat(self.mean, self.root)
        self.hessian = symmetrise(jax.jacfwd(lambda q: flat_gradient(potential, q))(q))
        self.curvatures, axes = jnp.linalg.eigh(self.hessian)
        scales = jnp.sqrt(self.curvatures)[None, :]
        self.metric, self.inverse_metric = (axes * scales) @ axes.T, (axes / scales) @ axes.T
        mobility = jax.vmap(lambda v: flat_mobility(q, v, kernel))(jnp.eye(len(q)))
        self.kappa = jnp.linalg.eigvalsh(mobility)[0] * self.curvatures[0]
        # Df(q*) = -P*H* is similar to this symmetric matrix.
        rates = jnp.linalg.eigvalsh(self.metric @ mobility @ self.metric)
        self.slowest_rate, self.fastest_rate = rates[0], rates[-1]

    @property
    def dim(self) -> int:
        return len(self.mean)

    @property
    def centre(self) -> Flat:
        """q*."""
        return to_flat(self.mean, self.root)

    def velocity(self, state: State) -> State:
        """The flow of Y = [B | μ]."""
        return velocity(self.potential, self.kernel, state)

    def jacobian(self, q: Flat) -> Operator:
        """Df(q)."""
        return jax.jacfwd(lambda q: flat_field(self.potential, self.kernel, q))(q)

    def distance(self, q: Flat) -> Scalar:
        """‖q - q*‖ in the norm of H*."""
        return jnp.linalg.norm(self.metric @ (q - self.centre))
