"""The parts of the W₂² engines whose faults a fallback would hide."""

import jax
import numpy as np
import pytest
from helpers import product_grid
from scipy.spatial import Delaunay

import gsvgd_jax as gs
from gsvgd_jax._wasserstein.flips import Mesh, link, mend
from gsvgd_jax._wasserstein.line import sorting_order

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
