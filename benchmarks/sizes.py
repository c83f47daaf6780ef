"""Time and peak memory at the largest sizes, each in a process of its own.

python benchmarks/sizes.py [word in a case's name ...]
"""

import multiprocessing
import resource
import sys

import numpy as np
from common import gs, heading, row, standard, timed


def w2(dim, count):
    points, rho = np.random.default_rng(0).normal(size=(count, dim)), standard(dim)
    return lambda: gs.w2_squared(points, rho).value


def flow(dim):
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    V = gs.Quadratic(np.ones(dim) / dim, (turn * np.geomspace(1e-4, 1, dim)) @ turn.T)
    return lambda: gs.solve_moments(V, standard(dim), [1.0, np.inf]).cov


def particles(dim, count):
    V, points = gs.cosine_example(0.1, dim), np.random.default_rng(0).normal(size=(count, dim))
    return lambda: gs.solve_particles(V, points, [1.0, np.inf]).points


def study(replicates):
    return lambda: gs.study(gs.cosine_example(0.1), standard(1), [256], replicates).slope.item()


CASES = {
    "W2, d = 1, N = 1,000,000": (w2, 1, 10**6),
    "W2, d = 2, N = 4,096": (w2, 2, 4096),
    "W2, d = 2, N = 16,384": (w2, 2, 16384),
    "W2, d = 2, N = 65,536": (w2, 2, 65536),
    "W2, d = 3, N = 16,384": (w2, 3, 16384),
    "W2, d = 5, N = 16,384": (w2, 5, 16384),
    "W2, d = 64, N = 256": (w2, 64, 256),
    "flow, condition 1e4, d = 100": (flow, 100),
    "flow, condition 1e4, d = 300": (flow, 300),
    "particles, d = 50, N = 1,000,000": (particles, 50, 10**6),
    "study, 10,000 replicates": (study, 10**4),
    "study, 1,000,000 replicates": (study, 10**6),
}


def run(name):
    make, *arguments = CASES[name]
    call = make(*arguments)
    cold = timed(call, 0)[1]
    warm = timed(call, 0)[1] if cold < 20 else "not run"
    row(name, cold, warm, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


if __name__ == "__main__":
    heading("case", "first call, s", "warm, s", "peak GiB")
    for name in CASES:
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            process = multiprocessing.get_context("spawn").Process(target=run, args=(name,))
            process.start()
            process.join()
