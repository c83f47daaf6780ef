"""`fit` at default settings, on data and densities that defeat plainer methods."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, glm, slow, standard, whitened_error
from posteriordb import finer_optimum, kl
from scipy import optimize, special

import gsvgd_jax as gs

DOSE = np.arange(1.0, 8)
SEVEN = np.column_stack([np.ones(7), DOSE])


def logistic_residual(x, y, scale, found):
    """The largest entry of the whitened residual, by a fine trapezoid rule along each row."""
    mean, root = np.asarray(found.gaussian.mean), np.asarray(found.root)
    centres, spreads = x @ mean, x @ root
    sd = np.linalg.norm(spreads, axis=1)
    z = np.linspace(-8, 8, max(33, int(32 * sd.max())))
    p, w = special.expit(centres[:, None] + sd[:, None] * z), special.softmax(-(z**2) / 2)
    slope = spreads.T @ (p @ w - y) + root.T @ mean / scale**2
    curvature = (spreads.T * ((p * (1 - p)) @ w)) @ spreads + root.T @ root / scale**2
    return max(abs(slope).max(), abs(curvature - np.eye(len(mean))).max())


def noisy(rng, x):
    standardised = (x - x.mean(axis=0)) / np.maximum(x.std(axis=0), 1e-300)
    return x, rng.random(len(x)) < special.expit(standardised @ rng.normal(size=x.shape[1]))


def three_columns(rng, make):
    return noisy(rng, np.column_stack([np.ones(60), *make(rng.normal(size=60))]))


TABLES = {
    "year": lambda rng: three_columns(rng, lambda t: (2010 + np.round(5 * t), t**2)),
    "year squared": lambda rng: three_columns(rng, lambda t: (2010 + 5 * t, (2010 + 5 * t) ** 2)),
    "repeated": lambda rng: three_columns(rng, lambda t: (t, t)),
    "repeated, large units": lambda rng: three_columns(rng, lambda t: (1e8 * t, 1e8 * t)),
    "constant": lambda rng: three_columns(rng, lambda t: (t, 0 * t + 4096)),
    "zeros": lambda rng: three_columns(rng, lambda t: (t, 0 * t)),
    "separated": lambda rng: ((x := TABLES["year"](rng)[0]), x[:, 1] > 2010),
    "wide": lambda rng: (30 * rng.normal(size=(20, 60)), rng.random(20) < 0.5),
    "long": lambda rng: noisy(
        rng, (3 + rng.normal(size=(100_000, 25))) * np.geomspace(1e-6, 1e9, 25)
    ),
}


@pytest.mark.parametrize("name", [slow(n) if n in ("wide", "long") else n for n in TABLES])
@pytest.mark.parametrize("scale", [5.0, 100.0])
def test_awkward_tables(name, scale):
    x, y = TABLES[name](np.random.default_rng(0))
    found = gs.fit(gs.GLM(x, y, prior_scale=scale))
    # In large units the check's own products round at this level.
    assert logistic_residual(x, y, scale, found) < (1e-4 if "large" in name else 1e-6)
    assert found.gaussian.check() == gs.RESULTS.successful


@pytest.mark.parametrize("start", [None, standard(3)], ids=["default", "too wide"])
def test_seeded_tables_of_every_scale(start):
    for seed in range(30):
        rng = np.random.default_rng(seed)
        x = (rng.normal(size=(60, 3)) + rng.normal(size=3) * 10) * 10 ** rng.uniform(-6, 9, 3)
        (x, y), scale = noisy(rng, x), 10 ** rng.uniform(-1, 3)
        found = gs.fit(gs.GLM(x, y, prior_scale=scale), start=start)
        assert logistic_residual(x, y, scale, found) < 1e-6


def test_a_warm_start_and_the_last_iterate():
    x, y = TABLES["separated"](np.random.default_rng(0))
    V = gs.GLM(x, y)
    with pytest.raises(gs.SolverError, match="max_steps"):
        gs.fit(V, max_steps=4)
    cut, whole = gs.fit(V, max_steps=4, throw=False), gs.fit(V)
    assert cut.result == gs.RESULTS.fit_not_converged and np.isnan(cut.gaussian.mean).all()
    with pytest.raises(gs.SolverError, match="This fit failed"):
        cut.summary()
    resumed = gs.fit(V, start=cut.last).gaussian
    assert whitened_error(resumed.mean, resumed.cov, whole.gaussian.mean, whole.gaussian.cov) < 1e-6
    assert gs.fit(V, start=whole.gaussian, rtol=1e-6).num_steps == 1


@pytest.mark.slow
def test_seven_points_under_wide_priors():
    y = np.array([1.2, 1.9, 3.2, 3.8, 5.1, 6.3, 6.8])
    for family, response in (("separated", DOSE > 3.5), ("mixed", DOSE % 3 > 0)):
        V = gs.GLM(SEVEN, response, prior_scale=100.0)
        for found in (gs.fit(V), gs.fit(gs.FunctionPotential(V, 2))):
            assert logistic_residual(SEVEN, response, 100.0, found) < 1e-3, family

    def regression(p):
        return jnp.sum((y - SEVEN @ p[:2]) ** 2) / 2 * jnp.exp(-2 * p[2]) + 7 * p[2] + p @ p / 2e4

    V = gs.FunctionPotential(regression, 3)
    found = gs.fit(V).gaussian
    assert kl(found.mean, found.cov, *finer_optimum(V, found, 18)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("response", [0 * DOSE, 1e7 * (DOSE > 6), 1e4 * DOSE])
def test_extreme_counts(response):
    found = gs.fit(gs.GLM(SEVEN, response, "poisson", 100.0)).gaussian
    mean, cov = np.asarray(found.mean), np.asarray(found.cov)
    rate = np.exp(SEVEN @ mean + np.sum(SEVEN @ cov * SEVEN, axis=1) / 2)
    best = np.linalg.inv((SEVEN.T * rate) @ SEVEN + np.eye(2) / 1e4)
    target = mean - cov @ (SEVEN.T @ (rate - response) + mean / 1e4)
    assert whitened_error(mean, cov, target, best) < 1e-4


@pytest.mark.slow
def test_a_row_of_no_weight_cannot_overflow():
    far = np.vstack([SEVEN[:6], [1, 1e6]])
    found, expected = (
        gs.fit(gs.GLM(x, DOSE, "poisson", weights=DOSE < 7)).gaussian for x in (far, SEVEN)
    )
    assert whitened_error(found.mean, found.cov, expected.mean, expected.cov) < 1e-8


@pytest.mark.parametrize("log", [jnp.log, lambda x: jnp.log(x**2) / 2], ids=["NaN", "pole"])
@pytest.mark.slow
def test_a_density_that_is_not_finite_at_zero(log):
    found = gs.fit(gs.FunctionPotential(lambda x: x[0] ** 2 / 2 - 400 * log(x[0]), 1)).gaussian
    z, w = special.roots_hermitenorm(20)

    def stationarity(p):
        x = p[0] + p[1] * z
        return w @ (x - 400 / x), p[1] ** 2 * (w @ (1 + 400 / x**2)) - w.sum()

    mean, sd = optimize.fsolve(stationarity, [20, 0.7], xtol=1e-12)
    assert whitened_error(found.mean, found.cov, [mean], [[sd**2]]) < 1e-6


@pytest.mark.slow
def test_a_kink_is_fitted_to_its_reported_error():
    found = gs.fit(gs.FunctionPotential(lambda x: jnp.sum(abs(x - 1)), 8))
    # For the Laplace law, the sd is √(π/2).
    truth = np.ones(8), np.pi / 2 * np.eye(8)
    assert kl(found.gaussian.mean, found.gaussian.cov, *truth) < min(
        found.quadrature_error**2, 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("dim", [3, 4, 5, 6])
def test_a_cauchy_target_is_proper_under_every_rule(dim):
    V = gs.FunctionPotential(lambda x: jnp.sum(jnp.log1p(x**2)), dim)
    found = gs.fit(V, throw=False)
    z, w = special.roots_hermitenorm(200)
    variance = optimize.brentq(lambda s: 2 * w @ (s * z**2 / (1 + s * z**2)) - w.sum(), 1, 9)
    error = kl(found.last.mean, found.last.cov, np.zeros(dim), variance * np.eye(dim))
    # In four and five dimensions the finest grid has too few nodes an axis, and must say so.
    assert found.result == (
        gs.RESULTS.successful if error < 1e-3 else gs.RESULTS.quadrature_inaccurate
    )
    assert error < 1e-3 or dim in (4, 5)


def function(fn):
    return lambda: gs.FunctionPotential(lambda x: fn(x[0]), 1)


FAILURES = {
    "separated": (lambda: gs.GLM(SEVEN, DOSE > 3.5, prior_scale=None), "is improper"),
    "repeated": (lambda: gs.GLM(SEVEN[:, [1, 1]], DOSE % 2, prior_scale=None), "is improper"),
    "one-sided": (function(jax.nn.softplus), "is improper"),
    "heavy tails": (
        function(lambda x: jnp.log1p(x**2) / 4),
        "target is improper|exp.-V. is improper",
    ),
    "half line": (function(lambda x: x - 3 * jnp.log(x)), "unconstrained scale"),
    "NaN": (function(lambda x: x * jnp.nan), "every start"),
}


@pytest.mark.parametrize("name", [n if n == "separated" else slow(n) for n in FAILURES])
def test_a_failure_names_its_cause(name):
    make, cause = FAILURES[name]
    with pytest.raises(gs.SolverError, match=cause):
        gs.fit(make())


@pytest.mark.slow
def test_a_black_box_on_raw_features_finds_the_exact_optimum():
    V = glm("german_credit.csv", "logistic", 5.0)
    found, exact = gs.fit(gs.FunctionPotential(V, V.dim)), gs.fit(V)
    error = kl(found.gaussian.mean, found.gaussian.cov, exact.gaussian.mean, exact.gaussian.cov)
    assert error < found.quadrature_error**2 < 1e-3
    assert found.energy == approx(exact.energy, abs=0.01)
