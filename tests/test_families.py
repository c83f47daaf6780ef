"""The newer GLM families and priors, and sums of potentials."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, gaussian, slow, spd, standard, whitened_error
from scipy import integrate, special, stats

import gsvgd_jax as gs
from gsvgd_jax._potentials import glm, tails
from gsvgd_jax._potentials.logistic import softplus_expectations
from gsvgd_jax._potentials.probit import probit_expectations

RNG = np.random.default_rng(0)
X, OFFSET, WEIGHTS = RNG.normal(size=(9, 2)) / 2, RNG.normal(size=9), RNG.uniform(0, 2, 9)
TRIALS = RNG.integers(1, 6, 9)
WON, PRIOR = RNG.binomial(TRIALS, 0.5), (RNG.normal(size=2), spd(RNG, 2))

# A GLM's arguments, and SciPy's log likelihood of each row.
CASES = {
    "binomial": ({"trials": TRIALS}, lambda u: stats.binom.logpmf(WON, TRIALS, special.expit(u))),
    "probit": (
        {"trials": TRIALS},
        lambda u: (
            np.log(special.comb(TRIALS, WON))
            + WON * special.log_ndtr(u)
            + (TRIALS - WON) * special.log_ndtr(-u)
        ),
    ),
    "poisson": ({}, lambda u: stats.poisson.logpmf(WON, np.exp(u))),
    "linear": ({"noise_scale": 0.7}, lambda u: stats.norm.logpdf(WON, u, 0.7)),
    "own": ({}, lambda u: -np.log(np.cosh((u - WON) / 2))),
}


def log_cosh(u, y):
    return jnp.log(jnp.cosh((u - y) / 2))


def model(name, x=X):
    family, prior = log_cosh if name == "own" else name, gs.Gaussian(*PRIOR)
    return gs.GLM(x, WON, family, prior=prior, offset=OFFSET, weights=WEIGHTS, **CASES[name][0])


def on_a_grid(log_joint, mean, cov):
    """E V, Lᵀm and LᵀΓL by Stein's identities, from values of V alone."""
    axis = np.linspace(-9, 9, 91)
    z = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    w = special.softmax(-np.sum(z**2, axis=1) / 2)
    weighted = -w * log_joint(np.asarray(mean) + z @ np.linalg.cholesky(cov).T)
    return weighted.sum(), weighted @ z, (z.T * weighted) @ z - weighted.sum() * np.eye(2)


def log_joint(name):
    prior = stats.multivariate_normal(*PRIOR)
    return lambda x: CASES[name][1](x @ X.T + OFFSET) @ WEIGHTS + prior.logpdf(x)


@pytest.mark.parametrize("name", [slow(n) if n in ("linear", "own") else n for n in CASES])
def test_moments_with_offsets_weights_and_a_full_prior(name):
    V, rng = model(name), np.random.default_rng(1)
    constant = float(jax.jit(lambda V: V.log_constant)(V))
    for _ in range(3):
        rho = gaussian(rng, 2)
        found, root = gs.expectations(V, rho), np.linalg.cholesky(rho.cov)
        value, slope, curvature = on_a_grid(log_joint(name), rho.mean, rho.cov)
        assert found.value - constant == approx(value, abs=1e-7)
        np.testing.assert_allclose(root.T @ found.gradient, slope, atol=1e-7)
        np.testing.assert_allclose(root.T @ found.hessian @ root, curvature, atol=1e-7)
    point = np.asarray(rho.mean)
    assert constant - jax.jit(V.__call__)(point) == approx(log_joint(name)(point), abs=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_optimum_is_stationary_and_its_elbo_is_the_models(name):
    V = model(name)
    found = gs.fit(V)
    value, slope, curvature = on_a_grid(log_joint(name), found.gaussian.mean, found.gaussian.cov)
    np.testing.assert_allclose(np.c_[curvature, slope], np.eye(2, 3), atol=1e-7)
    assert found.elbo == approx(stats.multivariate_normal(cov=found.gaussian.cov).entropy() - value)
    if name == "own":
        assert V.alpha is None and V.beta is None
    else:
        spectra = np.linalg.eigvalsh(jax.vmap(jax.hessian(V))(3 * X))
        assert 0 < V.alpha <= spectra.min() + 1e-9
        assert name == "poisson" or spectra.max() <= V.beta + 1e-9


def test_the_tails_keep_their_relative_accuracy():
    x = np.concatenate([np.linspace(0, 12, 500), np.geomspace(12, 1e12, 100)])
    ratio = special.erfcx(x / np.sqrt(2)) * np.sqrt(np.pi / 2)
    np.testing.assert_allclose(tails.mills_ratio(x), ratio, rtol=1e-12)
    with np.errstate(all="ignore"):
        series = sum(c / x ** (2 * k + 1) for k, c in enumerate([1, -2, 10, -74, 706]))
    np.testing.assert_allclose(tails.mean_excess(x), np.where(x < 40, 1 / ratio - x, series), 1e-11)


def probit_terms(u):
    hazard = np.sqrt(2 / np.pi) / special.erfcx(-u / np.sqrt(2))
    bend = hazard * (hazard + u) if u > -100 else 1 - u**-2.0 + 6 * u**-4.0 - 50 * u**-6.0
    return np.array([-special.log_ndtr(u), -hazard, bend])


def softplus_terms(u):
    return np.array([np.logaddexp(0, u), special.expit(u), special.expit(u) * special.expit(-u)])


SMOOTHED = pytest.mark.parametrize(
    ("expected", "terms"),
    [(probit_expectations, probit_terms), (softplus_expectations, softplus_terms)],
    ids=["probit", "logistic"],
)


@SMOOTHED
def test_each_rule_holds_at_its_widest(expected, terms):
    limits = np.array([6e-4, 4.5e-3, 0.031, 0.08, 0.22, 0.5]) * 0.999
    limits /= 1.5 if terms is probit_terms else 1
    compiled = jax.jit(expected)
    for sd in [*np.sqrt(limits), 0.72, 3.0, 33.0, 18_000.0]:
        means = np.array([0.0, 0.8, 1.9, -4.0, 2 * sd, -7.5 * sd])
        # The last row is one of zeros, in a table whose other rows are wide.
        found = np.array(compiled(np.append(means, 1.0), np.append(np.full(6, sd**2), 0.0)))
        np.testing.assert_allclose(found[:, -1], terms(1.0), atol=1e-10)
        for mean, triple in zip(means, found.T, strict=False):
            breaks = np.clip((np.array([-3e3, -300, -40, -5, 0, 5, 40]) - mean) / sd, -11, 11)
            unit = np.maximum(abs(triple), 1)

            def integrand(z, mean=mean, sd=sd, unit=unit):
                return terms(mean + sd * z) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi) / unit

            truth = integrate.quad_vec(integrand, -12, 12, 1e-12, 0, points=breaks)[0]
            np.testing.assert_allclose(triple / unit, truth, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    ("expected", "order"),
    [(softplus_expectations, 1), slow(softplus_expectations, 2), slow(probit_expectations, 1)],
)
def test_steins_derivatives_match_differences(expected, order):
    def f(p):
        return jnp.concatenate(expected(p[:1], p[1:]))

    lower = jax.jit(f if order == 1 else jax.jacrev(f))
    higher = jax.jit(jax.jacfwd(lower) if order == 2 else jax.jacrev(f))
    for p in np.array([[0.0, 0.003], [0.0, 0.3], [-1.3, 0.1], [0.0, 4.0], [2.0, 30.0]]):
        steps = [(np.array(lower(p + h)) - np.array(lower(p - h))) / 2e-4 for h in 1e-4 * np.eye(2)]
        np.testing.assert_allclose(higher(p), np.stack(steps, axis=-1), atol=1e-6)


@pytest.mark.slow
def test_blocks_of_rows_add_up(monkeypatch):
    monkeypatch.setattr(glm, "_WHOLE_ENTRIES", 0)
    monkeypatch.setattr(glm, "_BLOCK_ENTRIES", 0)
    rng = np.random.default_rng(2)
    x, y, w, offset = rng.normal(size=(700, 2)), *rng.uniform(size=(3, 700))
    V = gs.GLM(x, y, "linear", [2.0, 3.0], noise_scale=1.0, weights=w, offset=offset)
    m, gamma = gs.moments(V, standard(2))
    np.testing.assert_allclose(m, x.T @ (w * (offset - y)))
    np.testing.assert_allclose(gamma, (x.T * w) @ x + np.diag([1 / 4, 1 / 9]))


def test_a_sum_keeps_exact_moments():
    y, rho = WON > 1, gs.Gaussian([0.3, -1.0], 900 * np.eye(2))
    parts = [gs.GLM(X[rows], y[rows], prior_scale=None) for rows in (slice(4), slice(4, None))]
    V = np.float64(0.5) * sum(parts) + gs.Quadratic([0, 0], np.eye(2)) / 25
    whole = gs.GLM(X, y, weights=np.full(9, 0.5))
    found, expected = gs.expectations(V, rho), gs.expectations(whole, rho)
    assert found.quadrature_error == 0
    for ours, theirs in zip(found[:3], expected[:3], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)
    value, alpha, beta, truth = jax.jit(lambda: (V(X[0]), V.alpha, V.beta, whole(X[0])))()
    assert value == approx(truth) and alpha == approx(0.04)
    assert beta >= np.linalg.eigvalsh(X.T @ X / 8)[-1] + 0.04


def mixed(scale):
    quartic = gs.FunctionPotential(lambda x: jnp.sum(x**4) / 4, 1)
    own = gs.GLM([[1.0]], [0.0], lambda u, y: (u - y) ** 2 / 2, None)
    return scale * quartic + own + gs.Quadratic([0.0], [[1.0]])


@pytest.mark.slow
def test_a_mixed_sum_solves_its_scalar_equation():
    def truth(c):
        # Stationarity is s(3cs + 2) = 1.
        return (jnp.sqrt(1 + 3 * c) - 1) / (3 * c)

    found = jax.value_and_grad(lambda c: gs.fit(mixed(c)).gaussian.cov[0, 0])(0.7)
    assert found == approx(jax.value_and_grad(truth)(0.7), rel=1e-7)
    flow = gs.solve_moments(mixed(0.7), standard(1), [np.inf])
    assert flow.cov[0, 0, 0] == approx(truth(0.7), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["probit", "own"])
def test_the_flow_ends_at_the_optimum_and_the_optimum_has_derivatives(name):
    V = model(name)
    flow, best = gs.solve_moments(V, standard(2), [np.inf]), gs.fit(V).gaussian
    assert whitened_error(flow.mean[0], flow.cov[0], best.mean, best.cov) < 1e-4

    def f(s):
        return gs.fit(model(name, s * X)).gaussian.cov.sum()

    assert jax.grad(f)(1.0) == approx((f(1.001) - f(0.999)) / 0.002, rel=1e-4)


def named(*names):
    return gs.GLM(X, WON, "poisson", names=names)


BAD = {
    "no trials": (lambda: gs.GLM(X, WON, "binomial"), "needs `trials`"),
    "trials": (lambda: gs.GLM(X, WON, "poisson", trials=9), "take `trials`"),
    "too many": (lambda: gs.GLM(X, 0 * WON + 3, trials=2), r"response\[0\] is 3 in 2 trials"),
    "two priors": (lambda: gs.GLM(X, WON, prior_scale=5.0, prior=standard(2)), "not both"),
    "prior": (lambda: gs.GLM(X, WON, prior=standard(3)), "dimension 3"),
    "offset": (lambda: gs.GLM(X, WON, offset=[1, 2]), r"`offset` must have shape \(9,\)"),
    "loss": (lambda: gs.GLM(X, WON, lambda u, y: jnp.stack([u, y])), "scalar"),
    "names": (lambda: named("a", "a"), "2 different names"),
    "dimensions": (lambda: named("a", "b") + gs.cosine_example(0.1), "2 and 1"),
    "order": (lambda: named("a", "b") + named("b", "a"), "'a', and the other 'b'"),
    "negative": (lambda: -1 * named("a", "b"), "not positive"),
    "function": (lambda: named("a", "b") + jnp.sum, "FunctionPotential"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named(name):
    call, cause = BAD[name]
    with pytest.raises(gs.InputError, match=cause):
        call()
