"""A five-stage Radau IIA step at O(d³): solve Z = hA f(Y + Z), and end at Y + Z₅."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._control import frozen
from .._geometry import State, expectations_at, reachable
from .._linalg import matmul
from .._potentials.base import AbstractPotential
from .anderson import anderson
from .collocation import NODES, STAGES, TABLEAU, VANDERMONDE, combine
from .resolvent import Resolvent, resolvent

Stages = Float[Array, "5 d d+1"]
Field = Callable[[State], State]

_MAX_ITERATIONS = 12


def _diagonalise() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A's real eigenvalue and one of each conjugate pair, with real maps to and from that basis."""
    values, vectors = np.linalg.eig(TABLEAU)
    kept = np.argsort(np.imag(values))[2:]
    into, out = np.linalg.inv(vectors)[kept], vectors[:, kept] * [1, 2, 2]
    return values[kept], np.vstack([into.real, into.imag]), np.hstack([out.real, -out.imag])


_EIGENVALUES, _INTO, _OUT = _diagonalise()
_REAL = float(_EIGENVALUES[0].real)
_INVERSE = np.linalg.inv(TABLEAU)
_EMBEDDED = -_REAL * _INVERSE.T @ np.linalg.inv(VANDERMONDE)[0]


def _precondition(P: Resolvent, residual: Stages) -> Stages:
    """About B⁻¹(I - hA ⊗ Df)⁻¹ residual. Every matrix product is real."""
    parts = combine(_INTO, jax.vmap(P.rotate)(residual))
    solved = P.solve(lax.complex(parts[:3], parts[3:]))
    return jax.vmap(P.whiten)(combine(_OUT, jnp.concatenate([solved.real, solved.imag])))


def _each(a: Float[Array, "d d"], stages: Stages) -> Stages:
    return jax.vmap(matmul, in_axes=(None, 0))(a, stages)


def _defect(field: Field, y: State, h: Float[Array, ""], stages: Stages) -> Stages:
    return h * combine(TABLEAU, jax.vmap(field)(y[None] + stages)) - stages


def end_slope(stages: Float[Array, "5 *y"], h: Float[Array, ""]) -> Float[Array, "*y"]:
    """The field at the end of a step, read off its polynomial."""
    return combine(_INVERSE[-1], stages) / h


def constant_slope(slope: Float[Array, "*y"], h: Float[Array, ""]) -> Float[Array, "5 *y"]:
    """The stages of a straight line."""
    return combine(NODES[:, None], h * slope[None])


def radau_step(
    field: Field,
    potential: AbstractPotential,
    y: State,
    slope: State,
    guess: Stages,
    h: Float[Array, ""],
    tolerance: Float[ArrayLike, ""],
) -> tuple[Stages, State]:
    """The stages of a step from y, and an estimate of its error."""
    middle = y + guess[STAGES // 2]
    B, at = middle[:, :-1], expectations_at(potential, middle)
    P = resolvent(middle, at, h * jnp.asarray(_EIGENVALUES))

    def correction(whitened: Stages) -> Stages:
        return _precondition(P, _defect(field, y, h, guess + _each(B, whitened)))

    whitened, left = anderson(
        correction,
        jnp.zeros_like(guess),
        reachable(tolerance, middle, at) / 10,
        memory=_MAX_ITERATIONS - 1,
        max_steps=_MAX_ITERATIONS,
    )
    stages = guess + _each(B, whitened)
    # The resolvent damps the stiff part of the embedded estimate, as the flow damps the error.
    raw = P.rotate(h * _REAL * slope + combine(_EMBEDDED, stages))
    truncation = P.whiten(P.solve(raw[None].astype(complex))[0].real)
    # Only the size of the error counts, so what the iteration left may lie in any direction.
    unsolved = 3 * jnp.sqrt(jnp.sum(left**2))
    larger = jnp.sum(truncation**2) >= unsolved**2
    error = jnp.where(larger, truncation, unsolved / np.sqrt(y.size))
    return stages, matmul(B, error)


def implicit_stages(
    field: Field, potential: AbstractPotential, y: State, stages: Stages, h: Float[Array, ""]
) -> Stages:
    """The solved `stages`, with the derivative that keeps the stage equations true."""
    middle = frozen(y) + stages[STAGES // 2]
    B, at = middle[:, :-1], expectations_at(frozen(potential), middle)
    P = resolvent(middle, at, h * jnp.asarray(_EIGENVALUES))

    def whitening(residual: Stages) -> Stages:
        return -_precondition(P, residual)

    def colouring(whitened: Stages) -> Stages:
        return _each(B, whitened)

    def krylov(inner: Callable, outer: Callable) -> Callable:
        def solve(operator: Callable, rhs: Stages) -> Stages:
            target = inner(rhs)
            solution, left = anderson(
                lambda x: target - inner(operator(outer(x))),
                target,
                1e-8 * (size := jnp.sqrt(jnp.sum(target**2))),
                memory=2 * _MAX_ITERATIONS,
                max_steps=8 * _MAX_ITERATIONS,
            )
            # A derivative that could not be had must not pass for a number.
            return outer(solution) * jnp.where(jnp.sum(left**2) <= (1e-5 * size) ** 2, 1, jnp.nan)

        return solve

    def transposed(linear: Callable) -> Callable:
        return lambda x: jax.linear_transpose(linear, stages)(x)[0]

    def tangent_solve(operator: Callable, rhs: Stages) -> Stages:
        backward = krylov(transposed(colouring), transposed(whitening))
        return lax.custom_linear_solve(operator, rhs, krylov(whitening, colouring), backward)

    return lax.custom_root(lambda z: _defect(field, y, h, z), stages, lambda _, z: z, tangent_solve)
