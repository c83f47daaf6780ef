import diffrax as dfx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, cases, gaussian, glm, reference, ripples, slow, standard, whitened_error

import gsvgd_jax as gs

TS = np.array([0.0, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0, np.inf])


def problem(index):
    case = reference("flows")[index]
    return gs.CosineSum(**case["potential"]), gs.Gaussian(**case["start"]), case


@cases("flows")
def test_reference_moments(case):
    flow = gs.solve_moments(
        gs.CosineSum(**case["potential"]), gs.Gaussian(**case["start"]), case["ts"]
    )
    assert whitened_error(flow.mean, flow.cov, case["mean"], case["cov"]) < 1e-6


@cases("flows", costly=lambda case: case["name"] in ("cosine_d3", "cosine_d8"))
def test_reference_particles(case):
    flow = gs.solve_particles(gs.CosineSum(**case["potential"]), case["points"][0], case["ts"])
    np.testing.assert_allclose(flow.points, case["points"], rtol=0, atol=1e-6)


@cases("stiff_flows")
def test_stiff_reference_moments(case):
    spec = case["potential"]
    V = glm(**spec) if "data" in spec else gs.Quadratic(**spec)
    flow = gs.solve_moments(V, gs.Gaussian(**case["start"]), case["ts"])
    allowed = max(1e-5, 10 * case["uncertainty"])
    assert whitened_error(flow.mean, flow.cov, case["mean"], case["cov"]) < allowed


def test_the_literal_system_agrees_and_its_moments_close():
    """Lemma 6.1: the moments of the literal particles follow the moment flow."""
    V, _, case = problem(1)
    points = np.asarray(gs.solve_literal_particles(V, case["points"][0], case["ts"]))
    np.testing.assert_allclose(points, case["points"], rtol=0, atol=1e-7)
    means, covs = points.mean(axis=1), np.array([np.cov(x.T, bias=True) for x in points])
    for flow in (
        gs.solve_moments(V, gs.Gaussian(means[0], covs[0]), case["ts"]),
        gs.solve_particles(V, points[0], case["ts"]),
    ):
        assert whitened_error(flow.mean, flow.cov, means, covs) < 1e-6


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_energy_falls_to_the_optimum(dim):
    rng = np.random.default_rng(dim)
    energies = jax.jit(jax.vmap(lambda V, m, c: gs.energy(V, gs.Gaussian(m, c)), (None, 0, 0)))
    for _ in range(10):
        V = ripples(rng, dim)
        flow, best = gs.solve_moments(V, gaussian(rng, dim), TS), gs.fit(V)
        path = np.asarray(energies(V, flow.mean, flow.cov))
        assert np.all(np.diff(path[:6]) < 0) and np.all(np.diff(path) < 1e-12)
        assert path[-1] == approx(best.energy, abs=1e-10)
        optimum = best.gaussian
        assert whitened_error(flow.mean[-1], flow.cov[-1], optimum.mean, optimum.cov) < 1e-6


@pytest.mark.parametrize("variance", [1e-12, 1e-4, 1e6])
def test_the_scalar_flow_has_a_closed_form(variance):
    """With mean 0 and V = x²/2, ṡ = 2s(1 - s) is logistic growth."""
    flow = gs.solve_moments(gs.Quadratic([0], [[1]]), gs.Gaussian([0], [[variance]]), 2 * TS)
    np.testing.assert_allclose(
        flow.cov.ravel(), 1 / (1 + (1 / variance - 1) * np.exp(-4 * TS)), 2e-6
    )


def test_the_smallest_cloud_reaches_a_limit_with_the_optimal_moments():
    rng = np.random.default_rng(0)
    V = ripples(rng, 2)
    best = gs.fit(V).gaussian
    for thickness in (1, 1e-3, 1e-6):
        cloud = rng.normal(size=(3, 2)) * [1, thickness]
        points = np.asarray(gs.solve_particles(V, cloud, [0, 1000, np.inf]).points)
        np.testing.assert_allclose(points[0], cloud, atol=1e-12)
        np.testing.assert_allclose(points[1], points[2], atol=1e-6)
        limit = points[2].mean(axis=0), np.cov(points[2].T, bias=True)
        assert whitened_error(*limit, best.mean, best.cov) < 1e-6


@pytest.mark.parametrize(
    "solver", [slow(dfx.Dopri8()), slow(dfx.Kvaerno5()), gs.StructuredRadau()], ids=type
)
def test_other_solvers(solver):
    V, rho0, case = problem(1)
    flow = gs.solve_moments(V, rho0, case["ts"], solver=solver, rtol=1e-8)
    assert whitened_error(flow.mean, flow.cov, case["mean"], case["cov"]) < 1e-5


def test_the_structured_solver_works_in_diffeqsolve():
    case = reference("stiff_flows")[0]
    start = jnp.column_stack([jnp.eye(4), jnp.array(case["start"]["mean"])])
    end = dfx.diffeqsolve(
        dfx.ODETerm(gs.vector_field),
        gs.StructuredRadau(),
        t0=0.0,
        t1=case["ts"][-1],
        dt0=1e-9,
        y0=start,
        args=gs.Quadratic(**case["potential"]),
        stepsize_controller=dfx.PIDController(rtol=1e-7, atol=1e-10),
    ).ys[0]
    cov = end[:, :-1] @ end[:, :-1].T
    assert whitened_error(end[:, -1], cov, case["mean"][-1], case["cov"][-1]) < 1e-5


def test_a_dense_flow_evaluates_anywhere_up_to_its_horizon():
    V, rho0, case = problem(0)
    flow = gs.solve_moments(V, rho0, [30.0], dense=True)
    later = flow.evaluate(case["ts"])
    assert whitened_error(later.mean, later.cov, case["mean"], case["cov"]) < 1e-6
    with pytest.raises(gs.InputError, match="past the last time"):
        flow.evaluate([31.0])


@pytest.mark.parametrize("index", [1, slow(3)])
def test_a_black_box_flows_within_its_reported_error(index):
    V, rho0, case = problem(index)
    flow = gs.solve_moments(gs.FunctionPotential(V, V.dim), rho0, case["ts"])
    error = whitened_error(flow.mean, flow.cov, case["mean"], case["cov"])
    assert error < flow.quadrature_error + 1e-6
    assert flow.quadrature_error > 0


def test_quadrature_refines_when_the_flow_widens():
    """A rule that suits the narrow start is too coarse for the limit."""
    V = gs.CosineSum([[0.1]], [1.0], [0.02], [[2.0]], [0.3])
    rho0 = gs.Gaussian([0.0], [[1e-4]])
    flow, exact = (gs.solve_moments(U, rho0, TS) for U in (gs.FunctionPotential(V, 1), V))
    assert whitened_error(flow.mean, flow.cov, exact.mean, exact.cov) < 1e-5


def test_overflow_at_the_start_suggests_a_narrower_one():
    V = gs.GLM([[1.0, 2019.0], [1.0, 2020.0], [1.0, 2021.0]], [3, 5, 4], "poisson")
    with pytest.raises(gs.SolverError, match="narrower start"):
        gs.solve_moments(V, standard(2), [np.inf])
    flow, best = gs.solve_moments(V, gs.Gaussian([0, 0], 1e-8 * np.eye(2)), [np.inf]), gs.fit(V)
    assert whitened_error(flow.mean[0], flow.cov[0], best.gaussian.mean, best.gaussian.cov) < 1e-5


def test_an_improper_target_has_no_limit():
    with pytest.raises(gs.SolverError, match="improper"):
        gs.solve_moments(gs.FunctionPotential(lambda x: 0 * x[0], 1), standard(1), [np.inf])
