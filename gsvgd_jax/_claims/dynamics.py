"""Proposition 4.3 and Lemma 5.1: decay and stability on K_R, beside the sharp figures."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._gaussian import Gaussian
from .._geometry import energy
from .._operators import flat_mobility, from_flat, to_flat
from .._plots.canvas import canvas, legend
from .._potentials.base import AbstractPotential
from .._stability.api import optimum_of, survey
from .._stability.sublevel import sample_sublevel
from .lab import TIMES, Bench, Lab, Track, matrix_power
from .paper import Paper
from .verdicts import Finding, agrees, at_most, holds_if, late_rate, within

# What a search may fall short by.
_SEARCH = 1e-3


def _tracks(lab: Lab, bench: Bench) -> list[Track]:
    """Flows from random points of K_R, and from those that attain its constants."""
    constants, key = bench.constants, jax.random.key(lab.seed + 1)
    land, _ = survey(bench.V, constants.optimum, constants.R)
    means, covs = map(np.array, sample_sublevel(land, constants.R, key, lab.count(64)))
    roots = matrix_power(covs, 0.5)
    # Close pairs separate most. K_R is convex, so every second point moves up to the one before.
    for part in (means, roots):
        part[1::2] += 0.95 * (part[::2] - part[1::2])
    starts = list(zip(means, roots @ roots, strict=True))
    starts += [constants.attained[name] for name in ("M_R", "a_R", "b_R", "sharp_T_R")]
    return [bench.flow(mean, cov) for mean, cov in starts]


@jax.jit
def _geometry(mean: jax.Array, root: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The flat coordinates of each point, and P there."""
    q = jax.vmap(to_flat)(mean, root)
    basis = jnp.eye(q.shape[1])
    return q, jax.vmap(jax.vmap(flat_mobility, (None, 0)), (0, None))(q, basis)


@eqx.filter_jit
def _energies(V: AbstractPotential, means: jax.Array, roots: jax.Array) -> jax.Array:
    return jax.lax.map(
        lambda q: energy(V, Gaussian(q[0], q[1] @ q[1]), throw=False), (means, roots)
    )


def decay(lab: Lab, paper: Paper) -> Finding:
    bench = lab.bench(2)
    constants, tracks, ts = bench.constants, _tracks(lab, bench), bench.times[:-1]
    means = np.array([track.mean[:-1] for track in tracks])
    roots = matrix_power([track.cov[:-1] for track in tracks], 0.5)
    least = float(optimum_of(bench.V).energy)
    gaps = np.array([_energies(bench.V, *pair) for pair in zip(means, roots, strict=True)]) - least
    distances = np.array([np.linalg.norm(t.q[:-1] - bench.centre, axis=1) for t in tracks])
    widths = np.linalg.eigvalsh(roots)
    mobility = [_geometry(*pair)[1] for pair in zip(means, roots, strict=True)]
    extents = np.linalg.norm(means, axis=-1), 1 / widths[..., 0], widths[..., -1]
    limits = np.array([constants.M_R, 1 / constants.a_R, constants.b_R])
    energy_bound = np.asarray(paper.energy_decay(constants, ts[None], gaps[:, :1]))
    distance_bound = np.asarray(paper.distance_decay(constants, ts))
    rate = min(late_rate(ts, row) for row in distances)
    rounding = 1e-10 * (1 + abs(least)) + 10 * float(constants.quadrature_error)
    checks = [
        at_most(
            "the flow stays within M_R, a_R and b_R (4.11)", np.stack(extents, -1), limits, _SEARCH
        ),
        at_most("P ⪰ p_R I (4.12)", float(constants.p_R), np.linalg.eigvalsh(mobility)[..., 0]),
        at_most("the energy decays (4.13), for t > 0", gaps[:, 1:], energy_bound[:, 1:] + rounding),
        at_most("so does the distance to q* (4.14)", distances, distance_bound, _SEARCH),
        within("the late rate over the slowest at q*", rate / bench.slowest_rate, 0, 0.9, np.inf),
    ]

    figure, (left, right) = canvas(2)
    panels = (left, gaps, energy_bound.max(0), 2), (right, distances, distance_bound, 1)
    for axes, rows, bound, power in panels:
        axes.semilogy(ts, rows[-100:].T, color="C0", linewidth=0.5, alpha=0.4)
        axes.plot(ts, bound, "C3--", label="the paper's bound")
        sharp = bound[0] * np.exp(-power * bench.slowest_rate * ts)
        axes.plot(ts, sharp, "k--", linewidth=1, label="the slowest rate at $q^*$")
        axes.set(
            xlabel="time, t", ylim=(bound[0] * 1e-5**power, 3 * bound[0]), xlim=(0, ts[-1] * 0.7)
        )
        legend(axes, loc="lower left")
    left.set_ylabel("$F - F^*$")
    right.set_ylabel(r"$\Vert q - q^*\Vert$")
    method = (
        f"{len(tracks)} flows from K_R in d = {bench.dim}, with R = {constants.R:g}. The "
        f"paper's rate α p_R is {constants.text('lambda_R')}; the slowest rate at q* is "
        f"{bench.slowest_rate:.4g}, and the slowest measured is {rate:.4g}."
    )
    return Finding(method, checks, figure)


def _worst_pair(bench: Bench) -> tuple[np.ndarray, np.ndarray]:
    """The times, and the stretch of a close pair at the point that attains the sharp S_R."""
    constants = bench.constants
    mean, cov = constants.attained["sharp_S_R"]
    (shift, change), root = from_flat(constants.sharp_direction), matrix_power(cov, 0.5)
    ts = np.sort(np.append(bench.times[: TIMES - 1], constants.sharp_time))
    step = 1e-3 * np.linalg.eigvalsh(root)[0]
    first, second = (
        bench.flow(mean + s * shift, np.linalg.matrix_power(root + s * np.asarray(change), 2), ts).q
        for s in (step, -step)
    )
    return ts, np.linalg.norm(first - second, axis=1) / (2 * step)


def stability(lab: Lab, paper: Paper) -> Finding:
    bench = lab.bench(2)
    constants, tracks, ts = bench.constants, _tracks(lab, bench), bench.times[:-1]
    q = np.array([track.q[:-1] for track in tracks])
    apart = np.concatenate([np.linalg.norm(q[k:] - q[:-k], axis=-1) for k in range(1, 32)])
    apart = apart[apart[:, 0] > 1e-4 * apart[:, 0].max()]
    stretches, (close_ts, close) = apart / apart[:, :1], _worst_pair(bench)
    sharp, largest = float(constants.sharp_S_R), max(stretches.max(), close.max())

    flat = np.array([_geometry(t.mean[:-1], matrix_power(t.cov[:-1], 0.5))[0] for t in tracks])
    optimum = constants.optimum
    offsets = flat - np.asarray(to_flat(optimum.mean, matrix_power(optimum.cov, 0.5)))
    radii = np.sqrt(np.sum(offsets @ np.asarray(constants.H_star) * offsets, axis=-1))
    latest = np.where(radii > float(constants.rho) / 2, ts, 0).max()
    rate = min(late_rate(ts, row) for row in apart[:256])
    checks = [
        holds_if(
            "no pair separates by more than the paper's S_R (5.1)",
            f"the largest factor is {largest:.5g}; S_R = e^{constants.text('log_S_R')}",
            np.log(largest) <= float(paper.log_stability(constants)),
        ),
        at_most("nor by more than the sharp S_R", stretches.max(axis=1), sharp, _SEARCH),
        agrees(f"a close pair attains the sharp S_R = {sharp:.5g}", close.max(), sharp, _SEARCH),
        holds_if(
            "every flow is inside the ellipsoid by the sharp time, and so by T_R",
            f"last seen outside at {latest:.4g}; sharp {constants.text('sharp_T_R')}; "
            f"T_R = {constants.text('T_R')}",
            latest <= (1 + _SEARCH) * constants.sharp_T_R <= (1 + _SEARCH) * constants.T_R,
        ),
        holds_if(
            "pairs then converge at least at the rate κ_R",
            f"rate {rate:.4g}; κ_R = {constants.text('kappa_R')}",
            rate >= constants.kappa_R,
        ),
    ]

    figure, (axes,) = canvas()
    shown = stretches[:128]
    axes.plot(ts, shown.T, color="C0", linewidth=0.5, alpha=0.3)
    axes.plot([], [], color="C0", linewidth=0.8, label="random pairs")
    axes.plot(close_ts, close, "C1", label="the worst close pair")
    axes.axhline(sharp, color="k", linestyle="--", linewidth=1, label="the sharp $S_R$")
    axes.set(xlabel="time, t", ylabel="distance, over that at the start", xlim=(0, ts[-1] / 3))
    legend(axes, loc="center right")
    method = (
        f"{len(stretches):,} pairs of flows from K_R in d = {bench.dim}, with R = {constants.R:g}. "
        "They use the library's flow solver, which shares no stepping code with the search for S_R."
    )
    return Finding(method, checks, figure)
