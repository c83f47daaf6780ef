"""Warm replicates a second through `gs.study`, at N = 256 and 0.1%, beside the usual ways.

python benchmarks/study.py [d ...]
"""

import itertools
import math
import sys
import time

import numpy as np
from common import gs, heading, ripples, rms, row, standard, timed
from peers import ott_w2
from scipy.integrate import solve_ivp
from scipy.stats import norm

N = 256
REPLICATES = {1: 100_000, 2: 400, 3: 200}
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


def ott_along_paths(V, rho0, carry):
    """Seconds a replicate, and the setting, for the cheapest ott that is within 0.1% rms.

    It is judged on what a study reports: the first value, the last and the largest. Its flows are
    free. With `carry`, each solve after the first starts from the one before.
    """
    ts = np.append(0, np.geomspace(0.05, HORIZON, 15))
    field = gs.solve_moments(V, rho0, ts)
    laws = list(zip(np.asarray(field.mean), np.asarray(field.cov), strict=True))
    clouds = [gs.replicate_points(rho0, N, k) for k in range(4)]
    paths = [np.asarray(gs.solve_particles(V, cloud, ts).points) for cloud in clouds]

    def reported(values):
        return np.array([values[0], values[-1], max(values)])

    def exact(points, law):
        return float(gs.w2_squared(points, gs.Gaussian(*law), rtol=1e-6).value)

    truths = [reported(list(map(exact, path, laws))) for path in paths]

    def sup(path, first, later, power, rate):
        carried, values = 0.0, []
        for k, (points, law) in enumerate(zip(path, laws, strict=True)):
            steps, step = (later, rate / 8) if carry and k else (first, rate)
            value, found = ott_w2(points, *law, steps, power, step, k, carried)
            carried = found if carry else 0.0
            values.append(value)
        return reported(values)

    firsts = (800, 1600, 2400) if carry else (600, 800, 1200, 1600, 2400, 3200)
    settings = itertools.product(
        firsts, (100, 200, 400, 600, 800, 1200) if carry else (0,), (15, 16, 17)
    )
    # A step of 256 points costs about as much as evaluating 1,500.
    cost = lambda s: s[0] + 15 * (s[1] or s[0]) + 16 * 2 ** s[2] / 1500  # noqa: E731
    for setting, rate in itertools.product(sorted(settings, key=cost), (0.01, 0.025)):
        errors = []
        for path, truth in zip(paths, truths, strict=True):
            errors.append(sup(path, *setting, rate) / truth - 1)
            if np.sum(np.square(errors), axis=0).max() > len(paths) * 1e-6:
                break
        if max(map(rms, np.transpose(errors))) <= 1e-3:
            return timed(lambda s=setting, r=rate: sup(paths[0], *s, r), 1)[2], (*setting, rate)
    return np.nan, "0.1% not reached"


def main(dims):
    heading("d", "target", "replicates/s", "peer", "its replicates/s", "ratio")
    for dim in dims:
        rho0 = standard(dim)
        targets = {"Example 9.1": gs.cosine_example(0.1, dim), "random CosineSum": ripples(dim, 7)}
        for name, V in targets.items():
            count = REPLICATES[dim]
            ours = timed(lambda V=V, r=rho0, n=count: gs.study(V, r, [N], n), 2)[2] / count
            if dim == 1:
                peers = {"SciPy loop": scipy_loop(V)}
            else:
                found = {carry: ott_along_paths(V, rho0, carry) for carry in (False, True)}
                peers = {f"ott{', carried' * c} {s}": t for c, (t, s) in found.items()}
            for peer, theirs in peers.items():
                row(dim, name, 1 / ours, peer, 1 / theirs, theirs / ours)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]] or [1, 2, 3])
