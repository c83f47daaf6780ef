"""A block of replicates, in three compiled stages: draw, flow, measure.

The block and the mean field flow as one system with shared steps. That stage does not depend on
N, unless moments are estimated, so one compilation serves every size.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._compile import light_jit, on_cpu, tuned_jit
from .._designs.base import AbstractDesign
from .._flow.cloud import whiten
from .._flow.integrate import Outcome, solve_at, solve_path
from .._flow.path import Path
from .._flow.system import System
from .._gaussian import Gaussian
from .._geometry import pack, unpack
from .._inputs import dynamic
from .._linalg import matmul, spd_root
from .._results import NAMES, RESULTS, blank_unless, code, first_failure, raise_if_known, succeeded
from .._sup.bounds import Pair
from .._sup.search import conclude, flow_settings, peak_by_solves, peak_on_line
from .._wasserstein.engines import Method
from .._wasserstein.line import slice_edges, slice_moments
from .draws import replicate_keys
from .plan import Plan

# The per-replicate variables of a study, in the order in which a block returns them.
VARIABLES = {
    "sup_w2_squared": "sup over t of W2^2(particles, mean field)",
    "sup_time": "the time at which the sup is attained",
    "initial_w2_squared": "W2^2 at t = 0",
    "final_w2_squared": "W2^2 at t = inf",
    "shape_error": "W2^2 from the standardised cloud to N(0, I)",
    "moment_mismatch": "|mean difference|^2 + |difference of covariance roots|_F^2 at t = 0",
    "error": "absolute numerical error of sup_w2_squared",
    "num_solves": "transport problems solved",
}


class _Drawn(NamedTuple):
    state: Float[Array, "d d+1"]
    shape: Float[Array, "N d"] | None  # the standardised cloud, if a later stage needs it
    coupling: Float[Array, "1 1"] | None  # on a line, its K
    mismatch: Float[Array, ""]
    key: PRNGKeyArray
    result: RESULTS


@tuned_jit
def _draw(
    design: AbstractDesign,
    rho0: Gaussian,
    seed: Int[Array, ""],
    indices: Int[Array, " K"],
    count: int,
    on_line: bool,
    estimated: bool,
) -> _Drawn:
    moments = slice_moments(slice_edges(count)) if on_line else None
    root = spd_root(rho0.cov)

    def one(index: Int[Array, ""]) -> _Drawn:
        keys = replicate_keys(seed, count, index)
        state, shape, result = whiten(design.place(rho0, count, keys[0]))
        mean, factor = unpack(state)
        spread = spd_root(matmul(factor, factor.T))
        mismatch = jnp.sum((mean - rho0.mean) ** 2) + jnp.sum((spread - root) ** 2)
        if moments is None:
            return _Drawn(state, shape, None, mismatch, keys[1], result)
        line = shape[:, 0] if design.ordered else jnp.sort(shape[:, 0])
        coupling = (line @ moments).reshape(1, 1)
        return _Drawn(state, shape if estimated else None, coupling, mismatch, keys[1], result)

    # Few enough at once to stay in cache, however large N is.
    together = 1 << ((2**14 if on_cpu() else 2**24) // count).bit_length()
    return jax.lax.map(one, indices, batch_size=min(len(indices), together))


@tuned_jit
def _flow(
    system: System,
    rho0: Gaussian,
    states: Float[Array, "K d d+1"],
    shapes: Float[Array, "K N d"] | None,
    count: Int[Array, ""],
    rtol: Float[Array, ""],
    steps: int,
    on_line: bool,
) -> tuple[Path, Outcome, Float[Array, ""]]:
    """The block's path, how its solve went, and the tolerance that it had."""
    settings = flow_settings(system.potential, count, rtol, steps, on_line)
    system = system if shapes is None else system.carrying(shapes, after_mean_field=True)
    start = jnp.concatenate([pack(rho0.mean, rho0.root)[None], states])
    solved = solve_path(system, jnp.moveaxis(start, 0, -1), jnp.array(jnp.inf), settings)
    return solved[0].path, solved[1], settings.tolerance


@light_jit
def _mean_field_status(
    system: System, rho0: Gaussian, count: Int[Array, ""], rtol: Float[Array, ""], steps: int
) -> RESULTS:
    settings = flow_settings(system.potential, count, rtol, steps, on_line=False)
    start = pack(rho0.mean, rho0.root)[..., None]
    return solve_at(system, start, jnp.array([jnp.inf]), settings)[1].result


@tuned_jit
def _measure(
    path: Path,
    outcome: Outcome,
    drawn: _Drawn,
    members: Int[Array, "..."] | None,
    tolerance: Float[Array, ""],
    rtol: Float[Array, ""],
    method: Method,
) -> tuple[Float[Array, "... variables"], Int[Array, "..."]]:
    """The variables and status of one member, or of all."""

    def one(knots: Array, drawn: _Drawn) -> tuple[Array, Array]:
        pair = Pair(path.members(0), eqx.tree_at(lambda p: p.knots, path, knots))
        valid = first_failure(drawn.result, outcome.result)
        if drawn.coupling is not None:
            peak = peak_on_line(pair, drawn.coupling, rtol)
        else:
            assert drawn.shape is not None
            peak = peak_by_solves(
                pair,
                drawn.shape,
                rtol - outcome.quadrature_error,
                method,
                drawn.key,
                succeeded(valid),
                True,
            )
        peak = conclude(peak, pair, outcome, tolerance, rtol)
        result = first_failure(valid, peak.result)
        shape, initial, final = peak.ends
        row = [peak.value, peak.time, initial, final, shape, drawn.mismatch, peak.error]
        return blank_unless(result, jnp.array([*row, peak.num_solves])), code(result)

    if members is None:
        return jax.vmap(one, in_axes=(-1, 0))(path.knots[..., 1:], drawn)
    return one(path.knots[..., members + 1], jax.tree.map(lambda x: x[members], drawn))


def run_block(
    plan: Plan, count: int, indices: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The variables (n, 8) and status codes (n,) of the `wanted` positions in a block."""
    system, rho0, estimated = plan.system, plan.rho0, plan.system.estimator is not None
    on_line, rtol = plan.on_line(count), dynamic(plan.rtol)
    drawn = _draw(
        plan.design, rho0, dynamic(plan.seed), dynamic(indices), count, on_line, estimated
    )
    problem = system, rho0, drawn.state, drawn.shape if estimated else None, dynamic(count), rtol
    limits = plan.step_limits(count, len(indices))
    while True:
        path, outcome, tolerance = _flow(*problem, limits.pop(0), on_line)
        status = NAMES[int(code(outcome.result))]
        if status not in ("flow_max_steps", "euler_max_steps") or not limits:
            break

    if status != "successful":
        # If the mean field fails there is no study.
        steps = plan.step_limits(count, 1)[-1]
        raise_if_known(
            _mean_field_status(system, rho0, dynamic(count), rtol, steps), "The mean field: "
        )
    if status != "successful" and len(indices) > 1:
        # One member must not fail the rest.
        alone = [run_block(plan, count, indices[k : k + 1], np.zeros(1, int)) for k in wanted]
        return np.concatenate([a for a, _ in alone]), np.concatenate([b for _, b in alone])

    options = tolerance, rtol, plan.method_for(count)
    if on_line or not on_cpu():
        values, codes = _measure(path, outcome, drawn, None, *options)
        return np.asarray(values)[wanted], np.asarray(codes)[wanted]
    # A CPU gains nothing from vectorising solves, and would wait for the slowest in each pass.
    each = [_measure(path, outcome, drawn, dynamic(k), *options) for k in wanted]
    return np.array([a for a, _ in each]), np.array([b for _, b in each])
