"""The cost of a value with its gradient, over that of the value, both jitted and warm.

python benchmarks/derivatives.py [word in a case's name ...]
"""

import functools
import resource
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from common import gs, heading, ripples, row, side_by_side, standard, timed

TS = np.array([0.1, 1.0, np.inf])


def cases():
    rng = np.random.default_rng(3)
    for dim, count in ((1, 10_000), (2, 256), (5, 256)):
        rho = standard(dim)
        points = jnp.asarray(rng.normal(size=(count, dim)))
        yield f"w2, d = {dim}, N = {count}", lambda x, rho=rho: gs.w2_squared(x, rho).value, points

    features = rng.normal(size=(1000, 20)) * np.geomspace(0.1, 10, 20)
    logistic = gs.GLM(features, rng.random(1000) < 1 / (1 + np.exp(-features[:, 8])))
    yield "fit, logistic, 1000 x 20", lambda V: gs.fit(V).gaussian.mean.sum(), logistic

    def flow(V):
        found = gs.solve_moments(V, standard(V.dim), TS)
        return found.mean.sum() + found.cov.sum()

    yield "flow, mild, d = 3", flow, ripples(3, 4)
    for dim in (10, 50):
        turn = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
        stiff = gs.Quadratic(np.ones(dim) / dim, (turn * np.geomspace(1e-4, 1, dim)) @ turn.T)
        yield f"flow, condition 1e4, d = {dim}", flow, stiff
    small = gs.GLM(features[:300, ::5], logistic.response[:300])
    yield "flow, logistic, 300 x 4", flow, small

    for dim in (1, 2, 3):
        rho, points = standard(dim), jnp.asarray(rng.normal(size=(256, dim)))

        def sup(problem, rho=rho):
            return gs.sup_w2_squared(*problem, rho).value

        yield f"sup, d = {dim}, N = 256", sup, (ripples(dim, 5), points)


def main(words):
    heading("case", "value, ms", "with gradient, ms", "ratio", "first gradient, s", "peak GiB")
    for name, f, x in cases():
        if words and not any(word in name for word in words):
            continue
        value, both = eqx.filter_jit(f), eqx.filter_jit(eqx.filter_value_and_grad(f))
        calls = [functools.partial(f, x) for f in (value, both)]
        cold = [timed(call, 0)[1] for call in calls][1]
        plain, warm = side_by_side(*calls, seconds=1.0)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        row(name, 1e3 * plain, 1e3 * warm, warm / plain, cold, peak)
        jax.clear_caches()


if __name__ == "__main__":
    main(sys.argv[1:])
