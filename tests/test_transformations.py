"""Every core function under jit, vmap, grad and their compositions."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import slow

import gsvgd_jax as gs

CLOUD = np.array([[-1.2], [0.1], [0.9]])
PLANE = np.random.default_rng(0).normal(size=(6, 2))
TS = np.array([0.5, np.inf])


def V(s):
    return gs.CosineSum([[s]], [0.3], [0.1], [[1.0]], [0.2])


def rho(s, dim=1):
    return gs.Gaussian(jnp.full(dim, 0.1), s * jnp.eye(dim))


# Each is a function of one positive number; a negative one makes its input invalid.
TABLE = {
    "moments": lambda s: gs.moments(V(s), rho(s), throw=False)[1][0, 0],
    "energy": lambda s: gs.energy(V(s), rho(s), throw=False),
    "mobility": lambda s: gs.SteinMobility()(([0.5], [[s]]), ([1.0], [[s]]), throw=False)[1][0, 0],
    "fit": lambda s: gs.fit(V(s), throw=False).gaussian.cov[0, 0],
    "solve_moments": lambda s: gs.solve_moments(V(s), rho(s), TS, throw=False).cov.sum(),
    "solve_particles": lambda s: (
        gs.solve_particles(V(s), s * CLOUD, TS, throw=False).points[:, 0].sum()
    ),
    "w2 on a line": lambda s: gs.w2_squared(CLOUD, rho(s), throw=False).value,
    "w2 exact": lambda s: gs.w2_squared(PLANE, rho(s, 2), throw=False).value,
    "w2 sampled": lambda s: gs.w2_squared(PLANE, rho(s, 2), method="sampled", throw=False).value,
    "sup": lambda s: gs.sup_w2_squared(V(s), CLOUD, rho(s), throw=False).value,
}
# These take most of a minute each to compile.
COSTLY = {"solve_moments", "solve_particles", "w2 exact", "w2 sampled", "sup"}


@pytest.mark.parametrize("name", [slow(name) if name in COSTLY else name for name in TABLE])
def test_transformations(name):
    f, traces = TABLE[name], []
    rtol = 2e-3 if "sampled" in name else 1e-4
    # The last is stiff, so a batch mixes both methods.
    good = jnp.array([0.6, 2.5, 3000.0])
    values = np.array([f(s) for s in good])

    @jax.jit
    def batched(s):
        traces.append(s)
        return jax.vmap(jax.value_and_grad(f))(s)

    found, slopes = batched(good)
    np.testing.assert_allclose(found, values, rtol=rtol)
    expected = [(f(1.01 * s) - f(0.99 * s)) / (0.02 * s) for s in good]
    np.testing.assert_allclose(slopes, expected, rtol=max(10 * rtol, 1e-3), atol=1e-9)

    # One bad member is NaN, and the others are as they were.
    mixed, mixed_slopes = batched(good.at[1].set(-1.0))
    np.testing.assert_allclose(mixed[::2], found[::2], rtol=1e-9)
    np.testing.assert_allclose(mixed_slopes[::2], slopes[::2], rtol=1e-9)
    assert np.isnan(mixed[1])
    assert len(traces) == 1

    total, slope = jax.jvp(lambda s: jax.vmap(f)(s * good).sum(), (1.0,), (1.0,))
    np.testing.assert_allclose([total, slope], [values.sum(), slopes @ good], rtol=rtol)


def test_new_values_never_recompile(caplog):
    def everything(s):
        model = gs.GLM(s * CLOUD, [0, 1, 1], prior_scale=s)
        gs.fit(model, rtol=s * 1e-9)
        gs.solve_moments(V(s), rho(s), s * TS, rtol=s * 1e-7)
        gs.w2_squared(s * CLOUD, rho(s), rtol=s * 1e-7)
        gs.sup_w2_squared(V(s), s * CLOUD, rho(s), key=jax.random.key(int(s)), rtol=s * 1e-4)

    with jax.log_compiles():
        everything(1.0)
        assert "Compiling" in caplog.text
        caplog.clear()
        everything(2.0)
    assert "Compiling" not in caplog.text


def test_a_batch_flags_the_member_that_failed():
    clouds = np.stack([CLOUD, np.ones((3, 1)), CLOUD + 1, CLOUD])
    times = np.stack([TS, TS, TS, [2.0, 1.0]])
    flows = jax.vmap(lambda x, ts: gs.solve_particles(V(1.0), x, ts, throw=False))(clouds, times)
    assert (flows.result == gs.RESULTS.not_spanning).tolist() == [False, True, False, False]
    assert (flows.result == gs.RESULTS.bad_times).tolist() == [False, False, False, True]
    alone = gs.solve_particles(V(1.0), clouds[2], TS)
    np.testing.assert_allclose(flows.points[2], alone.points, atol=1e-7)


@pytest.mark.parametrize("dim", [slow(1), slow(2), 3])
def test_a_batch_of_replicates_lowers_for_a_gpu_with_no_host_callback(dim):
    def batch(indices):
        method, problem = (
            "sampled" if dim > 1 else None,
            (gs.cosine_example(0.1, dim), rho(1.0, dim)),
        )
        return gs.replicate_sup(*problem, 16, indices, method=method, throw=False).value

    exported = jax.export.export(jax.jit(batch), platforms=["cuda"])(jnp.arange(4))
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())
