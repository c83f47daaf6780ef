"""The sampled engine: Newton on ψ with fresh quasi-random points, as many as `rtol` needs.

It works in any dimension and never leaves the device. Each pass estimates the objective on several
independent shifts, whose spread gives the noise. The objective at any ψ overstates h by about
gᵀH⁻¹g / 2, with g the cells' excess mass. That gap is estimated from the g of two independent
halves, so that their noise does not bias it, and is subtracted.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._control import select
from .._results import RESULTS, first_failure, require
from .laplacian import blocks_of, solve_laplacian
from .lattice import CHUNK, lattice
from .problem import Goal, Matching, PerSite, Points, Scalar
from .rays import estimate_faces
from .search import SINGLE_ERROR
from .sites import Sites
from .sweep import sweep

_POINTS_PER_SITE = 32
# For each number of groups: Student's t for 99%, and a little for stopping on a lucky pass.
_COVERAGE = {8: 4.0, 16: 3.25}
# How far the gap may be off, given that H is estimated and the objective is not quadratic.
_MODEL_ERROR = 0.35
# A solve that is slow to converge may have cells too thin for float32.
_SINGLE_STEPS, _MAX_STEPS = 8, 150
_MAX_SCORES = 2.0**39


class _Estimate(NamedTuple):
    """h, with the allowances for its noise and its bias, and the work behind it."""

    h: Scalar
    noise: Scalar
    bias: Scalar
    weight: Scalar

    @property
    def error(self) -> Scalar:
        return jnp.hypot(self.noise, self.bias)

    def pooled(self, earlier: "_Estimate") -> "_Estimate":
        """Both estimates together, if that is better than this one alone."""
        new = self.weight / (self.weight + earlier.weight)
        old = 1 - new
        both = _Estimate(
            new * self.h + old * earlier.h,
            jnp.hypot(new * self.noise, old * earlier.noise),
            new * self.bias + old * earlier.bias,
            self.weight + earlier.weight,
        )
        return select(both.error < self.error, both, self)


class _Iterate(NamedTuple):
    """An accepted ψ, its Newton step, and what its pass measured."""

    psi: PerSite
    step: PerSite
    objective: Scalar
    scatter: Scalar  # the standard error of the objective
    estimate: _Estimate
    moments: Points
    curvature: Float[Array, " d"]
    needed: Scalar  # how many chunks would bring the noise within the budget
    chunks: Scalar  # how many the next pass takes


def match_by_sampling(
    sites: Sites, goal: Goal, guess: PerSite, effort: Scalar, key: PRNGKeyArray
) -> Matching:
    """Solve from `guess`. A good guess comes with the `effort` that its own solve needed."""
    count, dim = sites.y.shape
    blocks = blocks_of(sites)
    # The fewer the dimensions, the more a lattice gains from being plain, and from being large.
    side, groups = (1, 8) if dim <= 5 else (8, 16)
    fewest = max(math.ceil(_POINTS_PER_SITE * count / (groups * CHUNK)), side // 4)
    most = _MAX_SCORES / (groups * CHUNK * (count + 64) * (1 + dim / 4))
    # The noise falls as chunks^-order.
    order = min(1.1, 0.4 + 2 / dim)

    def unfinished(carry: tuple[_Iterate, Scalar, Int[Array, ""]]) -> Bool[Array, ""]:
        at, _, steps = carry
        is_open = ~(at.estimate.error <= goal.budget(at.estimate.h))
        return is_open & (at.chunks <= most) & (steps < _MAX_STEPS)

    def attempt(carry: tuple[_Iterate, Scalar, Int[Array, ""]]) -> tuple:
        at, length, steps = carry
        psi = sites.normalise(at.psi + length * at.step)
        shifts = jax.random.uniform(jax.random.fold_in(key, steps), (dim, groups + 2))
        rule = lattice(jnp.round(at.chunks).astype(int), shifts[:, 1:], side)
        # Before the first pass, the quadratic gives a guess at h.
        likely = jnp.where(at.estimate.weight > 0, at.estimate.h, at.curvature.sum())
        double = (goal.budget(likely) < 4 * SINGLE_ERROR) | (steps >= _SINGLE_STEPS)
        objectives, masses, moments = sweep(sites, psi, at.curvature, rule, double)
        faces, doubt = estimate_faces(sites, psi, masses.mean(axis=0), shifts[:, :2], double)

        excess = masses - sites.weights[None, :]
        halves = excess.reshape(2, -1, count).mean(axis=1).T
        solved = solve_laplacian(faces, sites, blocks, halves)
        step = solved.mean(axis=1)
        gap = (halves[:, 0] @ solved[:, 1] + halves[:, 1] @ solved[:, 0]) / 4
        # The part of the step's predicted gain that is only the noise in g.
        jitter = jnp.maximum(halves.mean(axis=1) @ step / 2 - gap, 1e-300)
        noise = jnp.std(objectives - excess @ step, ddof=1) / math.sqrt(groups)
        margin = _COVERAGE[groups] * noise
        bias = _MODEL_ERROR * (abs(gap) + jitter / 2) + doubt / 2 + ~double * SINGLE_ERROR
        chunks = rule.chunks.astype(float)
        estimate = _Estimate(objectives.mean() - gap, margin, bias, chunks ** (2 * order))
        moments = moments + faces.moment_change(step)

        # A noisy step is shortened, as a Wiener filter would. It then leaves this much bias.
        trust = jnp.clip(gap / (abs(gap) + jitter), 0.2, 1)
        budget = jnp.maximum(goal.budget(estimate.h), 1e-16)
        left = _MODEL_ERROR * (0.1 * abs(gap) + trust * jitter) / budget
        floor = jnp.hypot(margin, _MODEL_ERROR * jitter) / budget
        # So few groups give a rough figure, so it is blended with the last one.
        needed = chunks * (floor / 0.85) ** (1 / order)
        needed = jnp.where(at.needed > 0, needed**0.7 * at.needed**0.3, needed)
        # While the gap dwarfs the noise more points are wasted, and a pass can only be the last
        # if the one before left little.
        following = jnp.where(left < 0.8, needed, 0.9 * jnp.sqrt(needed * chunks))
        following = jnp.clip(following, chunks * jnp.where(gap < jitter, 1.3, 1), 32 * chunks)
        following = jnp.where((left < 3) | (gap < 3 * (jitter + noise)), following, chunks)
        # Even at the best possible rate, some tolerances are out of reach.
        following = jnp.where(chunks * floor > 4 * most, jnp.inf, following)

        objective, scatter = objectives.mean(), jnp.std(objectives, ddof=1) / math.sqrt(groups)
        # By Stein's lemma, these are the best coefficients for the quadratic.
        curvature = jnp.sum(moments * sites.y, axis=0)
        pooled = estimate.pooled(at.estimate)
        new = _Iterate(
            psi, trust * step, objective, scatter, pooled, moments, curvature, needed, following
        )
        # If ever shorter steps are refused, it is the accepted pass that was lucky.
        descended = objective < at.objective + 4 * (scatter + at.scatter) / length**0.25
        accepted = descended & jnp.isfinite(estimate.error)
        length = jnp.where(accepted | (steps == 0), jnp.minimum(2 * length, 1.0), length / 3)
        # A guess that does worse than the Bures map's bound gives way to the plain start.
        restart = ~accepted & (steps == 0)
        plain = start._replace(step=0 * start.step, objective=infinity, chunks=zero + fewest)
        return select(accepted, new, select(restart, plain, at)), length, steps + 1

    zero, infinity = jnp.zeros(()), jnp.array(jnp.inf, float)
    start = _Iterate(
        sites.start,
        guess - sites.start,
        jnp.where(jnp.all(guess == sites.start), infinity, sites.spreads.sum()),
        zero,
        _Estimate(zero, infinity, infinity, zero),
        jnp.zeros_like(sites.y),
        sites.spreads * sites.shrinkage,
        effort,
        jnp.clip(effort, fewest, most),
    )
    end, _, steps = lax.while_loop(unfinished, attempt, (start, zero + 1, jnp.zeros((), int)))
    h, error = end.estimate.h, end.estimate.error
    converged = error <= goal.budget(h)
    result = first_failure(
        require(converged | (end.chunks <= most), RESULTS.transport_too_costly),
        require(converged, RESULTS.transport_not_converged),
    )
    # An error well under the budget is often a lucky estimate, and widening it costs nothing.
    error = jnp.maximum(error, jnp.minimum(1.5 * error, goal.budget(h)))
    psi = sites.normalise(end.psi + end.step)
    return Matching(h, error, psi, end.moments, steps, result, end.needed)
