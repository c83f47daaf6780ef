"""The figures draw what they are given. The inputs are written out, so nothing is compiled."""

import numpy as np
import pytest
import xarray as xr
from helpers import approx
from PIL import Image

import gsvgd_jax as gs

TS, TEXT = np.array([0.0, 1.0, np.inf]), "$\\not{math$"


def flow(dim, shape=True):
    rng = np.random.default_rng(0)
    mean, root = rng.normal(size=(3, dim)), rng.normal(size=(3, dim, dim))
    points = rng.normal(size=(20, dim)) if shape else None
    return gs.Flow(TS, mean, root @ root.mT, root, points, 0.0, {}, gs.RESULTS.successful, None)


def test_the_ellipses_lie_at_one_and_two_sds():
    cloud, shown = flow(3), [2, 0]
    figure = gs.plot_cloud(cloud, flow(3, False), coordinates=shown, names=[TEXT] * 3, title=TEXT)
    figure.draw_without_rendering()
    axes, mean = figure.axes[1], cloud.mean[1, shown]
    points = mean + cloud.shape @ cloud.root[1, shown].T
    np.testing.assert_allclose(axes.collections[0].get_offsets(), points)
    offsets = axes.lines[0].get_xydata() - mean
    squares = np.sum(offsets @ np.linalg.inv(cloud.cov[1][np.ix_(shown, shown)]) * offsets, axis=1)
    assert set(squares[np.isfinite(squares)].round(9)) == {1, 4}


def test_an_animation_has_a_frame_for_each_time(tmp_path):
    gs.animate_cloud(flow(1), title=TEXT).save(tmp_path / "a.gif", writer="pillow", dpi=40)
    assert Image.open(tmp_path / "a.gif").n_frames == 3


def test_a_curve_shows_its_limit():
    curve = gs.Curve(TS, np.array([3.0, 2.0, 1.0]), np.zeros(3), 1, gs.RESULTS.successful)
    figure = gs.plot_curve({TEXT: curve})
    figure.draw_without_rendering()
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[3, 2], [1, 1]]


def test_an_exponential_tail_has_a_constant_ratio():
    sups = 3 * (0.2 - np.log(np.arange(1, 1001) / 1000) / 8)
    variables = {"sup_w2_squared": (("N", "replicate"), [sups]), "rate": ("N", [0.2])}
    figure = gs.plot_tail(xr.Dataset(variables, {"N": [8]}))
    assert figure.axes[1].lines[0].get_ydata() == approx(3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.plot_cloud(flow(2, False)), "solve_particles"),
        (lambda: gs.plot_cloud(flow(2), coordinates=(0, 2)), "below d = 2"),
        (lambda: gs.plot_cloud(flow(2), flow(3)), "same dimension and times"),
        (lambda: gs.plot_curve([1.0]), "w2_curve"),
        (lambda: gs.plot_tail({}), "dataset of a study"),
        (lambda: gs.plot_phase_portrait(gs.Quadratic([0, 0], np.eye(2))), "needs d = 1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gs.InputError, match=message):
        call()
