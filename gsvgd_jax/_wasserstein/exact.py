"""The exact engine: damped Newton on ψ, with every cell integrated in closed form."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from .._control import if_any, select
from .._results import RESULTS, require
from .cells import measure_cells
from .flips import Mesh
from .laplacian import blocks_of, solve_laplacian
from .problem import Goal, Matching, PerSite, Points, Scalar
from .sites import Sites
from .triangulation import empty_mesh

_MAX_STEPS = 600
# What the integrals' quadrature and rounding can leave in h.
_FLOOR = 2e-14


class _Iterate(NamedTuple):
    """An accepted ψ and its Newton step, which would lower the objective by `gap`."""

    psi: PerSite
    step: PerSite
    objective: Scalar
    gap: Scalar
    thinnest: Scalar
    moments: Points
    mesh: Mesh
    converged: Bool[Array, ""]


def match_exactly(sites: Sites, goal: Goal, guess: PerSite) -> Matching:
    """Solve from `guess`, or from as far towards it as leaves no cell empty."""
    blocks = blocks_of(sites)

    def unfinished(carry: tuple) -> Bool[Array, ""]:
        at, length, steps = carry
        return ~at.converged & (length > 1e-14) & (steps < _MAX_STEPS)

    def attempt(carry: tuple[_Iterate, Scalar, Int[Array, ""]]) -> tuple:
        at, length, steps = carry
        psi = sites.normalise(at.psi + length * at.step)
        cells = measure_cells(sites, psi, at.mesh)
        ratios = jnp.where(sites.present, cells.masses / sites.weights, 1.0)
        # Newton's method converges from anywhere as long as no cell is allowed to vanish.
        thinnest = ratios.min()
        roomy = thinnest > jnp.minimum(at.thinnest, 0.5) / 8
        accepted = cells.closed & roomy & (cells.objective < at.objective + _FLOOR)

        def advance() -> _Iterate:
            excess = cells.masses - sites.weights
            step = solve_laplacian(cells.faces, sites, blocks, excess[:, None])[:, 0]
            gap = jnp.abs(excess @ step) / 2
            moments = cells.moments_after(step)
            # The quadratic model that gives `gap` holds once the cells are near their sizes.
            near = (thinnest > 0.3) & (ratios.max() < 3)
            converged = near & (gap <= jnp.maximum(goal.budget(cells.objective) - _FLOOR, 1e-16))
            return _Iterate(
                psi, step, cells.objective, gap, thinnest, moments, cells.mesh, converged
            )

        new = select(accepted, if_any(accepted, advance, lambda: at), at)
        # A guess that empties a cell gets one more try, half way, before the plain start.
        warm = jnp.isinf(at.objective)
        abandon = warm & ~accepted & (length < 1)
        new = new._replace(step=jnp.where(abandon, 0.0, new.step))
        # A large cloud starts with a few thin cells in its tails, which a whole step would empty.
        first = jnp.clip(1.8 * jnp.sqrt(abs(thinnest)), 0.1, 1) if len(psi) > 2048 else 1.0
        longer = jnp.where(warm, first, jnp.minimum(3 * length, 1.0))
        return new, jnp.where(accepted, longer, length / jnp.where(warm, 2, 3)), steps + 1

    zero, infinity = jnp.zeros(()), jnp.array(jnp.inf, float)
    start = _Iterate(
        sites.start,
        guess - sites.start,
        infinity,
        infinity,
        zero,
        jnp.zeros_like(sites.y),
        empty_mesh(sites),
        jnp.array(False),
    )
    end, _, steps = lax.while_loop(unfinished, attempt, (start, zero + 1, jnp.zeros((), int)))
    return Matching(
        end.objective - end.gap,
        end.gap + _FLOOR,
        sites.normalise(end.psi + end.step),
        end.moments,
        steps,
        require(end.converged, RESULTS.transport_not_converged),
    )
