"""Reference data, and right answers that share no code with the library."""

import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm, special_ortho_group

import gsvgd_jax as gs

HERE = Path(__file__).parent
DATA = HERE.parents[1] / "shared" / "data"


@functools.cache
def reference(name):
    return json.loads((HERE / "reference" / f"{name}.json").read_text())


def approx(expected, rel=None, abs=None):
    """`pytest.approx`, which cannot take a JAX array itself."""
    return pytest.approx(np.asarray(expected)[()], rel, abs)


def cases(name, label="name", costly=lambda case: False):
    chosen = [slow(case) if costly(case) else case for case in reference(name)]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: str(case[label]))


def slow(*values):
    """A case that repeats a check on a variant, and is left to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sizes(small, whole):
    """A large check: small under `make test`, and whole under `make test-slow`."""
    return pytest.mark.parametrize("size", [small, slow(whole)])


def data_file(name):
    if not (DATA / name).exists():
        pytest.skip("the public data sets are not beside this clone")
    return DATA / name


def glm(data, family, prior_scale, standardised=False, **_):
    table = np.loadtxt(data_file(data), delimiter=",", skiprows=1)
    x = table[:, :-1]
    x = (x - x.mean(axis=0)) / x.std(axis=0) if standardised else x
    return gs.GLM(np.column_stack([np.ones(len(x)), x]), table[:, -1], family, prior_scale)


def standard(dim):
    return gs.Gaussian(np.zeros(dim), np.eye(dim))


def rotation(rng, dim):
    return special_ortho_group.rvs(dim, random_state=rng) if dim > 1 else np.eye(1)


def spd(rng, dim, condition=4.0):
    turn = rotation(rng, dim)
    matrix = (turn * np.geomspace(condition**-0.5, condition**0.5, dim)) @ turn.T
    return (matrix + matrix.T) / 2


def gaussian(rng, dim):
    return gs.Gaussian(rng.normal(size=dim) / 2, spd(rng, dim))


def ripples(rng, dim):
    frequencies = rng.normal(size=(3, dim))
    amplitudes = 0.15 / np.maximum(np.sum(frequencies**2, axis=1), 1)
    centre, phases = rng.normal(size=dim) / 3, rng.uniform(0, 6, 3)
    return gs.CosineSum(spd(rng, dim), centre, amplitudes, frequencies, phases)


def whitened_error(mean, cov, true_mean, true_cov):
    """The largest of ‖L⁻¹δμ‖ and ‖L⁻¹δΣL⁻ᵀ‖₂ over any leading axis."""
    mean, cov, true_mean, true_cov = map(np.asarray, (mean, cov, true_mean, true_cov))
    whiten = np.linalg.inv(np.linalg.cholesky(true_cov))
    shift = np.linalg.norm(whiten @ (mean - true_mean)[..., None], axis=(-2, -1))
    stretch = np.linalg.norm(whiten @ (cov - true_cov) @ whiten.mT, 2, axis=(-2, -1))
    return np.maximum(shift, stretch).max()


def w2_on_line(x, mean=0.0, sd=1.0, weights=None):
    """W₂² from points on a line to N(mean, sd²)."""
    order = np.argsort(x)
    w = np.ones(len(x)) if weights is None else weights[order]
    edges = norm.ppf(np.concatenate([[0], np.cumsum(w)[:-1] / w.sum(), [1]]))
    x, w = np.asarray(x)[order] - mean, w / w.sum()
    return w @ x**2 + sd**2 + 2 * sd * x @ np.diff(norm.pdf(edges))


def product_grid(rng, counts, condition=10.0):
    """A rotated, anisotropic grid and Gaussian, whose W₂² is a sum of one-dimensional ones."""
    dim = len(counts)
    sds = rng.permutation(np.geomspace(1, condition**-0.5, dim))
    axes = [sd * rng.normal(size=count) for sd, count in zip(sds, counts, strict=True)]
    turn, shift = rotation(rng, dim), rng.normal(size=dim)
    points = np.array(list(itertools.product(*axes))) @ turn.T + shift
    truth = sum(w2_on_line(axis, sd=sd) for axis, sd in zip(axes, sds, strict=True))
    return points, gs.Gaussian(shift, (turn * sds**2) @ turn.T), truth
