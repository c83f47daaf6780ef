import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, cases, glm, spd, standard, whitened_error
from scipy.optimize import brentq

import gsvgd_jax as gs


@cases("glm_optima", "data")
def test_reference_optima(case):
    found = gs.fit(glm(**case))
    assert whitened_error(found.gaussian.mean, found.gaussian.cov, case["mean"], case["cov"]) < 1e-6
    assert found.residual < 1e-6


@pytest.mark.parametrize("black_box", [False, True])
def test_the_example_solves_its_scalar_equation(black_box):
    """(9.8)."""
    V = gs.cosine_example(0.1)
    found = gs.fit(gs.FunctionPotential(V, 1) if black_box else V)
    variance = brentq(lambda s: s * (1 - 0.1 * np.exp(-s / 2)) - 1, 0.5, 2, xtol=1e-14)
    assert found.gaussian.cov[0, 0] == approx(variance, rel=1e-8)
    assert found.gaussian.mean[0] == approx(0, abs=1e-9)
    assert found.energy == approx(gs.energy(V, found.gaussian), abs=1e-9)


@pytest.mark.parametrize(("scale", "condition", "far"), [(1e-6, 1, 1), (1e6, 10, 0), (1, 1e8, 1e3)])
def test_a_gaussian_target_is_its_own_optimum(scale, condition, far):
    rng = np.random.default_rng(0)
    mean, cov = far * rng.normal(size=4), scale**2 * spd(rng, 4, condition)
    found = gs.fit(gs.Quadratic(mean, cov)).gaussian
    assert whitened_error(found.mean, found.cov, mean, cov) < 1e-6


def test_a_poisson_model_on_huge_features_is_stationary():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(50), rng.uniform(1e5, 3e5, 50)])
    y = rng.poisson(np.exp(1e-5 * x[:, 1]))
    found = gs.fit(gs.GLM(x, y, "poisson")).gaussian
    mean, cov = np.asarray(found.mean), np.asarray(found.cov)
    rate = np.exp(x @ mean + np.sum(x @ cov * x, axis=1) / 2)
    best = np.linalg.inv((x.T * rate) @ x + np.eye(2) / 25)
    assert whitened_error(mean, cov, mean - cov @ (x.T @ (rate - y) + mean / 25), best) < 1e-7


@pytest.mark.parametrize("fn", [lambda x: x[0] ** 2, lambda x: x[0] ** 2 - x[1] ** 2])
def test_an_improper_target_is_named(fn):
    with pytest.raises(gs.SolverError, match="improper"):
        gs.fit(gs.FunctionPotential(fn, 2))


def test_a_double_well_fits_from_its_saddle():
    found = gs.fit(gs.FunctionPotential(lambda x: jnp.sum(x**4 / 4 - x**2 / 2), 1)).gaussian
    # At mean 0, stationarity is s(3s - 1) = 1.
    assert found.cov[0, 0] == approx((1 + np.sqrt(13)) / 6, rel=1e-8)


def test_no_warm_start_passes_for_an_accurate_rule():
    V = gs.FunctionPotential(lambda x: jnp.sum(x**4) / 4, 6)
    cold = gs.fit(V, start=standard(6))
    # Stationarity is 3s² = 1.
    assert whitened_error(cold.gaussian.mean, cold.gaussian.cov, [0] * 6, np.eye(6) / 3**0.5) < 0.02
    # Among these starts is each coarser rule's own optimum.
    for steps in range(1, int(cold.num_steps)):
        start = gs.fit(V, start=standard(6), max_steps=steps, throw=False).last
        warm = gs.fit(V, start=start)
        np.testing.assert_allclose(warm.gaussian.cov, cold.gaussian.cov, atol=1e-8)
        assert warm.quadrature_error == approx(cold.quadrature_error, abs=V.rtol / 2)
