"""Stiff flows: error against time, beside SciPy's stiff solvers and diffrax's Kvaerno5.

python benchmarks/flows.py [word in a problem's name ...]
"""

import functools
import sys
import time

import diffrax as dfx
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from common import DATA, gs, heading, row, side_by_side, standard, timed
from scipy.integrate import solve_ivp

GOAL = 1e-5
PATIENCE = 30.0


def quadratic(dim, condition, distance, seed):
    rng = np.random.default_rng(seed)
    turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    cov = (turn * np.geomspace(1 / condition, 1, dim)) @ turn.T
    mean = rng.normal(size=dim)
    return gs.Quadratic(distance * mean / np.linalg.norm(mean), (cov + cov.T) / 2)


def breast_cancer(standardise):
    table = np.loadtxt(DATA / "breast_cancer.csv", delimiter=",", skiprows=1)
    x = table[:, :-1]
    x = (x - x.mean(axis=0)) / x.std(axis=0) if standardise else x
    return gs.GLM(np.column_stack([np.ones(len(x)), x]), table[:, -1])


def problems():
    for dim in (10, 30):
        yield f"condition 1e6, d = {dim}", quadratic(dim, 1e6, 1, 11), 1e2
        yield f"mean 100, d = {dim}", quadratic(dim, 4, 100, 12), 1e5
        yield f"condition 1e4 and mean 100, d = {dim}", quadratic(dim, 1e4, 100, 13), 1e5
    if DATA.exists():
        yield "breast cancer, standardised, d = 31", breast_cancer(True), 1e2
        yield "breast cancer, raw, d = 31", breast_cancer(False), 1e2


def whitened_error(found, truth):
    whiten = np.linalg.inv(np.linalg.cholesky(truth[1]))
    shift = np.linalg.norm(whiten @ np.asarray(found[0] - truth[0])[..., None], axis=(1, 2))
    change = np.nan_to_num(
        whiten @ np.asarray(found[1] - truth[1]) @ whiten.mT, nan=1e9, posinf=1e9
    )
    return float(np.maximum(shift, np.linalg.norm(change, 2, axis=(1, 2))).max())


class Peer:
    """(2.3) in μ and the upper triangle of Σ: the fewest unknowns, for the cheapest Jacobian."""

    def __init__(self, V, ts):
        self.dim, self.ts, self.rule = V.dim, ts, V.at_level(0)
        self.upper = np.triu_indices(V.dim)
        self.place = np.zeros((V.dim, V.dim), int)
        self.place[self.upper] = self.place.T[self.upper] = np.arange(len(self.upper[0]))
        self.start = np.concatenate([np.zeros(V.dim), np.eye(V.dim)[self.upper]])
        self.compiled = jax.jit(self.field), jax.jit(jax.jacfwd(self.field))
        jax.block_until_ready([f(self.start) for f in self.compiled])
        self.kvaerno5 = eqx.filter_jit(self._kvaerno5)

    def unpack(self, y):
        return y[..., : self.dim], y[..., self.dim :][..., self.place]

    def field(self, y):
        mu, cov = self.unpack(y)
        # The Gaussian target's moments ignore the root, and the compiler drops it.
        _, m, gamma = self.rule.expectations(mu, jnp.linalg.cholesky(cov))
        drift = jnp.eye(self.dim) - gamma @ cov - jnp.outer(m, mu)
        return jnp.concatenate([drift @ mu - m, (drift @ cov + cov @ drift.T)[self.upper]])

    def scipy(self, method, rtol, atol, patience):
        deadline = time.perf_counter() + patience

        def field(t, y):
            if time.perf_counter() > deadline:
                raise TimeoutError
            return np.asarray(self.compiled[0](y))

        def jacobian(t, y):
            return np.asarray(self.compiled[1](y))

        options = {"t_eval": self.ts, "jac": jacobian, "rtol": rtol, "atol": atol}
        found = solve_ivp(field, (0, self.ts[-1]), self.start, method, **options)
        if not found.success:
            raise ValueError(found.message)
        return self.unpack(found.y.T)

    def _kvaerno5(self, rtol, atol):
        found = dfx.diffeqsolve(
            dfx.ODETerm(lambda t, y, args: self.field(y)),
            dfx.Kvaerno5(),
            t0=0.0,
            t1=self.ts[-1],
            dt0=1e-12,
            y0=jnp.asarray(self.start),
            saveat=dfx.SaveAt(ts=self.ts),
            stepsize_controller=dfx.PIDController(rtol, atol),
            max_steps=3000,
            throw=False,
        )
        return self.unpack(found.ys)


def fastest(solve, truth, best):
    """The least time, with its error and call, for `solve(rtol, atol, patience)` to succeed."""
    least = np.linalg.eigvalsh(truth[1]).min()
    found = np.inf, np.nan, None
    for scale in (1, least**0.5, least):
        for rtol in 10.0 ** -np.arange(4, 12.1, 0.5):
            patience = min(PATIENCE, 1.5 * best, 1.5 * found[0])
            try:
                states, spent, _ = timed(lambda r=rtol, s=scale, p=patience: solve(r, r * s, p), 0)
            except TimeoutError:
                break
            except ValueError, np.linalg.LinAlgError:
                continue
            if (error := whitened_error(states, truth)) <= GOAL:
                call = functools.partial(solve, rtol, rtol * scale, PATIENCE)
                spent = timed(call, 2)[2] if spent < 0.5 else spent
                found = min(found, (spent, error, call), key=lambda each: each[0])
                break
            if spent > patience:
                break
    return found


def main(words):
    peers = ("LSODA", "BDF", "Radau", "Kvaerno5")
    heading("problem", "ms (error)", *peers, "ratio", "first call, s", "Kvaerno5's, s")
    for name, V, horizon in problems():
        if words and not any(word in name for word in words):
            continue
        ts = np.append(0, np.geomspace(1e-6, horizon, 23))
        peer = Peer(V, ts)
        jax.clear_caches()
        solve = functools.partial(gs.solve_moments, V, standard(V.dim), ts)
        flow, cold, _ = timed(solve, 0)
        fine = gs.solve_moments(V, standard(V.dim), ts, rtol=1e-10)
        # The peers' errors check this reference: they fall to it as their tolerances tighten.
        truth = np.asarray(fine.mean), np.asarray(fine.cov)
        results = {}
        for method in peers[:3]:
            best = min([np.inf, *(found[0] for found in results.values())])
            results[method] = fastest(lambda *o, m=method, p=peer: p.scipy(m, *o), truth, best)
        theirs = np.nan
        if V.dim <= 12:

            def kvaerno5(rtol, atol, patience=None, peer=peer):
                return peer.kvaerno5(np.asarray(rtol), np.asarray(atol))

            jax.clear_caches()
            theirs = timed(lambda: kvaerno5(1e-6, 1e-8), 0)[1]
            results["Kvaerno5"] = fastest(kvaerno5, truth, best)

        leader = min(results, key=lambda key, results=results: results[key][0])
        solve()
        # A peer that never reaches the goal has taken at least the patience.
        warm, spent = timed(solve)[2], PATIENCE
        if (call := results[leader][2]) is not None:
            warm, spent = side_by_side(solve, call)
            results[leader] = spent, *results[leader][1:]
        ratio = f"{'over ' * (call is None)}{spent / warm:.1f}"

        def cell(spent, error, _=None):
            return f"{1e3 * spent:,.1f} ({error:.0e})" if np.isfinite(spent) else "slower"

        cells = [cell(*results[key]) if key in results else "not run" for key in peers]
        ours = cell(warm, whitened_error((flow.mean, flow.cov), truth))
        row(name, ours, *cells, ratio, cold, theirs)


if __name__ == "__main__":
    main(sys.argv[1:])
