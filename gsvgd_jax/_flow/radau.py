"""A five-stage Radau IIA step at O(d³): solve Z = hA f(Y + Z), and end at Y + Z₅."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from .._control import frozen
from .._geometry import State, pack, reachable
from .._linalg import matmul
from .anderson import anderson
from .collocation import KNOTS, NODES, STAGES, TABLEAU, VANDERMONDE, combine, lagrange_weights
from .resolvent import AnyResolvent, Frame, resolvent
from .system import System

Stages = Float[Array, "5 d d+1"]

_MEMORY, _MAX_ITERATIONS = 7, 16
# The share of the tolerance that the stage equations may keep.
_UNSOLVED = 0.2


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
# The largest value, within a step, of the monic polynomial that vanishes at the knots.
_WIGGLE = np.abs(np.prod(np.linspace(0, 1, 101)[:, None] - KNOTS, axis=1)).max()


def _precondition(frame: Frame, P: AnyResolvent, defect: Stages) -> Stages:
    """About (I - hA ⊗ Df)⁻¹ A defect, whitened. Every matrix product is real."""
    parts = combine(_INTO @ TABLEAU, frame.whiten(defect))
    solved = P.solve(lax.complex(parts[:3], parts[3:]))
    return combine(_OUT, jnp.concatenate([solved.real, solved.imag]))


def _defect(system: System, y: State, h: Float[Array, ""], stages: Stages) -> Stages:
    """How far the slope of the stages' polynomial is from the field, at each stage."""
    return h * jax.vmap(system.velocity)(y[None] + stages) - combine(_INVERSE, stages)


def end_slope(stages: Float[Array, "5 *y"], h: Float[Array, ""]) -> Float[Array, "*y"]:
    """The field at the end of a step, read off its polynomial."""
    return combine(_INVERSE[-1], stages) / h


def constant_slope(slope: Float[Array, "*y"], h: Float[Array, ""]) -> Float[Array, "5 *y"]:
    """The stages of a straight line."""
    return combine(NODES[:, None], h * slope[None])


def radau_step(
    system: System,
    y: State,
    slope: State,
    last: Stages,
    ratio: Float[Array, ""],
    h: Float[Array, ""],
    tolerance: Float[ArrayLike, ""],
) -> tuple[Stages, State]:
    """The stages of a step from y, and an estimate of its error.

    `last` holds the stages of the step before, and `ratio` is h over that step's size.
    """
    weights = jax.vmap(lagrange_weights)(1 + ratio * NODES)
    guess = combine(weights[:, 1:], last) - last[-1:]
    middle = y + guess[STAGES // 2]
    at = system.expectations(middle)
    frame, P = resolvent(system, y[None] + guess, at, h * jnp.asarray(_EIGENVALUES))

    def correction(whitened: Stages) -> Stages:
        return _precondition(frame, P, _defect(system, y, h, guess + frame.colour(whitened)))

    aim = _UNSOLVED * reachable(tolerance, middle, at)
    whitened, left = anderson(
        correction, jnp.zeros_like(guess), aim, memory=_MEMORY, max_steps=_MAX_ITERATIONS
    )
    stages = guess + frame.colour(whitened)
    # The resolvent damps the stiff part of the embedded estimate, as the flow damps the error.
    raw = h * _REAL * slope + combine(_EMBEDDED, stages)
    raw = matmul(matmul(frame.root_inverse, raw), frame.inverses[STAGES // 2])
    # That estimate is of a formula ten times worse than the step's polynomial.
    truncation = P.first().solve(raw[None].astype(complex))[0].real / 10
    # Between the knots nothing damps the error. The miss of the guess gives the sixth derivative.
    miss = matmul(frame.root_inverse, stages[-1] - guess[-1])
    between = miss * _WIGGLE * ratio**6 / jnp.prod(1 + ratio - KNOTS)
    # The Frobenius norm is about √d times the spectral one.
    size = jnp.sqrt(jnp.maximum(jnp.sum(truncation**2), jnp.sum(between**2) / 2) / len(y))
    unsolved = jnp.sqrt(jnp.sum(left**2))
    size = jnp.maximum(size, jnp.where(unsolved <= aim, 0, unsolved / _UNSOLVED))
    # Only the size of the error counts, so it may lie in any direction.
    return stages, pack(jnp.zeros(len(y)), frame.root * size / np.sqrt(len(y)))


def implicit_stages(system: System, y: State, stages: Stages, h: Float[Array, ""]) -> Stages:
    """The solved `stages`, with the derivative that keeps the stage equations true."""
    fixed, states = frozen(system), frozen(y)[None] + stages
    at = fixed.expectations(states[STAGES // 2])
    frame, P = resolvent(fixed, states, at, h * jnp.asarray(_EIGENVALUES))
    colouring = frame.colour

    def whitening(defect: Stages) -> Stages:
        return -_precondition(frame, P, defect)

    def krylov(inner: Callable, outer: Callable) -> Callable:
        def solve(operator: Callable, rhs: Stages) -> Stages:
            target = inner(rhs)
            solution, left = anderson(
                lambda x: target - inner(operator(outer(x))),
                target,
                1e-7 * (size := jnp.sqrt(jnp.sum(target**2))),
                memory=10,
                max_steps=96,
            )
            # A derivative that could not be had must not pass for a number.
            return outer(solution) * jnp.where(jnp.sum(left**2) <= (1e-5 * size) ** 2, 1, jnp.nan)

        return solve

    def transposed(linear: Callable) -> Callable:
        return lambda x: jax.linear_transpose(linear, stages)(x)[0]

    def tangent_solve(operator: Callable, rhs: Stages) -> Stages:
        backward = krylov(transposed(colouring), transposed(whitening))
        return lax.custom_linear_solve(operator, rhs, krylov(whitening, colouring), backward)

    return lax.custom_root(
        lambda z: _defect(system, y, h, z), stages, lambda _, z: z, tangent_solve
    )
