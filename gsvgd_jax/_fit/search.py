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
from .._potentials.rules import is_tensor
from .._results import RESULTS, first_failure, require
from .history import History, empty, heading, remember
from .starts import TRIES, candidate, first_point
from .steps import (
    Move,
    Point,
    Scalar,
    Scale,
    Tangent,
    distance,
    energy_and_residual,
    halved,
    move,
    scale_of,
    totals,
)

Flag = Bool[Array, ""]
Count = Int[Array, ""]

_RUNAWAY, _HUGE = 1e40, 1e7
# While an entry of the residual is above this, natural steps do better than quasi-Newton ones.
_FAR = 30.0
# A Gaussian so much too wide blurs V's curvature, and would overshoot: it narrows before it moves.
_WIDE = 1e3
# Steps without a smaller residual, after which one that rounding or a kink can explain is final.
_PATIENCE = 6


class Iterate(NamedTuple):
    """A Gaussian and what one pass over V says of it. `left` is the residual's norm."""

    point: Point
    scale: Scale
    energy: Scalar
    residual: Tangent
    gradient: State
    left: Scalar


class Search(NamedTuple):
    """The best Gaussian so far, whose energy is inf before a start, and what the next step needs.

    That step is `h` times `heading`, and `ahead` is the norm of the heading before it was capped.
    `least` is the smallest residual yet, and `idle` counts the steps since. `blocked` rises with
    each step that meets a non-finite V, and falls slowly with the others.
    """

    best: Iterate
    heading: Tangent
    ahead: Scalar
    h: Scalar
    history: History
    straight: Flag
    least: Scalar
    idle: Count
    blocked: Count
    steps: Count
    converged: Flag
    stalled: Flag


def _judge(rule: AbstractPotential, old: Search, moved: Move) -> Search:
    """Accept or reject a move, and choose the next heading."""
    point, before = moved.point, old.best
    energy, residual = energy_and_residual(rule, point.state)
    gradient = point.inverse.T @ residual
    change = before.gradient - gradient
    whitened = point.state[:, :-1].T @ change
    in_cov = np.arange(len(change) + 1)[None, :] < len(change)
    diagonal = np.eye(len(change), len(change) + 1)
    square, far, wide, hoped, product, length = totals(
        residual**2,
        abs(residual) > _FAR,
        diagonal * residual > _WIDE,
        moved.fall * before.gradient,
        moved.fall * change,
        whitened * halved(whitened),
    )
    trial = Iterate(point, scale_of(point), energy, residual, gradient, jnp.sqrt(square))
    started, finite = jnp.isfinite(before.energy), jnp.isfinite(energy + square)
    # The change in energy drowns in rounding long before the residual does; then the trapezoid
    # rule on the two slopes judges the step.
    rise, noise = energy - before.energy, 1e-8 + 1e-11 * abs(energy) + 10 * trial.scale.rounding
    unresolved = (abs(rise) < noise) & (moved.stretch < 0.1)
    better = finite & jnp.where(unresolved, product < 2 * hoped, rise < 0)
    best = select(better, trial, before)

    # h damps a natural step as in Levenberg–Marquardt; this makes it 2, 4 or 16 times shorter.
    severity = jnp.where(finite, jnp.where(rise < abs(hoped), 1, 3), 15)
    shorter = old.h / (1 + severity * moved.curvature)
    h = jnp.where(better | ~started, jnp.minimum(4 * old.h, 1), shorter)
    near = (old.straight | (moved.stretch < 0.6)) & (far == 0)
    straight = jnp.where(better, near & (started | old.straight), old.straight & (h > 1e-3))
    history = remember(old.history, moved.fall, change, product, length, started & better)
    history = select(straight, history, empty(change))
    step = jnp.where(straight, heading(best.point, best.gradient, history), best.residual)
    squeeze = 10 * jnp.maximum(diagonal * residual, 0)
    step = jnp.where(better & (wide > 0), squeeze, step)
    # A straight step may at most halve a diagonal entry of L, which must stay positive.
    shrinkage = jnp.maximum(diagonal * step, 0)
    ahead, spread, worst = totals(step**2, in_cov * step**2, shrinkage**4)
    reach = jnp.sqrt(jnp.maximum(jnp.maximum(spread / 64, jnp.sqrt(worst)), 1))
    gained = better & (best.left < 0.9 * old.least)
    return old._replace(
        best=best,
        heading=step / jnp.where(straight, reach, 1),
        ahead=jnp.sqrt(ahead),
        h=h,
        history=history,
        straight=straight,
        least=jnp.where(gained, best.left, old.least),
        idle=jnp.where(gained, 0, old.idle + 1),
        blocked=jnp.where(finite, jnp.maximum(old.blocked - 1, 0), old.blocked + 10 * started),
        steps=old.steps + 1,
    )


def _lowest(potential: AbstractPotential) -> int:
    """The first rule to solve under.

    The coarsest tensor rule may put half its weight on the mean, and heavy tails look improper.
    """
    return int(is_tensor(potential.dim) and potential.num_levels > 2)


def _descend(
    potential: AbstractPotential, level: Level, first: Search, rtol: Scalar, max_steps: Count
) -> tuple[Search, Scalar]:
    """The optimum under one rule, and its distance from `first`, that of the rule before."""
    rule, exact = potential.at_level(level), potential.num_levels == 1
    origin = first.best.point

    def gap(at: Search) -> Scalar:
        if exact:
            return jnp.zeros(())
        return jnp.where(level > _lowest(potential), distance(at.best.point, origin), jnp.inf)

    def unfinished(at: Search) -> Flag:
        return (
            ~at.converged & ~at.stalled & (at.best.scale.extent < _RUNAWAY) & (at.steps < max_steps)
        )

    def step(old: Search) -> Search:
        # A refused step costs a pass, which only exact moments can afford.
        moved = move(old.best.point, old.h * old.heading, old.straight, reflect=not exact)
        tried = old.steps - first.steps
        point = select(jnp.isfinite(old.best.energy), moved.point, candidate(origin, tried))
        new = _judge(rule, old, moved._replace(point=point))
        left, ahead, patient = new.best.left, new.ahead, new.idle >= _PATIENCE
        # A rule that will be replaced needs only a rough optimum.
        final = (level == potential.num_levels - 1) | (gap(new) <= 2 * potential.tolerance)
        tolerance = jnp.where(final, rtol, potential.tolerance / 4)
        # Where the energy only levels off, the residual vanishes but the steps do not.
        converged = (left <= tolerance) & (ahead <= jnp.maximum(2 * tolerance, 1e-4))
        converged |= patient & (left <= jnp.maximum(new.best.scale.rounding, 1e-8)) & (ahead < 0.01)
        stuck = new.h * ahead < jnp.where(new.blocked > 1000, 1e-7, 1e-13) * jnp.minimum(left, 1)
        if not exact:
            # A kink in V leaves a jump in the discretised residual, which no step can close.
            stuck |= patient & (left < 0.1) & (new.h * ahead < 0.01 * left)
            converged |= stuck & (left <= potential.fit_tolerance)
        started = jnp.isfinite(new.best.energy)
        stalled = jnp.where(started, stuck, tried + 1 >= TRIES)
        return new._replace(converged=started & converged, stalled=stalled)

    no, inf = np.array(False), np.array(np.inf)
    fresh = first._replace(
        best=first.best._replace(energy=inf), least=inf, h=np.ones(()), converged=no, stalled=no
    )
    end = lax.while_loop(unfinished, step, fresh)
    return end, gap(end)


def search(
    potential: AbstractPotential, start: Gaussian | None, rtol: Scalar, max_steps: Count
) -> tuple[Search, Scalar, Level, RESULTS]:
    """The end of the search, its quadrature error, its rule, and its status."""
    point = first_point(potential, start)
    zero, flat, none = jnp.zeros(()), jnp.zeros_like(point.state), jnp.zeros((), int)
    no, unknown = jnp.array(False), Iterate(point, Scale(zero, zero, zero), zero, flat, flat, zero)
    first = Search(unknown, flat, zero, zero, empty(flat), no, zero, none, none, none, no, no)

    def attempt(level: Level, previous: tuple) -> tuple[tuple, Scalar]:
        end, gap = _descend(potential, level, previous[0], rtol, max_steps)
        # A finer rule can help with a kink, but not with a search that has run away or run out.
        at_kink = end.stalled & (end.blocked == 0) & (end.best.left < 1)
        return (end, gap), jnp.where(end.converged, gap, jnp.where(at_kink, jnp.inf, 0.0))

    aim = 2 * potential.tolerance
    (end, gap), _, level = refine(potential, attempt, aim, (first, zero), _lowest(potential))
    failed, stalled = ~end.converged, ~end.converged & end.stalled
    ran_away = (end.best.scale.extent > _HUGE) & (stalled | (end.steps >= 200))
    accepted = 2 * potential.fit_tolerance * math.sqrt(max(potential.dim, 10))
    result = first_failure(
        require(jnp.isfinite(end.best.energy) | (end.steps >= max_steps), RESULTS.fit_no_start),
        require(
            ~(failed & (ran_away | (end.best.scale.extent >= _RUNAWAY))), RESULTS.fit_unbounded
        ),
        require(~(stalled & (end.blocked > 0)), RESULTS.fit_off_support),
        require(~stalled, RESULTS.fit_stalled),
        require(~failed, RESULTS.fit_not_converged),
        require(gap <= accepted, RESULTS.quadrature_inaccurate),
    )
    return end, gap, level, result
