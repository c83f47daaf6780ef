"""W₂² to a Gaussian: error against time for a warm eager call, beside ott-jax and POT.

Each library climbs a ladder of settings until its rms error over a few clouds is 0.1%.

python benchmarks/w2.py [d,N ...]
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from common import ON_CPU, gs, heading, rms, row, side_by_side, timed
from peers import ott_w2, pot_w2

GOAL = 1e-3
# A peer is given up on once one call takes this many seconds, and this many times as long as ours.
PATIENCE, LEAD = 4.0, {2: 20, 3: 20, 5: 10, 10: 10}
# ott's points a step. An accelerator takes thousands as fast as a few, and so needs fewer steps.
BATCHES = (256,) if ON_CPU else (2048, 16384)


class Entry(NamedTuple):
    """One setting of a library. A negative time marks one that had not reached the goal by then."""

    seconds: float
    error: float
    solve: Callable

    def given_up(self):
        return self._replace(seconds=-self.seconds)

    def __str__(self):
        return f"{'over ' * (self.seconds < 0)}{1e3 * abs(self.seconds):,.2f} ({self.error:.3%})"


def problems(dim, count):
    """Iid clouds from mildly anisotropic Gaussians, with their W₂²."""
    rng = np.random.default_rng(1000 * dim + count)
    for _ in range(8 if count <= 64 else 4 if count <= 256 else 2):
        turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
        mean, cov = rng.normal(size=dim), (turn * rng.uniform(0.5, 2, dim)) @ turn.T
        points = rng.multivariate_normal(mean, cov, count)
        truth = gs.w2_squared(points, gs.Gaussian(mean, cov), rtol=1e-9 if dim <= 3 else 3e-4)
        yield points, mean, cov, float(truth.value)


def measure(solve, clouds):
    """The median seconds a call and the rms error. It stops early if the goal is out of reach."""
    errors, times = [], []
    for seed, (*problem, truth) in enumerate(clouds):
        start = time.perf_counter()
        errors.append(float(solve(*problem, seed)) / truth - 1)
        times.append(time.perf_counter() - start)
        if np.sum(np.square(errors)) > len(clouds) * GOAL**2:
            break
    if rms(errors) <= GOAL and times[0] > 1.5 * times[-1] and len(times) > 2:
        times[0] = timed(lambda: solve(*clouds[0][:3], 0), 0)[1]
    # The first call may have compiled.
    return Entry(float(np.median(times) if len(times) > 2 else min(times)), rms(errors), solve)


def ours(clouds, rtol):
    """A small cloud is solved with several keys, so that luck does not pick the tolerance."""
    clouds = clouds * (8 if len(clouds[0][0]) <= 256 else 1)
    laws = [gs.Gaussian(mean, cov) for _, mean, cov, _ in clouds]
    keys = list(jax.random.split(jax.random.key(0), len(clouds)))

    def solve(points, mean, cov, seed):
        return gs.w2_squared(points, laws[seed], key=keys[seed], rtol=rtol).value

    solve(*clouds[0][:3], 0)
    return measure(solve, clouds)


def ott_rung(clouds, rung, batch):
    """The time and the error of ott's best settings at so many steps."""
    steps, least = max(round(200 * 2 ** (rung / 2)), 6), np.inf
    # Evaluating the dual is allowed a tenth of the work, or more if that is what fails.
    for power in (min(round(np.log2(k * steps * batch / 256)), 21) for k in (150, 600)):
        for rate in (0.01, 0.025, 0.06) if len(clouds[0][0]) <= batch else (0.008, 0.025):

            def solve(*problem, setting=(steps, power, rate)):
                return ott_w2(*problem[:3], *setting, problem[3], batch=batch)[0]

            found = measure(solve, clouds)
            if (least := min(least, found.error)) <= GOAL:
                return found
        if least > 1.5 * GOAL:
            break
    return found._replace(error=least)


def best_ott(clouds, patience, batch):
    """From a guess at the steps needed, down while ott reaches the goal, or up until it does."""
    pace = timed(lambda: ott_w2(*clouds[0][:3], 200, 15, 0.01, batch=batch), 1)[2]
    affordable = int(np.ceil(2 * np.log2(patience / pace)))
    guess = max(2.4 * np.log2(len(clouds[0][0]) / 64), -2) - 1.5 * np.log2(batch / 256)
    found = ott_rung(clouds, rung := min(int(guess), affordable), batch)
    if found.error <= GOAL:
        while rung > -10 and (lower := ott_rung(clouds, rung := rung - 1, batch)).error <= GOAL:
            found = lower
        return found
    while found.error > GOAL and found.seconds < patience:
        found = ott_rung(clouds, rung := rung + 1, batch)
    return found if found.error <= GOAL else found.given_up()


def best_pot(clouds, patience):
    for power in range(int(np.log2(len(clouds[0][0]))) + 3, 20):
        found = measure(lambda *p, k=power: pot_w2(*p[:3], k, p[3]), clouds)
        if found.error <= GOAL:
            return found
        if found.seconds > patience / 2:
            break
    return found.given_up()


def in_turn(entries, clouds):
    """The entries timed again, taking turns so that a shared machine treats them alike."""
    if min(entry.seconds for entry in entries) < 0 or max(entry.seconds for entry in entries) > 2:
        return entries

    def over_clouds(solve):
        return lambda: [float(solve(*cloud[:3], seed)) for seed, cloud in enumerate(clouds)]

    times = side_by_side(*(over_clouds(entry.solve) for entry in entries))
    return [
        entry._replace(seconds=t / len(clouds)) for entry, t in zip(entries, times, strict=True)
    ]


def main(cases):
    heading("d", "N", "rtol=1e-3: ms (rms error)", "loosened to 0.1%", "ott-jax", "POT", "ratios")
    for dim, count in cases:
        clouds = list(problems(dim, count))
        certified = loosest = ours(clouds, 1e-3)
        for rtol in (2e-3, 3e-3, 4e-3, 5e-3, 7e-3, 1e-2, 2e-2):
            if (found := ours(clouds, rtol)).error > GOAL:
                break
            loosest = min(loosest, found, key=lambda entry: entry.seconds)
        patience = max(PATIENCE, LEAD.get(dim, 10) * certified.seconds)
        otts = [best_ott(clouds, patience, batch) for batch in BATCHES]
        otts = [entry for entry in otts if entry.seconds > 0] or otts
        certified, loosest, *otts = in_turn((certified, loosest, *otts), clouds)
        ott = min(otts, key=lambda entry: abs(entry.seconds))
        pot = best_pot(clouds, abs(ott.seconds))
        # POT is left behind once its next rung would cost more than ott's answer.
        peer = ott.seconds if pot.seconds < 0 else min(abs(ott.seconds), pot.seconds)
        ratios = ", ".join(f"{abs(peer) / entry.seconds:.0f}" for entry in (certified, loosest))
        row(dim, count, certified, loosest, ott, pot, "over " * (peer < 0) + ratios)


if __name__ == "__main__":
    asked = [tuple(map(int, word.split(","))) for word in sys.argv[1:]]
    main(asked or [(d, n) for d in (2, 3, 5, 10) for n in (16, 64, 256, 1024, 4096)])
