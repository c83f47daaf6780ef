"""Bad input is refused with its cause, eagerly and under jit."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, slow, standard

import gsvgd_jax as gs

V, RHO = gs.cosine_example(0.1, 2), standard(2)
CLOUD = np.random.default_rng(0).normal(size=(5, 2))
LINE = np.outer([0.1, 0.7, 1.3, 2.9, 3.1], [0.3, 0.7]) + np.array([100.0, 3.0])
HOLED = np.where(np.eye(5, 2), np.nan, CLOUD)
TS = [0.0, 1.0]

BAD = {
    "too few to flow": (lambda: gs.solve_particles(V, CLOUD[:2], TS), r"N >= d \+ 1"),
    "too few for the sup": (lambda: gs.sup_w2_squared(V, CLOUD[:2], RHO), r"N >= d \+ 1"),
    "too few to study": (lambda: gs.study(V, RHO, [8, 2]), r"N >= d \+ 1"),
    "collinear flow": (lambda: gs.solve_particles(V, LINE, TS), "do not span"),
    "one place": (lambda: gs.solve_particles(V, np.full((5, 2), 0.1), TS), "do not span"),
    "collinear sup": (lambda: gs.sup_w2_squared(V, LINE, RHO), "do not span"),
    "indefinite": (lambda: gs.Gaussian([0, 0], [[1, 2], [2, 1]]), "positive definite"),
    "singular": (lambda: gs.Quadratic([0, 0], [[0.1, 0.3], [0.3, 0.9]]), "positive definite"),
    "asymmetric": (lambda: gs.Gaussian([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
    "bad precision": (lambda: gs.CosineSum([[-1]], [0], [1], [[1]], [0]), "positive definite"),
    "NaN mean": (lambda: gs.Gaussian([np.nan], [[1]]), "NaN"),
    "NaN cov": (lambda: gs.Gaussian([0], [[np.nan]]), "NaN"),
    "NaN flow": (lambda: gs.solve_particles(V, HOLED, TS), "NaN"),
    "NaN cloud": (lambda: gs.w2_squared(HOLED, RHO), "NaN"),
    "NaN sup": (lambda: gs.sup_w2_squared(V, HOLED, RHO), "NaN"),
    "NaN feature": (lambda: gs.GLM(HOLED, [0] * 5), r"features\[0, 0\] is nan"),
    "NaN parameter": (lambda: gs.cosine_example(np.nan), "NaN"),
    "cov shape": (lambda: gs.Gaussian([0, 0], np.eye(3)), r"`cov` must have shape \(2, 2\)"),
    "cloud shape": (lambda: gs.w2_squared(CLOUD.T, RHO), r"shape \(N, 2\).*\(2, 5\)"),
    "start shape": (lambda: gs.solve_moments(V, standard(3), TS), "dimension 3"),
    "response shape": (lambda: gs.GLM(CLOUD, [0, 1]), r"`response` must have shape \(5,\)"),
    "ragged": (lambda: gs.w2_squared([[1, 2], [3]], RHO), "rectangular"),
    "no points": (lambda: gs.w2_squared(np.zeros((0, 2)), RHO), "at least 1"),
    "times reversed": (lambda: gs.solve_particles(V, CLOUD, [1, 0.5]), "must increase"),
    "time negative": (lambda: gs.solve_particles(V, CLOUD, [-1, 1]), "non-negative"),
    "time NaN": (lambda: gs.solve_particles(V, CLOUD, [0, np.nan]), "NaN"),
    "no times": (lambda: gs.solve_moments(V, RHO, []), "empty"),
    "logistic": (lambda: gs.GLM(CLOUD, [0, 1, -1, 1, 0]), r"0 or 1, but response\[2\] is -1"),
    "poisson": (lambda: gs.GLM(CLOUD, [0, 1.5, 0, 1, 0], "poisson"), r"count.*\[1\] is 1.5"),
    "family": (lambda: gs.GLM(CLOUD, [0] * 5, "gamma"), "Unknown family"),
    "noise": (lambda: gs.GLM(CLOUD, [0] * 5, "linear"), "noise_scale"),
    "prior": (lambda: gs.GLM(CLOUD, [0] * 5, prior_scale=0), "not positive"),
    "vector V": (lambda: gs.FunctionPotential(lambda x: x, 2), "scalar"),
    "bare function": (lambda: gs.fit(jnp.sum), "FunctionPotential"),
    "weights": (lambda: gs.w2_squared(CLOUD, RHO, weights=[1, -1, 1, 1, 1]), "non-negative"),
    "method": (lambda: gs.w2_squared(CLOUD, RHO, method="sinkhorn"), "Unknown method"),
    "exact in 4": (lambda: gs.w2_squared(np.eye(4), standard(4), method="exact"), "d <= 3"),
    "too many": (lambda: gs.study(V, RHO, [10**7]), "limited to N"),
    "rtol": (lambda: gs.w2_squared(CLOUD, RHO, rtol=0), "rtol"),
    "replicates": (lambda: gs.study(V, RHO, [8], 0), "replicates"),
    "repeated size": (lambda: gs.study(V, RHO, [8, 8]), "repeats"),
    "no study": (lambda: gs.open_study("nowhere"), "holds a study"),
}


@pytest.mark.parametrize("name", [slow(name) if name == "collinear sup" else name for name in BAD])
def test_bad_input_is_named(name):
    call, cause = BAD[name]
    with pytest.raises(gs.InputError, match=cause):
        call()


def test_traced_input_is_checked_at_run_time():
    energy = jax.jit(lambda cov: gs.energy(V, gs.Gaussian(jnp.zeros(2), cov)))
    assert np.isfinite(energy(jnp.eye(2)))
    with pytest.raises(Exception, match="positive definite"):
        energy(jnp.array([[1.0, 0.5], [0.0, 1.0]])).block_until_ready()


def test_lists_integers_and_float32_are_promoted():
    rho = gs.Gaussian([0, 0], np.eye(2, dtype=np.float32))
    found = gs.w2_squared(jnp.asarray(CLOUD, jnp.float32), rho)
    assert rho.mean.dtype == rho.cov.dtype == found.value.dtype == jnp.float64
    assert found.value == approx(gs.w2_squared(CLOUD.tolist(), RHO).value, rel=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda: standard(1),
        lambda: gs.fit(V),
        lambda: gs.study(V, RHO),
        lambda: gs.w2_squared(CLOUD, RHO),
    ],
)
def test_x64_off_gives_the_line_to_add(call):
    with (
        jax.enable_x64(False),
        pytest.raises(gs.InputError, match=r'update\("jax_enable_x64", True\)'),
    ):
        call()


def test_importing_changes_no_setting_and_loads_no_heavy_package():
    program = """
import sys, jax
before = dict(jax.config.values)
import gsvgd_jax as gs
for name in gs.__all__:
    getattr(gs, name)
assert all(jax.config.values[key] == value for key, value in before.items())
assert not {"ott", "xarray", "matplotlib", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
