"""The ott-jax engine: its semi-discrete solver finds ψ by stochastic gradient descent."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .problem import PerSite
from .sites import Sites

_BATCH = 256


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
    return sites.normalise(-jnp.asarray(solver(key, problem, g_init=-guess).g))
