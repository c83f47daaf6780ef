import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, gaussian, ripples, spd, standard
from scipy import integrate, special, stats

import gsvgd_jax as gs


def make(kind, rng):
    x = rng.normal(size=(12, 2)) / 2
    return {
        "quadratic": lambda: gs.Quadratic(rng.normal(size=2), spd(rng, 2)),
        "cosine": lambda: ripples(rng, 2),
        "example": lambda: gs.cosine_example(0.1, 2),
        "logistic": lambda: gs.GLM(x, rng.integers(2, size=12)),
        "poisson": lambda: gs.GLM(x, rng.poisson(2, size=12), "poisson", 2.0),
        "linear": lambda: gs.GLM(x, rng.normal(size=12), "linear", noise_scale=0.7),
    }[kind]()


KINDS = pytest.mark.parametrize(
    "kind", ["quadratic", "cosine", "example", "logistic", "poisson", "linear"]
)


def test_gaussian_density_and_draws():
    rho = gaussian(np.random.default_rng(0), 3)
    x = rho.sample(jax.random.key(0), 40_000)
    expected = stats.multivariate_normal(rho.mean, rho.cov).logpdf(x[:6])
    np.testing.assert_allclose(rho.log_prob(x[:6].reshape(2, 3, 3)).ravel(), expected)
    np.testing.assert_allclose(rho.log_prob(x[0]), expected[0])
    np.testing.assert_allclose(np.cov(x.T), rho.cov, atol=0.04)
    np.testing.assert_allclose(x.mean(axis=0), rho.mean, atol=0.03)


def test_values_follow_their_definitions():
    rng = np.random.default_rng(1)
    features, x = rng.normal(size=(9, 2)), rng.normal(size=2)
    u, prior, counts = features @ x, x @ x / 50, rng.poisson(1, size=9)
    ones = counts > 0
    logistic = -stats.bernoulli.logpmf(ones, special.expit(u)).sum()
    poisson = -(stats.poisson.logpmf(counts, np.exp(u)) + special.gammaln(counts + 1)).sum()
    assert gs.GLM(features, ones)(x) == approx(logistic + prior)
    assert gs.GLM(features, counts, "poisson")(x) == approx(poisson + prior)
    linear = gs.GLM(features, counts, "linear", noise_scale=2)
    assert linear(x) == approx(np.sum((u - counts) ** 2) / 8 + prior)
    assert gs.cosine_example(0.1, 2)(x) == approx(np.sum(x**2 / 2 + 0.1 * (1 + np.cos(x))))
    cov = spd(rng, 2)
    assert gs.Quadratic([1, 1], cov)(x) == approx((x - 1) @ np.linalg.solve(cov, x - 1) / 2)


@KINDS
def test_expectations_match_a_dense_grid(kind):
    rng = np.random.default_rng(2)
    V, rho = make(kind, rng), gaussian(rng, 2)
    axis = np.linspace(-9, 9, 91)
    z = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    w = special.softmax(-np.sum(z**2, axis=1) / 2)
    x = np.asarray(rho.mean) + z @ np.linalg.cholesky(rho.cov).T
    local = jax.jit(jax.vmap(lambda x: (V(x), jax.grad(V)(x), jax.hessian(V)(x))))(x)
    value, m, gamma = (np.tensordot(w, np.asarray(part), 1) for part in local)
    np.testing.assert_allclose(gs.moments(V, rho)[0], m, atol=1e-9)
    np.testing.assert_allclose(gs.moments(V, rho)[1], gamma, atol=1e-9)
    assert gs.energy(V, rho) == approx(value - np.linalg.slogdet(rho.cov)[1] / 2, abs=1e-8)
    curvatures = np.linalg.eigvalsh(local[2][w > 1e-9])
    assert V.alpha > 0
    assert V.alpha <= curvatures.min() + 1e-12
    assert V.beta is None if kind == "poisson" else curvatures.max() <= V.beta + 1e-12


@pytest.mark.parametrize("sd", [1e-6, 0.1, 0.7, 0.71, 3.0, 33.0, 18_000.0])
def test_logistic_moments_hold_at_every_sd(sd):
    V = gs.GLM([[1.0]], [0], prior_scale=1e9)
    for mean in (0.0, 0.8, -4.0, 2 * sd):
        breaks = np.clip((np.array([-40, -5, 0, 5, 40]) - mean) / sd, -11, 11)

        def expect(f, mean=mean, breaks=breaks):
            def integrand(z):
                return f(mean + sd * z) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

            return integrate.quad(integrand, -12, 12, points=breaks, epsabs=1e-13, limit=200)[0]

        found = gs.expectations(V, gs.Gaussian([mean], [[sd**2]]))
        slope = expect(lambda u: special.expit(u) * special.expit(-u))
        assert found.value == approx(expect(lambda u: np.logaddexp(0, u)), 1e-9, 1e-9)
        assert found.gradient[0] == approx(expect(special.expit), abs=1e-10)
        assert found.hessian[0, 0] == approx(slope, abs=2e-10 / max(sd, 1))


def assert_within_reported_error(V, rho):
    found, exact = gs.expectations(gs.FunctionPotential(V, V.dim), rho), gs.expectations(V, rho)
    root = np.linalg.cholesky(rho.cov)

    def size(m, gamma):
        return max(np.abs(root.T @ m).max(), np.abs(root.T @ gamma @ root).max())

    gap = size(found.gradient - exact.gradient, found.hessian - exact.hessian)
    # The logistic closed form is itself good to 3e-11 a row.
    assert gap / max(size(exact.gradient, exact.hessian), 1) <= found.quadrature_error + 1e-9
    assert 0 < found.quadrature_error <= gs.FunctionPotential(V, V.dim).rtol


@KINDS
def test_quadrature_is_within_its_reported_error(kind):
    rng = np.random.default_rng(3)
    for _ in range(3):
        assert_within_reported_error(make(kind, rng), gaussian(rng, 2))


@pytest.mark.parametrize("dim", [1, 3, 5, 8])
def test_quadrature_in_other_dimensions(dim):
    rng = np.random.default_rng(dim)
    for _ in range(3):
        assert_within_reported_error(ripples(rng, dim), gaussian(rng, dim))


def test_quadrature_refines_for_a_wide_gaussian_and_says_when_it_cannot():
    V = gs.GLM([[1.0], [-2.0]], [0, 1])
    assert_within_reported_error(V, gs.Gaussian([0.3], [[400.0]]))
    rough = gs.FunctionPotential(lambda x: jnp.sum(jnp.abs(x)), 3, rtol=1e-8)
    with pytest.raises(gs.SolverError, match="finest quadrature rule"):
        gs.moments(rough, gaussian(np.random.default_rng(0), 3))


def test_a_module_with_parameters_is_a_potential():
    class Quartic(eqx.Module):
        weight: jax.Array

        def __call__(self, x):
            return self.weight * jnp.sum(x**4)

    def energy(weight):
        return gs.energy(gs.FunctionPotential(Quartic(weight), 2), standard(2))

    assert jax.value_and_grad(energy)(jnp.array(0.5)) == approx((3.0, 6.0))
