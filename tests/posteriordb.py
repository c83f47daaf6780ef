"""Five models of stan-dev/posteriordb, written in NumPyro. Each takes its data set's fields."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.distributions import constraints
from scipy import optimize, stats


def _flat(name, support, *shape):
    return numpyro.sample(name, dist.ImproperUniform(support, (), shape))


def eight_schools(y, sigma, **_):
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * numpyro.sample("z", dist.Normal()))
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(kid_score, mom_iq, **_):
    beta = _flat("beta", constraints.real, 2)
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    numpyro.sample("y", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def earnings(earn, height, male, **_):
    beta, sigma = _flat("beta", constraints.real, 4), _flat("sigma", constraints.positive)
    mean = beta[0] + beta[1] * height + beta[2] * male + beta[3] * height * male
    numpyro.sample("y", dist.Normal(mean, sigma), obs=jnp.log(earn))


def arK(y, K, **_):
    alpha = numpyro.sample("alpha", dist.Normal(0, 10))
    beta = numpyro.sample("beta", dist.Normal(0, 10).expand([K]))
    sigma = numpyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = jnp.stack([y[K - k : -k] for k in range(1, K + 1)], axis=1)
    numpyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def garch(y, sigma1, **_):
    mu, alpha0 = _flat("mu", constraints.real), _flat("alpha0", constraints.positive)
    alpha1 = _flat("alpha1", constraints.unit_interval)
    beta1 = _flat("beta1", constraints.interval(0, 1 - alpha1))

    def step(variance, value):
        return alpha0 + alpha1 * (value - mu) ** 2 + beta1 * variance, variance

    variances = jax.lax.scan(step, jnp.asarray(sigma1**2, float), y)[1]
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


MODELS = {model.__name__: model for model in (eight_schools, kidiq, earnings, arK, garch)}


def load(folder, name):
    """A model's data, with its lists as arrays."""
    fields = json.loads((folder / f"{name}.data.json").read_text())
    return {k: jnp.asarray(v, float) if isinstance(v, list) else v for k, v in fields.items()}


def finer_optimum(V, near, power):
    """ρ*'s mean and covariance by SciPy's BFGS, on 2^power Sobol points that `fit` never saw."""
    dim, root = V.dim, np.linalg.cholesky(near.cov)
    sampler = stats.qmc.MultivariateNormalQMC(np.zeros(dim), rng=12345)
    z, lower = sampler.random(2**power).reshape(-1, 256, dim), np.tril_indices(dim)

    def law(p):
        stretch = jnp.eye(dim) + jnp.zeros((dim, dim)).at[lower].set(p[dim:])
        return near.mean + root @ p[:dim], root @ stretch

    def energy(p, z):
        mean, factor = law(p)
        return jax.vmap(V)(mean[None] + z @ factor.T).mean() - jnp.log(jnp.diag(factor)).sum()

    @jax.jit
    def objective(p, z):
        values, slopes = jax.lax.map(lambda z: jax.value_and_grad(energy)(p, z), z)
        return values.mean(), slopes.mean(axis=0)

    start = np.zeros(dim + len(lower[0]))
    found = optimize.minimize(objective, start, (z,), "BFGS", True, options={"gtol": 2e-4})
    assert found.success
    mean, factor = map(np.asarray, law(found.x))
    return mean, factor @ factor.T


def kl(mean, cov, true_mean, true_cov):
    """KL from the first Gaussian to the second."""
    whiten = np.linalg.inv(np.linalg.cholesky(true_cov))
    excess = np.linalg.eigvalsh(whiten @ np.asarray(cov) @ whiten.T) - 1
    shift = whiten @ (np.asarray(mean) - np.asarray(true_mean))
    return (shift @ shift + np.sum(excess - np.log1p(excess))) / 2
