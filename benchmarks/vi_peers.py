"""Full-rank variational inference in BlackJAX and NumPyro, with every setting left to tune.

A run sees the target in the coordinates z, where x = centre + root z: the identity or a multiple of
it for a plain run, and a Laplace fit for a whitened one. Its learning rate falls linearly to zero.
"""

import jax
import jax.numpy as jnp
import optax


def laplace(V):
    """A function that finds V's mode and the root of its inverse Hessian, by damped Newton."""
    identity = jnp.eye(V.dim)

    def step(carry):
        x, value, damping, _, count = carry
        slope = jax.grad(V)(x)
        factor = jnp.linalg.cholesky(jax.hessian(V)(x) + damping * identity)
        change = jax.scipy.linalg.cho_solve((factor, True), slope)
        trial = V(x - change)
        better = trial <= value + 1e-9
        left = jnp.where(better & (damping < 1e-3), slope @ change, jnp.inf)
        damping = jnp.where(better, damping / 10, 10 * damping + 1e-2)
        return jnp.where(better, x - change, x), jnp.fmin(trial, value), damping, left, count + 1

    @jax.jit
    def run():
        start = jnp.zeros(V.dim), jnp.inf, 0.0, jnp.inf, 0
        x = jax.lax.while_loop(lambda c: (c[3] > 1e-4) & (c[4] < 200), step, start)[0]
        return x, jnp.linalg.inv(jnp.linalg.cholesky(jax.hessian(V)(x))).T

    return run


def _optimiser(adam, rate, steps):
    scaling = optax.scale_by_adam()

    def update(slopes, state, params=None):
        scaled, state = scaling.update(slopes, state)
        now = rate * (1 - state.count / (steps + 1))
        return jax.tree.map(lambda a, b: -now * jnp.where(adam, a, b), scaled, slopes), state

    return optax.GradientTransformation(scaling.init, update)


def with_blackjax(V, samples):
    """A compiled run of `fullrank_vi`, with its sticking-the-landing gradients."""
    import blackjax
    from blackjax.vi.fullrank_vi import _unflatten_cholesky

    @jax.jit
    def run(centre, root, adam, rate, steps):
        optimiser, key = _optimiser(adam, rate, steps), jax.random.key(0)
        vi = blackjax.fullrank_vi(lambda z: -V(centre + root @ z), optimiser, samples)
        end = jax.lax.fori_loop(
            0, steps, lambda k, s: vi.step(jax.random.fold_in(key, k), s)[0], vi.init(centre)
        )
        return centre + root @ end.mu, root @ _unflatten_cholesky(end.chol_params, V.dim)

    return run


def with_numpyro(V, samples):
    """A compiled run of SVI with `AutoMultivariateNormal`."""
    import numpyro
    from numpyro import distributions as dist
    from numpyro import infer

    @jax.jit
    def run(centre, root, adam, rate, steps):
        def model():
            z = numpyro.sample("z", dist.Normal(jnp.zeros(V.dim)).to_event(1).mask(False))
            numpyro.factor("density", -V(centre + root @ z))

        guide = infer.autoguide.AutoMultivariateNormal(
            model, init_loc_fn=infer.init_to_feasible, init_scale=1.0
        )
        svi = infer.SVI(model, guide, _optimiser(adam, rate, steps), infer.Trace_ELBO(samples))
        start = svi.init(jax.random.key(0))
        end = svi.get_params(jax.lax.fori_loop(0, steps, lambda _, s: svi.update(s)[0], start))
        return centre + root @ end["auto_loc"], root @ end["auto_scale_tril"]

    return run


LIBRARIES = {"BlackJAX": with_blackjax, "NumPyro": with_numpyro}
