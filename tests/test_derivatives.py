"""Derivatives against closed forms and central differences, in both modes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import approx, gaussian, reference, ripples, slow, spd, standard

import gsvgd_jax as gs

TS = jnp.array([0.0, 0.3, 2.0, jnp.inf])


def differences(f, x, step):
    """Fourth-order central differences along the first axis of the result's last."""
    x = np.asarray(x, float)

    def along(e):
        near, far = (np.asarray(f(x + k * e)) - np.asarray(f(x - k * e)) for k in (1, 2))
        return (8 * near - far) / (12 * step)

    columns = [along(step * e.reshape(x.shape)) for e in np.eye(x.size)]
    return np.stack(columns, axis=-1).reshape(columns[0].shape + x.shape)


def assert_close(found, expected, rtol=1e-5):
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * np.abs(expected).max())


def check(f, x, accurate=None, step=1e-3, modes=(jax.jacfwd, jax.jacrev), rtol=1e-5):
    """`f` at default settings, against differences of its `accurate` version."""
    expected = differences(jax.jit(accurate or f), x, step)
    for mode in modes:
        assert_close(jax.jit(mode(f))(jnp.asarray(x, float)), expected, rtol)


def law(x):
    """A Gaussian in d = 2 from five numbers; zeros give N(0, I), with its repeated eigenvalue."""
    return gs.Gaussian(x[:2], jnp.eye(2) + jnp.array([[x[2], x[3]], [x[3], x[4]]]))


def flat(*arrays):
    return jnp.concatenate([jnp.ravel(a) for a in arrays])


RNG = np.random.default_rng(0)
FEATURES, LABELS = RNG.normal(size=(6, 2)), np.array([0, 1, 1, 0, 1, 0])
RIPPLES = ripples(RNG, 2)

# Each makes a potential from three numbers, at zero.
MODELS = {
    "quadratic": lambda p: gs.Quadratic(p[:2] + 1, jnp.eye(2) * (2 + p[2])),
    "cosine": lambda p: eqx.tree_at(lambda V: V.phases, RIPPLES, RIPPLES.phases + p),
    "logistic": lambda p: gs.GLM(FEATURES + p[None, :2], LABELS, prior_scale=2 + p[2]),
    "closure": lambda p: gs.FunctionPotential(
        lambda x: (1 + p[2]) * jnp.sum((x - p[:2] - 0.5) ** 2) / 2 + jnp.sum(x**4) / 50, 2
    ),
}


@pytest.mark.parametrize("model", [slow("quadratic"), slow("cosine"), "logistic", slow("closure")])
def test_expectations_and_the_optimum(model):
    def f(x):
        V, rho = MODELS[model](x[:3]), law(x[3:])
        best = gs.fit(V)
        return flat(
            *gs.moments(V, rho), gs.energy(V, rho), *jax.tree.leaves(best.gaussian), best.energy
        )

    check(f, np.zeros(8))


@pytest.mark.parametrize("model", [slow("quadratic"), slow("logistic"), slow("closure")])
def test_second_derivatives_of_the_energy_and_the_optimum(model):
    def f(x):
        V = MODELS[model](x[:3])
        best = gs.fit(V).gaussian
        return gs.energy(V, law(x[3:])) + best.mean[0] + best.cov[0, 1] + best.cov[1, 1]

    expected = differences(jax.jit(jax.grad(f)), np.zeros(8), 1e-3)
    assert_close(jax.jit(jax.hessian(f))(jnp.zeros(8)), expected)


def test_the_mobility_at_the_identity():
    def f(x):
        q, v = law(x[:5]), law(x[5:])
        return flat(*gs.SteinMobility()((q.mean, q.cov), (v.mean + 1, v.cov)))

    check(f, np.zeros(10))
    check(jax.jacrev(f), np.zeros(10), modes=[jax.jacfwd])


@pytest.mark.parametrize(
    ("model", "modes"),
    [slow(model, [jax.jacfwd, jax.jacrev]) for model in MODELS],
)
def test_the_moment_flow(model, modes):
    def f(x, **options):
        flow = gs.solve_moments(
            MODELS[model](x[:3]), law(x[3:8]), TS + x[8] * np.eye(4)[1], **options
        )
        return flat(flow.mean, flow.cov)

    check(f, np.zeros(9), lambda x: f(x, rtol=1e-11), modes=modes)


@pytest.mark.slow
def test_a_start_at_equilibrium_has_the_linearised_flow():
    """At N(0, I) with V = |x|²/2, δμ decays as exp(-t) and δΣ as exp(-2t)."""

    def f(x):
        flow = gs.solve_moments(gs.Quadratic([0, 0], np.eye(2)), law(x), TS)
        return jnp.stack([flow.mean[:, 0], flow.cov[:, 0, 1]])

    expected = np.zeros((2, 4, 5))
    expected[0, :, 0], expected[1, :, 3] = np.exp(-TS), np.exp(-2 * TS)
    assert_close(jax.jacrev(f)(jnp.zeros(5)), expected)


@pytest.mark.parametrize("target", ["ill-conditioned", slow("far")])
def test_stiff_flows(target):
    cov = spd(np.random.default_rng(0), 2, 1e6 if target == "ill-conditioned" else 10)
    mean = np.array([60.0, -80.0]) if target == "far" else np.ones(2)

    def f(x, **options):
        V = gs.Quadratic(mean + x[:2], cov * (1 + x[2]))
        flow = gs.solve_moments(V, law(x[3:]), jnp.array([1e-3, 1.0, 100.0, jnp.inf]), **options)
        return flat(flow.mean, flow.cov / np.trace(cov))

    modes = [jax.jacfwd, jax.jacrev] if target == "far" else [jax.jacrev]
    check(f, np.zeros(8), lambda x: f(x, rtol=1e-11), modes=modes)


@pytest.mark.slow
def test_the_smallest_cloud_out_to_its_limit():
    def f(x, **options):
        return gs.solve_particles(RIPPLES, x, TS, **options).points

    check(f, FEATURES[:3], lambda x: f(x, rtol=1e-11))


@pytest.mark.slow
@pytest.mark.parametrize("second", [jax.hessian, lambda f: jax.grad(jax.grad(f))])
def test_a_second_derivative_of_the_flow(second):
    """With mean 0 and V = x²/2, the variance is logistic in time."""

    def variance(s):
        return gs.solve_moments(gs.Quadratic([0], [[1]]), gs.Gaussian([0], [[s]]), [0.7]).cov[
            0, 0, 0
        ]

    expected = jax.hessian(lambda s: 1 / (1 + (1 / s - 1) * np.exp(-1.4)))(0.3)
    assert second(variance)(0.3) == approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_dense_flow_has_derivatives_at_the_times_asked_for_later():
    def variance(s, t):
        V, rho0 = gs.Quadratic([0], [[1]]), gs.Gaussian([0], [[s]])
        return gs.solve_moments(V, rho0, [2.0], dense=True).evaluate([t]).cov[0, 0, 0]

    expected = jax.grad(lambda s, t: 1 / (1 + (1 / s - 1) * jnp.exp(-2 * t)), (0, 1))(0.3, 0.7)
    assert_close(np.array(jax.grad(variance, (0, 1))(0.3, 0.7)), np.array(expected))


@pytest.mark.parametrize("dim", [1, 2, slow(3)])
def test_w2(dim):
    rng = np.random.default_rng(dim)
    start = flat(rng.normal(size=6 * dim), np.ones(6), np.zeros(dim + 1))

    def f(x, **options):
        points, weights, mean, scale = jnp.split(x, [6 * dim, 6 * dim + 6, 7 * dim + 6])
        rho = gs.Gaussian(mean, jnp.eye(dim) + scale[0] * jnp.ones((dim, dim)))
        return gs.w2_squared(points.reshape(6, dim), rho, weights=weights, **options).value

    def averaged(x):
        return jax.vmap(lambda key: f(x, key=key))(jax.random.split(jax.random.key(0), 8)).mean()

    # In three dimensions the default samples, and a third of its keys leave over 1% of noise.
    checked, rtol = (f, 1e-5) if dim < 3 else (averaged, 1e-2)
    check(checked, start, lambda x: f(x, rtol=1e-12), step=1e-4, rtol=rtol)
    if dim == 3:
        check(lambda x: f(x, rtol=1e-9), start, step=1e-4, modes=[jax.grad])


@pytest.mark.parametrize("dim", [slow(1), slow(2)])
def test_the_sup_at_either_end_and_between(dim):
    cases = [
        case
        for case in reference("sup")
        if len(case["points"]) == dim + 1 == len(case["points"][0]) + 1
    ]
    case = next(case for case in cases if case["time"])
    V, rho0 = gs.CosineSum(**case["potential"]), gs.Gaussian(**case["start"])

    def sup(x, V, rho0, **options):
        U = eqx.tree_at(lambda V: V.precision, V, V.precision * (1 + x[0]))
        start = gs.Gaussian(rho0.mean + x[1], rho0.cov * (1 + x[2]))
        found = gs.sup_w2_squared(U, x[3:].reshape(-1, dim), start, **options)
        return found.value, found.time

    gradient = jax.jit(jax.grad(sup, has_aux=True))
    accurate = jax.jit(lambda *a: sup(*a, rtol=1e-9, max_steps=4096)[0])
    # A cloud with the start's moments has only its shape error, which scales with the covariance.
    simplex = np.linalg.qr(np.column_stack([np.ones(dim + 1), np.eye(dim + 1, dim)]))[0][:, 1:]
    problems, times = [(np.array(case["points"]), V, rho0)], set()
    for precision in (30.0, 0.2):
        bowl = precision * np.diag([1.0, 1.5][:dim]), np.zeros(dim), 0 * V.amplitudes
        calm = gs.CosineSum(*bowl, V.frequencies, V.phases)
        problems.append((simplex * (dim + 1) ** 0.5, calm, standard(dim)))
    for points, *rest in problems:
        x = flat(np.zeros(3), points)
        found, time = gradient(x, *rest)
        times.add("between" if 0 < time < np.inf else float(time))
        assert_close(found, differences(lambda x, rest=rest: accurate(x, *rest), x, 2e-4))
    assert times == {0.0, "between", np.inf}


def test_unsupported_orders_raise():
    rho = standard(2)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.hessian(lambda x: gs.w2_squared(x, rho).value)(FEATURES)
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        jax.hessian(lambda x: gs.bures_w2_squared(law(x), rho))(jnp.zeros(5))
    with pytest.raises(RuntimeError, match="no derivative"):
        jax.grad(lambda x: gs.w2_curve(RIPPLES, x, rho, TS).value[0])(FEATURES)
    for field in ("potentials", "centroids"):
        with pytest.raises(RuntimeError, match="no derivative"):
            jax.grad(lambda x, f=field: getattr(gs.w2_squared(x, rho), f).sum())(FEATURES)


@pytest.mark.slow
def test_the_pathwise_gradient_of_the_expected_sup():
    def model(p):
        return gs.cosine_example(p["epsilon"]), gs.Gaussian([0.2], [[p["variance"]]])

    params = {"epsilon": 0.1, "variance": 0.5}
    found = gs.expected_sup_gradient(model, params, n=8, replicates=200, seed=3)

    def sups(variance):
        return gs.study(
            *model(params | {"variance": variance}), [8], 200, 3, rtol=1e-8
        ).sup_w2_squared[0]

    slopes = (sups(0.5 + 1e-5) - sups(0.5 - 1e-5)) / 2e-5
    assert found.value == approx(sups(0.5).mean(), rel=1e-4)
    assert found.gradient["variance"] == approx(slopes.mean(), rel=1e-3)
    assert found.gradient_standard_error["variance"] == approx(
        slopes.std(ddof=1) / 200**0.5, rel=1e-3
    )


def test_sensitivity_matches_the_conjugate_posterior():
    y = np.random.default_rng(0).normal(size=6)

    def posterior(x):
        w = np.exp(x[1:])
        cov = np.linalg.inv((FEATURES.T * w) @ FEATURES + np.eye(2) * np.exp(-2 * x[0]) / 4)
        return np.concatenate([cov @ FEATURES.T @ (w * y), np.sqrt(np.diag(cov))])

    expected = differences(posterior, np.zeros(7), 1e-3)
    found = gs.sensitivity(gs.GLM(FEATURES, y, "linear", 2.0, noise_scale=1.0))
    assert_close(flat(found.prior_mean, found.prior_sd), expected[:, 0])
    assert_close(np.hstack([found.row_mean, found.row_sd]), expected[:, 1:].T)


def test_the_operators():
    rng = np.random.default_rng(0)
    V, rho = ripples(rng, 3), gaussian(rng, 3)
    values, vectors = np.linalg.eigh(rho.cov)
    root = (vectors * values**0.5) @ vectors.T
    q = gs.to_flat(rho.mean, root)
    assert q @ q == approx(rho.mean @ rho.mean + np.sum(root**2))

    def at(function):
        return jax.jit(lambda q: function(V, gs.Gaussian((p := gs.from_flat(q))[0], p[1] @ p[1])))

    gradient, field = gs.energy_gradient(V, rho), gs.flow_field(V, rho)
    assert_close(gradient, differences(at(gs.energy), q, 1e-3))
    assert_close(
        gs.energy_hessian(V, rho).as_matrix(), differences(at(gs.energy_gradient), q, 1e-3)
    )
    assert_close(gs.flow_jacobian(V, rho).as_matrix(), differences(at(gs.flow_field), q, 1e-3))
    assert_close(-gs.mobility_operator(rho).mv(gradient), field, 1e-12)


def test_a_large_hessian_is_solved_without_being_formed():
    import lineax as lx

    rng = np.random.default_rng(0)
    V, v = gs.Quadratic(np.zeros(100), np.eye(100) / 3), rng.normal(size=100 + 5050)
    # At A = I the Hessian is 3 on the mean and 3 + 1 on A.
    solved = lx.linear_solve(gs.energy_hessian(V, standard(100)), v, lx.GMRES(1e-10, 1e-10)).value
    assert_close(solved, v / np.repeat([3, 4], [100, 5050]))
