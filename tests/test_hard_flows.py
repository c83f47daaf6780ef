"""Seeded hard problems, against SciPy's LSODA on the equations written out again in NumPy."""

import jax
import numpy as np
import pytest
from helpers import glm, reference, ripples, sizes, spd, standard, whitened_error
from scipy.integrate import solve_ivp

import gsvgd_jax as gs

DIM = 4
# Bound for a mean of 1e3, the flow jumps within a few percent of some time near 5e-4.
TS = np.sort(np.r_[0, np.geomspace(1e-8, 1e7, 100), np.geomspace(1e-4, 3e-3, 500), np.inf])

# The target's condition, distance and scale, and the start's variance.
EXTREMES = {
    "condition 1e8": (1e8, 1, 1, 1),
    "mean 1e3": (4, 1e3, 1, 1),
    "scale 1e-3": (4, 1, 1e-3, 1),
    "scale 1e3": (4, 1, 1e3, 1),
    "start 1e-8": (4, 1, 1, 1e-8),
    "start 1e6": (4, 1, 1, 1e6),
    "narrow, far and skewed": (1e3, 30, 0.1, 1e-3),
    "wide, far and skewed": (1e3, 30, 10, 1e2),
}


def lsoda(mean, cov, rho0):
    # The flow commutes with rotations, and in the target's own axes rounding is far smaller.
    variances, axes = np.linalg.eigh(cov)
    precision, centre = np.diag(1 / variances), axes.T @ mean

    def field(t, y):
        mu, B = y[:DIM], y[DIM:].reshape(DIM, DIM)
        m = precision @ (mu - centre)
        C = np.eye(DIM) - precision @ B @ B.T - np.outer(m, mu)
        return np.concatenate([C @ mu - m, (C @ B).ravel()])

    def jacobian(t, y):
        return np.array([field(t, y + 1e-30j * e).imag for e in np.eye(len(y))]).T / 1e-30

    start = np.concatenate([axes.T @ rho0.mean, (axes.T @ np.linalg.cholesky(rho0.cov)).ravel()])
    least = min(np.linalg.eigvalsh(cov)[0], np.linalg.eigvalsh(rho0.cov)[0]) ** 0.5
    # An error in the mean counts in units of the least sd.
    options = {"t_eval": TS[:-1], "jac": jacobian, "rtol": 1e-12, "atol": 1e-10 * least}
    y = solve_ivp(field, (0, TS[-2]), start, "LSODA", **options).y.T
    roots = axes @ y[:, DIM:].reshape(-1, DIM, DIM)
    return np.vstack([y[:, :DIM] @ axes.T, mean]), np.concatenate([roots @ roots.mT, [cov]])


@sizes(1, 4)
@pytest.mark.parametrize("extreme", EXTREMES)
def test_random_extremes(extreme, size):
    condition, distance, scale, variance = EXTREMES[extreme]
    rng = np.random.default_rng(len(extreme))
    for _ in range(size):
        direction, cov = rng.normal(size=DIM), scale**2 * spd(rng, DIM, condition)
        mean = distance * direction / np.linalg.norm(direction)
        V, rho0 = (
            gs.Quadratic(mean, cov),
            gs.Gaussian(rng.normal(size=DIM), variance * spd(rng, DIM)),
        )
        flow = gs.solve_moments(V, rho0, TS)
        true_mean, true_cov = lsoda(mean, cov, rho0)
        resolved = np.linalg.cond(true_cov) < 1e10
        assert resolved[-1]
        compared = (np.asarray(x)[resolved] for x in (flow.mean, flow.cov, true_mean, true_cov))
        assert whitened_error(*compared) < 1e-5
        gap = np.asarray(flow.energy_gap(V))
        assert np.all(np.diff(gap) <= 1e-6 * (1 + gap[:-1]))
        assert abs(gap[-1]) < 1e-6 < gap[0]


@pytest.mark.parametrize(
    ("dim", "size"),
    [(2, 300), *(pytest.param(dim, 10_000, marks=pytest.mark.slow) for dim in (1, 2, 5, 10))],
)
def test_the_smallest_clouds_all_finish(dim, size):
    rng = np.random.default_rng(dim)
    V, ts = ripples(rng, dim), np.array([0, 0.1, 1, 3, 10, np.inf])

    def one(points):
        flow = gs.solve_particles(V, points, ts, throw=False)
        return flow.mean[-1], flow.cov, flow.energy_gap(V)

    clouds = rng.normal(size=(size, dim + 1, dim))
    means, covs, gaps = jax.lax.map(one, clouds, batch_size=50 if dim <= 2 else None)
    best = gs.fit(V).gaussian
    assert whitened_error(means, covs[:, -1], best.mean, best.cov) < 1e-5
    assert np.linalg.eigvalsh(covs).min() > 0
    assert np.diff(gaps).max() < 1e-7


RAW = [c for c in reference("glm_optima") if c["family"] == "logistic" and not c["standardised"]]


@pytest.mark.slow
@pytest.mark.parametrize("case", RAW, ids=lambda case: case["data"])
def test_the_flow_reaches_the_optimum_on_raw_data(case):
    V = glm(**case)
    flow = gs.solve_moments(V, standard(V.dim), [np.inf])
    assert whitened_error(flow.mean[0], flow.cov[0], case["mean"], case["cov"]) < 1e-5
