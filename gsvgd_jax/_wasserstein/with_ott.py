"""Everything that calls ott-jax. It is imported on first use, as it loads slower than JAX."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .problem import PerSite, Scalar
from .sites import Sites

Plan = Float[Array, "N M"]
Duals = tuple[Float[Array, " N"], Float[Array, " M"]]

_BATCH = 256
_SWEEPS = 100
_MAX_ROUNDS = 2000
_OVERSHOOT, _LARGEST_LOG = 0.9, 200.0


def ott_potentials(sites: Sites, guess: PerSite, key: PRNGKeyArray) -> PerSite:
    """ψ from ott's solver at ε = 0, with Adam, a cosine schedule and averaged iterates."""
    import optax
    from ott.geometry import costs, semidiscrete_pointcloud
    from ott.problems.linear import semidiscrete_linear_problem
    from ott.solvers.linear import semidiscrete

    count = len(sites.y)
    steps = 100 + count // 2
    # The sampler is static in ott, so it is always the standard normal one.
    geometry = semidiscrete_pointcloud.SemidiscretePointCloud(
        jax.random.normal, sites.y, cost_fn=costs.NegDotProduct(), epsilon=0.0
    )
    solver = semidiscrete.SemidiscreteSolver(
        num_iterations=steps,
        batch_size=_BATCH,
        optimizer=optax.adam(optax.cosine_decay_schedule(0.05 / math.sqrt(count), steps)),
        # ott's own stopping test says nothing about the error of W₂², which is checked afterwards.
        error_eval_every=steps,
        error_num_repeats=1,
        threshold=-1.0,
        potential_ema=5 / steps,
    )
    problem = semidiscrete_linear_problem.SemidiscreteLinearProblem(geometry, b=sites.weights)
    # With the cost -⟨z, y⟩, ott's dual potential is -ψ.
    with jax.numpy_rank_promotion("allow"):
        return sites.normalise(-jnp.asarray(solver(key, problem, g_init=-guess).g))


def ott_assignment(cost: Float[Array, "N N"]) -> Float[Array, "N N"]:
    """The optimal plan between two unweighted clouds of one size, by the Hungarian method."""
    from ott.geometry import geometry
    from ott.tools import unreg

    with jax.numpy_rank_promotion("allow"):
        return unreg.hungarian(geometry.Geometry(cost_matrix=cost))[1].matrix.todense()


def _feasible(plan: Plan, a: PerSite, b: PerSite) -> Plan:
    """Scale down the rows and columns that are too heavy, and spread what is then missing."""
    plan = plan * jnp.minimum(1, a / (plan.sum(axis=1) + 1e-300))[:, None]
    plan = plan * jnp.minimum(1, b / (plan.sum(axis=0) + 1e-300))[None, :]
    rows, columns = jnp.maximum(a - plan.sum(axis=1), 0), jnp.maximum(b - plan.sum(axis=0), 0)
    return plan + jnp.outer(rows, columns) / (rows.sum() + 1e-300)


def _relaxed(old: PerSite, best: PerSite) -> PerSite:
    """A log scaling moved past its best value, but never so far that the dual objective falls.

    The objective is x - eˣ at a distance x above the best. ott's fixed momentum can diverge.
    """
    change = best - old
    beyond = _OVERSHOOT * jnp.where(change > 0, jnp.log1p(abs(change)), change)
    return jnp.clip(best + beyond, -_LARGEST_LOG, _LARGEST_LOG)


def _sinkhorn(geom: Any, logs: Duals, duals: Duals) -> Duals:
    """Better potentials for the marginals with these `logs`.

    One sweep on the potentials brings the plan into range, and the rest only scale it.
    """
    f = geom.update_potential(*duals, logs[0], axis=1)
    g = geom.update_potential(f, duals[1], logs[1], axis=0)
    plan = geom.transport_from_potentials(f, g)

    def sweep(_: int, scalings: Duals) -> Duals:
        u = _relaxed(scalings[0], logs[0] - jnp.log(plan @ jnp.exp(scalings[1]) + 1e-300))
        return u, _relaxed(scalings[1], logs[1] - jnp.log(jnp.exp(u) @ plan + 1e-300))

    u, v = lax.fori_loop(0, _SWEEPS, sweep, (0 * f, 0 * g))
    return f + geom.epsilon * u, g + geom.epsilon * v


def ott_plan(
    cost: Plan, a: PerSite, b: PerSite, rtol: Scalar, atol: Scalar
) -> tuple[Plan, Scalar, PerSite, PerSite]:
    """A feasible plan, how far its cost may be above the least, and the potentials that show it."""
    from ott.geometry import geometry

    logs = jnp.log(jnp.maximum(a, 1e-30)), jnp.log(jnp.maximum(b, 1e-30))

    def unfinished(carry: tuple) -> Array:
        plan, gap, *_, rounds = carry
        return (gap > rtol * jnp.sum(plan * cost) + atol) & (rounds < _MAX_ROUNDS)

    def improve(carry: tuple) -> tuple:
        *_, duals, epsilon, rounds = carry
        geom = geometry.Geometry(cost_matrix=cost, epsilon=epsilon)
        duals = _sinkhorn(geom, logs, duals)
        rough = geom.transport_from_potentials(*duals)
        plan = _feasible(rough, a, b)
        f = jnp.min(cost - duals[1][None, :], axis=1)
        g = jnp.min(cost - f[:, None], axis=0)
        slack = cost - f[:, None] - g[None, :]
        gap = jnp.sum(plan * slack)
        # ε falls only while its blur, and not the marginals' error, is most of the gap.
        epsilon = jnp.where(jnp.sum(rough * slack) > gap / 2, epsilon / 2, epsilon)
        return plan, gap, f, g, duals, epsilon, rounds + 1

    blank = 0 * a, 0 * b
    start = 0 * cost, jnp.array(jnp.inf), *blank, blank, a @ cost @ b / 8 + 1e-300, jnp.array(0)
    with jax.numpy_rank_promotion("allow"):
        return lax.while_loop(unfinished, improve, start)[:4]
