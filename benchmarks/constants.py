"""The stability constants: time and memory, and the search for sharp_S_R against random points.

python benchmarks/constants.py [word in a case's name ...]

"whole" cases time `stability_constants`. "random" cases follow 100,000 random points of K_R with
the search's own integrator at its loosest tolerance, batched. "tenth" cases follow 10,000 and
multiply the time by ten, for a quicker look.
"""

import multiprocessing
import resource
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from common import gs, heading, ripples, row, timed

from gsvgd_jax._stability.api import survey
from gsvgd_jax._stability.local import contraction_radius
from gsvgd_jax._stability.sharp import FINAL_TOLERANCE, ROUNDS, observe, sharp_search
from gsvgd_jax._stability.sublevel import chart, draw_parameters

R, BATCH = 1.0, 250


def whole(dim):
    V = gs.cosine_example(0.1) if dim == 1 else ripples(dim, 0)
    found, first, warm = timed(lambda: gs.stability_constants(V, R), 1)
    return float(found.sharp_S_R), first, warm, "", ""


@eqx.filter_jit
def follow(land, rho, starts, tolerance):
    def one(x):
        return observe(land, rho, chart(land, R, x), tolerance, False).log_stretch

    return jax.vmap(one)(starts)


def against_random(dim, count):
    V, key, radius = ripples(dim, 0), jax.random.key(0), jnp.array(R)
    land, _ = survey(V, gs.fit(V).gaussian, radius)
    rho, _ = contraction_radius(land, key)
    (found, _), first, warm = timed(lambda: sharp_search(land, radius, rho, key, jnp.array(False)))
    starts = draw_parameters(land, jax.random.key(1), count)
    batches, loose = starts.reshape(-1, BATCH, starts.shape[1]), jnp.array(ROUNDS[0].tolerance)
    follow(land, rho, batches[0], loose).block_until_ready()
    began = time.perf_counter()
    values = np.concatenate([follow(land, rho, batch, loose) for batch in batches])
    elapsed = (time.perf_counter() - began) * 100_000 / count
    leaders = starts[np.argsort(-values)[:BATCH]]
    best = follow(land, rho, leaders, jnp.array(FINAL_TOLERANCE)).max()
    return f"{np.exp(found):.5f}", first, warm, f"{np.exp(best):.5f}", elapsed


CASES = {f"whole, d = {d}.": (whole, d) for d in (1, 2, 5, 10)}
CASES |= {f"tenth, d = {d}.": (against_random, d, 10_000) for d in (2, 3, 5)}
CASES |= {f"random, d = {d}.": (against_random, d, 100_000) for d in (2, 3, 5)}


def run(name):
    measure, *arguments = CASES[name]
    row(name[:-1], *measure(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)


if __name__ == "__main__":
    heading("case", "sharp_S_R", "first call, s", "warm, s", "best random", "its time, s", "GiB")
    for name in CASES:
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            process = multiprocessing.get_context("spawn").Process(target=run, args=(name,))
            process.start()
            process.join()
