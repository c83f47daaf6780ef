import contextlib
import errno
import os
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from helpers import HERE, approx, gaussian, reference, ripples, sizes, slow, standard
from scipy.linalg import sqrtm

import gsvgd_jax as gs

EXAMPLE = gs.cosine_example(0.1), standard(1)


@contextlib.contextmanager
def compilations_logged():
    """`jax.log_compiles` would miss the study's own threads."""
    jax.config.update("jax_log_compiles", True)
    try:
        yield
    finally:
        jax.config.update("jax_log_compiles", False)


@sizes(20_000, 400_000)
def test_the_initial_error_has_its_known_mean(size):
    known = {case["N"]: case["expected_w2_squared"] for case in reference("expected_w2_1d")}
    data = gs.study(*EXAMPLE, list(known), size)
    initial = data.initial_w2_squared
    z = (initial.mean("replicate") - list(known.values())) / initial.std("replicate") * size**0.5
    assert np.abs(z).max() < 4
    assert data.failed.sum() == 0
    assert (data.sup_w2_squared >= np.maximum(initial, data.final_w2_squared)).all()
    assert (data.error <= 1e-3 * data.sup_w2_squared).all()
    # Σ* is isotropic, so (2.20) is an equality.
    np.testing.assert_allclose(data.final_w2_squared, 1.0624600519 * data.shape_error, rtol=1e-4)


@pytest.mark.parametrize("dim", [1, slow(2), slow(3)])
def test_a_replicate_is_what_the_single_calls_give(dim):
    rng = np.random.default_rng(dim)
    V, rho0, count = ripples(rng, dim), gaussian(rng, dim), dim + 2
    data = gs.study(V, rho0, [count], 11, seed=5)
    best = gs.fit(V).gaussian
    for k in (0, 10):
        row, x = data.isel(N=0, replicate=k), np.asarray(gs.replicate_points(rho0, count, k, 5))
        ts = np.concatenate([[0], np.geomspace(0.05, 30, 40), [np.inf]])
        field, clouds = gs.solve_moments(V, rho0, ts), gs.solve_particles(V, x, ts).points
        laws = map(gs.Gaussian, field.mean, field.cov, strict=True)
        curve = [
            gs.w2_squared(c, law, rtol=1e-8).value for c, law in zip(clouds, laws, strict=True)
        ]
        root = sqrtm(np.atleast_2d(np.cov(x.T, bias=True)))
        shape = (x - x.mean(axis=0)) @ np.linalg.inv(root)
        expected = {
            "initial_w2_squared": curve[0],
            "final_w2_squared": gs.w2_squared(clouds[-1], best, rtol=1e-8).value,
            "shape_error": gs.w2_squared(shape, standard(dim), rtol=1e-8).value,
            "moment_mismatch": np.sum((x.mean(axis=0) - rho0.mean) ** 2)
            + np.sum((root - sqrtm(rho0.cov)) ** 2),
        }
        for name, value in expected.items():
            assert row[name] == approx(value, rel=1e-3), name
        assert max(curve) - row.error <= row.sup_w2_squared <= 1.02 * max(curve)


def test_the_summary():
    data = gs.study(*EXAMPLE, [64, 8, 16], 2000)
    sups, n = data.sup_w2_squared.to_numpy(), np.array([8, 16, 64])
    np.testing.assert_array_equal(data.N, n)
    np.testing.assert_allclose(data.sup_mean, sups.mean(axis=1))
    np.testing.assert_allclose(data.sup_standard_error, sups.std(axis=1, ddof=1) / 2000**0.5)
    np.testing.assert_allclose(data.sup_quantile.sel(level=0.5), np.median(sups, axis=1))
    np.testing.assert_allclose(
        data.ratio, sups.mean(axis=1) * n / (1 + np.log(np.log(np.e**np.e + n)))
    )
    assert data.slope == approx(np.polyfit(np.log(n), np.log(sups.mean(axis=1)), 1)[0])
    rng = np.random.default_rng(0)
    means = np.array([rng.choice(row, (1000, 2000)).mean(axis=1) for row in sups])
    low, high = np.quantile(np.polyfit(np.log(n), np.log(means), 1)[0], [0.025, 0.975])
    assert data.slope_high - data.slope_low == approx(high - low, rel=0.15)
    assert gs.rate(100, 2) == approx((1 + np.log(100)) ** 2 / 100)


def test_a_replicate_depends_only_on_the_seed_its_size_and_its_index():
    few, many = gs.study(*EXAMPLE, [8], 10), gs.study(*EXAMPLE, [4, 8], 700)
    np.testing.assert_array_equal(few.sup_w2_squared[0], many.sup_w2_squared[1, :10])
    assert len(np.unique(many.sup_w2_squared)) == 1400
    assert not np.isin(gs.study(*EXAMPLE, [8], 10, seed=1).sup_w2_squared, few.sup_w2_squared).any()


@pytest.mark.slow
def test_failed_replicates_are_counted_and_leave_the_rest_alone():
    """This Poisson model overflows from a cloud whose variance is high, though not from rho0."""
    V, rho0 = gs.GLM([[4.0]] * 300, [1] * 300, "poisson"), standard(1)
    wide = gs.Gaussian([0.0], [[20.0]])
    with pytest.warns(gs.FailedReplicatesWarning, match=r"\d+ of 48 replicates failed"):
        data = gs.study(V, wide, [2], 48).isel(N=0)
    failed = (data.status != 0).to_numpy()
    assert 0 < failed.sum() == data.failed == 48 - data.completed
    assert np.isnan(data.sup_w2_squared[failed]).all()
    assert data.sup_mean == approx(data.sup_w2_squared[~failed].to_numpy().mean())
    assert np.isfinite(gs.study(V, rho0, [2], 16).sup_w2_squared).all()


def test_a_mean_field_that_fails_is_an_error():
    with pytest.raises(gs.SolverError, match="narrower start"):
        gs.study(gs.GLM([[400.0]] * 300, [1] * 300, "poisson"), standard(1), [2], 16)


def test_a_stored_study_opens_resumes_and_extends(tmp_path):
    first = gs.study(*EXAMPLE, [8], 100, out=tmp_path)
    xr.testing.assert_equal(gs.open_study(tmp_path), first)
    assert gs.open_study(tmp_path).attrs["format_version"] == 1
    assert (tmp_path / "rate.png").read_bytes().startswith(b"\x89PNG")
    before = {file: file.stat().st_mtime_ns for file in tmp_path.glob("*.nc")}
    extended = gs.study(*EXAMPLE, [4, 8], 600, out=tmp_path)
    assert all(file.stat().st_mtime_ns == time for file, time in before.items())
    assert sum(xr.load_dataset(file).replicate.size for file in tmp_path.glob("N8_*")) == 600
    xr.testing.assert_equal(extended, gs.study(*EXAMPLE, [4, 8], 600))
    xr.testing.assert_equal(gs.open_study(tmp_path), extended)


def test_a_block_may_hold_scattered_replicates(tmp_path):
    whole = gs.study(*EXAMPLE, [8], 9, out=tmp_path)
    [file] = tmp_path.glob("*.nc")
    xr.load_dataset(file).isel(replicate=[1, 4, 5]).drop_encoding().to_netcdf(
        tmp_path / "N8_1-5.nc"
    )
    file.unlink()
    xr.testing.assert_equal(gs.study(*EXAMPLE, [8], 9, out=tmp_path), whole)
    xr.testing.assert_equal(gs.open_study(tmp_path), whole)


def test_an_unfinished_study_opens_without_counting_failures(tmp_path):
    gs.study(*EXAMPLE, [4], 30, out=tmp_path)
    gs.study(*EXAMPLE, [8], 10, out=tmp_path)
    with warnings.catch_warnings(action="error"):
        data = gs.open_study(tmp_path)
    assert data.completed.values.tolist() == [30, 10]
    assert data.failed.sum() == 0
    assert (data.status[1, 10:] == -1).all()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed"),
        ({"rtol": 1e-4}, "rtol"),
        ({"V": gs.cosine_example(0.1000001)}, "potential"),
        ({"rho0": gs.Gaussian([0.0], [[2.0]])}, "start_cov"),
    ],
)
def test_another_study_is_refused(tmp_path, change, named):
    call = {"V": EXAMPLE[0], "rho0": EXAMPLE[1], "sizes": [8], "replicates": 5, "out": tmp_path}
    gs.study(**call)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(gs.InputError, match=f"different study.*{named}"):
        gs.study(**call | change)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}


@pytest.mark.parametrize("damage", ["truncated", "empty", "one flipped bit"])
def test_a_damaged_block_is_named_and_then_repaired(tmp_path, damage):
    whole = gs.study(*EXAMPLE, [4, 8], 5, out=tmp_path)
    block, other = tmp_path / "N8_0-4.nc", tmp_path / "N4_0-4.nc"
    content, written = bytearray(block.read_bytes()), other.stat().st_mtime_ns
    content[content.index(whole.sup_w2_squared[1].to_numpy().tobytes())] ^= 1
    block.write_bytes(content[: {"truncated": 2000, "empty": 0}.get(damage)])
    with pytest.raises(gs.InputError, match=r"N8_0-4\.nc is damaged"):
        gs.open_study(tmp_path)
    with pytest.warns(gs.DamagedBlockWarning, match=r"N8_0-4\.damaged"):
        xr.testing.assert_equal(gs.study(*EXAMPLE, [4, 8], 5, out=tmp_path), whole)
    xr.testing.assert_equal(gs.open_study(tmp_path), whole)
    assert other.stat().st_mtime_ns == written


def test_a_full_disk_is_named_and_loses_no_stored_block(tmp_path, monkeypatch):
    kept = gs.study(*EXAMPLE, [8], 5, out=tmp_path)
    files = set(tmp_path.iterdir())

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*resume"):
        patch.setattr(os, "fsync", full)
        gs.study(*EXAMPLE, [4, 8], 9, out=tmp_path)
    assert set(tmp_path.iterdir()) == files
    xr.testing.assert_equal(gs.open_study(tmp_path), kept)
    resumed = gs.study(*EXAMPLE, [4, 8], 9, out=tmp_path)
    xr.testing.assert_equal(resumed, gs.study(*EXAMPLE, [4, 8], 9))


def test_a_sweep_is_its_studies_on_common_draws_with_no_new_compilation(tmp_path, caplog):
    def start(s):
        return gs.Gaussian([s], [[1.0]])

    def sweep(values, **options):
        options = {"sweep": {"s": values}, "out": tmp_path, **options}
        return gs.study(gs.cosine_example, start, [4, 8], 20, **options)

    sweep([0.1])
    with compilations_logged():
        data = sweep([0.3, 0.1, -0.0])
    assert "Compiling" not in caplog.text
    assert data.sup_w2_squared.dims == ("s", "N", "replicate")
    alone = gs.study(gs.cosine_example(0.3), start(0.3), [4, 8], 20)
    xr.testing.assert_equal(data.sel(s=0.3, drop=True), alone)
    np.testing.assert_allclose(data.shape_error[0], data.shape_error[2], rtol=1e-9)
    xr.testing.assert_equal(gs.open_study(tmp_path), data)
    rows = pd.read_csv(tmp_path / "summary.csv")
    assert rows[["s", "N"]].to_numpy().tolist() == [[s, n] for s in (0, 0.1, 0.3) for n in (4, 8)]
    np.testing.assert_allclose(rows.sup_q50[4:], alone.sup_quantile.sel(level=0.5))

    for change in ({"seed": 1}, {"sweep": {"other": [0.2]}}):
        with pytest.raises(gs.InputError, match="different study"):
            sweep([0.2], **change)
    with pytest.raises(gs.InputError, match=r"different study.*sweeps s"):
        gs.study(*EXAMPLE, [8], 5, out=tmp_path)


@pytest.mark.slow
def test_a_sweep_over_a_closure_compiles_once(caplog):
    def target(s):
        return gs.FunctionPotential(lambda x: s * x @ x / 2, 1)

    values = np.linspace(0.5, 3, 8)
    with compilations_logged():
        data = gs.study(target, standard(1), [4], 5, sweep={"s": values}, batch_size=8)
    # Threads that start together log the same program.
    programs = {line for line in caplog.messages if "Compiling jit(_flow)" in line}
    assert len(programs) == 1 and caplog.text.count("Compiling jit(_flow)") < len(values)
    np.testing.assert_allclose(data.final_w2_squared * data.s, data.shape_error, rtol=1e-3)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"a": [1], "b": [2]}, "one parameter"),
        ({"N": [1]}, "does not use"),
        ({"../a": [1]}, "Python name"),
        ({"a": [1, 1]}, "distinct"),
        ({"a": [1]}, "function of a"),
    ],
)
def test_a_bad_sweep_is_refused(sweep, message):
    with pytest.raises(gs.InputError, match=message):
        gs.study(*EXAMPLE, [8], 5, sweep=sweep)


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 2])
def test_the_batch_size_changes_results_only_within_their_error(dim):
    problem = gs.cosine_example(0.1, dim), standard(dim), [16], 40
    usual, odd = gs.study(*problem), gs.study(*problem, batch_size=7)
    assert (abs(usual.sup_w2_squared - odd.sup_w2_squared) <= usual.error + odd.error).all()
    np.testing.assert_allclose(usual.moment_mismatch, odd.moment_mismatch, rtol=1e-10)


def test_a_study_of_format_1_still_opens_and_its_draws_are_unchanged():
    stored = gs.open_study(HERE / "stored" / "format_1")
    fresh = gs.study(*EXAMPLE, [4, 8], 6)
    for name in ("sup_w2_squared", "initial_w2_squared", "final_w2_squared", "moment_mismatch"):
        np.testing.assert_allclose(stored[name], fresh[name], rtol=1e-3)
    assert (stored.status == 0).all()


def test_a_title_is_drawn_as_plain_text(tmp_path):
    figure = gs.plot_rate(gs.study(*EXAMPLE, [8], 1), title=r"cost_$\bad{ ~ a$")
    figure.savefig(tmp_path / "figure.png")
    assert figure.get_suptitle() == r"cost_$\bad{ ~ a$"
