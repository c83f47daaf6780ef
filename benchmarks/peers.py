"""The libraries that a researcher would otherwise use for W₂², each at its best settings."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import ndtri
from scipy.stats import qmc

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    from ott.geometry import costs, semidiscrete_pointcloud
    from ott.problems.linear import semidiscrete_linear_problem
    from ott.solvers.linear import semidiscrete


@functools.cache
def sobol_normals(dim, power, seed=0):
    """2^power scrambled Sobol points with exactly the moments of N(0, I). Never timed."""
    z = ndtri(qmc.Sobol(dim, rng=seed).random_base2(power) + 2.0**-31)
    z -= z.mean(axis=0)
    return z @ np.linalg.inv(np.linalg.cholesky(z.T @ z / len(z))).T


@functools.partial(jax.jit, static_argnames=("steps", "batch"))
def _ott(y, start, nodes, rate, key, steps, batch):
    geometry = semidiscrete_pointcloud.SemidiscretePointCloud(
        jax.random.normal, y, cost_fn=costs.NegDotProduct(), epsilon=0.0
    )
    solver = semidiscrete.SemidiscreteSolver(
        num_iterations=steps,
        batch_size=batch,
        optimizer=optax.adam(optax.cosine_decay_schedule(rate.astype(y.dtype), steps)),
        error_eval_every=steps,
        error_num_repeats=1,
        threshold=-1.0,
        potential_ema=5 / steps,
    )
    g = solver(key, semidiscrete_linear_problem.SemidiscreteLinearProblem(geometry), start).g
    best = jax.lax.map(lambda z: (z @ y.T + g).max(axis=1).mean(), nodes)
    return best.mean() - g.mean(), g


@functools.cache
def _chunks(dim, power):
    size = 1024 if jax.default_backend() == "cpu" else 2 ** min(power, 16)
    return jnp.asarray(sobol_normals(dim, power), jnp.float32).reshape(-1, size, dim)


def ott_w2(points, mean, cov, steps, power, rate, seed=0, carried=0.0, batch=256):
    """W₂² by ott's semi-discrete solver in float32, with its dual on 2^power Sobol points.

    It starts from the Bures map, plus what an earlier solve added to that, `carried`.
    """
    centre = points.mean(axis=0)
    y = (points - centre) @ np.linalg.cholesky(cov)
    values, vectors = np.linalg.eigh(y.T @ y / len(y))
    bures = -np.sum((y @ vectors) ** 2 / np.sqrt(values), axis=1) / 2
    h, g = _ott(
        y.astype(np.float32),
        (bures + carried).astype(np.float32),
        _chunks(y.shape[1], power),
        np.float32(rate),
        jax.random.key(seed),
        steps,
        batch,
    )
    offset = np.mean(np.sum((points - mean) ** 2, axis=1)) + np.trace(cov)
    return offset - 2 * float(h), np.asarray(g) - bures


def pot_w2(points, mean, cov, power, seed=0):
    """W₂² by POT's network simplex against 2^power Sobol points."""
    import ot

    nodes = mean + sobol_normals(len(mean), power, seed) @ np.linalg.cholesky(cov).T
    return float(ot.emd2([], [], ot.dist(points, nodes), numItermax=10**9))
