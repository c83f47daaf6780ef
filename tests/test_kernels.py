"""Each kernel against its definition, written out in NumPy."""

import itertools

import jax
import numpy as np
import pytest
from helpers import approx, gaussian, ripples, sizes, slow, spd, standard, whitened_error
from scipy.integrate import solve_ivp
from scipy.linalg import expm, solve_sylvester, sqrtm

import gsvgd_jax as gs

# Each kernel, whether it is centred, and the ν of its W = ((1 - ν)Σ + νI)⁻¹.
KERNELS = {
    "bilinear": (gs.BilinearKernel(), False, 1.0),
    "centred": (gs.CentredKernel(), True, 1.0),
    "bures-wasserstein": (gs.BuresWassersteinKernel(), True, 0.0),
    "regularised": (gs.RegularisedKernel(0.3), True, 0.3),
}
EACH = pytest.mark.parametrize("name", KERNELS)
NEW = pytest.mark.parametrize("name", [slow("centred"), "bures-wasserstein", slow("regularised")])


def definition(name, mean, cov):
    """c and W."""
    _, centred, nu = KERNELS[name]
    return centred * mean, np.linalg.inv((1 - nu) * cov + nu * np.eye(len(mean)))


def gradient_of(V, x):
    Q, c, a, w, phase = map(
        np.asarray, (V.precision, V.center, V.amplitudes, V.frequencies, V.phases)
    )
    return (x - c) @ Q - (a * np.sin(x @ w.T + phase)) @ w


@EACH
def test_the_velocity_is_the_kernels_stein_average(name):
    """ẋ = E[∇_y K(y, x) - K(y, x) ∇V(y)], by Gauss–Hermite quadrature."""
    rng, kernel = np.random.default_rng(0), KERNELS[name][0]
    V, B, mean = ripples(rng, 2), rng.normal(size=(2, 2)), rng.normal(size=2)
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    y = mean + np.array(list(itertools.product(nodes, nodes))) @ B.T
    w = np.outer(weights, weights).ravel() / weights.sum() ** 2
    c, W = definition(name, mean, B @ B.T)
    velocity = np.asarray(gs.vector_field(0.0, np.column_stack([B, mean]), (V, kernel)))
    for z in rng.normal(size=(3, 2)):
        x = mean + B @ z
        K = (y - c) @ W @ (x - c) + 1
        assert kernel(y[7], x, gs.Gaussian(mean, B @ B.T)) == approx(K[7])
        expected = W @ (x - c) - (w * K) @ gradient_of(V, y)
        np.testing.assert_allclose(velocity @ np.append(z, 1), expected, atol=1e-9)


@EACH
def test_the_flow_is_minus_the_mobility_times_the_gradient(name):
    rng, kernel = np.random.default_rng(1), KERNELS[name][0]
    for _ in range(3):
        V, rho = ripples(rng, 2), gaussian(rng, 2)
        mean, cov, m, gamma = map(np.asarray, (rho.mean, rho.cov, *gs.moments(V, rho)))
        (c, W), A = definition(name, mean, cov), sqrtm(cov)
        C = (np.eye(2) - gamma @ cov - np.outer(m, mean - c)) @ W
        expected = gs.to_flat(C @ (mean - c) - m, solve_sylvester(A, A, C @ cov + cov @ C.T))
        P = gs.mobility_operator(rho, kernel=kernel).as_matrix()
        np.testing.assert_allclose(-P @ gs.energy_gradient(V, rho), expected, atol=1e-11)
        np.testing.assert_allclose(gs.flow_field(V, rho, kernel=kernel), expected, atol=1e-11)
        np.testing.assert_allclose(P, P.T, atol=1e-12)
        a, b = map(np.asarray, np.sqrt(np.linalg.eigvalsh(cov)))
        bound = kernel.log_least_mobility(np.linalg.norm(mean), np.log(a), b)
        assert np.linalg.eigvalsh(P)[0] >= np.exp(bound) * (1 - 1e-12)
        assert name == "bilinear" or np.linalg.eigvalsh(P)[0] == approx(np.exp(bound))


DIM = 4
TS = np.r_[0, np.geomspace(1e-10, 1e8, 73), np.inf]
# The target's condition, distance and scale, and the start's variance.
EXTREMES = [
    (1e8, 1, 1, 1),
    (4, 1e3, 1, 1),
    (4, 1, 1e-3, 1),
    (4, 1, 1e3, 1),
    (4, 1, 1, 1e-8),
    (4, 1, 1, 1e6),
    (1e3, 30, 0.1, 1e-3),
    (1e3, 30, 10, 1e2),
]


def hard_problems(count):
    rng = np.random.default_rng(2)
    for condition, distance, scale, variance in EXTREMES * count:
        direction, cov = rng.normal(size=DIM), scale**2 * spd(rng, DIM, condition)
        rho0 = gs.Gaussian(rng.normal(size=DIM), variance * spd(rng, DIM))
        yield distance * direction / np.linalg.norm(direction), cov, rho0


@sizes(1, 4)
def test_the_bures_wasserstein_flow_has_its_closed_form(size):
    for centre, Q, rho0 in hard_problems(size):
        flow = gs.solve_moments(
            gs.Quadratic(centre, Q), rho0, TS, kernel=gs.BuresWassersteinKernel()
        )
        variances, axes = np.linalg.eigh(Q)
        decay = np.exp(-TS[:, None] / variances)
        # Q + E(Σ₀ - Q)E, arranged so that nothing cancels.
        grown = -np.expm1(-2 * TS[:, None] / variances) * variances
        cov = decay[:, :, None] * (axes.T @ rho0.cov @ axes)[None] * decay[:, None, :]
        cov = axes @ (np.asarray(cov) + grown[:, :, None] * np.eye(DIM)) @ axes.T
        mean = centre + (decay * np.asarray(axes.T @ (rho0.mean - centre))) @ axes.T
        resolved = np.linalg.cond(cov) < 1e10
        compared = (np.asarray(x)[resolved] for x in (flow.mean, flow.cov, mean, cov))
        assert resolved[-1] and whitened_error(*compared) < 1e-5
    E = expm(-np.linalg.inv(Q) * TS[50])
    np.testing.assert_allclose(flow.cov[50], Q + E @ (rho0.cov - Q) @ E, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["centred", "regularised"])
def test_stiff_targets_against_lsoda(name):
    for centre, Q, rho0 in hard_problems(1):
        variances, axes = np.linalg.eigh(Q)

        def field(t, y, precision=np.diag(1 / variances)):  # noqa: B008
            B = y.reshape(DIM, DIM)
            W = definition(name, np.zeros(DIM), B @ B.T)[1]
            return ((np.eye(DIM) - precision @ B @ B.T) @ W @ B).ravel()

        def jacobian(t, y, field=field):
            return np.array([field(t, y + 1e-30j * e).imag for e in np.eye(len(y))]).T / 1e-30

        start = (axes.T @ np.linalg.cholesky(rho0.cov)).ravel()
        options = {"t_eval": TS[:-1], "jac": jacobian, "rtol": 1e-11, "atol": 1e-14}
        y = solve_ivp(field, (0, TS[-2]), start, "LSODA", **options).y.T
        roots = axes @ y.reshape(-1, DIM, DIM)
        cov = np.concatenate([roots @ roots.mT, [Q]])
        shift = np.exp(-TS[:, None] / variances) * np.asarray(axes.T @ (rho0.mean - centre))
        flow = gs.solve_moments(gs.Quadratic(centre, Q), rho0, TS, kernel=KERNELS[name][0])
        resolved = np.linalg.cond(cov) < 1e10
        compared = (flow.mean, flow.cov, centre + shift @ axes.T, cov)
        assert resolved[-1] and whitened_error(*(np.asarray(x)[resolved] for x in compared)) < 1e-5


@pytest.mark.slow
@EACH
def test_particles_on_raw_features_reach_the_same_optimum(name):
    rng, kernel = np.random.default_rng(3), KERNELS[name][0]
    x = np.column_stack(
        [np.ones(200), rng.normal(size=(200, 4)) * [0.01, 1, 30, 1000] + [0, 0, 50, 0]]
    )
    V = gs.GLM(x, rng.random(200) < 1 / (1 + np.exp(-x[:, 2])))
    flow = gs.solve_particles(V, rng.normal(size=(9, 5)), [np.inf], kernel=kernel)
    best = gs.fit(V).gaussian
    assert whitened_error(flow.mean[0], flow.cov[0], best.mean, best.cov) < 1e-5


@pytest.mark.slow
@NEW
def test_the_sup_and_the_study_follow_the_literal_particles(name):
    rng, options = np.random.default_rng(4), {"kernel": KERNELS[name][0]}
    V, rho0, ts = ripples(rng, 2), gaussian(rng, 2), np.linspace(0, 12, 61)
    points = gs.replicate_points(rho0, 5, 1)
    clouds = gs.solve_literal_particles(V, points, ts, **options)
    np.testing.assert_allclose(
        gs.solve_particles(V, points, ts, **options).points, clouds, atol=1e-5
    )
    field = gs.solve_moments(V, rho0, ts, **options)
    laws = map(gs.Gaussian, field.mean, field.cov, strict=True)
    curve = np.array([gs.w2_squared(c, law).value for c, law in zip(clouds, laws, strict=True)])
    assert gs.w2_curve(V, points, rho0, ts, **options).value == approx(curve, rel=1e-3)
    top = gs.sup_w2_squared(V, points, rho0, **options)
    assert curve.max() - top.error <= top.value <= 1.01 * curve.max()
    assert gs.study(V, rho0, [5], 2, **options).sup_w2_squared[0, 1] == approx(top.value, rel=2e-3)


@pytest.mark.slow
def test_the_derivative_in_nu_on_a_stiff_target():
    V = gs.Quadratic([1.0, -1.0], spd(np.random.default_rng(0), 2, 1e4))

    @jax.jit
    def spread(nu):
        options = {"kernel": gs.RegularisedKernel(nu), "rtol": 1e-10}
        return gs.solve_moments(V, standard(2), [3.0], **options).cov.sum()

    difference = (spread(0.3 + 1e-4) - spread(0.3 - 1e-4)) / 2e-4
    assert jax.grad(spread)(0.3) == approx(difference, rel=1e-5)


@pytest.mark.slow
def test_the_constants_of_the_bures_wasserstein_flow():
    """On N(0, 1) it is μ̇ = -μ and ȧ = 1/a - a, a contraction, and P = I."""
    V, kernel = gs.Quadratic([0.0], [[1.0]]), gs.BuresWassersteinKernel()
    for R in (1.0, 30.0):
        found = gs.stability_constants(V, R, kernel=kernel)
        assert found.p_R == approx(1, rel=1e-9)
        assert found.ell_R == approx(1 + found.a_R**-2, rel=1e-3)
        assert found.sharp_S_R == approx(1, rel=1e-6)
        assert found.slowest_rate == approx(1) and found.kappa_star == approx(1)
        # The mean is the slower, and |q - q*| ≥ |μ| in the norm of H*.
        assert np.log(2 * found.M_R / found.rho) * (1 - 1e-3) <= found.sharp_T_R <= found.T_R


@pytest.mark.slow
@pytest.mark.parametrize("name", ["centred", "regularised"])
def test_the_constants_bound_a_kernels_flow(name):
    rng, kernel = np.random.default_rng(5), KERNELS[name][0]
    V, rho0, ts = ripples(rng, 2), gaussian(rng, 2), np.linspace(0, 10, 41)
    found = gs.stability_constants(V, rho0, kernel=kernel)
    gaps = gs.solve_moments(V, rho0, ts, kernel=kernel).energy_gap(V)
    assert (gaps <= gs.energy_decay_bound(found, ts) + 1e-9).all()
    rates = np.linalg.eigvals(-gs.flow_jacobian(V, found.optimum, kernel=kernel).as_matrix())
    assert found.slowest_rate == approx(rates.real.min())

    def image(q):
        mean, A = gs.from_flat(q)
        flow = gs.solve_moments(
            V, gs.Gaussian(mean, A @ A), [found.sharp_time], kernel=kernel, rtol=1e-11
        )
        return gs.to_flat(flow.mean[0], sqrtm(flow.cov[0]))

    mean, cov = found.attained["sharp_S_R"]
    q = gs.to_flat(mean, sqrtm(cov))
    jacobian = np.array([image(q + 1e-5 * e) - image(q - 1e-5 * e) for e in np.eye(5)]) / 2e-5
    assert np.linalg.norm(jacobian, 2) == approx(found.sharp_S_R, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.RegularisedKernel(1.5), "between 0 and 1"),
        (lambda: gs.RegularisedKernel(np.nan), "between 0 and 1"),
        (lambda: gs.SteinMobility("centred"), "must be a kernel"),
        (lambda: gs.SteinMobility(gs.CentredKernel), "must be a kernel"),
    ],
)
def test_a_bad_kernel_is_refused(call, message):
    with pytest.raises(gs.InputError, match=message):
        call()
