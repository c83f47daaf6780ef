"""Euler steps and estimated moments, against particle systems written out again, and BlackJAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import approx, gaussian, ripples, slow, spd, standard, w2_on_line
from scipy.integrate import solve_ivp

import gsvgd_jax as gs

ESTIMATORS = {"gradients": gs.GradientEstimator(), "hessians": gs.HessianEstimator()}


def velocity(V, x, estimator):
    """(2.5) on a CosineSum, with moments from the points x."""
    Q, c, a, w, phase = map(
        np.asarray, (V.precision, V.center, V.amplitudes, V.frequencies, V.phases)
    )
    g, centred = (x - c) @ Q - (a * np.sin(x @ w.T + phase)) @ w, x - x.mean(axis=0)
    hessian = Q - (w.T * (a * np.cos(x @ w.T + phase)).mean(axis=0)) @ w
    pull = g.T @ centred if estimator == "gradients" else hessian @ centred.T @ centred
    m = g.mean(axis=0)
    return x @ (np.eye(len(m)) - pull / len(x) - np.outer(m, x.mean(axis=0))).T - m


def test_euler_converges_at_first_order_and_the_moments_follow_the_particles():
    rng = np.random.default_rng(0)
    V, points, ts = ripples(rng, 2), rng.normal(size=(6, 2)), [0.4, 1.0, np.inf]
    truth = np.asarray(gs.solve_literal_particles(V, points, ts[:2]))
    flows = [gs.solve_particles(V, points, ts, step_size=h) for h in (0.01, 0.005, 0.0025)]
    errors = np.array([np.abs(flow.points[:2] - truth).max() for flow in flows])
    assert errors[:-1] / errors[1:] == approx([2, 2], rel=0.03)
    rho0 = gs.Gaussian(points.mean(axis=0), np.cov(points.T, bias=True))
    field = gs.solve_moments(V, rho0, ts, step_size=0.01)
    np.testing.assert_allclose(field.cov, flows[0].cov, atol=1e-7)
    np.testing.assert_allclose(field.cov[-1], gs.fit(V).gaussian.cov, atol=1e-6)


def test_a_step_is_reported_just_where_it_stops_being_stable():
    """At ρ* = N(0, 1/4) the rates are 4 and 2, so the limit is h = 1/2."""
    V, rho0 = gs.Quadratic([0.0], [[0.25]]), gs.Gaussian([0.01], [[0.25]])
    assert gs.solve_moments(V, rho0, [np.inf], step_size=0.49).cov == approx([[[0.25]]], rel=1e-6)
    for h, start in ((0.51, rho0), (1e6, rho0), (0.05, gs.Gaussian([0.0], [[9.0]]))):
        with pytest.raises(gs.SolverError, match="too large to be stable"):
            gs.solve_moments(V, start, [np.inf], step_size=h)
    for h in (0, -1, np.nan, np.inf):
        with pytest.raises(gs.InputError, match="positive and finite"):
            gs.solve_moments(V, rho0, [np.inf], step_size=h)


@pytest.mark.slow
def test_a_bad_step_leaves_the_rest_of_a_batch_alone():
    V, rho0 = gs.Quadratic([0.0], [[0.25]]), gs.Gaussian([0.01], [[0.25]])
    flows = jax.vmap(lambda h: gs.solve_moments(V, rho0, [np.inf], step_size=h, throw=False))(
        jnp.array([0.1, 0.6, -1.0, np.nan])
    )
    assert np.isnan(flows.cov[1:]).all()
    assert flows.cov[0] == approx([[[0.25]]], rel=1e-6)


def test_an_euler_step_from_gradients_is_a_step_of_blackjax():
    blackjax = pytest.importorskip("blackjax")
    rng = np.random.default_rng(1)
    V, points = ripples(rng, 2), jnp.asarray(rng.normal(size=(6, 2)))
    svgd = blackjax.svgd(
        jax.grad(lambda x: -V(x)), optax.sgd(0.05), lambda x, y: x @ y + 1, lambda state: state
    )
    state, steps = svgd.init(points, {}), []
    with jax.numpy_rank_promotion("allow"):
        step = jax.jit(svgd.step)
        for _ in range(3):
            steps.append((state := step(state)).particles)
    options = {"step_size": 0.05, "estimator": gs.GradientEstimator()}
    flow = gs.solve_particles(V, points, [0.05, 0.1, 0.15], **options)
    np.testing.assert_allclose(flow.points, steps, atol=1e-13)


@pytest.mark.parametrize("name", ["gradients", slow("hessians")])
def test_estimated_moments(name):
    rng, ts = np.random.default_rng(2), np.r_[0.1, 1, 10, 1e3, 1e6, np.inf]
    base, points = ripples(rng, 2), rng.normal(size=(6, 2))
    # A ripple, a stiff ripple, and a stiff Gaussian.
    for condition, height in ((4, 1), (1e3, 0.1), (1e6, 0)):
        parts = base.center, height * base.amplitudes, base.frequencies, base.phases
        V = gs.CosineSum(spd(rng, 2, condition), *parts)
        flow = gs.solve_particles(V, points, ts, estimator=ESTIMATORS[name])
        if height == 0:
            expected = gs.solve_particles(V, points, ts).points
        else:
            field = lambda t, x, V=V: velocity(V, x.reshape(6, 2), name).ravel()  # noqa: E731
            options = {"t_eval": [*ts[:-1], 1e8], "rtol": 1e-11, "atol": 1e-12}
            expected = solve_ivp(field, (0, 1e8), points.ravel(), "LSODA", **options).y.T
            assert np.abs(flow.points - gs.solve_particles(V, points, ts).points).max() > 1e-3
        np.testing.assert_allclose(flow.points.ravel(), expected.ravel(), atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_estimated_moments_survive_raw_features(name):
    rng = np.random.default_rng(3)
    x = np.column_stack([np.ones(100), rng.normal(size=(100, 3)) * [0.1, 1, 100]])
    V = gs.GLM(x, rng.random(100) < 1 / (1 + np.exp(-x[:, 2])))
    start = 0.01 * rng.normal(size=(32, 4))
    end = gs.solve_particles(V, start, [np.inf], estimator=ESTIMATORS[name]).points[0]
    gradients = np.asarray(jax.vmap(jax.grad(V))(end))
    root = np.linalg.cholesky(np.cov(end.T, bias=True))
    assert np.abs(gradients.mean(axis=0) @ root).max() < 1e-6
    if name == "gradients":
        z = np.linalg.solve(root, np.asarray(end - end.mean(axis=0)[None]).T)
        np.testing.assert_allclose(z @ gradients @ root / 32, np.eye(4), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_sup_and_the_study_of_a_discrete_estimated_scheme(name):
    rng, h = np.random.default_rng(4), 0.02
    V, rho0 = ripples(rng, 1), gaussian(rng, 1)
    options = {"step_size": h, "estimator": ESTIMATORS[name]}
    data = gs.study(V, rho0, [5], 3, **options)
    field = gs.solve_moments(V, rho0, h * np.arange(1500), step_size=h)
    for k in range(3):
        points = x = np.asarray(gs.replicate_points(rho0, 5, k))
        curve = []
        for mean, cov in zip(np.ravel(field.mean), np.ravel(field.cov), strict=True):
            curve.append(w2_on_line(x[:, 0], mean, cov**0.5))
            x = x + h * velocity(V, x, name)
        assert data.sup_w2_squared[0, k] == approx(max(curve), rel=1e-3)
        assert data.final_w2_squared[0, k] == approx(curve[-1], rel=1e-3)
        assert gs.sup_w2_squared(V, points, rho0, **options).value == approx(max(curve), rel=1e-3)


@pytest.mark.slow
def test_a_continuous_estimated_study_in_the_plane():
    rng, options = np.random.default_rng(6), {"estimator": gs.GradientEstimator()}
    V, rho0 = ripples(rng, 2), gaussian(rng, 2)
    data, best = gs.study(V, rho0, [6], 3, **options), gs.fit(V).gaussian
    for k in range(3):
        end = gs.solve_particles(V, gs.replicate_points(rho0, 6, k), [np.inf], **options).points[0]
        assert data.final_w2_squared[0, k] == approx(gs.w2_squared(end, best).value, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("step_size", [None, 0.05])
def test_derivatives_pass_through_an_estimator(step_size):
    rng = np.random.default_rng(5)
    V, points, direction = ripples(rng, 2), rng.normal(size=(6, 2)), rng.normal(size=(6, 2))
    options = {"step_size": step_size, "estimator": gs.GradientEstimator(), "rtol": 1e-10}

    @jax.jit
    def total(x):
        return jnp.sum(gs.solve_particles(V, x, [0.33, 30.0], **options).points ** 3)

    difference = (total(points + 1e-5 * direction) - total(points - 1e-5 * direction)) / 2e-5
    assert jnp.sum(jax.grad(total)(points) * direction) == approx(difference, rel=1e-4)


def test_options_that_cannot_work_are_refused():
    problem = gs.cosine_example(0.1), standard(1), [1.0]
    with pytest.raises(gs.InputError, match="no `solver` with it"):
        gs.solve_moments(*problem, step_size=0.1, solver=gs.StructuredRadau())
    with pytest.raises(gs.InputError, match="GradientEstimator"):
        gs.solve_particles(problem[0], [[0.0], [1.0]], [1.0], estimator="gradients")


@pytest.mark.slow
def test_a_black_box_under_every_option_is_its_exact_twin():
    rng = np.random.default_rng(7)
    V, rho0, points = ripples(rng, 1), gaussian(rng, 1), rng.normal(size=(6, 1))
    options = {"kernel": gs.BuresWassersteinKernel(), "estimator": gs.HessianEstimator()}
    for step_size in (None, 0.05):
        box, exact = (
            gs.sup_w2_squared(W, points, rho0, step_size=step_size, **options)
            for W in (gs.FunctionPotential(V, 1), V)
        )
        assert abs(box.value - exact.value) <= box.error + exact.error
    dense = gs.solve_particles(V, points, [2.0], step_size=0.05, dense=True, **options)
    direct = gs.solve_particles(V, points, [0.1, 0.125, 0.15], step_size=0.05, **options).points
    np.testing.assert_allclose(dense.evaluate([0.1, 0.125, 0.15]).points, direct, atol=1e-12)
    np.testing.assert_allclose(direct[1], (direct[0] + direct[2]) / 2, atol=1e-12)
