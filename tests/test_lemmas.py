"""The paper's lemmas, on random problems. Lemma 4.1's mobility is in test_geometry.py."""

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, gaussian, ripples, slow, spd, standard, w2_on_line
from scipy import special
from scipy.integrate import solve_ivp
from scipy.linalg import sqrtm
from scipy.optimize import minimize

import gsvgd_jax as gs
from gsvgd_jax._flow.cloud import whiten

NODES, WEIGHTS = np.polynomial.hermite_e.hermegauss(40)
Z = np.stack(np.meshgrid(NODES, NODES), axis=-1).reshape(-1, 2)
W = np.outer(WEIGHTS, WEIGHTS).ravel() / WEIGHTS.sum() ** 2


def symmetric(rng):
    a = rng.normal(size=(2, 2))
    return a + a.T


def angles(V, x):
    return x @ np.asarray(V.frequencies).T + np.asarray(V.phases)


def energy(V, mean, cov):
    """(4.1) less its constant, by quadrature."""
    x = mean + Z @ np.linalg.cholesky(cov).T
    offset = x - np.asarray(V.center)
    bowl = np.sum(offset @ np.asarray(V.precision) * offset, axis=1) / 2
    ripple = np.cos(angles(V, x)) @ np.asarray(V.amplitudes)
    return W @ (bowl + ripple) - np.linalg.slogdet(cov)[1] / 2


def whitened(x):
    return (x - x.mean(axis=0)) @ np.linalg.inv(sqrtm(np.cov(x.T, bias=True)))


def sample_moments(rng, count, size, dim):
    """(6.7), for many clouds."""
    xi = rng.normal(size=(count, size, dim))
    mean = xi.mean(axis=1)
    return mean, (xi - mean[:, None]).mT @ (xi - mean[:, None]) / size


def assert_mean(values, expected):
    assert abs(values.mean() - expected) < 4 * values.std() / len(values) ** 0.5


@pytest.mark.parametrize("seed", range(4))
def test_lemma_4_1_the_gradient_of_the_energy(seed):
    rng = np.random.default_rng(seed)
    V, rho, u, H = ripples(rng, 2), gaussian(rng, 2), rng.normal(size=2), symmetric(rng)
    mean, cov, m, gamma = map(np.asarray, (rho.mean, rho.cov, *gs.moments(V, rho)))
    above, below = (energy(V, mean + h * u, cov + h * H) for h in (1e-5, -1e-5))
    stated = m @ u + np.sum((gamma - np.linalg.inv(cov)) * H) / 2
    assert (above - below) / 2e-5 == approx(stated, abs=1e-7)


@pytest.mark.parametrize("seed", range(4))
def test_lemma_4_2_strong_convexity_and_coercivity(seed):
    rng = np.random.default_rng(seed)
    V, rho, u, H = ripples(rng, 2), gaussian(rng, 2), rng.normal(size=2), symmetric(rng)
    mean, A, alpha = np.asarray(rho.mean), sqrtm(np.asarray(rho.cov)), float(V.alpha)
    x, v = mean + Z @ A, u + Z @ H
    ripple = np.cos(angles(V, x)) * (v @ np.asarray(V.frequencies).T) ** 2
    form = np.sum(v @ np.asarray(V.precision) * v, axis=1) - ripple @ np.asarray(V.amplitudes)
    relative = np.linalg.solve(A, H)
    hessian, flat = np.asarray(gs.energy_hessian(V, rho).as_matrix()), np.asarray(gs.to_flat(u, H))
    assert flat @ hessian @ flat == approx(W @ form + np.trace(relative @ relative), rel=1e-9)
    assert np.linalg.eigvalsh(hessian)[0] >= alpha > 0

    mode = minimize(lambda x: float(V(x)), np.zeros(2), method="Nelder-Mead", tol=1e-6)
    widths = np.linalg.eigvalsh(A)
    coercive = alpha / 2 * (np.sum((mean - mode.x) ** 2) + widths @ widths) - np.log(widths).sum()
    assert gs.energy(V, rho) >= mode.fun + coercive


def literal_particles(V, points, ts):
    """(2.5), particle by particle."""

    def field(_, y):
        x = y.reshape(points.shape)
        mean, cov = x.mean(axis=0), np.cov(x.T, bias=True)
        m, gamma = map(np.asarray, gs.moments(V, gs.Gaussian(mean, cov)))
        return np.ravel(x @ (np.eye(2) - gamma @ cov - np.outer(m, mean)).T - m)

    solved = solve_ivp(field, (0, ts[-1]), points.ravel(), "DOP853", ts, rtol=1e-9, atol=1e-10)
    return solved.y.T.reshape(len(ts), *points.shape)


@pytest.mark.parametrize("size", [3, 12])
def test_lemma_6_1_the_moments_close_and_the_cloud_moves_affinely(size):
    rng = np.random.default_rng(size)
    V, points, ts = ripples(rng, 2), rng.normal(size=(size, 2)), [0.0, 0.3, 1.5]
    mean = points.mean(axis=0)
    flow = gs.solve_moments(V, gs.Gaussian(mean, np.cov(points.T, bias=True)), ts)
    for k, x in enumerate(literal_particles(V, points, ts)):
        L = np.asarray(flow.root[k]) @ np.linalg.inv(flow.root[0])
        np.testing.assert_allclose(np.cov(x.T, bias=True), flow.cov[k], atol=2e-6)
        np.testing.assert_allclose(x, np.asarray(flow.mean[k]) + (points - mean) @ L.T, atol=2e-6)


@pytest.mark.parametrize(("size", "dim"), [(3, 2), (7, 3), (50, 5)])
def test_lemma_6_2_the_cost_of_standardising(size, dim):
    rng = np.random.default_rng(size)
    xi = rng.normal(size=(size, dim))
    z = np.asarray(whiten(jnp.asarray(xi)).shape)
    # The library's whitening is the paper's, but for a rotation.
    np.testing.assert_allclose(z @ z.T, whitened(xi) @ whitened(xi).T, atol=1e-9)
    S, shift = np.cov(xi.T, bias=True), np.sum(xi.mean(axis=0) ** 2)
    cost = np.sum((whitened(xi) - xi) ** 2) / size
    assert cost == approx(np.sum((np.eye(dim) - sqrtm(S)) ** 2) + shift)
    assert cost <= np.sum((np.eye(dim) - S) ** 2) + shift


@pytest.mark.parametrize(("size", "dim"), [(2, 1), (4, 3), (30, 2)])
def test_lemma_6_2_the_moments_of_the_sample_moments(size, dim):
    """(6.11)."""
    mean, S = sample_moments(np.random.default_rng(0), 40_000, size, dim)
    assert_mean(np.sum(mean**2, axis=1), dim / size)
    stated = ((size - 1) * dim * (dim + 1) + dim) / size**2
    assert_mean(np.sum((S - np.eye(dim)) ** 2, axis=(1, 2)), stated)


def test_lemma_6_2_the_shape_error_has_the_rate():
    rng = np.random.default_rng(0)
    for size in (2, 16, 512):
        draws = rng.normal(size=(100, size))
        errors = [w2_on_line((x - x.mean()) / x.std()) for x in draws]
        assert 0.2 < np.mean(errors) / gs.rate(size, 1) < 1


@pytest.mark.parametrize("seed", [slow(seed) for seed in range(3)])
def test_lemma_6_3_the_two_sided_lifting(seed):
    rng = np.random.default_rng(seed)
    V, points = ripples(rng, 2), rng.exponential(size=(12, 2)) @ spd(rng, 2)
    shape = gs.w2_squared(whitened(points), standard(2)).value
    clouds = literal_particles(V, points, [0.0, 0.3, 1.5])
    covs = np.array([np.cov(x.T, bias=True) for x in clouds])
    for x, cov, low, high in zip(clouds, covs, *gs.lifting_bound(covs, shape), strict=True):
        assert low < gs.w2_squared(x, gs.Gaussian(x.mean(axis=0), cov)).value < high


def test_lemma_6_3_is_an_equality_on_the_line():
    x = np.random.default_rng(0).exponential(3, size=9)
    low, high = gs.lifting_bound([[x.var()]], w2_on_line((x - x.mean()) / x.std()))
    assert float(low) == float(high) == approx(w2_on_line(x, x.mean(), x.std()))


def test_lemma_7_1_the_good_event():
    rng, missed = np.random.default_rng(0), []
    for size in (100, 250, 400):
        mean, S = sample_moments(rng, 4000, size, 2)
        spread = abs(np.linalg.eigvalsh(S) - 1).max(axis=1)
        good = (np.linalg.norm(mean, axis=1) <= 0.25) & (spread <= 0.25)
        missed.append(1 - good.mean())
        # (7.4) with D = I, and so (7.3) by (6.11).
        variances = np.linalg.eigvalsh(S)
        roots = np.sum((variances**0.5 - 1) ** 2, axis=1)
        assert (roots <= np.sum((variances - 1) ** 2, 1) / (variances[:, 0] ** 0.5 + 1) ** 2).all()
        assert np.mean(good * (np.sum(mean**2, axis=1) + roots)) < (2 + 6 / 1.86**2) / size
    # (7.2): equal steps in N each cut the probability by a factor.
    assert missed[0] > 4 * missed[1] > 16 * missed[2] > 0


@pytest.mark.parametrize(("size", "dim"), [(2, 1), (4, 3), (40, 3)])
def test_lemma_7_2_the_moments_of_the_log_determinant(size, dim):
    """(7.17) to (7.19), down to N = d + 1."""
    logs = np.linalg.slogdet(sample_moments(np.random.default_rng(1), 40_000, size, dim)[1])[1]
    halves = (size - np.arange(1, dim + 1)) / 2
    mean = np.sum(special.digamma(halves) + np.log(2 / size))
    assert_mean(logs, mean)
    assert_mean((logs - mean) ** 2, np.sum(special.polygamma(1, halves)))
