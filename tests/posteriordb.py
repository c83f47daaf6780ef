"""Five models of stan-dev/posteriordb, written in NumPyro. Each takes its data set's fields."""

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro.distributions import constraints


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
    import json

    fields = json.loads((folder / f"{name}.data.json").read_text())
    return {k: jnp.asarray(v, float) if isinstance(v, list) else v for k, v in fields.items()}
