import jax
import numpy as np
import pytest
from helpers import (
    approx,
    cases,
    gaussian,
    product_grid,
    reference,
    rotation,
    sizes,
    slow,
    standard,
    w2_on_line,
)

import gsvgd_jax as gs


def solve(case, **options):
    return gs.w2_squared(case["points"], gs.Gaussian(case["mean"], case["cov"]), **options)


def assert_honest(found, case, rtol):
    assert abs(found.value - case["w2_squared"]) <= found.error + case["abs_uncertainty"]
    assert found.error <= rtol * found.value


def named(*names, large):
    known = {case["name"]: case for case in reference("w2")}
    chosen = [known[name] for name in names] + [slow(known[name]) for name in large]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


# Each shape compiles anew, and the other tests share those of N = 64.
@cases("w2", costly=lambda case: np.shape(case["points"])[0] not in (1, 16, 64))
def test_reference_values(case):
    assert_honest(solve(case), case, 1e-8 if len(case["mean"]) <= 2 else 1e-3)


@named(
    "iid_d3_N64", "aniso100_shifted_d3_N64", large=("grid_rotated_d3", "iid_d3_N4", "iid_d3_N1024")
)
def test_exact_in_three_dimensions(case):
    assert_honest(solve(case, rtol=1e-9), case, 1e-9)


@named("iid_d2_N64", "aniso100_mismatch_d2_N64", large=("iid_d5_N64",))
def test_ott_engine(case):
    assert_honest(solve(case, method="ott"), case, 1e-3)


def hard_cloud(kind, rng, dim, count=64):
    x = rng.normal(size=(count, dim))
    centres = rng.normal(size=(4, dim))[rng.integers(4, size=count)]
    return {
        "duplicates": np.tile(x[: count // 4], (4, 1)),
        "near duplicates": np.tile(x[: count // 2], (2, 1)) + 1e-9 * x,
        "clusters": centres + 1e-2 * x,
        "tight clusters": centres + 1e-6 * x,
        "heavy tails": x / np.abs(rng.normal(size=(count, 1))),
        "flat": (x * (np.arange(dim) > 0)) @ rotation(rng, dim),
        "integers": np.round(2 * x) / 2,
        "sphere": x / np.linalg.norm(x, axis=1, keepdims=True),
        "one place": np.ones((count, dim)),
        "far": x + 1e3,
    }[kind]


HARD = pytest.mark.parametrize(
    "kind",
    [
        "duplicates",
        "near duplicates",
        "clusters",
        "tight clusters",
        "heavy tails",
        "flat",
        "integers",
        "sphere",
        "one place",
        "far",
    ],
)


@HARD
@pytest.mark.parametrize("dim", [2, 3])
def test_the_engines_agree_on_hard_clouds(kind, dim):
    """Exact cells and sampling share no integral."""
    rng = np.random.default_rng(dim)
    points, rho = hard_cloud(kind, rng, dim), gaussian(rng, dim)
    exact = gs.w2_squared(points, rho, rtol=1e-9)
    sampled = gs.w2_squared(points, rho, method="sampled")
    assert abs(exact.value - sampled.value) <= 1.5 * sampled.error


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("condition", [1, 1e3, 1e6])
def test_exact_on_product_grids(dim, condition):
    rng = np.random.default_rng(0)
    for _ in range(3):
        points, rho, truth = product_grid(rng, {2: (8, 8), 3: (4, 4, 4)}[dim], condition)
        assert gs.w2_squared(points, rho, rtol=1e-9).value == approx(truth, rel=1e-9)


@pytest.mark.parametrize("dim", [2, 3])
def test_a_collinear_cloud_reduces_to_a_line(dim):
    rng = np.random.default_rng(0)
    t = rng.normal(size=64)
    points = np.outer(t, rotation(rng, dim)[0])
    truth = w2_on_line(t) + dim - 1
    assert gs.w2_squared(points, standard(dim), rtol=1e-9).value == approx(truth, rel=1e-9)


@pytest.mark.parametrize(("dim", "rtol"), [(1, 1e-9), (2, 1e-9), (3, 1e-9), (5, 1e-3)])
def test_invariances(dim, rtol):
    rng = np.random.default_rng(dim)
    points, rho = rng.normal(size=(64, dim)), gaussian(rng, dim)
    base = gs.w2_squared(points, rho, rtol=rtol).value
    for scale in (1e-6, 1, 1e6):
        linear, shift = scale * rotation(rng, dim), 10 * scale * rng.normal(size=dim)
        image = gs.Gaussian(linear @ rho.mean + shift, linear @ rho.cov @ linear.T)
        moved = gs.w2_squared(rng.permutation(points) @ linear.T + shift, image, rtol=rtol)
        assert moved.value / scale**2 == approx(base, rel=2 * rtol)


@sizes(30, 400)
@pytest.mark.parametrize("family", ["grid in 3", "grid in 5", "grid in 10", "iid in 3"])
def test_the_error_is_honest(family, size):
    rng, misses = np.random.default_rng(1), 0
    counts = {"3": (4, 4, 4), "5": (4, 2, 2, 2, 2), "10": (2,) * 6 + (1,) * 4}[family.split()[-1]]
    for k in range(size):
        points, rho, truth = product_grid(rng, counts, 10 ** rng.uniform(0, 4))
        if family.startswith("iid"):
            points = rho.sample(jax.random.key(k), 64)
            truth = gs.w2_squared(points, rho, rtol=1e-9).value
        found = gs.w2_squared(points, rho, key=jax.random.key(k))
        misses += abs(found.value - truth) > found.error
    assert misses <= 1 + size // 100


@sizes(30, 400)
@pytest.mark.parametrize("dim", [3, 10])
def test_the_error_is_honest_on_a_line(dim, size):
    """Thin cells with near twins, and axes that add nothing but noise."""
    rng, misses = np.random.default_rng(2), 0
    sds = np.where(np.arange(dim) == 0, 1, 0.05)
    rho = gs.Gaussian(np.zeros(dim), np.diag(sds**2))
    for k in range(size):
        t = rng.normal(size=64)
        t[1] = t[0] + 10 ** rng.uniform(-7, -3)
        found = gs.w2_squared(np.outer(t, np.eye(dim)[0]), rho, key=jax.random.key(k))
        misses += abs(found.value - w2_on_line(t) - np.sum(sds[1:] ** 2)) > found.error
    assert misses <= 1 + size // 100


@sizes(10, 400)
@pytest.mark.parametrize("kind", ["lognormal", "half tiny", "tilted"])
def test_skewed_weights_take_few_steps_and_keep_the_error_honest(kind, size):
    """Many cells are too light for a pass to find, and start far from their mass."""
    rng, misses = np.random.default_rng(3), 0
    for k in range(size):
        points = rng.normal(size=(100, 2))
        weights = {
            "lognormal": np.exp(2.5 * rng.normal(size=100)),
            "half tiny": np.where(np.arange(100) % 2, 1, 1e-4),
            "tilted": np.exp(3 * points[:, 0]),
        }[kind]
        exact = gs.w2_squared(points, standard(2), weights=weights)
        options = {"weights": weights, "method": "sampled", "key": jax.random.key(k)}
        found = gs.w2_squared(points, standard(2), **options)
        assert found.num_steps <= 10
        misses += abs(found.value - exact.value) > found.error
    assert misses <= 1 + size // 100


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "count"), [(1, 300), (2, 700), (3, 1024), (3, 4096)])
def test_sampling_takes_few_steps_on_large_clouds(dim, count):
    points = np.random.default_rng(0).normal(size=(count, dim))
    found = gs.w2_squared(points, standard(dim), method="sampled")
    exact = gs.w2_squared(points, standard(dim), rtol=1e-9)
    assert abs(found.value - exact.value) <= found.error
    assert found.num_steps <= 6


@pytest.mark.slow
def test_a_large_grid_in_the_plane():
    """Its Hessian has three levels, and four cells meet at each vertex."""
    points, rho, truth = product_grid(np.random.default_rng(0), (160, 160), 10)
    assert gs.w2_squared(points, rho).value == approx(truth, rel=1e-8)


@pytest.mark.parametrize(("dim", "rtol"), [(1, 1e-9), (2, 1e-9), slow(3, 1e-3)])
def test_weights_are_repeats(dim, rtol):
    rng = np.random.default_rng(0)
    points, rho = rng.normal(size=(24, dim)), gaussian(rng, dim)
    repeats = rng.multinomial(64, (np.arange(24) > 1) / 22)
    weighted = gs.w2_squared(points, rho, weights=repeats, rtol=rtol)
    repeated = gs.w2_squared(np.repeat(points, repeats, axis=0), rho, rtol=rtol)
    assert weighted.value == approx(repeated.value, rel=2 * rtol)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_the_map_is_feasible_and_costs_the_value(dim):
    rng = np.random.default_rng(0)
    points, rho = rng.normal(size=(64, dim)), gaussian(rng, dim)
    found = gs.w2_squared(points, rho)
    x = rng.multivariate_normal(rho.mean, rho.cov, 200_000)
    owners = np.asarray(found.assign(x))
    # Counting alone leaves 1.8%. A value good to 0.1% pins the masses to a few percent.
    assert np.std(64 * np.bincount(owners) / len(x)) < (0.025 if dim < 3 else 0.05)
    costs = np.sum((x - found.transport(x)) ** 2, axis=1)
    assert costs.mean() == approx(found.value, rel=0.02)
    np.testing.assert_allclose(x[owners == 5].mean(axis=0), found.centroids[5], atol=0.05)


@pytest.mark.slow
def test_a_warm_start_saves_steps_and_a_bad_one_does_no_harm():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(64, 2))
    cold = gs.w2_squared(points, standard(2))
    warm = gs.w2_squared(points, standard(2), init=cold.potentials)
    assert warm.num_steps == 1 < cold.num_steps
    for method in ("exact", "sampled"):
        bad = gs.w2_squared(points, standard(2), init=50 * rng.normal(size=64), method=method)
        assert abs(bad.value - cold.value) <= bad.error + cold.error


def test_an_unreachable_tolerance_is_a_failure_and_no_number():
    points = np.random.default_rng(0).normal(size=(64, 5))
    found = gs.w2_squared(points, standard(5), rtol=1e-10, throw=False)
    assert found.result == gs.RESULTS.transport_too_costly
    assert np.isnan(found.value)
