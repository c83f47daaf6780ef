"""The search for ρ*: a start, then steps until the residual is small, on ever finer rules."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Bool, Float, Int

from .._control import select
from .._gaussian import Gaussian
from .._geometry import pack, reachable, unpack
from .._potentials.base import AbstractPotential, Expectations
from .._potentials.levels import Level, refine
from .._results import RESULTS, first_failure, require
from .steps import (
    MEMORY,
    History,
    Point,
    Scalar,
    Tangent,
    direction,
    distance,
    energy_and_residual,
    fisher,
    move,
    remember,
    size,
)

Flag, Count = Bool[Array, ""], Int[Array, ""]

# Wide starts overflow where V grows fast; a narrow one costs only a pass or two.
_START_SCALE = 1e-3
_NARROWINGS = (1.0, 0.25, 1e-3, 1e-9)
_RUNAWAY = 1e40
# Steps without a smaller residual, after which one that rounding can explain is final.
_PATIENCE = 4


class Search(NamedTuple):
    """The best Gaussian so far, and what the next step needs. `energy` is inf before a start."""

    point: Point
    energy: Scalar
    residual: Tangent
    heading: Tangent
    h: Scalar
    history: History
    least: Scalar
    idle: Count
    blocked: Count
    steps: Count
    converged: Flag
    stalled: Flag


def _detours(dim: int) -> np.ndarray:
    """Shifts of the mean to try where V is not finite: along the diagonal, then scattered."""
    scales = np.array([1, 0.5, 0.1, 3, 10, 100, 1e3, 1e4, 1e6])[:, None, None]
    rng = np.random.default_rng(0)
    # Unequal entries avoid the places where two parameters coincide.
    rising = np.linspace(1, 1.5, dim)
    patterns = np.stack([rising, -rising, rising[::-1], *rng.uniform(-2, 2, (5, dim))])
    return (scales * patterns).reshape(-1, dim)


def _candidate(first: Point, index: Count) -> Point:
    """The start to try after `index` have failed: `first`, then narrower, then elsewhere."""
    mean, factor = unpack(first.state)
    detours = _detours(len(mean))
    shifts = jnp.asarray(np.concatenate([np.zeros((len(_NARROWINGS), len(mean))), detours]))
    width = jnp.asarray(np.concatenate([_NARROWINGS, np.full(len(detours), 0.1)]))[index]
    return Point(pack(mean + shifts[index], width * factor), first.inverse / width)


def _step(rule: AbstractPotential, old: Search, trial: Point, taken: Tangent) -> Search:
    """Judge `trial`, and choose the next step."""
    energy, residual = energy_and_residual(rule, trial.state)
    started, finite = jnp.isfinite(old.energy), jnp.isfinite(energy + size(residual))
    # The change in energy drowns in rounding long before the residual does; then the trapezoid
    # rule on the two slopes judges the step.
    noise = 10 * _rounding(1e-12 * (1 + abs(energy)), trial)
    unresolved = (abs(energy - old.energy) < noise) & (size(taken) < 0.1)
    declines = fisher(taken, old.residual + residual) > 0
    better = finite & jnp.where(unresolved, declines, energy < old.energy)

    # Curvature carries over between the two frames only if they are alike.
    local = started & finite & (size(taken[:, :-1]) < LOCAL)
    history = jnp.where(local, remember(old.history, taken, old.residual - residual), old.history)
    forget = started & jnp.where(better, ~local, old.h < 0.2)
    history = jnp.where(forget, 0.0, history)
    h = jnp.where(better, jnp.minimum(GROW * old.h, 1), old.h / jnp.where(finite, 2, 4))
    point, energy, residual = select(better, (trial, energy, residual), old[:3])
    gained = size(residual) < 0.9 * old.least
    return old._replace(
        point=point,
        energy=energy,
        residual=residual,
        heading=direction(residual, history),
        h=jnp.where(started, h, 1.0),
        history=history,
        least=jnp.where(better & gained, size(residual), old.least),
        idle=jnp.where(better & gained, 0, old.idle + 1),
        blocked=jnp.where(finite, jnp.maximum(old.blocked - 1, 0), 10),
        steps=old.steps + 1,
    )

import os
LOCAL=float(os.environ.get("LOCAL",1)); GROW=float(os.environ.get("GROW",4))

def _rounding(tolerance: Scalar | float, at: Point) -> Scalar:
    """`tolerance`, or the most that rounding can put in the residual near ρ*, where Γ = Σ⁻¹."""
    precision = at.inverse.T @ at.inverse
    return reachable(tolerance, at.state, Expectations(precision[0, 0], precision[0], precision))


def _bounded(at: Search) -> Flag:
    return jnp.abs(at.point.state).max() < _RUNAWAY


def _descend(
    potential: AbstractPotential, level: Level, first: Search, rtol: Scalar, max_steps: Count
) -> tuple[Search, Scalar]:
    """The optimum under one rule, and its distance from `first`, that of the rule before."""
    rule, exact = potential.at_level(level), potential.num_levels == 1
    tries = len(_NARROWINGS) + len(_detours(potential.dim))

    def gap(at: Search) -> Scalar:
        if exact:
            return jnp.zeros(())
        return jnp.where(level > 0, distance(at.point, first.point), jnp.inf)

    def unfinished(at: Search) -> Flag:
        return ~at.converged & ~at.stalled & _bounded(at) & (at.steps < max_steps)

    def step(old: Search) -> Search:
        index = old.steps - first.steps
        started = jnp.isfinite(old.energy)
        moved, taken = move(old.point, old.h * old.heading)
        trial = select(started, moved, _candidate(first.point, jnp.minimum(index, tries - 1)))
        new = _step(rule, old, trial, taken)
        left, ahead = size(new.residual), size(new.heading)
        # A rule that will be replaced needs only a rough optimum.
        final = (level == potential.num_levels - 1) | (gap(new) <= 2 * potential.tolerance)
        tolerance = jnp.where(final, rtol, potential.tolerance / 4)
        reached = (left <= tolerance) & (ahead <= jnp.maximum(2 * tolerance, final * 1e-4))
        at_floor = (new.idle >= _PATIENCE) & (left <= _rounding(1e-7, new.point)) & (ahead < 0.01)
        stuck = new.h * ahead < jnp.where(left < 0.1, 1e-4 * left, 1e-13)
        # A kink in V leaves a jump in the discretised residual, which no step can close.
        at_kink = stuck & (left <= potential.fit_tolerance)
        started = jnp.isfinite(new.energy)
        return new._replace(
            converged=started & (reached | at_floor | at_kink),
            stalled=jnp.where(started, stuck, index + 1 >= tries),
        )

    no, inf = jnp.array(False), jnp.array(jnp.inf, float)
    fresh = first._replace(energy=inf, least=inf, converged=no, stalled=no)
    end = lax.while_loop(unfinished, step, fresh)
    return end, gap(end)


def _first_point(potential: AbstractPotential, start: Gaussian | None) -> Point:
    identity = jnp.eye(potential.dim)
    if start is not None:
        factor = start.root
        return Point(pack(start.mean, factor), solve_triangular(factor, identity, lower=True))
    guess = None if potential.layout is None else potential.layout.guess
    mean = jnp.zeros(potential.dim) if guess is None else guess
    if potential.num_levels > 1:
        # A symmetric rule would straddle a pole at the mean, and never leave it.
        mean += jnp.where(jnp.isfinite(potential(mean)), 0.0, _detours(potential.dim)[0])
    return Point(pack(mean, _START_SCALE * identity), identity / _START_SCALE)


def search(
    potential: AbstractPotential, start: Gaussian | None, rtol: Scalar, max_steps: Count
) -> tuple[Search, Float[Array, ""], Level, RESULTS]:
    """The end of the search, its quadrature error, its rule, and its status."""
    point = _first_point(potential, start)
    zero, still, none = jnp.zeros(()), jnp.zeros_like(point.state), jnp.zeros((), int)
    history, no = jnp.zeros((MEMORY, 2, *still.shape)), jnp.array(False)
    first = Search(point, zero, still, still, zero + 1, history, zero, none, none, none, no, no)

    def attempt(level: Level, previous: tuple) -> tuple[tuple, Scalar]:
        end, gap = _descend(potential, level, previous[0], rtol, max_steps)
        # A finer rule can help with a kink, but not with a search that has run away or run out.
        hopeful = _bounded(end) & jnp.isfinite(end.energy) & (end.steps < max_steps)
        kink = end.stalled & (size(end.residual) < 1)
        return (end, gap), jnp.where(hopeful, jnp.where(end.converged, gap, jnp.where(kink, jnp.inf, 0)), 0.0)

    (end, gap), _, level = refine(potential, attempt, 2 * potential.tolerance, (first, zero))
    huge = jnp.abs(end.point.state).max() > 1e7
    ran_away = ~_bounded(end) | (~end.converged & huge & (end.stalled | (end.steps >= 200)))
    accepted = 2 * potential.fit_tolerance * math.sqrt(max(potential.dim, 10))
    result = first_failure(
        require(jnp.isfinite(end.energy) | ~end.stalled, RESULTS.fit_no_start),
        require(~ran_away, RESULTS.fit_unbounded),
        require(end.converged | ~end.stalled | (end.blocked == 0), RESULTS.fit_off_support),
        require(end.converged | ~end.stalled, RESULTS.fit_stalled),
        require(end.converged, RESULTS.fit_not_converged),
        require(gap <= accepted, RESULTS.quadrature_inaccurate),
    )
    return end, gap, level, result
