"""Two Gaussians, two clouds, and the whole curve."""

import jax
import numpy as np
import ot
import pytest
from helpers import approx, gaussian, ripples, slow, spd
from scipy.linalg import sqrtm

import gsvgd_jax as gs


def test_bures():
    rng = np.random.default_rng(0)
    a, b = gaussian(rng, 4), gaussian(rng, 4)
    cross = sqrtm(sqrtm(a.cov) @ b.cov @ sqrtm(a.cov))
    expected = np.sum((a.mean - b.mean) ** 2) + np.trace(a.cov + b.cov - 2 * cross)
    assert gs.bures_w2_squared(a, b) == approx(expected, rel=1e-12)
    nearby = gs.Gaussian(a.mean, a.cov * (1 + 1e-9) ** 2)
    assert gs.bures_w2_squared(a, nearby) == approx(1e-18 * np.trace(a.cov), rel=1e-4, abs=0)
    slope = jax.grad(lambda s: gs.bures_w2_squared(a, gs.Gaussian(a.mean, s**2 * a.cov)))(3.0)
    assert slope == approx(4 * np.trace(a.cov))


@pytest.mark.parametrize(("n", "m", "weighted"), [(40, 40, False), (30, 47, False), (30, 47, True)])
def test_two_clouds_match_the_network_simplex(n, m, weighted):
    rng = np.random.default_rng(n)
    for scale in (1e-6, 1.0, 1e6):
        x, y = scale * rng.normal(size=(n, 2)), scale * rng.normal(size=(m, 2))
        a = rng.dirichlet(np.ones(n)) * (np.arange(n) > 0) if weighted else np.ones(n)
        found = gs.cloud_w2_squared(x, y, weights=a if weighted else None)
        truth = scale**2 * ot.emd2(a / a.sum(), [], ot.dist(x / scale, y / scale))
        assert abs(found.value - truth) <= found.error + 1e-12 * truth
        assert found.error <= (1e-12 if n == m else 1e-3) * truth
        np.testing.assert_allclose(found.plan.sum(axis=1), a / a.sum(), atol=1e-12)


@pytest.mark.parametrize(("n", "m", "dim"), [(120, 80, 10), slow(300, 200, 3)])
def test_sinkhorn_converges_on_skewed_weights_heavy_tails_and_clusters(n, m, dim):
    rng = np.random.default_rng(dim)
    centres = 10 * rng.normal(size=(4, dim))
    kinds = (
        lambda k: rng.normal(size=(k, dim)),
        lambda k: rng.standard_t(1.5, (k, dim)),
        lambda k: centres[rng.integers(0, 4, k)] + 0.01 * rng.normal(size=(k, dim)),
    )
    for draw in kinds:
        for skew in (0, 1, 8):
            x, y, a = draw(n), draw(m), rng.exponential(size=n) ** skew
            found = gs.cloud_w2_squared(x, y, weights=a)
            truth = ot.emd2(a / a.sum(), [], ot.dist(x, y))
            assert abs(found.value - truth) <= found.error <= 1.01e-3 * truth


def test_a_cloud_is_at_no_distance_from_its_repeats():
    x = np.random.default_rng(0).normal(size=(15, 2))
    found = gs.cloud_w2_squared(np.tile(x, (2, 1)), x)
    assert 0 <= found.value <= found.error < 1e-7


@pytest.mark.parametrize(
    ("dim", "against"), [(1, "mean_field"), slow(2, "optimum"), slow(3, "mean_field")]
)
def test_the_curve_is_within_its_error_at_every_time(dim, against):
    rng = np.random.default_rng(dim)
    V, rho0 = ripples(rng, dim), gs.Gaussian(np.ones(dim), spd(rng, dim, 10))
    points = rho0.sample(jax.random.key(0), 16)
    ts = np.concatenate([[0], np.geomspace(1e-2, 20, 78), [np.inf]])
    curve = gs.w2_curve(V, points, rho0, ts, against=against)
    field, clouds = gs.solve_moments(V, rho0, ts), gs.solve_particles(V, points, ts).points
    for k in range(80):
        at = k if against == "mean_field" else -1
        truth = gs.w2_squared(clouds[k], gs.Gaussian(field.mean[at], field.cov[at]), rtol=1e-8)
        assert abs(curve.value[k] - truth.value) <= curve.error[k] + 1e-6 * truth.value
    assert (curve.error <= 1e-3 * curve.value).all()
    assert curve.num_solves <= (1 if dim == 1 else 40)


@pytest.mark.slow
def test_an_accelerators_assignment_is_the_cpus():
    from gsvgd_jax._wasserstein.with_ott import ott_assignment

    x, y = np.random.default_rng(0).normal(size=(2, 30, 2))
    cost = np.sum((x[:, None] - y[None]) ** 2, axis=-1)
    np.testing.assert_allclose(
        ott_assignment(jax.numpy.asarray(cost)), gs.cloud_w2_squared(x, y).plan
    )
