"""The sampled engine: Newton on ψ with fresh quasi-random points, as many as `rtol` needs.

It works in any dimension and never leaves the device. Each pass estimates the objective on several
independent shifts, whose spread gives the noise. The objective at any ψ overstates h by about
gᵀH⁻¹g / 2, with g the cells' excess mass. That gap is estimated from the g of two independent
halves, so that their noise does not bias it, and is subtracted.
"""

import math, os
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._control import select
from .._results import RESULTS, first_failure, require
from .laplacian import blocks_of, solve_laplacian
from .lattice import CHUNK, Lattice, draw_shifts, lattice
from .problem import Goal, Matching, PerSite, Points, Scalar
from .rays import estimate_faces
from .search import locate
from .sites import Sites

_GROUPS = 8
_POINTS_PER_SITE = int(os.environ.get("PPS",32))
# Student's t at 7 degrees of freedom is 3.5 for 99%; the rest allows for stopping on a lucky pass.
_COVERAGE = 3.8
# How far the gap may be off, given that H is estimated and the objective is not quadratic.
_MODEL_ERROR = 0.35
_MAX_STEPS = 150
_MAX_SCORES = 2.0**39


class _Pass(NamedTuple):
    objectives: Float[Array, " groups"]
    masses: Float[Array, "groups N"]
    moments: Points


def _sweep(sites: Sites, psi: PerSite, curvature: Float[Array, " d"], rule: Lattice) -> _Pass:
    """One pass over the rule, under each of its shifts."""
    count, dim = sites.y.shape
    group = jnp.repeat(jnp.arange(_GROUPS, dtype=jnp.int32), CHUNK)
    # Sampling wider and weighting makes the integrand periodic, as a lattice wants. In many
    # dimensions the weights would cost more than that gains.
    width = 1 + 0.35 * min(1, (5 / dim) ** 2)

    def add(index: Int[Array, ""], carry: tuple) -> tuple:
        # Points come from the carry, or XLA would make them again inside each of their uses.
        (plain, real), totals, masses, moments = carry
        z = width * plain
        best, owner = locate(sites.y, psi, z)
        weight = jnp.exp((1 - width**2) * sum(plain**2) / 2) * real
        # The maximum is close to a quadratic, whose mean is known.
        residual = best - sum(curvature[:, None] * (z**2 - 1)) / 2
        return (
            rule.chunk(index + 1),
            totals + weight * residual,
            masses.at[group * count + owner].add(weight),
            moments.at[owner].add((weight[None, :] * z).T),
        )

    blank = jnp.zeros(len(group)), jnp.zeros(_GROUPS * count), jnp.zeros((count, dim))
    start = rule.chunk(jnp.zeros((), int)), *blank
    _, totals, masses, moments = lax.fori_loop(0, rule.chunks, add, start)
    masses = masses.reshape(_GROUPS, count)
    weights = masses.sum(axis=1)
    objectives = totals.reshape(_GROUPS, -1).sum(axis=1) / weights
    return _Pass(objectives, masses / weights[:, None], moments / weights.sum())


class _Iterate(NamedTuple):
    """An accepted ψ, its Newton step, and the estimate of h that came with them."""

    psi: PerSite
    step: PerSite
    objective: Scalar
    noise: Scalar
    h: Scalar
    error: Scalar
    moments: Points
    curvature: Float[Array, " d"]
    chunks: Int[Array, ""]
    hopeless: Bool[Array, ""]


def match_by_sampling(sites: Sites, goal: Goal, guess: PerSite, key: PRNGKeyArray) -> Matching:
    """Solve from `guess`."""
    count, dim = sites.y.shape
    blocks = blocks_of(sites)
    fewest = -(-_POINTS_PER_SITE * count // (_GROUPS * CHUNK))
    most = 1 << int(math.log2(_MAX_SCORES / (_GROUPS * CHUNK * (count + 64) * (1 + dim / 4))))

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        at, _, steps = carry
        return (at.error > goal.budget(at.h)) & ~at.hopeless & (steps < _MAX_STEPS)

    def attempt(carry: tuple[_Iterate, Scalar, Int[Array, ""]]) -> tuple:
        at, length, steps = carry
        psi = sites.normalise(at.psi + length * at.step)
        shifts = draw_shifts(jax.random.fold_in(key, steps), dim, _GROUPS + 1)
        rule = lattice(at.chunks, shifts[..., 1:])
        objectives, masses, moments = _sweep(sites, psi, at.curvature, rule)
        faces, doubt = estimate_faces(sites, psi, masses.mean(axis=0), shifts[..., :1])

        excess = masses - sites.weights[None, :]
        halves = excess.reshape(2, -1, count).mean(axis=1).T
        solved = solve_laplacian(faces, sites, blocks, halves)
        step = solved.mean(axis=1)
        gap = (halves[:, 0] @ solved[:, 1] + halves[:, 1] @ solved[:, 0]) / 4
        # What the noise in g will leave of the gap after this step.
        jitter = jnp.maximum(halves.mean(axis=1) @ step / 2 - gap, 0)
        objective, h = objectives.mean(), objectives.mean() - gap
        noise = jnp.std(objectives - excess @ step, ddof=1) / math.sqrt(_GROUPS)
        error = jnp.hypot(_COVERAGE * noise, _MODEL_ERROR * (abs(gap) + jitter / 2) + doubt / 2)
        moments = moments + faces.moment_change(step)

        budget = jnp.maximum(goal.budget(h), 1e-16)
        floor = jnp.hypot(_COVERAGE * noise, _MODEL_ERROR * 1.5 * jitter) / budget
        # A step leaves about a tenth of the gap. While that is large, more points are wasted; and
        # a pass can only be the last if the one before left little.
        left = _MODEL_ERROR * (0.1 * gap + jitter) / budget
        wanted = jnp.clip((floor / 0.85) ** (1 / min(1.2, 0.4 + 2.2 / dim)), 1, 32)
        ready = (left < 3) | (gap < 3 * (jitter + noise))
        growth = jnp.where(left < 0.7, wanted, jnp.minimum(wanted, jnp.sqrt(wanted) * 0.8))
        growth = jnp.where(ready & (floor > 0.85) | (gap < 2 * jitter), jnp.maximum(growth, 1.3), 1)
        chunks = jnp.ceil(growth * rule.chunks).astype(int)
        hopeless = ready & (at.chunks * floor > 4 * most) | (at.chunks == most) & (floor > 1.5)
        # By Stein's lemma, these are the best coefficients for the quadratic.
        curvature = jnp.sum(moments * sites.y, axis=0)
        new = _Iterate(
            psi,
            step,
            objective,
            jnp.std(objectives, ddof=1) / math.sqrt(_GROUPS),
            h,
            error,
            moments,
            curvature,
            jnp.minimum(chunks, most),
            hopeless,
        )
        accepted = (objective < at.objective + 3 * (new.noise + at.noise)) & jnp.isfinite(error)
        if os.environ.get("DBG"): jax.debug.print("{} len {:.2f} n {} gap {:.2f} jit {:.2f} noise {:.2f} doubt {:.2f} obj {:.2f} acc {}", steps,length,at.chunks,gap/budget,jitter/budget,noise/budget,doubt/budget,(objective-at.objective)/budget,accepted)
        length = jnp.where(accepted, jnp.minimum(2 * length, 1.0), length / 3)
        return select(accepted, new, at), length, steps + 1

    zero, infinity = jnp.zeros(()), jnp.array(jnp.inf, float)
    start = _Iterate(
        guess,
        jnp.zeros(count),
        infinity,
        zero,
        zero,
        infinity,
        jnp.zeros_like(sites.y),
        sites.spreads * math.sqrt(1 - count ** (-2 / dim)),
        jnp.array(fewest, int),
        jnp.array(False),
    )
    end, _, steps = lax.while_loop(unfinished, attempt, (start, zero + 1, jnp.zeros((), int)))
    converged = end.error <= goal.budget(end.h)
    result = first_failure(
        require(converged | ~end.hopeless, RESULTS.transport_too_costly),
        require(converged, RESULTS.transport_not_converged),
    )
    psi = sites.normalise(end.psi + end.step)
    return Matching(end.h, end.error, psi, end.moments, steps, result)
