"""The parts of the W₂² engines whose faults a fallback would hide."""

import jax
import numpy as np
import pytest
from helpers import product_grid, slow
from scipy.spatial import Delaunay

import gsvgd_jax as gs
from gsvgd_jax._wasserstein.flips import Mesh, link, mend
from gsvgd_jax._wasserstein.lattice import lattice
from gsvgd_jax._wasserstein.line import sorting_order
from gsvgd_jax._wasserstein.search import locate
from gsvgd_jax._wasserstein.sites import prepare
from gsvgd_jax._wasserstein.sweep import sweep

mended = jax.jit(mend)


def triangles(rows):
    return {frozenset(row) for row in np.asarray(rows).tolist()}


def meshed(seed):
    rng = np.random.default_rng(seed)
    x = np.vstack([rng.uniform(-1, 1, (60, 2)), [[9, 0], [0, 9], [-9, 0], [0, -9]]])
    found = Delaunay(x)
    return x, Mesh(*link(x, found.simplices.T, found.neighbors.T))


@pytest.mark.parametrize("seed", range(5))
def test_flips_reach_the_delaunay_triangles_of_a_sheared_cloud(seed):
    x, mesh = meshed(seed)
    sheared = x @ np.array([[1.5, 0.6], [0, 0.8]])
    truth = triangles(Delaunay(sheared).simplices)
    assert truth != triangles(mesh.corners.T)
    found, done = mended(np.column_stack([x, np.sum(sheared**2, axis=1)]), mesh)
    assert done
    assert triangles(found.corners.T) == truth


def test_flips_give_up_on_a_site_with_no_cell():
    x, mesh = meshed(0)
    heights = np.sum(x**2, axis=1) + 100 * (np.arange(len(x)) == 7)
    assert not mended(np.column_stack([x, heights]), mesh)[1]


@pytest.mark.parametrize("spread", [1, 1e-15, 0])
def test_the_sort_is_exact_on_near_ties(spread):
    rng = np.random.default_rng(0)
    x = rng.integers(-2, 3, 500) + spread * rng.normal(size=500)
    order = np.asarray(jax.jit(sorting_order)(x))
    np.testing.assert_array_equal(np.sort(order), np.arange(500))
    np.testing.assert_array_equal(x[order], np.sort(x))


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
@pytest.mark.parametrize("dim", [3, 14])
def test_each_backends_search_is_numpys_argmax(backend, dim, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    rng = np.random.default_rng(0)
    y, psi, z = rng.normal(size=(70, dim)), rng.normal(size=70), rng.normal(size=(dim, 512))
    y, psi = y - y.mean(axis=0), psi - psi.mean()
    found = jax.jit(lambda *problem: locate(*problem))(y, psi, z)
    np.testing.assert_array_equal(found, np.argmax(y @ z - psi[:, None], axis=0))


@pytest.mark.parametrize("dim", [3, slow(14)])
def test_an_accelerators_pass_is_the_cpus_though_its_last_lanes_are_spare(dim, monkeypatch):
    y = np.random.default_rng(0).normal(size=(20, dim))
    sites, _ = jax.jit(prepare)(y - y.mean(axis=0), None, 1e-9)
    rule = lattice(np.array(4), np.arange(dim, dtype=np.uint32))

    def one_pass(backend, lanes):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        return jax.jit(lambda s: sweep(s, s.start, s.spreads, rule, np.True_, lanes))(sites)

    for ours, theirs in zip(one_pass("gpu", 3), one_pass("cpu", 1), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "method"), [((5, 7), "exact"), ((3, 2, 3, 2), "sampled")])
def test_the_code_for_an_accelerator(counts, method, monkeypatch):
    """There a batch is solved together, and nothing is staged."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    rng = np.random.default_rng(0)
    points, laws, truths = zip(*(product_grid(rng, counts, 10) for _ in range(3)), strict=True)
    solve = jax.vmap(lambda x, rho: gs.w2_squared(x, rho, method=method))
    found = solve(np.array(points), jax.tree.map(lambda *x: np.stack(x), *laws))
    assert np.all(abs(found.value - np.array(truths)) <= found.error + 1e-12)
