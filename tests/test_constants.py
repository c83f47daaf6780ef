"""The stability constants and their bounds. The quick tests share one compilation, in d = 1."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, cases, ripples, spd
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import gsvgd_jax as gs
from gsvgd_jax._edges.command import main
from gsvgd_jax._stability.api import survey

V = gs.cosine_example(0.1)


@functools.cache
def example(R):
    return gs.stability_constants(V, R)


def bowl(mean, cov):
    """A Gaussian target of the same type as `ripples`, or in d = 1 as the example."""
    terms, dim = (1 if len(mean) == 1 else 3), len(mean)
    flat = np.zeros(terms)
    return gs.CosineSum(np.linalg.inv(cov), mean, flat, np.ones((terms, dim)), flat)


class Literal:
    """(2.3) and (2.7) for a CosineSum in NumPy, on many points at once."""

    def __init__(self, V):
        self.Q, self.c, self.a, self.w, self.phase, _ = map(np.asarray, jax.tree.leaves(V))
        best = gs.fit(V).gaussian
        self.mean, self.root = np.asarray(best.mean), root(np.asarray(best.cov))
        self.least = self.energy(self.mean[None], self.root[None])

    def waves(self, mean, cov):
        damped = self.a * np.exp(-np.sum(self.w @ cov * self.w, axis=-1) / 2)
        return damped * np.exp(1j * (mean @ self.w.T + self.phase))

    def energy(self, mean, A):
        widths, offset = np.linalg.eigvalsh(A), mean - self.c
        bowl = np.sum(offset @ self.Q * offset, axis=1) + np.sum(self.Q * (A @ A), axis=(1, 2))
        entropy = np.log(np.maximum(widths, 1e-300)).sum(axis=1)
        return bowl / 2 + self.waves(mean, A @ A).real.sum(axis=1) - entropy

    def sample(self, rng, R, count):
        """Points of K_R along random rays, half of them on its boundary."""
        d = len(self.mean)
        u = rng.normal(size=(count, d)) * rng.exponential(size=(count, 1))
        H = rng.normal(size=(count, d, d)) * (rng.random((count, 1, d)) < 1.5 / d)
        H = (H @ H.mT + 1e-3 * np.eye(d)) * rng.choice([-1, 1], (count, 1, 1))
        low, high = np.zeros(count), np.full(count, 1e3)
        for _ in range(30):
            r = (low + high) / 2
            gap = self.energy(self.mean + r[:, None] * u, self.root + r[:, None, None] * H)
            low, high = np.where(gap - self.least <= R, (r, high), (low, r))
        low[::2] *= rng.random(len(low[::2])) ** 0.3
        return self.mean + low[:, None] * u, self.root + low[:, None, None] * H

    def flow(self, mean, A, ts, method="RK45", rtol=1e-5):
        """q as rows, (T, count, d + d²)."""
        count, d = mean.shape

        def field(_, y):
            y = y.reshape(count, d + 1, d)
            mean, cov = y[:, 0], y[:, 1:]
            waves = self.waves(mean, cov)
            m = (mean - self.c) @ self.Q - waves.imag @ self.w
            gamma = self.Q - (self.w.T * waves.real[:, None]) @ self.w
            C = np.eye(d) - gamma @ cov - m[:, :, None] * mean[:, None]
            half = C @ cov
            return np.hstack([mean[:, None] @ C.mT - m[:, None], half + half.mT]).ravel()

        start = np.hstack([mean[:, None], A @ A]).ravel()
        solved = solve_ivp(field, (0, ts[-1]), start, method, ts, rtol=rtol, atol=rtol * 1e-4)
        y = solved.y.T.reshape(len(ts), count, d + 1, d)
        return np.concatenate([y[:, :, 0], root(y[:, :, 1:]).reshape(len(ts), count, -1)], axis=-1)

    def stretch(self, found):
        """The separation of a close pair at the point, direction and time that were found."""
        mean, cov = map(np.asarray, found.attained["sharp_S_R"])
        u, H = map(np.asarray, gs.from_flat(found.sharp_direction))
        steps = 1e-4 * np.linalg.eigvalsh(cov)[0] ** 0.5 * np.array([[1], [-1]])
        pair = mean + steps * u, root(cov) + steps[..., None] * H
        q = self.flow(*pair, [float(found.sharp_time)], "LSODA", 1e-11)[0]
        return np.linalg.norm(q[0] - q[1]) / (2 * steps[0, 0])


def root(cov):
    values, vectors = np.linalg.eigh(cov)
    return (vectors * np.sqrt(values)[..., None, :]) @ vectors.mT


def largest_stretch(V, R, pairs):
    """Among random pairs of K_R. Half are close, since those stretch most."""
    literal, rng = Literal(V), np.random.default_rng(0)
    first, other = literal.sample(rng, R, pairs), literal.sample(rng, R, pairs)
    share = np.where(np.arange(pairs) % 4 < 2, 1e-3, 1.0)
    starts = (
        np.concatenate([a, a + (share * (b - a).T).T]) for a, b in zip(first, other, strict=True)
    )
    q = literal.flow(*starts, np.linspace(0, 3, 16))
    apart = np.linalg.norm(q[:, :pairs] - q[:, pairs:], axis=-1)
    return (apart / apart[0]).max()


@cases("constants", "R")
def test_the_reference_constants(case):
    found = example(case["R"])
    assert found.optimum.cov[0, 0] == approx(case["variance_star"], rel=1e-9)
    for name in case.keys() - {"epsilon", "variance_star"}:
        assert getattr(found, name) == approx(case[name], rel=1e-4), name


def test_each_point_attains_its_figure():
    found = example(1.0)
    points = {name: gs.Gaussian(*moments) for name, moments in found.attained.items()}
    for name in ("M_R", "a_R", "b_R", "sharp_S_R", "sharp_T_R"):
        assert gs.energy_radius(V, points[name]) == approx(1.0, abs=1e-4), name
    assert abs(points["M_R"].mean[0]) == approx(found.M_R)
    assert points["a_R"].root[0, 0] == approx(found.a_R)
    assert points["b_R"].root[0, 0] == approx(found.b_R)
    literal = Literal(V)
    assert literal.stretch(found) == approx(found.sharp_S_R, rel=1e-5)
    late = points["sharp_T_R"]
    q = literal.flow(*(np.array([x]) for x in (late.mean, late.root)), [float(found.sharp_T_R)])
    offset = q[0, 0] - [0, literal.root[0, 0]]
    assert (offset @ np.asarray(found.H_star) @ offset) ** 0.5 == approx(found.rho / 2, rel=1e-3)
    assert 0.9 < largest_stretch(V, 1.0, 500) / found.sharp_S_R < 1 + 1e-4


def test_a_sublevel_of_one_point():
    found = example(0.0)
    assert (found.M_R, found.T_R, found.sharp_T_R, found.sharp_S_R) == (
        approx(0, abs=1e-9),
        0,
        0,
        1,
    )
    assert found.a_R == approx(found.b_R) == approx(found.optimum.root[0, 0])
    assert found.log_S_R == approx(np.log(found.cond_H_star) / 2)


@pytest.mark.parametrize("seed", range(3))
def test_gaussian_targets_on_the_line(seed):
    rng = np.random.default_rng(seed)
    mean, sd, R = rng.normal(), np.exp(rng.normal()), rng.uniform(0.1, 3)
    found = gs.stability_constants(bowl([mean], [[sd**2]]), R, key=jax.random.key(seed))
    narrow, wide = (brentq(lambda s: (s**2 - 1) / 2 - np.log(s) - R, 1, end) for end in (1e-9, 9))
    mobility = [[1 + mean**2, mean * sd], [mean * sd, sd**2]]
    np.testing.assert_allclose(found.H_star, np.diag([1, 2]) / sd**2, atol=1e-9)
    assert found.kappa_star == approx(np.linalg.eigvalsh(mobility)[0] / sd**2)
    assert approx(abs(mean) + sd * (2 * R) ** 0.5) == found.M_R
    assert (found.a_R, found.b_R) == (approx(narrow * sd), approx(wide * sd))


def test_nothing_overflows():
    R = 1000.0
    found = gs.stability_constants(bowl([0.0], [[1.0]]), R)
    # The narrowest start is r = exp(-R - 1/2). From it ṙ = r - r³, which peaks at 2/√27.
    assert found.log_a_R == approx(-R - 0.5, abs=1e-4)
    assert found.log_sharp_S_R == approx(R + 0.5 + np.log(2 / 27**0.5), abs=1e-2)
    # That takes a time of about R; the extrapolation of times is good to a few percent.
    assert R < found.sharp_T_R < 1.05 * R
    assert 4 * R < found.log_T_R < found.log_log_S_R < 4 * R + 100
    assert "extrapolated" in found.kinds["sharp_S_R"]
    assert "inf" not in str(found) and "nan" not in str(found)
    assert gs.distance_decay_bound(found, [0.0, np.inf]).tolist() == [approx(2000**0.5), 0]


def test_the_radius_of_a_start_or_a_cloud():
    cloud, target = np.array([[0.0], [1.0], [5.0]]), bowl([1.0], [[4.0]])
    gap = (1 + cloud.var()) / 8 - 0.5 - np.log(cloud.std() / 2)
    assert approx(gap) == gs.stability_constants(target, cloud).R
    assert approx(0.5) == gs.stability_constants(target, gs.Gaussian([3.0], [[4.0]])).R
    assert gs.energy_radius(target, cloud, gs.Gaussian([3.0], [[4.0]])) == approx(0.5)


def test_the_bounds():
    found, ts = example(1.0), np.array([0.0, 3e3])
    S, b, rate = float(found.sharp_S_R), float(found.b_R), 0.9 * float(found.p_R)
    assert gs.oracle_bound(found, [0.0, 0.3], 0.2) == approx(2 * S**2 * ts / 1e4 + 0.4 * b**2)
    assert gs.oracle_bound(found, 0.0, 0.2, sharp=False) == approx(0.4 * b**2)
    loose = gs.oracle_bound(found, 0.5, 0.2, sharp=False, log=True)
    assert loose == approx(2 * found.log_S_R, rel=1e-12)
    assert gs.energy_decay_bound(found, ts, 0.5) == approx(0.5 * np.exp(-2 * rate * ts))
    assert gs.distance_decay_bound(found, ts) == approx((2 / 0.9) ** 0.5 * np.exp(-rate * ts))
    assert np.array(gs.floor_bound(V, 2.0)) == approx(2 * found.optimum.cov[0, 0] * np.ones(2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.stability_constants(V, -1.0), "not negative, but it is -1"),
        (lambda: gs.stability_constants(V, np.nan), "must be finite"),
        (lambda: gs.stability_constants(V, [1.0, 2.0]), "must have shape"),
        (lambda: gs.stability_constants(V, [[1.0], [1.0], [1.0]]), "do not span"),
        (lambda: gs.stability_constants(V, 1.0, alpha=0.0), "`alpha` must be positive"),
        (lambda: gs.stability_constants(gs.Quadratic(np.zeros(17), np.eye(17))), "d <= 16"),
        (lambda: gs.oracle_bound(example(1.0), -1.0, 1.0), "must not be negative"),
        (lambda: gs.oracle_bound(V, 1.0, 1.0), "result of stability_constants"),
        (lambda: gs.plot_constants([]), "list of results"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gs.InputError, match=message):
        call()


def test_a_target_that_is_not_convex_is_told_where():
    with pytest.raises(
        gs.InputError, match=r"breaks assumption \(2.1\).*eigenvalue -0.5\b"
    ) as error:
        gs.stability_constants(gs.cosine_example(1.5))
    x = float(str(error.value).split("[")[1].split("]")[0])
    assert 1 - 1.5 * np.cos(x) < -0.49
    with pytest.raises(gs.InputError, match=r"below the given `alpha`.*eigenvalue 0.9\b"):
        gs.stability_constants(V, alpha=0.95)
    with pytest.raises(gs.InputError, match=r"exceeds the given `beta`.*eigenvalue 1.1\b"):
        gs.stability_constants(V, beta=1.05)
    given = gs.stability_constants(V, alpha=0.45)
    assert (given.kinds["alpha"], given.kinds["beta"]) == ("given", "proven bound")
    assert given.lambda_R == approx(example(1.0).lambda_R / 2)


def test_the_command(capsys):
    assert main(["constants"]) == 0
    assert any(
        row.split()[:3] == ["sharp_S_R", "1.78379", "estimate"]
        for row in capsys.readouterr().out.splitlines()
    )
    assert main(["constants", "--start-scale", "0.5", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["a_R"] == approx(0.5) == printed["attained"]["a_R"]["cov"][0][0] ** 0.5
    assert main(["constants", "--R", "1", "--start-mean", "1"]) == 1
    assert "not both" in capsys.readouterr().err


def test_the_figure_of_the_constants():
    figure = gs.plot_constants([example(R) for R in (1.0, 0.0, 0.1)], title="$\\bad{$")
    figure.draw_without_rendering()
    x, y = figure.axes[0].lines[1].get_data()
    assert (x.tolist(), 10**y) == ([0, 0.1, 1], approx([1, 1, 1.78379], rel=1e-4))


@pytest.mark.slow
@pytest.mark.parametrize("dim", [2, 3, 5])
def test_no_random_pair_beats_the_search_and_keys_agree(dim):
    target = ripples(np.random.default_rng(dim), dim)
    first, second = (gs.stability_constants(target, 1.0, key=jax.random.key(k)) for k in (1, 2))
    for name in ("M_R", "a_R", "b_R", "rho", "ell_R", "sharp_S_R", "sharp_T_R"):
        assert getattr(first, name) == approx(getattr(second, name), rel=1e-2), name
    assert 1 < largest_stretch(target, 1.0, 10_000) <= first.sharp_S_R
    assert Literal(target).stretch(first) == approx(first.sharp_S_R, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("mean", "scale"), [([0.0, 0.0], 1.0), ([0.5, 1.0], 1e-2)])
def test_stiff_gaussian_targets(mean, scale):
    cov = scale * spd(np.random.default_rng(0), 2, 1e4)
    target = bowl(mean, cov)
    found = gs.stability_constants(target, 1.0)
    assert Literal(target).stretch(found) == approx(found.sharp_S_R, rel=1e-3)


@pytest.mark.slow
def test_closed_forms_for_a_quadratic():
    variances = np.array([0.3, 1.0, 5.0])
    target = gs.Quadratic(np.zeros(3), np.diag(variances))
    land, _ = survey(target, gs.fit(target).gaussian, jnp.ones(()))
    i, j = (np.sqrt(variances[k]) for k in np.triu_indices(3))
    hessian = np.concatenate([1 / variances, (i**-2 + j**-2) / 2 + 1 / (i * j)])
    mobility = np.concatenate([np.ones(3), 2 * (i**4 + j**4) / (i + j) ** 2])
    np.testing.assert_allclose(land.hessian, np.diag(hessian), atol=1e-10)
    assert land.kappa == approx(mobility.min() * hessian.min(), rel=1e-10)
    assert land.slowest_rate == approx((mobility * hessian).min(), rel=1e-10)


@pytest.mark.slow
def test_a_black_box_has_its_curvature_estimated():
    box = gs.FunctionPotential(lambda x: x[0] ** 2 / 2 + 0.1 * jnp.cos(x[0]), 1)
    found = gs.stability_constants(box, 1.0)
    assert (found.kinds["alpha"], found.kinds["beta"]) == (
        "estimate from above",
        "estimate from below",
    )
    for name in ("alpha", "beta", "kappa_star", "log_S_R", "sharp_S_R", "sharp_T_R"):
        assert getattr(found, name) == approx(getattr(example(1.0), name), rel=1e-3), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gs.GLM([[1.0], [2.0]], [1, 3], "poisson"), "no upper bound"),
        (lambda: gs.FunctionPotential(lambda x: 3 * jnp.sqrt(1 + x @ x), 1), "no positive lower"),
    ],
)
def test_curvature_with_no_bound(make, message):
    with pytest.raises(gs.InputError, match=f"{message}.* At x = "):
        gs.stability_constants(make())


@pytest.mark.slow
def test_a_batch_flags_its_bad_member():
    found = jax.vmap(lambda R: gs.stability_constants(V, R, throw=False))(jnp.array([1.0, -1.0]))
    assert (found.result == gs.RESULTS.bad_radius).tolist() == [False, True]
    assert found.sharp_S_R[0] == approx(1.78379, rel=1e-4) and np.isnan(found.sharp_S_R[1])
