"""The search for ρ*: a start, then steps until the residual is small, on ever finer rules."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from .._control import select
from .._gaussian import Gaussian
from .._geometry import State
from .._potentials.base import AbstractPotential
from .._potentials.levels import Level, refine
from .._results import RESULTS, first_failure, require
from .history import MEMORY, History, heading, remember
from .starts import TRIES, candidate, first_point
from .steps import Move, Point, Scalar, Tangent, distance, energy_and_residual, move, rounding, size

Flag, Count = Bool[Array, ""], Int[Array, ""]

_RUNAWAY, _HUGE = 1e40, 1e7
# While an entry of LᵀΓL is above this, natural steps do better than quasi-Newton ones.
_FAR = 30.0
# Steps without a smaller residual, after which one that rounding or a kink can explain is final.
_PATIENCE = 6


class Search(NamedTuple):
    """The best Gaussian so far, and what the next step needs. `energy` is inf before a start.

    `least` is the smallest residual yet, and `idle` counts the steps since. `blocked` rises with
    each step that meets a non-finite V, and falls slowly with the others.
    """

    point: Point
    energy: Scalar
    residual: Tangent
    gradient: State
    heading: Tangent
    h: Scalar
    history: History
    straight: Flag
    least: Scalar
    idle: Count
    blocked: Count
    steps: Count
    converged: Flag
    stalled: Flag


def _propose(at: Search) -> Move:
    # A straight step may at most halve a diagonal entry of L, which must stay positive.
    excess = at.heading[:, :-1]
    reach = jnp.maximum(jnp.maximum(size(excess) / 8, jnp.diagonal(excess).max()), 1)
    return move(at.point, at.h / jnp.where(at.straight, reach, 1) * at.heading, at.straight)


def _judge(rule: AbstractPotential, old: Search, moved: Move) -> Search:
    """Accept or reject a move, and choose the next heading."""
    energy, residual = energy_and_residual(rule, moved.point.state)
    gradient = moved.point.inverse.T @ residual
    started, finite = jnp.isfinite(old.energy), jnp.isfinite(energy + size(residual))
    rise, hoped = energy - old.energy, jnp.sum(moved.fall * old.gradient)
    # The change in energy drowns in rounding long before the residual does; then the trapezoid
    # rule on the two slopes judges the step.
    noise = 10 * (1e-9 + 1e-12 * abs(energy) + rounding(moved.point))
    unresolved = (abs(rise) < noise) & (moved.stretch < 0.1)
    better = finite & jnp.where(unresolved, hoped + jnp.sum(moved.fall * gradient) > 0, rise < 0)

    # An h below 1 damps a natural step as in Levenberg–Marquardt; this makes it 2 or 4 times shorter.
    shorter = old.h / (1 + jnp.where(rise < abs(hoped), 1, 3) * jnp.fmax(moved.curvature, 1e-15))
    h = jnp.where(better | ~started, jnp.minimum(4 * old.h, 1), shorter)
    near = (old.straight | (moved.stretch < 0.6)) & (abs(residual[:, :-1]).max() < _FAR)
    straight = jnp.where(
        started, jnp.where(better, near, old.straight & (h > 1e-3)), old.straight
    )
    history = remember(old.history, moved.fall, old.gradient - gradient, started & better)
    history = jnp.where(straight, history, 0.0)
    best = select(better, (moved.point, energy, residual, gradient), old[:4])
    point, _, residual, gradient = best
    gained = better & (size(residual) < 0.9 * old.least)
    return Search(
        *best,
        heading=jnp.where(straight, heading(point, gradient, history), residual),
        h=h,
        history=history,
        straight=straight,
        least=jnp.where(gained, size(residual), old.least),
        idle=jnp.where(gained, 0, old.idle + 1),
        blocked=jnp.where(finite, jnp.maximum(old.blocked - 1, 0), old.blocked + 10 * started),
        steps=old.steps + 1,
        converged=old.converged,
        stalled=old.stalled,
    )


def _extent(at: Search) -> Scalar:
    return jnp.abs(at.point.state).max()


def _descend(
    potential: AbstractPotential, level: Level, first: Search, rtol: Scalar, max_steps: Count
) -> tuple[Search, Scalar]:
    """The optimum under one rule, and its distance from `first`, that of the rule before."""
    rule, exact = potential.at_level(level), potential.num_levels == 1

    def gap(at: Search) -> Scalar:
        if exact:
            return jnp.zeros(())
        return jnp.where(level > 0, distance(at.point, first.point), jnp.inf)

    def unfinished(at: Search) -> Flag:
        return ~at.converged & ~at.stalled & (_extent(at) < _RUNAWAY) & (at.steps < max_steps)

    def step(old: Search) -> Search:
        moved, tried = _propose(old), old.steps - first.steps
        point = select(jnp.isfinite(old.energy), moved.point, candidate(first.point, tried))
        new = _judge(rule, old, moved._replace(point=point))
        left, ahead, patient = size(new.residual), size(new.heading), new.idle >= _PATIENCE
        # A rule that will be replaced needs only a rough optimum.
        final = (level == potential.num_levels - 1) | (gap(new) <= 2 * potential.tolerance)
        tolerance = jnp.where(final, rtol, potential.tolerance / 4)
        # Where the energy only levels off, the residual vanishes but the steps do not.
        converged = (left <= tolerance) & (ahead <= jnp.maximum(2 * tolerance, 1e-4))
        converged |= patient & (left <= jnp.maximum(rounding(new.point), 1e-8)) & (ahead < 0.01)
        stuck = (new.h * ahead < 1e-13 * jnp.minimum(left, 1)) | (new.blocked > 1000)
        if not exact:
            # A kink in V leaves a jump in the discretised residual, which no step can close.
            stuck |= patient & (left < 0.1) & (new.h * ahead < 0.01 * left)
            converged |= stuck & (left <= potential.fit_tolerance)
        started = jnp.isfinite(new.energy)
        stalled = jnp.where(started, stuck, tried + 1 >= TRIES)
        return new._replace(converged=started & converged, stalled=stalled)

    no, inf = np.array(False), np.array(np.inf)
    fresh = first._replace(energy=inf, least=inf, h=np.ones(()), converged=no, stalled=no)
    end = lax.while_loop(unfinished, step, fresh)
    return end, gap(end)


def search(
    potential: AbstractPotential, start: Gaussian | None, rtol: Scalar, max_steps: Count
) -> tuple[Search, Scalar, Level, RESULTS]:
    """The end of the search, its quadrature error, its rule, and its status."""
    point = first_point(potential, start)
    zero, flat, none = jnp.zeros(()), jnp.zeros_like(point.state), jnp.zeros((), int)
    history, no = jnp.zeros((MEMORY, 2, *flat.shape)), jnp.array(False)
    first = Search(point, zero, flat, flat, flat, zero, history, no, zero, none, none, none, no, no)

    def attempt(level: Level, previous: tuple) -> tuple[tuple, Scalar]:
        end, gap = _descend(potential, level, previous[0], rtol, max_steps)
        # A finer rule can help with a kink, but not with a search that has run away or run out.
        at_kink = end.stalled & (end.blocked == 0) & (size(end.residual) < 1)
        return (end, gap), jnp.where(end.converged, gap, jnp.where(at_kink, jnp.inf, 0.0))

    (end, gap), _, level = refine(potential, attempt, 2 * potential.tolerance, (first, zero))
    failed, stalled = ~end.converged, ~end.converged & end.stalled
    ran_away = (_extent(end) > _HUGE) & (stalled | (end.steps >= 200))
    accepted = 2 * potential.fit_tolerance * math.sqrt(max(potential.dim, 10))
    result = first_failure(
        require(jnp.isfinite(end.energy) | (end.steps >= max_steps), RESULTS.fit_no_start),
        require(~(failed & (ran_away | (_extent(end) >= _RUNAWAY))), RESULTS.fit_unbounded),
        require(~(stalled & (end.blocked > 0)), RESULTS.fit_off_support),
        require(~stalled, RESULTS.fit_stalled),
        require(~failed, RESULTS.fit_not_converged),
        require(gap <= accepted, RESULTS.quadrature_inaccurate),
    )
    return end, gap, level, result
