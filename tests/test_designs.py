import jax
import numpy as np
import pytest
import xarray as xr
from helpers import HERE, approx, gaussian, slow, standard, w2_on_line
from scipy.stats import kstest, norm, qmc

import gsvgd_jax as gs
from gsvgd_jax._edges.command import main

KEY = jax.random.key(0)
EXAMPLE = gs.cosine_example(0.1), standard(1)
DESIGNS = {
    "antithetic": gs.AntitheticDesign(),
    "moment-matched": gs.MomentMatchedDesign(),
    "sobol": gs.SobolDesign(),
    "matched sobol": gs.MomentMatchedDesign(gs.SobolDesign()),
    "optimal": gs.OptimalDesign(),
    "sampler": gs.SamplerDesign(lambda key, n: jax.random.uniform(key, (n, 1))),
    "given": gs.GivenDesign(np.cos(np.arange(20.0))[:, None]),
}


def assert_has_moments(points, rho):
    np.testing.assert_allclose(points.mean(axis=0), rho.mean, atol=1e-12)
    np.testing.assert_allclose(np.atleast_2d(np.cov(points.T, bias=True)), rho.cov, atol=1e-12)


def test_antithetic_and_matched_clouds():
    rho = gaussian(np.random.default_rng(0), 3)
    pairs = np.asarray(gs.AntitheticDesign().draw(rho, 10, KEY))
    np.testing.assert_allclose(pairs[:5] + pairs[5:], np.tile(2 * rho.mean, (5, 1)), atol=1e-14)
    assert_has_moments(gs.MomentMatchedDesign().draw(rho, 4, KEY), rho)


def test_sobol_points_are_nets_and_each_has_the_gaussians_law():
    draw = jax.vmap(lambda key: gs.SobolDesign().draw(standard(2), 64, key))
    u = norm.cdf(draw(jax.random.split(KEY, 400)))
    for k in range(7):
        boxes = np.floor(u[..., 0] * 2**k) * 2 ** (6 - k) + np.floor(u[..., 1] * 2 ** (6 - k))
        assert (np.sort(boxes) == np.arange(64)).all()
    assert min(kstest(u[:, i, j], "uniform").pvalue for i in (0, 37) for j in (0, 1)) > 1e-3
    theirs = [qmc.discrepancy(qmc.Sobol(2, rng=k).random(64)) for k in range(400)]
    assert np.mean(list(map(qmc.discrepancy, u))) == approx(np.mean(theirs), rel=0.05)


@pytest.mark.parametrize("n", [2, 256])
def test_a_designed_line_is_the_closed_form(n):
    slices = -n * np.diff(norm.pdf(norm.ppf(np.arange(n + 1) / n)))
    points = np.ravel(gs.design_cloud(gs.Gaussian([3.0], [[4.0]]), n))
    np.testing.assert_allclose(points, 3 + 2 * slices / slices.std(), atol=1e-11)
    assert w2_on_line(points, 3, 2) == approx(4 * (2 - 2 * slices.std()), rel=1e-9)


@pytest.mark.parametrize(("dim", "n", "gain"), [(2, 64, 2), slow(2, 256, 2.2), slow(3, 256, 1.4)])
def test_a_designed_cloud_beats_iid_ones(dim, n, gain):
    rng = np.random.default_rng(0)
    rho = gaussian(rng, dim)
    points = gs.design_cloud(rho, n, key=KEY)
    assert_has_moments(points, rho)

    def shape_error(x):
        centred = np.asarray(x) - np.mean(x, axis=0)[None]
        z = np.linalg.solve(np.linalg.cholesky(centred.T @ centred / n), centred.T).T
        return gs.w2_squared(z, standard(dim)).value

    iid = np.mean([shape_error(rng.normal(size=(n, dim))) for _ in range(30)])
    assert gain * shape_error(points) < iid


@pytest.mark.slow
def test_the_smallest_designs_are_regular_simplices_and_move_with_the_law():
    z = np.asarray(gs.design_cloud(standard(2), 3))
    np.testing.assert_allclose(z @ z.T, 3 * np.eye(3) - 1, atol=1e-9)
    slope = jax.grad(lambda s: (gs.design_cloud(gs.Gaussian([0, 0], s * np.eye(2)), 3) ** 2).sum())
    assert slope(2.0) == approx(6)


@pytest.mark.parametrize("name", [name if name == "sobol" else slow(name) for name in DESIGNS])
def test_a_study_measures_each_designs_own_clouds(name):
    design = DESIGNS[name]
    data = gs.study(*EXAMPLE, [8], 3, design=design)
    for k in range(3):
        x = np.ravel(gs.replicate_points(EXAMPLE[1], 8, k, design=design))
        assert data.initial_w2_squared[0, k] == approx(w2_on_line(x), rel=1e-9)
        assert data.shape_error[0, k] == approx(w2_on_line((x - x.mean()) / x.std()), rel=1e-9)


@pytest.mark.slow
def test_designed_replicates_in_the_plane_and_as_a_jax_function():
    problem, options = (gs.cosine_example(0.1, 2), standard(2)), {"design": gs.OptimalDesign(16)}
    data = gs.study(*problem, [16], 2, **options)
    assert (data.moment_mismatch < 1e-20).all()
    alone = gs.replicate_sup(*problem, 16, np.arange(2), **options).value
    assert data.sup_w2_squared[0].to_numpy() == approx(alone, rel=2e-3)
    assert data.shape_error.max() < 0.7 * gs.study(*problem, [16], 16).shape_error.mean()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"design": gs.AntitheticDesign()}, "design"),
        ({"kernel": gs.CentredKernel()}, "kernel"),
        ({"step_size": 0.1}, "step_size"),
        ({"estimator": gs.HessianEstimator()}, "estimator"),
    ],
)
def test_a_study_stored_without_these_options_is_not_mixed_with_them(tmp_path, change, named):
    for block in (HERE / "stored" / "format_1").glob("*.nc"):
        (tmp_path / block.name).write_bytes(block.read_bytes())
    with pytest.raises(gs.InputError, match=f"different study: it differs in {named}"):
        gs.study(*EXAMPLE, [4, 8], 7, out=tmp_path, **change)
    assert (gs.study(*EXAMPLE, [4, 8], 7, out=tmp_path).completed == 7).all()


@pytest.mark.slow
def test_the_command_takes_every_option_and_sweeps_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    common = "study --sizes 8 --replicates 4 --design sobol --estimator gradients"
    assert main(f"{common} --step-size 0.05 --sweep nu 0.2 0.7 --out a".split()) == 0
    assert main(f"{common} --nu 0.7 --sweep step-size 0.05 0.1 --out b".split()) == 0
    options = {"design": gs.SobolDesign(), "estimator": gs.GradientEstimator(), "step_size": 0.05}
    data = gs.study(*EXAMPLE, [8], 4, kernel=gs.RegularisedKernel(0.7), **options)
    xr.testing.assert_equal(gs.open_study("a").sel(nu=0.7, drop=True), data)
    xr.testing.assert_equal(gs.open_study("b").sel(step_size=0.05, drop=True), data)
    with pytest.raises(gs.InputError, match="does not cover the study's kernel"):
        gs.size_and_time_for(EXAMPLE[0], data, 0.1)
    assert main(f"{common} --nu 0.6 --sweep step-size 0.05 --out b".split()) == 1
    assert "differs in kernel" in capsys.readouterr().err
    assert main(f"{common} --step-size 3 --nu 0.7".split()) == 1
    assert "too large to be stable" in capsys.readouterr().err

    np.save("cloud.npy", x := np.array([0.3, -1.0, 2.0]))
    assert main(["study", "--cloud", "cloud.npy", "--out", "c"]) == 0
    assert gs.open_study("c").initial_w2_squared.item() == approx(w2_on_line(x))
    np.save("cloud.npy", x[::-1] + 1e-6)
    assert main(["study", "--cloud", "cloud.npy", "--out", "c"]) == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.design_cloud(standard(2), 2), "N >= d"),
        (lambda: gs.design_cloud(standard(3), 10**6), "limited to N"),
        (lambda: gs.AntitheticDesign().draw(standard(3), 4, KEY), "N >= 2d - 1"),
        (lambda: DESIGNS["given"].draw(standard(1), 21, KEY), "no N = 21"),
        (lambda: DESIGNS["sampler"].draw(standard(2), 8, KEY), r"shape \(8, 2\)"),
        (lambda: gs.GivenDesign([[0.0], [np.nan]]), "NaN"),
        (lambda: gs.study(*EXAMPLE, design="sobol"), "must be a design"),
    ],
)
def test_a_design_that_cannot_be_had_is_refused(call, message):
    with pytest.raises(gs.InputError, match=message):
        call()
