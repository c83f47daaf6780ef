"""The particle system taken literally, as a cross-check that is independent of the affine form."""

import diffrax as dfx
import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._inputs import as_tolerance
from .._kernels import AbstractKernel, as_kernel
from .._potentials.base import AbstractPotential, as_potential
from .._results import RESULTS, blank_unless, deliver, first_failure, require, succeeded
from .api import as_times, check_times
from .cloud import Points, as_cloud, whiten


def _field(t: object, points: Points, args: tuple[AbstractPotential, AbstractKernel]) -> Points:
    (potential, kernel), mean = args, points.mean(axis=0)
    centred = points - mean[None, :]
    cov = centred.T @ centred / len(points)
    root, offset = jnp.linalg.cholesky(cov), kernel.offset(mean)
    _, m, gamma = potential.expectations(mean, root)
    drift = jnp.eye(len(mean)) - gamma @ cov - jnp.outer(m, offset)
    return (drift @ kernel.weigh(root, centred.T + offset[:, None])).T - m[None, :]


@eqx.filter_jit
def _solve(
    potential: AbstractPotential,
    kernel: AbstractKernel,
    points: Points,
    ts: Float[Array, " T"],
    rtol: float,
) -> tuple[Float[Array, "T N d"], RESULTS]:
    finite = require(jnp.isfinite(ts[-1]), RESULTS.literal_unsuited)
    valid = first_failure(potential.check(), whiten(points).result, check_times(ts), finite)
    times = jnp.where(succeeded(valid), ts, 0.0)
    solution = dfx.diffeqsolve(
        dfx.ODETerm(_field),
        dfx.Dopri8(),
        t0=0.0,
        t1=times[-1],
        dt0=1e-8,
        y0=points,
        args=(potential, kernel),
        saveat=dfx.SaveAt(ts=times),
        stepsize_controller=dfx.PIDController(rtol, rtol * points.std(axis=0).min()),
        max_steps=100_000,
        throw=False,
    )
    solved = require(solution.result == dfx.RESULTS.successful, RESULTS.literal_unsuited)
    result = first_failure(valid, solved)
    return blank_unless(result, jnp.asarray(solution.ys)), result


def solve_literal_particles(
    V: AbstractPotential,
    points: object,
    ts: object,
    *,
    kernel: AbstractKernel | None = None,
    rtol: float = 1e-10,
) -> Float[Array, "T N d"]:
    """The particles at the finite times `ts`, from all Nd equations of (2.5), by Dopri8.

    It is there to check `solve_particles`, which is faster and also handles stiff targets.

    >>> gs.solve_literal_particles(gs.cosine_example(0.1), [[0.0], [1.0]], [0.5, 1.0]).shape
    (2, 2, 1)
    """
    cloud = as_cloud(points, as_potential(V).dim)
    return deliver(
        *_solve(V, as_kernel(kernel), cloud, as_times(ts), as_tolerance(rtol)), throw=True
    )
