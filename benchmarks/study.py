"""Warm replicates a second through `gs.study`, at N = 256 and 0.1%, beside the usual ways.

python benchmarks/study.py [d ...]
"""

import itertools
import math
import sys
import time

import numpy as np
from common import ON_CPU, gs, heading, ripples, row, standard, timed
from peers import ott_w2
from scipy.integrate import solve_ivp
from scipy.stats import norm

N = 256
REPLICATES = {1: 100_000, 2: 400, 3: 200} if ON_CPU else {1: 2**20, 2: 2048, 3: 2048}
HORIZON = 12.0


def scipy_loop(V, replicates=300):
    """Seconds a replicate: DOP853 at 1e-6 on the particles, and the closed form at 64 times."""
    q, c = float(V.precision[0, 0]), float(V.center[0])
    ripple = [
        tuple(map(float, k)) for k in zip(V.amplitudes, V.frequencies[:, 0], V.phases, strict=True)
    ]

    def drift(mean, variance):
        m, gamma = q * (mean - c), q
        for a, w, phase in ripple:
            damped, angle = a * math.exp(-w * w * variance / 2), w * mean + phase
            m, gamma = m - damped * w * math.sin(angle), gamma - damped * w * w * math.cos(angle)
        return 1 - gamma * variance - m * mean, m

    def particles(t, x):
        mean = x.sum() / len(x)
        slope, m = drift(mean, x @ x / len(x) - mean**2)
        return slope * x - m

    ts = np.linspace(0, HORIZON, 64)
    options = {"method": "DOP853", "rtol": 1e-6, "atol": 1e-6, "t_eval": ts}
    # Two points with the start's moments carry the mean field, once for all replicates.
    low, high = solve_ivp(particles, (0, HORIZON), [-1.0, 1.0], **options).y
    mean, sd = (low + high) / 2, (high - low) / 2
    slices = -np.diff(norm.pdf(norm.ppf(np.arange(N + 1) / N)))
    rng, start = np.random.default_rng(0), time.perf_counter()
    for _ in range(replicates):
        x = solve_ivp(particles, (0, HORIZON), np.sort(rng.normal(size=N)), **options).y - mean
        np.max(np.mean(x**2, axis=0) + sd**2 - 2 * sd * (slices @ x))
    return (time.perf_counter() - start) / replicates


def ott_along_paths(V, rho0):
    """Seconds a replicate for the cheapest ott settings that are within 0.1% rms, by name.

    It is judged on what a study reports: the first value, the last and the largest. Its flows are
    free. It either starts each solve afresh, or carries each solve's potentials to the next.
    """
    ts = np.append(0, np.geomspace(0.05, HORIZON, 15))
    field = gs.solve_moments(V, rho0, ts)
    laws = list(zip(np.asarray(field.mean), np.asarray(field.cov), strict=True))
    clouds = [gs.replicate_points(rho0, N, k) for k in range(3)]
    paths = [np.asarray(gs.solve_particles(V, cloud, ts).points) for cloud in clouds]

    def exact(points, law):
        return float(gs.w2_squared(points, gs.Gaussian(*law), rtol=1e-6).value)

    truths = [np.array(list(map(exact, path, laws, strict=True))) for path in paths]

    def curve(path, times, steps, power, rate, later=None):
        carried, values = 0.0, []
        for k in times:
            setting = (later, power, rate / 8) if later and k else (steps, power, rate)
            value, found = ott_w2(path[k], *laws[k], *setting, k, carried)
            carried = found if later else 0.0
            values.append(value)
        return np.array(values)

    def good(*setting, every):
        squares = 0
        for path, truth in zip(paths, truths, strict=True):
            # Solves that start afresh are independent, so only the three that count are run.
            times = range(16) if every else sorted({0, int(truth.argmax()), 15})
            values = curve(path, times, *setting)
            errors = values[[0, -1, values.argmax()]] / truth[[0, -1, truth.argmax()]] - 1
            if np.max(squares := squares + errors**2) > len(paths) * 1e-6:
                return False
        return True

    def seconds(*setting):
        return timed(lambda: curve(paths[0], range(16), *setting), 0)[1]

    ladder = (100, 200, 400, 600, 800, 1200, 1600, 2400, 3200, 4800)
    settings = itertools.product(ladder[3:], (15, 17), (0.01, 0.025))
    cold = next(s for s in settings if good(*s, every=False))
    found = {f"ott, {cold[0]} steps a solve": seconds(*cold)}
    # A better first solve can pay for itself in the fifteen after it.
    first = max(cold[0], 1600), *cold[1:]
    later = next((n for n in ladder if n < cold[0] and good(*first, n, every=True)), None)
    if later:
        found[f"ott, {first[0]} steps then {later} carried"] = seconds(*first, later)
    return found


def main(dims):
    heading("d", "target", "replicates/s", "peer", "its replicates/s", "ratio")
    for dim in dims:
        rho0 = standard(dim)
        targets = {"Example 9.1": gs.cosine_example(0.1, dim), "random CosineSum": ripples(dim, 7)}
        for name, V in targets.items():
            count = REPLICATES[dim]
            ours = timed(lambda V=V, r=rho0, n=count: gs.study(V, r, [N], n), 2)[2] / count
            if not ON_CPU:
                # These peers run one replicate at a time, which is no fair race for an accelerator.
                row(dim, name, 1 / ours, "", "", "")
                continue
            peers = {"SciPy loop": scipy_loop(V)} if dim == 1 else ott_along_paths(V, rho0)
            for peer, theirs in peers.items():
                row(dim, name, 1 / ours, peer, 1 / theirs, theirs / ours)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [1, 2, 3])
