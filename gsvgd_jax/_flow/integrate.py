"""The one call of `diffeqsolve` for the moment flow, at given times or as a whole path."""

import functools
from typing import Any, NamedTuple

import diffrax as dfx
import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._control import frozen, with_derivative
from .._potentials.base import AbstractPotential
from .._potentials.levels import Level, refine
from .._results import RESULTS, first_failure, require
from .controller import WhitenedController
from .members import States, vector_field
from .path import Path
from .replay import Replay
from .solver import StructuredRadau

# A kept path is stored in full, so its default limit is lower.
PATH_STEPS = 1024
UNSTORED_STEPS = 20_000


class Settings(NamedTuple):
    """How to solve. `solver=None` is the default, and `max_steps=None` its default limit."""

    tolerance: Float[Array, ""]
    quadrature_tolerance: Float[Array, ""]
    max_steps: int | None = None
    solver: dfx.AbstractSolver | None = None


class Outcome(NamedTuple):
    """How a solve went."""

    result: RESULTS
    stats: dict[str, Int[Array, ""]]
    quadrature_error: Float[Array, ""]


@eqx.filter_jit
def _solve_at_level(
    potential: AbstractPotential,
    level: Level,
    start: States,
    horizon: Float[Array, ""],
    ts: Float[Array, " T"] | None,
    settings: Settings,
) -> tuple[Any, Outcome]:
    """The states at `ts`, or the whole path if there are none."""
    tolerance, quadrature_tolerance, max_steps, solver = settings
    if solver is None:
        solver = StructuredRadau(tolerance, explicit_start=True)
    explicit_start = getattr(solver, "explicit_start", isinstance(solver, dfx.AbstractERK))
    controller = WhitenedController(  # pyright: ignore[reportCallIssue]
        tolerance, horizon, potential, level, quadrature_tolerance, explicit_start
    )
    saves = [dfx.SubSaveAt(t1=True)] + ([] if ts is None else [dfx.SubSaveAt(ts=ts)])
    # The controller ends the solve: a traced t1 or dt0 would add a host callback.
    solution = dfx.diffeqsolve(
        dfx.ODETerm(vector_field),
        solver,
        t0=0.0,
        t1=np.inf,
        dt0=None,
        y0=start,
        args=potential.at_level(level),
        saveat=dfx.SaveAt(subs=saves, dense=ts is None, controller_state=True),
        stepsize_controller=controller,
        adjoint=dfx.ForwardMode(),
        max_steps=max_steps or (PATH_STEPS if ts is None else UNSTORED_STEPS),
        throw=False,
    )
    solved: Any = solution
    progress = solved.controller_state
    ended = require(solution.result == dfx.RESULTS.event_occurred, RESULTS.flow_max_steps)
    stats = {name: solution.stats[name] for name in ("num_accepted_steps", "num_rejected_steps")}
    outcome = Outcome(first_failure(progress.result, ended), stats, progress.quadrature_error)
    if ts is None:
        dense = solved.interpolation
        knots, stiff = dense.infos["knots"], dense.infos["stiff"]
        return Path(dense.ts, knots, stiff, dense.ts_size - 1, horizon), outcome
    reached = (ts <= solved.ts[0][0]).reshape(-1, *(1,) * start.ndim)
    return jnp.where(reached, solved.ys[1], solved.ys[0]), outcome


def _solve(
    potential: AbstractPotential,
    start: States,
    horizon: Float[Array, ""],
    ts: Float[Array, " T"] | None,
    settings: Settings,
) -> tuple[Any, Outcome, Level]:
    def attempt(level: Level, _: object) -> tuple[tuple[Any, Outcome], Float[Array, ""]]:
        found, outcome = _solve_at_level(potential, level, start, horizon, ts, settings)
        coarse = outcome.result == RESULTS.quadrature_inaccurate
        return (found, outcome), jnp.where(coarse, outcome.quadrature_error, 0.0)

    (found, outcome), _, level = refine(potential, attempt, settings.quadrature_tolerance)
    return found, outcome, level


def solve_path(
    potential: AbstractPotential,
    start: States,
    horizon: Float[Array, ""],
    settings: Settings,
    probed: bool = False,
) -> tuple[Replay, Outcome]:
    """The flow of each member of `start`, up to `horizon` or until it settles.

    Steps that suit the path need not suit its derivative: at equilibrium they are huge. So if it is
    `probed`, a nearby start flows alongside, and keeps every mode in the error estimate.
    """
    members = frozen(start)
    if probed:
        first = members[..., 0]
        nudge = np.random.default_rng(0).normal(size=first.shape)
        probe = first + first[:, :-1] @ (0.3 * nudge / np.linalg.norm(nudge))
        members = jnp.concatenate([members, probe[..., None]], axis=-1)
        settings = settings._replace(solver=StructuredRadau(settings.tolerance, True, _probed=True))
    path, outcome, level = _solve(
        frozen(potential), members, frozen(horizon), None, frozen(settings)
    )
    return Replay(potential.at_level(level), start, path), outcome


def solve_densely(
    potential: AbstractPotential, start: States, horizon: Float[Array, ""], settings: Settings
) -> tuple[Replay, Outcome]:
    """`solve_path`, probed if it is being differentiated."""
    probed = functools.partial(solve_path, probed=True)
    return with_derivative(solve_path, probed, potential, start, horizon, settings)


def solve_at(
    potential: AbstractPotential, start: States, ts: Float[Array, " T"], settings: Settings
) -> tuple[Float[Array, "T d d+1 members"], Outcome]:
    """The flow of each member of `start` at the times `ts`, with no other step stored."""

    def plain(potential: AbstractPotential, start: States, ts: Array, settings: Settings) -> tuple:
        return _solve(potential, start, ts[-1], ts, settings)[:2]

    def smooth(potential: AbstractPotential, start: States, ts: Array, settings: Settings) -> tuple:
        replay, outcome = solve_path(potential, start, ts[-1], settings, probed=True)
        return replay.at(ts), outcome

    return with_derivative(plain, smooth, potential, start, ts, settings)
