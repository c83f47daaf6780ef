import jax
import numpy as np
import pytest
from helpers import approx, cases, gaussian, ripples, sizes, slow, w2_on_line

import gsvgd_jax as gs


@cases("sup")
def test_reference_sups(case):
    V, rho0 = gs.CosineSum(**case["potential"]), gs.Gaussian(**case["start"])
    truth, time = case["sup_w2_squared"], case["time"]
    for rtol in (1e-3, 1e-6):
        found = gs.sup_w2_squared(V, case["points"], rho0, rtol=rtol)
        assert abs(found.value - truth) <= found.error + 1e-9
        assert found.error <= rtol * found.value
        assert found.time == (np.inf if time is None else approx(time, rel=0.03))
        assert found.num_solves <= 5


def hard_problem(rng, dim, count):
    """A narrow start and a strong, far or tight target: the flows part and meet again sharply."""
    base, scale = ripples(rng, dim), 10 ** rng.uniform(-1.5, 0.5)
    centre = base.center * 10 ** rng.uniform(0, 1.3)
    V = gs.CosineSum(
        base.precision / scale**2, centre, base.amplitudes, base.frequencies, base.phases
    )
    start = gaussian(rng, dim)
    rho0 = gs.Gaussian(start.mean, start.cov * 10 ** rng.uniform(-6, 1))
    return V, np.asarray(rho0.sample(jax.random.key(rng.integers(2**30)), count)), rho0


def curve(V, points, rho0, ts, distance):
    field = gs.solve_moments(V, rho0, ts, rtol=1e-9)
    clouds = np.asarray(gs.solve_particles(V, points, ts, rtol=1e-9).points)
    return np.array(
        list(map(distance, clouds, np.asarray(field.mean), np.asarray(field.cov), strict=True))
    )


def assert_is_the_top(found, V, points, rho0, scanned, distance):
    ts = np.concatenate([[0], np.geomspace(1e-5, 1e4, scanned), [np.inf]])
    ts = np.sort(np.append(ts, min(found.time, 1e300)))
    values = curve(V, points, rho0, ts, distance)
    assert abs(values.max() - found.value) <= found.error + 1e-8 * found.value
    assert found.error <= 1e-3 * found.value


@sizes(25, 400)
def test_on_a_line_no_time_beats_the_sup(size):
    rng, interior = np.random.default_rng(0), 0
    for _ in range(size):
        V, points, rho0 = hard_problem(rng, 1, 2)
        found = gs.sup_w2_squared(V, points, rho0)
        interior += 0 < found.time < np.inf
        assert_is_the_top(
            found, V, points, rho0, 600, lambda x, m, c: w2_on_line(x[:, 0], m[0], c[0, 0] ** 0.5)
        )
    assert interior >= size // 5


@sizes(3, 40)
@pytest.mark.parametrize(("dim", "count"), [slow(2, 3), slow(3, 6)])
def test_no_time_beats_the_sup(dim, count, size):
    rng, solves = np.random.default_rng(dim), []

    def distance(x, mean, cov):
        return gs.w2_squared(x, gs.Gaussian(mean, cov), rtol=1e-7).value

    for _ in range(size):
        V, points, rho0 = hard_problem(rng, dim, count)
        found = gs.sup_w2_squared(V, points, rho0)
        solves.append(found.num_solves)
        assert_is_the_top(found, V, points, rho0, 120, distance)
    assert np.mean(solves) <= 5


def test_a_shrinking_flow_peaks_at_the_start():
    points = np.array([[-1.0], [0.5]])
    found = gs.sup_w2_squared(gs.Quadratic([0], [[0.01]]), points, gs.Gaussian([0], [[1]]))
    assert found.time == 0
    assert found.value == approx(w2_on_line(points[:, 0]), rel=1e-12)
