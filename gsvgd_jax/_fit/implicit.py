"""The derivative of ρ* in the potential's parameters."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from .._control import with_derivative
from .._geometry import State, pack
from .._linalg import symmetrise
from .._potentials.base import AbstractPotential
from .steps import Scalar, Tangent, doubled, energy_and_residual, halved


def _stationary(rule: AbstractPotential, optimum: State, _: Scalar) -> tuple[State, Scalar]:
    def displaced(x: Tangent) -> State:
        return optimum + optimum[:, :-1] @ halved(doubled(x))

    def stationarity(x: Tangent) -> Tangent:
        # The skew part of x only keeps the linearisation positive definite.
        skew = pack(jnp.zeros(len(x)), x[:, :-1] - symmetrise(x[:, :-1]))
        return energy_and_residual(rule, displaced(x))[1] + skew

    def iterate(hessian: Callable, rhs: Tangent) -> Tangent:
        return jax.scipy.sparse.linalg.cg(hessian, rhs, tol=1e-8, maxiter=1000)[0]

    def solve(hessian: Callable, rhs: Tangent) -> Tangent:
        # JAX's own `cg` cannot be transposed with respect to its right-hand side. The operator is
        # symmetric at ρ*, but its derivative is not.
        return lax.custom_linear_solve(hessian, rhs, iterate, iterate)

    # The zero must be batched with the optimum, or JAX mislays the axes in a jvp of a vmap.
    state = displaced(lax.custom_root(stationarity, 0 * optimum, lambda _, x: x, solve))
    return state, energy_and_residual(rule, state)[0]


def differentiable(rule: AbstractPotential, optimum: State, energy: Scalar) -> tuple[State, Scalar]:
    """`optimum` and its `energy`, with the derivatives that keep the energy stationary."""
    return with_derivative(lambda _, *found: found, _stationary, rule, optimum, energy)
