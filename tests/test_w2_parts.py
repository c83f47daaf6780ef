"""The parts of the W₂² engines whose faults a fallback would hide."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import product_grid, slow
from scipy.spatial import Delaunay
from scipy.stats import norm

import gsvgd_jax as gs
from gsvgd_jax._wasserstein.cones import estimate_faces
from gsvgd_jax._wasserstein.flips import Mesh, link, mend
from gsvgd_jax._wasserstein.lattice import lattice
from gsvgd_jax._wasserstein.line import sorting_order
from gsvgd_jax._wasserstein.search import largest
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
    y, psi, z = rng.normal(size=(70, dim)), rng.uniform(1, 2, 70), rng.normal(size=(dim, 5, 24))
    floor, tilt = -rng.uniform(size=(5, 24)), rng.uniform(1, 2, (1, 1, 24))
    found = jax.jit(lambda *a: largest(*a, lambda _, psi: tilt / psi[:, None]))(y, psi, z, floor)
    scores = (np.tensordot(y, z, 1) - floor) * tilt / psi[:, None, None]
    np.testing.assert_allclose(found[0], scores.max(axis=0), rtol=1e-12)
    np.testing.assert_array_equal(found[1], scores.argmax(axis=0))


@jax.jit
def faces_of(sites, psi, seed):
    found = sweep(sites, psi, sites.spreads, lattice(np.array(3), seed), np.False_, 1)
    masses = found.masses.mean(axis=0)
    centres = found.moments / jnp.maximum(masses, 1e-30)[:, None]
    return found.picks, estimate_faces(sites, psi, masses, centres, found.picks, np.False_)[0]


def test_empty_cells_do_not_short_circuit_two_clusters():
    """The clusters meet along one plane through the origin, whose conductance is φ(0) / 2."""
    rng = np.random.default_rng(0)
    side = np.repeat([-1.0, 1.0], 75)
    y = np.outer(side, [1, 0, 0]) + 1e-4 * rng.normal(size=(150, 3))
    sites = jax.jit(prepare)(y - y.mean(axis=0), None, 1e-9)[0]
    psi = sites.normalise(np.where(np.arange(150) % 5 == 0, 1e-4, 0) + sites.start)
    for seed in rng.integers(2**32, size=(300, 3), dtype=np.uint32):
        i, j, conductance = jax.tree.map(np.asarray, faces_of(sites, psi, seed)[1])
        # The allowance is for the growth of light cells. A short circuit gives fifty times as much.
        assert conductance[side[i] != side[j]].sum() < 8 * norm.pdf(0) / 2


def test_rays_measure_the_faces_of_boxes():
    """A grid's cells are boxes, and a face's Gaussian area is a density times the sides' masses."""
    counts, spacings = np.array([6, 5, 5]), np.array([0.3, 0.25, 0.4])
    index = np.indices(counts).reshape(3, -1).T
    y = (index - (counts - 1) / 2) * spacings
    edges = [norm.ppf(np.arange(1, n) / n) for n in counts]
    psi = sum(np.append(0, np.cumsum(e * spacings[k]))[index[:, k]] for k, e in enumerate(edges))
    sites = jax.jit(prepare)(y, None, 1e-9)[0]._replace(y=jnp.array(y))

    total, passes = np.zeros((len(y), len(y))), 40
    for seed in np.random.default_rng(0).integers(2**32, size=(passes, 3), dtype=np.uint32):
        found = faces_of(sites, psi - psi.mean(), seed)
        (z, parts), (i, j, conductance) = jax.tree.map(np.asarray, found)
        scores = np.tensordot(y, z, 1) - psi[:, None, None]
        assert np.all((scores.max(axis=0) - np.diagonal(scores, 0, 0, 2))[parts > 0] < 1e-5)
        np.add.at(total, (np.minimum(i, j), np.maximum(i, j)), conductance / passes)

    steps = index[None] - index[:, None]
    for k, count in enumerate(counts):
        for place, edge in enumerate(edges[k]):
            faces = np.all(steps == np.eye(3)[k], axis=2) & (index[:, k] == place)[:, None]
            area = norm.pdf(edge) * count / len(y)
            assert total[faces].mean() == pytest.approx(area / spacings[k], rel=0.08)
    assert total[abs(steps).sum(axis=2) != 1].sum() < 1e-3 * total.sum()


@pytest.mark.parametrize(("index", "labelled"), [(5, True), (448 * 510, True), (448 * 512, False)])
def test_a_label_gives_its_point_back(index, labelled):
    rule = lattice(np.array(448 * 600), np.arange(2, dtype=np.uint32))
    sides, squares = rule.chunk(np.array(index))[0], rule.labels(np.array(index))
    assert np.all((squares != 0) == labelled)
    if labelled:
        points = rule.points(squares + np.uint32(16 * 3 + 11))
        np.testing.assert_allclose(points, [sides[0, 3], sides[1, 11]], atol=1e-6)


@pytest.mark.parametrize("dim", [3, slow(14)])
def test_an_accelerators_pass_is_the_cpus_though_its_last_lanes_are_spare(dim, monkeypatch):
    y = np.random.default_rng(0).normal(size=(20, dim))
    sites, _ = jax.jit(prepare)(y - y.mean(axis=0), None, 1e-9)
    rule = lattice(np.array(4), np.arange(dim, dtype=np.uint32))

    def one_pass(backend, lanes):
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        return jax.jit(lambda s: sweep(s, s.start, s.spreads, rule, np.True_, lanes))(sites)

    passes = (jax.tree.leaves(found) for found in (one_pass("gpu", 3), one_pass("cpu", 1)))
    for ours, theirs in zip(*passes, strict=True):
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
