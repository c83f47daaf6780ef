"""The sharp figures, from the flow itself: the least S_R, and the latest entry time."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from .._compile import light_jit
from .._control import frozen, select
from .._geometry import State, pack
from .._linalg import Matrix, inverse
from .._operators import Flat, from_flat
from .landscape import Landscape, Operator, Scalar
from .search import POOL, Parameters, Round, maximise
from .sublevel import NARROW, Point, chart, draw_parameters
from .variational import Tangents, coordinates, integrate, push

FINAL_TOLERANCE = 1e-6
ROUNDS = (
    Round(POOL, 1, 0.0, 1e-2),
    Round(32, 12, 0.3, 1e-2),
    Round(12, 24, 0.2, 5e-3),
    Round(4, 60, 0.1, 1e-3, 0.85),
    Round(4, 1, 0.0, FINAL_TOLERANCE),
)
# The entry time is nearly linear in the start's logarithms, and needs fewer steps.
_ENTRY_STEPS = 0.6


def narrowest_flowed(land: Landscape) -> float:
    """The least log scale from which a flow is integrated.

    A narrower axis does not move the rest, and grows exponentially once they have settled. So each
    further unit adds 1 to log ‖Dφ‖ (Proposition 8.1), and one e-folding of that growth to the time.
    Under a weight that is singular there, it leaves at once instead, and adds nothing.
    """
    return -20.0 if land.exact else NARROW


class Observed(NamedTuple):
    """What one trajectory shows. NaN if it could not be followed."""

    log_stretch: Scalar  # log sup ‖Dφ_t‖, over t > 0
    time: Scalar
    direction: Flat
    entry: Scalar
    entry_rate: Scalar  # how fast the log of the distance falls on entry
    growth: Scalar  # the rate at which a very narrow start widens


class _Notes(NamedTuple):
    latest: Float[Array, " 3"]  # t, log ‖Dφ_t‖ and the log of the distance
    peak: Float[Array, "3 3"]  # the same before, at and after the highest step
    derivative: Operator
    entry: Float[Array, " 2"]
    growth: Scalar


def _polar(root: Matrix) -> Matrix:
    """The orthogonal Q in B = AQ, with a first derivative that survives equal singular values."""
    left, values, right = jnp.linalg.svd(frozen(root))
    change = left.T @ (root - frozen(root)) @ right.T
    spin = (change - change.T) / (values[:, None] + values[None, :])
    return left @ (jnp.eye(len(root)) + spin) @ right


def _start(land: Landscape, point: Point, directions: Array) -> tuple[State, Tangents]:
    root = point.root(narrowest_flowed(land))
    turn = _polar(root)
    shifts, changes = jax.vmap(from_flat)(directions)
    return pack(point.mean, root), jax.vmap(pack)(shifts, changes @ turn)


def _skipped(land: Landscape, point: Point) -> Scalar:
    least = narrowest_flowed(land)
    exponential = land.kernel.singularity(math.exp(least) * jnp.trace(land.root) / land.dim) == 0
    return exponential * jnp.maximum(least - point.log_scales.min(), 0)


def _summit(peak: Float[Array, "3 3"]) -> tuple[Scalar, Scalar]:
    """The top of the parabola through three steps, if the middle one is the highest."""
    times, heights = peak[:, 0], peak[:, 1]
    rise, fall = jnp.diff(heights) / jnp.diff(times)
    bend = (fall - rise) / (times[2] - times[0])
    slope = rise + bend * (times[1] - times[0])
    shift = jnp.where((rise > 0) & (fall < 0), -slope / (2 * bend), 0)
    return times[1] + shift, heights[1] + slope * shift / 2


def observe(
    land: Landscape, rho: Scalar, point: Point, tolerance: Scalar, for_entry: Bool[Array, ""]
) -> Observed:
    """Follow `point` until ‖Dφ_t‖ can never rise again, or with `for_entry` until it enters."""
    identity, inner = jnp.eye(len(land.centre)), jnp.log(rho / 2)
    start = _start(land, point, identity)

    def watch(old: _Notes, t: Scalar, state: State, tangents: Tangents) -> tuple:
        q, derivative = push(coordinates, state, tangents)
        height = jnp.log(jnp.linalg.eigvalsh(derivative @ derivative.T)[-1]) / 2
        distance = land.distance(q)
        now = jnp.array([t, height, jnp.log(distance)])
        follows = old.peak[1, 0] == old.latest[0]
        kept = old.peak.at[2].set(jnp.where(follows, now, old.peak[2])), old.derivative
        higher = jnp.stack([old.latest, now, now.at[0].mul(2)]), derivative
        peak, best = select(height > old.peak[1, 1], higher, kept)
        rate = (old.latest[2] - now[2]) / (t - old.latest[0])
        enters = jnp.isnan(old.entry[0]) & (now[2] <= inner)
        entry = jnp.where(enters, jnp.array([t - (inner - now[2]) / rate, rate]), old.entry)
        # Inside the ellipsoid tangents shrink in the norm of H* (5.5), which caps all that follows.
        cap = jnp.minimum(
            jnp.log(jnp.linalg.norm(derivative @ land.metric)),
            height + jnp.log(land.curvatures[-1]) / 2,
        )
        past = cap - jnp.log(land.curvatures[0]) / 2 <= jnp.maximum(peak[1, 1], 0)
        enough = ~jnp.isnan(entry[0]) & (past | for_entry)
        unwhiten = inverse(state[:, :-1])
        narrow = jnp.linalg.norm(unwhiten @ land.root) > math.exp(-narrowest_flowed(land) / 3)
        growth = jnp.where(narrow, jnp.trace(unwhiten @ land.velocity(state)[:, :-1]), old.growth)
        return _Notes(now, peak, best, entry, growth), enough, jnp.clip(distance, rho / 2, 1)

    first = jnp.array([0, 0, jnp.log(land.distance(coordinates(start[0])))])
    entry = jnp.where(first[2] <= inner, jnp.array([0.0, 1.0]), jnp.nan)
    notes = _Notes(first, jnp.full((3, 3), -jnp.inf, float), identity, entry, jnp.ones(()))
    _, notes, done = integrate(land, start, jnp.array(jnp.inf), tolerance, watch, notes)
    time, height = _summit(notes.peak)
    direction = jnp.linalg.eigh(notes.derivative @ notes.derivative.T)[1][:, -1]
    seen = height, time, direction, *notes.entry, notes.growth
    return Observed(*(jnp.where(done, x, jnp.nan) for x in seen))


@light_jit
def sharp_search(
    land: Landscape, R: Scalar, rho: Scalar, key: PRNGKeyArray, for_entry: Bool[Array, ""]
) -> tuple[Scalar, tuple]:
    """The sup over K_R of log ‖Dφ_t‖ or of the entry time.

    Its by-products are the moments that attain it, the time, the direction, and how much of the
    value lies beyond `narrowest_flowed`.
    """

    def objective(x: Parameters, this: Round) -> tuple[Scalar, Parameters, tuple]:
        point, pull_back = jax.vjp(lambda x: chart(land, R, x), x)
        seen = observe(land, rho, point, this.tolerance, for_entry)
        time = jnp.where(for_entry, seen.entry, seen.time)
        until = jnp.where((this.steps > 1) & (time > 0), time, 0)
        weight = jnp.where(for_entry, 1 / seen.growth, 1)

        def surrogate(point: Point) -> Scalar:
            # The time and the direction are optimal, so they need not move with the point.
            start = _start(land, point, seen.direction[None])
            unwatched = (), jnp.array(False), jnp.ones(())
            end = integrate(land, start, until, this.tolerance, lambda *_: unwatched, ())[0]
            q, stretched = push(coordinates, *end)
            lateness = jnp.log(land.distance(q)) / seen.entry_rate
            height = jnp.log(jnp.linalg.norm(stretched))
            return jnp.where(for_entry, lateness, height) + weight * _skipped(land, point)

        flat, unravel = ravel_pytree(point)
        slope = unravel(jax.jacfwd(lambda flat: surrogate(unravel(flat)))(flat))
        skipped = _skipped(land, point)
        value = jnp.where(for_entry, seen.entry, seen.log_stretch) + weight * skipped
        extras = point.moments(), time + skipped / seen.growth, seen.direction, skipped
        return value, pull_back(slope)[0], extras

    def niche(extras: tuple) -> Array:
        # Each axis that may be the narrow one has a summit of its own, and some are hard to climb.
        (mean, cov), whiten = extras[0], jnp.linalg.inv(land.root)
        place = pack(whiten @ (mean - land.mean), whiten @ cov @ whiten - jnp.eye(land.dim))
        return 1.5 * place.ravel() / (jnp.linalg.norm(place) + 1e-300)

    share = jnp.where(for_entry, _ENTRY_STEPS, 1.0)
    rounds = [r._replace(steps=jnp.ceil(share * r.steps).astype(int)) for r in ROUNDS]
    return maximise(objective, draw_parameters(land, key), rounds, 4, niche)
