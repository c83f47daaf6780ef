"""ρ*, the Gaussian of least energy, by natural gradient.

The flow reaches ρ* too, but it is a poor optimiser: its rates spread over many decades.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from ._control import frozen, select
from ._gaussian import Gaussian, as_gaussian
from ._geometry import (
    State,
    expectations_at,
    pack,
    reachable,
    unpack,
    whitened_residual,
)
from ._inputs import all_finite, as_count, as_tolerance, dynamic
from ._linalg import symmetrise
from ._potentials.base import AbstractPotential, as_potential
from ._potentials.levels import Level, quadrature_error, refine
from ._results import RESULTS, blank_unless, deliver, first_failure, require

# Wide starts overflow where V grows fast; a narrow one costs only a pass or two.
_START_SCALE = 1e-3
_RUNAWAY = 1e40


class Fit(eqx.Module):
    """ρ* as `gaussian`, with its `energy` F and the passes over V that it took, `num_steps`.

    `residual` is ‖[BᵀΓB - I | Bᵀm]‖_F, where BBᵀ = Σ; it vanishes at ρ*. `quadrature_error` is
    separate from it, and is 0 for exact moments.
    """

    gaussian: Gaussian
    energy: Float[Array, ""]
    residual: Float[Array, ""]
    quadrature_error: Float[Array, ""]
    num_steps: Int[Array, ""]
    result: RESULTS


class _Iterate(NamedTuple):
    state: State
    log_det: Float[Array, ""]
    energy: Float[Array, ""]
    residual: Float[Array, "d d+1"]
    converged: Bool[Array, ""]


def _size(residual: Float[Array, "d d+1"]) -> Float[Array, ""]:
    return jnp.sqrt(jnp.sum(residual**2))


def _fisher(a: Float[Array, "d d+1"], b: Float[Array, "d d+1"]) -> Float[Array, ""]:
    return jnp.sum(a[:, :-1] * b[:, :-1]) / 2 + a[:, -1] @ b[:, -1]


def _propose(at: _Iterate, h: Float[Array, ""]) -> tuple[State, Float[Array, ""]]:
    """Σ⁻¹ ← (1 - h)Σ⁻¹ + hΓ and μ ← μ - hΣm, in whitened coordinates. NaN if Σ loses rank."""
    (mean, root), (slope, excess) = unpack(at.state), unpack(at.residual)
    factor = jnp.linalg.cholesky(jnp.eye(len(mean)) + h * excess)
    solved = solve_triangular(factor, pack(slope, root.T), lower=True)
    slope, new_root = solved[:, -1], solved[:, :-1].T
    log_det = at.log_det - jnp.sum(jnp.log(jnp.diagonal(factor)))
    return pack(mean - h * new_root @ slope, new_root), log_det


def _descend(
    potential: AbstractPotential, start: _Iterate, rtol: Float[Array, ""], max_steps: int
) -> tuple[_Iterate, Int[Array, ""]]:
    def unfinished(carry: tuple) -> Bool[Array, ""]:
        at, h, steps = carry
        bounded = jnp.abs(at.state).max() < _RUNAWAY
        return ~at.converged & bounded & (h > 1e-30) & (steps < max_steps)

    def step(carry: tuple) -> tuple:
        at, h, steps = carry
        # Until some Gaussian has a finite energy, the proposal is the start, ever narrower.
        started = jnp.isfinite(at.energy)
        mean, root = unpack(at.state)
        narrower = pack(mean, root * h**4), at.log_det + 4 * len(mean) * jnp.log(h)
        state, log_det = select(started, _propose(at, h), narrower)
        found = expectations_at(potential, state)
        residual = whitened_residual(state, found)
        converged = _size(residual) <= reachable(rtol, state, found)
        new = _Iterate(state, log_det, found.value - log_det, residual, converged)
        # The change in energy drowns in rounding long before the residual does; then the
        # trapezoid rule on the two slopes judges the step.
        decline = _fisher(at.residual, at.residual + residual)
        noise = 10 * reachable(1e-12 * (1 + abs(found.value)), state, found)
        unresolved = abs(new.energy - at.energy) < noise
        better = all_finite(new) & jnp.where(unresolved, decline > 0, new.energy < at.energy)
        # Barzilai and Borwein's step, from the curvature that this step met.
        change = at.residual - residual
        secant = h * _fisher(at.residual, change) / _fisher(change, change)
        longer = jnp.where(started & (secant > 0), jnp.clip(secant, h / 2, 4 * h), 2 * h)
        longest = jnp.where(_size(residual) < 0.1, 4.0, 1.0)
        h = jnp.where(better, jnp.minimum(longer, longest), h / 2)
        return select(better, new, at), h, steps + 1

    start = start._replace(energy=jnp.array(jnp.inf, float), converged=jnp.array(False))
    end, _, steps = lax.while_loop(unfinished, step, (start, jnp.ones(()), jnp.zeros((), int)))
    return end, steps


def _implicit(potential: AbstractPotential, optimum: State) -> State:
    """`optimum`, with the derivative that keeps the energy stationary."""
    root = optimum[:, :-1]
    identity = jnp.eye(len(root))

    def stationarity(x: State) -> State:
        # The gradient of F at μ + Bu and B(I + H). H is symmetric; the skew part of x only keeps
        # the linearisation positive definite.
        u, H = x[:, -1], symmetrise(x[:, :-1])
        state = optimum + root @ pack(u, H)
        _, m, gamma = expectations_at(potential, state)
        slope = root.T @ gamma @ state[:, :-1] - jnp.linalg.inv(identity + H)
        return pack(root.T @ m, symmetrise(slope) + x[:, :-1] - H)

    def iterate(hessian: Callable, rhs: State) -> State:
        return jax.scipy.sparse.linalg.cg(hessian, rhs, tol=1e-8, maxiter=1000)[0]

    def solve(hessian: Callable, rhs: State) -> State:
        # JAX's own `cg` cannot be transposed with respect to its right-hand side.
        return lax.custom_linear_solve(hessian, rhs, iterate, symmetric=True)

    # The zero must be batched with the optimum, or JAX mislays the axes in a jvp of a vmap.
    return optimum + root @ lax.custom_root(stationarity, 0 * optimum, lambda _, x: x, solve)


@eqx.filter_jit
def _fit(
    potential: AbstractPotential, start: Gaussian | None, rtol: Float[Array, ""], max_steps: int
) -> Fit:
    fixed, dim = frozen(potential), potential.dim
    if start is None:
        start = Gaussian(jnp.zeros(dim), _START_SCALE**2 * jnp.eye(dim))
    state = frozen(pack(start.mean, start.root))
    log_det = jnp.sum(jnp.log(jnp.diagonal(state)))
    first = _Iterate(state, log_det, jnp.zeros(()), jnp.zeros_like(state), jnp.array(False))

    def attempt(level: Level, previous: tuple) -> tuple[tuple, Float[Array, ""]]:
        rule = fixed.at_level(level)
        end, steps = _descend(rule, previous[0], rtol, max_steps)
        found = expectations_at(rule, end.state)
        error = quadrature_error(fixed, level, *unpack(end.state), found)
        return (end, previous[1] + steps), error

    (end, steps), error, level = refine(
        fixed, attempt, fixed.tolerance, (first, jnp.zeros((), int))
    )
    result = first_failure(
        potential.check(),
        start.check(),
        require(jnp.isfinite(end.energy), RESULTS.overflow),
        require(end.converged | (jnp.abs(end.state).max() < 1e7), RESULTS.fit_unbounded),
        require(end.converged, RESULTS.fit_not_converged),
        require(error <= fixed.tolerance, RESULTS.quadrature_inaccurate),
    )
    rule = potential.at_level(level)
    optimum = blank_unless(result, _implicit(rule, end.state))
    mean, root = unpack(optimum)
    energy = expectations_at(rule, optimum).value - jnp.linalg.slogdet(root)[1]
    gaussian = Gaussian(mean, symmetrise(root @ root.T))
    return Fit(gaussian, energy, _size(end.residual), error, steps, result)


def fit(
    V: AbstractPotential,
    *,
    start: Gaussian | None = None,
    rtol: float = 1e-9,
    max_steps: int = 2000,
    throw: bool = True,
) -> Fit:
    """The Gaussian ρ* that minimises KL(ρ ‖ exp(-V)), as `.gaussian`.

    It stops when the whitened residual is below `rtol`, or at its rounding floor. If V is not
    convex, the minimum is a local one, and `start` chooses which. Derivatives are implicit.

    >>> gs.fit(gs.Quadratic([3.0], [[0.25]])).gaussian.mean.round(9).tolist()
    [3.0]
    """
    V = as_potential(V)
    start = None if start is None else as_gaussian(start, "start", V.dim)
    found = _fit(
        V, start, dynamic(as_tolerance(rtol, least=1e-15)), as_count(max_steps, "max_steps")
    )
    return deliver(found, found.result, throw)
