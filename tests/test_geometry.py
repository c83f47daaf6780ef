"""The identities of the gradient flow, against the formulas written out in NumPy."""

import jax
import numpy as np
import pytest
from helpers import approx, gaussian, ripples
from scipy.linalg import solve_sylvester, sqrtm

import gsvgd_jax as gs

DIMS = pytest.mark.parametrize("dim", [1, 2, 5])


def symmetric(rng, dim):
    a = rng.normal(size=(dim, dim))
    return a + a.T


def moment_velocity(V, rho):
    """(2.3), literally."""
    mu, cov, m, gamma = map(np.asarray, (rho.mean, rho.cov, *gs.moments(V, rho)))
    half = cov @ (cov @ gamma + np.outer(mu, m))
    return (np.eye(len(mu)) - gamma @ cov) @ mu - (1 + mu @ mu) * m, 2 * cov - half - half.T


@DIMS
def test_the_flow_is_minus_the_mobility_times_the_gradient(dim):
    rng = np.random.default_rng(dim)
    gradient = jax.jit(jax.grad(lambda q, V: gs.energy(V, gs.Gaussian(q[0], q[1] @ q[1].T))))
    for _ in range(5):
        V, rho = ripples(rng, dim), gaussian(rng, dim)
        q = (rho.mean, sqrtm(rho.cov))
        u, H = gs.SteinMobility()(q, gradient(q, V))
        dmu, dcov = moment_velocity(V, rho)
        np.testing.assert_allclose(-u, dmu, atol=1e-11)
        np.testing.assert_allclose(-H, solve_sylvester(q[1], q[1], dcov), atol=1e-11)


@DIMS
def test_the_vector_field_is_the_moment_flow(dim):
    rng = np.random.default_rng(dim)
    V, B, mu = ripples(rng, dim), rng.normal(size=(dim, dim)), rng.normal(size=dim)
    velocity = np.asarray(gs.vector_field(0.0, np.column_stack([B, mu]), V))
    dmu, dcov = moment_velocity(V, gs.Gaussian(mu, B @ B.T))
    np.testing.assert_allclose(velocity[:, -1], dmu, atol=1e-10)
    np.testing.assert_allclose(velocity[:, :-1] @ B.T + B @ velocity[:, :-1].T, dcov, atol=1e-10)


@DIMS
def test_the_mobility_is_a_sum_of_squares(dim):
    """(4.4)."""
    rng = np.random.default_rng(dim)
    for _ in range(5):
        rho, a, B = gaussian(rng, dim), rng.normal(size=dim), symmetric(rng, dim)
        u, S = gs.SteinMobility().in_covariance(rho, (a, B))
        squares = np.sum((2 * B @ rho.cov + np.outer(a, rho.mean)) ** 2) + a @ a
        assert a @ u + np.sum(B * S) == approx(squares, rel=1e-12)


def test_the_mobility_is_self_adjoint():
    rng = np.random.default_rng(0)
    rho = gaussian(rng, 3)
    v, w = ((rng.normal(size=3), symmetric(rng, 3)) for _ in range(2))
    Pv, Pw = (gs.SteinMobility()((rho.mean, rho.cov), x) for x in (v, w))
    assert w[0] @ Pv[0] + np.sum(w[1] * Pv[1]) == approx(v[0] @ Pw[0] + np.sum(v[1] * Pw[1]))
