"""Which engine solves which problem."""

from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._compile import on_cpu
from .._control import one_at_a_time
from .._results import InputError
from .exact import match_exactly
from .line import match_on_line
from .problem import Goal, Matching, PerSite, Points, Scalar
from .sampled import match_by_sampling
from .sites import prepare
from .with_ott import ott_potentials

Method = Literal["exact", "sampled", "ott"]

MAX_DIM = 64
_MAX_POINTS = {"exact": {1: 2**26, 2: 2**17, 3: 2**14}, "sampled": 2**15, "ott": 2**14}
# Below this tolerance, exact cells in three dimensions are cheaper than more points.
_EXACT_BELOW = 1e-4


def choose_method(method: str | None, count: int, dim: int, rtol: float) -> Method:
    """The engine for `count` points in `dim` dimensions. A problem past its limits is refused."""
    if method is not None and method not in get_args(Method):
        raise InputError(f"Unknown method {method!r}; choose from {', '.join(get_args(Method))}.")
    if dim > MAX_DIM:
        raise InputError(f"W₂² is limited to d <= {MAX_DIM}, but d = {dim}.")
    if method == "exact" and dim > 3:
        raise InputError(f"Exact cells are limited to d <= 3, but d = {dim}.")
    if method is None:
        # Exact cells need the host, which would stall an accelerator.
        on_host = dim == 2 and (on_cpu() or count > _MAX_POINTS["sampled"])
        method = "exact" if dim == 1 or on_host or (dim <= 3 and rtol < _EXACT_BELOW) else "sampled"
    limit = _MAX_POINTS[method][dim] if method == "exact" else _MAX_POINTS[method]
    if count > limit:
        raise InputError(
            f"The {method} engine is limited to N <= {limit:,} in d = {dim}, but N = {count:,}."
        )
    return method  # pyright: ignore[reportReturnType]


class Hint(NamedTuple):
    """A warm start: ψ itself, or with `relative`, the `detail` of a solve of a similar cloud.

    One that is not finite is ignored.
    """

    values: PerSite
    relative: bool
    effort: Scalar | float = 0.0


def match(
    y: Points,
    weights: PerSite | None,
    goal: Goal,
    method: Method,
    key: PRNGKeyArray,
    hint: Hint | None = None,
) -> tuple[Matching, PerSite]:
    """Solve for the centred sites y. Nothing here can be differentiated.

    Also returns the solution's detail: what it adds to the Bures map, in units of the cloud's
    size. Unlike ψ, that carries over to a stretched copy of the cloud.
    """
    if y.shape[1] == 1 and method == "exact":
        return match_on_line(y[:, 0], weights), jnp.zeros(len(y))
    # A CPU gains nothing from a batch of solves, and each would wait for the slowest.
    problem = y, weights, goal, method, key, hint
    return one_at_a_time(_iterate, *problem) if on_cpu() else _iterate(*problem)


def _iterate(
    y: Points,
    weights: PerSite | None,
    goal: Goal,
    method: Method,
    key: PRNGKeyArray,
    hint: Hint | None,
) -> tuple[Matching, PerSite]:
    count = len(y)
    # W₂² is at least about the cloud's variance over N, which sets the detail that can matter.
    resolution = jnp.maximum(1e-3 * goal.rtol / count, 1e-13)
    sites, frame = prepare(y, weights, resolution)
    guess, effort = sites.start, jnp.zeros(())
    if hint is not None:
        warm = sites.bures + hint.values if hint.relative else hint.values / frame.scale
        usable = jnp.all((abs(warm) < 1e20) | ~sites.present)
        guess = sites.normalise(jnp.where(usable, warm, sites.start))
        effort = jnp.where(usable, hint.effort, 0.0)
    if method == "exact":
        found = match_exactly(sites, frame.goal(goal), guess)
    else:
        if method == "ott":
            key, subkey = jax.random.split(key)
            guess = ott_potentials(sites, guess, subkey)
        found = match_by_sampling(sites, frame.goal(goal), guess, effort, key)
    return frame.restore(found._replace(effort=jnp.asarray(found.effort))), found.psi - sites.bures
