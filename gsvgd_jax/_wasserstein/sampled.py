"""The sampled engine: Newton on ψ with fresh quasi-random points, as many as `rtol` needs.

It works in any dimension and never leaves the device. The objective at any ψ overstates h by about
gᵀH⁻¹g / 2, with g the cells' excess mass. That gap is estimated from the g of two independent
shifts of the points, so that their noise does not bias it, and is subtracted.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from .._control import if_any, select
from .._results import RESULTS, first_failure, require
from .cones import carried, estimate_faces
from .laplacian import DENSE, blocks_of, solve_laplacian
from .lattice import CHUNK, SQUARES, lattice, reseed, seed_from
from .margin import aliasing, model_error
from .problem import Goal, Matching, PerSite, Points, Scalar
from .schedule import fewest_chunks, opening_chunks, plan_next, whole_chunks
from .search import lanes_for, single_rounding, stores_scores
from .sites import Sites
from .sweep import sweep

# A solve that is slow to converge may have cells too thin for float32.
_SINGLE_STEPS, _MAX_STEPS = 8, 150
_MAX_SCORES = 2.0**40


class _Estimate(NamedTuple):
    """h, with the allowances for its noise and its bias, and the cells' first moments."""

    h: Scalar
    margin: Scalar
    bias: Scalar
    moments: Points

    @property
    def error(self) -> Scalar:
        return jnp.hypot(self.margin, self.bias)

    def pooled(self, earlier: _Estimate) -> _Estimate:
        """Both estimates together, if that is clearly better than this one alone."""
        old = 1 / (1 + (earlier.error / self.error) ** 2)
        both = jax.tree.map(lambda a, b: (1 - old) * a + old * b, self, earlier)
        both = both._replace(margin=jnp.hypot((1 - old) * self.margin, old * earlier.margin))
        return select(both.error < 0.97 * self.error, both, self)


class _Iterate(NamedTuple):
    """An accepted ψ, its Newton step, and what its pass measured."""

    psi: PerSite
    step: PerSite
    objective: Scalar
    margin: Scalar
    estimate: _Estimate
    curvature: Float[Array, " d"]
    needed: Scalar  # how many chunks would bring one pass's noise within the budget
    chunks: Scalar  # how many the next pass takes


def workspace(count: int, dim: int) -> int:
    """About how many float64 a solve holds on an accelerator: points, Hessian and stored scores."""
    per_site = 500 * (dim + 5) + (48 * count if stores_scores(dim) else 0)
    return max(count, 256) * per_site + 3 * min(count, DENSE) ** 2


def match_by_sampling(
    sites: Sites, goal: Goal, guess: PerSite, effort: Scalar, key: PRNGKeyArray
) -> Matching:
    """Solve from `guess`. A good guess comes with the `effort` that its own solve needed."""
    count, dim = sites.y.shape
    if dim == 1:
        # A square needs two axes, and a second one on which the sites agree changes nothing.
        spreads, widths = (jnp.pad(x, (0, 1)) for x in (sites.spreads, sites.widths))
        flat = sites._replace(y=jnp.pad(sites.y, ((0, 0), (0, 1))), spreads=spreads, widths=widths)
        found = match_by_sampling(flat, goal, guess, effort, key)
        return found._replace(moments=found.moments[:, :1])
    blocks, seed = blocks_of(sites), seed_from(key, dim)
    fewest, opening = fewest_chunks(count, dim), opening_chunks(count, dim, goal.rtol)
    lanes = lanes_for(max(fewest, 4), CHUNK * count)
    # Between sites this near, float32 cannot find the face.
    crowded = sites.closest * sites.widths[0] < 2e-5
    most = _MAX_SCORES / (CHUNK * (count + 64) * (1 + dim / 8))

    def unfinished(carry: tuple[_Iterate, Scalar, Int[Array, ""]]) -> Bool[Array, ""]:
        at, _, steps = carry
        is_open = ~(at.estimate.error <= goal.budget(at.estimate.h))
        return is_open & (at.chunks <= most) & (steps < _MAX_STEPS)

    def attempt(carry: tuple[_Iterate, Scalar, Int[Array, ""]]) -> tuple:
        at, length, steps = carry
        psi = sites.normalise(at.psi + length * at.step)
        wanted = whole_chunks(at.chunks, at.needed, steps, fewest, most)
        # In a batch, a member that has finished must not set the length of the others' passes.
        rule = lattice(jnp.where(unfinished(carry), wanted, 1), reseed(seed, steps))
        rounding = single_rounding(sites.y, psi)
        double = crowded | (goal.budget(at.estimate.h) < 3 * rounding) | (steps >= _SINGLE_STEPS)
        objective, margin, masses, moments, picks = sweep(
            sites, psi, at.curvature, rule, double, lanes
        )
        mass = masses.mean(axis=0)
        centres = moments / jnp.maximum(mass, 1e-30)[:, None]
        faces, doubt = estimate_faces(sites, psi, mass, centres, picks, double)

        excess = (masses - sites.weights[None, :]).T
        solved = solve_laplacian(faces, sites, blocks, excess)
        step = solved.mean(axis=1)
        gap = (excess[:, 0] @ solved[:, 1] + excess[:, 1] @ solved[:, 0]) / 4
        # The part of the step's predicted gain that is only the noise in g.
        jitter = jnp.maximum(excess.mean(axis=1) @ step / 2 - gap, 1e-300)
        bias = model_error(mass, sites.weights, step) * (abs(gap) + jitter / 2)
        bias += doubt / 2 + ~double * rounding + aliasing(gap, margin, sites.relevance.sum())
        budget = jnp.maximum(goal.budget(objective - gap), 1e-16)

        # Only a pass that is nearly good enough can have much of a share in the answer.
        final = if_any(
            jnp.hypot(margin, bias) < 3 * budget,
            lambda: carried(centres, sites.weights, faces, step),
            lambda: sites.weights[:, None] * centres,
        )
        estimate = _Estimate(objective - gap, margin, bias, final).pooled(at.estimate)

        chunks = rule.chunks / rule.period * rule.size / SQUARES
        needed, following = plan_next(
            chunks, margin / budget, gap / budget, jitter / budget, estimate.error / budget, dim
        )
        # Cells too light for the lattice to find need a larger one.
        needed = jnp.where(doubt > budget / 2, jnp.maximum(needed, chunks), needed)
        # Even at the best possible rate, some tolerances are out of reach.
        following = jnp.where(chunks * margin / budget > 8 * most, jnp.inf, following)
        following = jnp.maximum(following, fewest)
        # A noisy step is shortened, as a Wiener filter would.
        trust = jnp.clip(gap / (abs(gap) + jitter), 0.2, 1)
        # By Stein's lemma, these are the best coefficients for the quadratic.
        curvature = jnp.sum(moments * sites.y, axis=0)
        new = _Iterate(psi, trust * step, objective, margin, estimate, curvature, needed, following)
        # A wild step has a wide margin, which must not excuse it.
        allowance = jnp.minimum(margin, 10 * at.margin + goal.budget(at.estimate.h)) + at.margin
        # If ever shorter steps are refused, it is the accepted pass that was lucky.
        descended = objective < at.objective + allowance / length**0.25
        accepted = descended & jnp.isfinite(jnp.hypot(margin, bias))
        length = jnp.where(accepted | (steps == 0), jnp.minimum(2 * length, 1.0), length / 3)
        # A guess that does worse than the Bures map's bound gives way to the plain start.
        restart = ~accepted & (steps == 0)
        plain = start._replace(step=0 * start.step, objective=infinity, chunks=zero + fewest)
        return select(accepted, new, select(restart, plain, at)), length, steps + 1

    zero, infinity = jnp.zeros(()), jnp.array(jnp.inf, float)
    curvature = sites.spreads * sites.shrinkage
    start = _Iterate(
        sites.start,
        guess - sites.start,
        jnp.where(jnp.all(guess == sites.start), infinity, sites.spreads.sum()),
        zero,
        # Before the first pass, the quadratic gives a guess at h.
        _Estimate(curvature.sum(), infinity, infinity, jnp.zeros_like(sites.y)),
        curvature,
        effort,
        jnp.where(effort > 0, jnp.clip(effort, fewest, most), opening),
    )
    end, _, steps = lax.while_loop(unfinished, attempt, (start, zero + 1, jnp.zeros((), int)))
    h, error = end.estimate.h, end.estimate.error
    converged = error <= goal.budget(h)
    result = first_failure(
        require(converged | (end.chunks <= most), RESULTS.transport_too_costly),
        require(converged, RESULTS.transport_not_converged),
    )
    psi = sites.normalise(end.psi + end.step)
    return Matching(h, error, psi, end.estimate.moments, steps, result, end.needed)
