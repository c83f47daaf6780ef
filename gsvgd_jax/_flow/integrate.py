"""The one call of `diffeqsolve` for the moment flow, at given times or as a whole path."""

import dataclasses
import functools
from typing import Any, NamedTuple

import diffrax as dfx
import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._control import frozen, with_derivative
from .._potentials.levels import Level, refine
from .._results import RESULTS, first_failure, require, succeeded
from .controller import Goals, WhitenedController
from .euler import Euler, FixedSteps
from .path import Path
from .replay import Replay
from .solver import StructuredRadau
from .system import States, System, check_step, vector_field

# A kept path is stored in full, so its default limit is lower.
PATH_STEPS = 1024
_UNSTORED_STEPS = 20_000
# Euler's steps are many and cheap. Its path has as many as fit in so many numbers a member.
_EULER_PATH_STEPS, _EULER_PATH_NUMBERS, _EULER_UNSTORED_STEPS = 2**14, 2**23, 10**7


def default_steps(system: System, stored: bool) -> int:
    """The limit on a solve's steps, which depends on whether it keeps its path."""
    if system.step_size is None:
        return PATH_STEPS if stored else _UNSTORED_STEPS
    fitting = _EULER_PATH_NUMBERS // (6 * system.potential.dim * (system.potential.dim + 1))
    kept = max(min(_EULER_PATH_STEPS, fitting) // PATH_STEPS, 1) * PATH_STEPS
    return kept if stored else _EULER_UNSTORED_STEPS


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
    system: System,
    level: Level,
    start: States,
    horizon: Float[Array, ""],
    ts: Float[Array, " T"] | None,
    settings: Settings,
) -> tuple[Any, Outcome]:
    """The states at `ts`, or the whole path if there are none."""
    tolerance, quadrature_tolerance, max_steps, solver = settings
    goals = Goals(tolerance, horizon, system.potential, level, quadrature_tolerance)
    if system.step_size is not None:
        # diffrax would raise on a bad step, and so take the rest of a batch with it.
        step = jnp.where(succeeded(check_step(system.step_size)), system.step_size, 1)
        system = dataclasses.replace(system, step_size=step)
        solver, controller, exhausted = (
            solver or Euler(),
            FixedSteps(goals),
            RESULTS.euler_max_steps,
        )
    else:
        solver = solver or StructuredRadau(tolerance, explicit_start=True)
        explicit_start = getattr(solver, "explicit_start", isinstance(solver, dfx.AbstractERK))
        controller = WhitenedController(goals, explicit_start)  # pyright: ignore[reportCallIssue]
        exhausted = RESULTS.flow_max_steps
    saves = [dfx.SubSaveAt(t1=True)] + ([] if ts is None else [dfx.SubSaveAt(ts=ts)])
    # The controller ends the solve: a traced t1 or dt0 would add a host callback.
    solution = dfx.diffeqsolve(
        dfx.ODETerm(vector_field),
        solver,
        t0=0.0,
        t1=np.inf,
        dt0=None,
        y0=start,
        args=system.at_level(level),
        saveat=dfx.SaveAt(subs=saves, dense=ts is None, controller_state=True),
        stepsize_controller=controller,
        adjoint=dfx.ForwardMode(),
        max_steps=max_steps or default_steps(system, stored=ts is None),
        throw=False,
    )
    solved: Any = solution
    progress = solved.controller_state
    ended = require(solution.result == dfx.RESULTS.event_occurred, exhausted)
    stats = {name: solution.stats[name] for name in ("num_accepted_steps", "num_rejected_steps")}
    outcome = Outcome(first_failure(progress.result, ended), stats, progress.quadrature_error)
    if ts is None:
        dense = solved.interpolation
        knots, stiff = dense.infos["knots"], dense.infos["stiff"]
        return Path(dense.ts, knots, stiff, dense.ts_size - 1, horizon), outcome
    reached = (ts <= solved.ts[0][0]).reshape(-1, *(1,) * start.ndim)
    return jnp.where(reached, solved.ys[1], solved.ys[0]), outcome


def _solve(
    system: System,
    start: States,
    horizon: Float[Array, ""],
    ts: Float[Array, " T"] | None,
    settings: Settings,
) -> tuple[Any, Outcome, Level]:
    def attempt(level: Level, _: object) -> tuple[tuple[Any, Outcome], Float[Array, ""]]:
        found, outcome = _solve_at_level(system, level, start, horizon, ts, settings)
        coarse = outcome.result == RESULTS.quadrature_inaccurate
        return (found, outcome), jnp.where(coarse, outcome.quadrature_error, 0.0)

    (found, outcome), _, level = refine(system.source, attempt, settings.quadrature_tolerance)
    return found, outcome, level


def solve_path(
    system: System,
    start: States,
    horizon: Float[Array, ""],
    settings: Settings,
    probed: bool = False,
) -> tuple[Replay, Outcome]:
    """The flow of each member of `start`, up to `horizon` or until it settles.

    Steps that suit the path need not suit its derivative: at equilibrium they are huge. So if it is
    `probed`, a nearby start flows alongside, and keeps every mode in the error estimate.
    """
    members, driven = frozen((start, system))
    if probed:
        first, is_euler = members[..., 0], system.step_size is not None
        nudge = np.random.default_rng(0).normal(size=first.shape)
        # A step that is stable for the flow must be so for its probe.
        length = 0.02 if is_euler else 0.3
        probe = first + first[:, :-1] @ (length * nudge / np.linalg.norm(nudge))
        members = jnp.concatenate([members, probe[..., None]], axis=-1)
        solver = Euler(True) if is_euler else StructuredRadau(settings.tolerance, True, True)
        driven, settings = driven.with_first_repeated(), settings._replace(solver=solver)
    path, outcome, level = _solve(driven, members, frozen(horizon), None, frozen(settings))
    return Replay(system.at_level(level), start, path), outcome


def solve_densely(
    system: System, start: States, horizon: Float[Array, ""], settings: Settings
) -> tuple[Replay, Outcome]:
    """`solve_path`, probed if it is being differentiated."""
    probed = functools.partial(solve_path, probed=True)
    return with_derivative(solve_path, probed, system, start, horizon, settings)


def solve_at(
    system: System, start: States, ts: Float[Array, " T"], settings: Settings
) -> tuple[Float[Array, "T d d+1 members"], Outcome]:
    """The flow of each member of `start` at the times `ts`, with no other step stored."""

    def plain(system: System, start: States, ts: Array, settings: Settings) -> tuple:
        return _solve(system, start, ts[-1], ts, settings)[:2]

    def smooth(system: System, start: States, ts: Array, settings: Settings) -> tuple:
        replay, outcome = solve_path(system, start, ts[-1], settings, probed=True)
        return replay.at(ts), outcome

    return with_derivative(plain, smooth, system, start, ts, settings)
