"""Potentials from formulas, log densities and NumPyro models, and what their fits report."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import posteriordb
import pytest
from helpers import approx, data_file, standard
from numpyro import distributions as dist
from posteriordb import finer_optimum, kl
from scipy import stats

import gsvgd_jax as gs
from gsvgd_jax._models.posterior import pareto_khat

TABLE = pd.DataFrame(
    {
        "dose": [0.5, 1.25, 2.0, 3.5, 4.0],
        "arm": ["a", "b", "a", "b", "b"],
        "years": [1, 2, 4, 2, 9],
        "y": [0, 2, 1, 2, 7],
    },
    index=[*"pqqst"],
)
DESIGN = np.column_stack([np.ones(5), TABLE.dose, TABLE.arm == "b"])


@pytest.fixture(autouse=True)
def _numpyro_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_a_formula_builds_its_glm():
    V = gs.from_formula("y ~ .", TABLE, "poisson", exposure="years", weights=TABLE.dose)
    assert V.names == ("Intercept", "dose", "arm[T.b]")
    np.testing.assert_array_equal(V.features, DESIGN)
    np.testing.assert_array_equal(V.weights, TABLE.dose)
    np.testing.assert_allclose(V.offset, np.log(TABLE.years))
    V = gs.from_formula("y ~ dose + arm", TABLE.astype(str), "binomial", trials="years")
    np.testing.assert_array_equal(V.features, DESIGN)
    np.testing.assert_array_equal(V.trials, TABLE.years)
    ages = TABLE.assign(arm=TABLE.arm.map({"a": "18-24", "b": "25+"}))
    V = gs.from_formula("y ~ dose + C(arm)", ages, "binomial", trials="years")
    np.testing.assert_array_equal(V.features, DESIGN)


@pytest.mark.parametrize(
    "name", ["1/0", "a`b", "a:b", "np.log(y)", "{1/0}", "$x_$", "0", "1", "C", "é è", "a ~ b", "."]
)
def test_any_name_is_a_name(name):
    data = {name: TABLE.dose, "arm": TABLE.arm, "y": TABLE.y > 1}
    V = gs.from_formula("y ~ .", data)
    assert V.names == ("Intercept", name, "arm[T.b]")
    np.testing.assert_array_equal(V.features, DESIGN)


def test_names_with_dots_and_a_column_of_ones():
    data = {"Intercept": [1, 1], "Sepal.Length": [1.0, np.e], "scale": [2, 3], "is.big": [0, 1]}
    V = gs.from_formula("I(1 - `is.big`) ~ . - 1 - scale + np.log(`Sepal.Length`)", data)
    np.testing.assert_allclose(V.features, [[1, 1, 0], [1, np.e, 1]])
    np.testing.assert_array_equal(V.response, [1, 0])
    assert gs.from_formula("is.big ~ scale", data).names == ("Intercept", "scale")
    for formula, cause in (("is.big ~ .", '"- 1"'), ("is.big ~ 1 | scale", "NumPyro")):
        with pytest.raises(gs.InputError, match=cause):
            gs.from_formula(formula, data)


@pytest.mark.parametrize(
    ("column", "values", "cause"),
    [
        ("dose", [1, 2, 3, np.nan, 5], "row s, column 'dose': nan is a missing"),
        ("dose", pd.array([1, 2, 3, None, 5], "Int64"), "row s, column 'dose': <NA> is a missing"),
        ("dose", [1, 2, 3, "four", 5], "row s, column 'dose': 'four' is not a plain number"),
        ("dose", [1, 2, 3, np.inf, 5], "row s: dose is not finite"),
        ("dose", pd.date_range("2020", periods=5), "row p, column 'dose'"),
        ("arm", pd.Categorical([*"aba", None, "b"]), "row s, column 'arm': nan is a missing"),
        ("years", [1, 2, 4, 0, 9], "row s, column 'years': 0 is not positive"),
        ("years", [*"vwxyz"], "row p, column 'years': 'v' is not a number"),
        ("y", [1, 2, 4, 0.5, 9], "row s, column 'y': the response is 0.5"),
        ("y", [*"ababa"], "one column of numbers"),
    ],
)
def test_a_bad_cell_is_named(column, values, cause):
    with pytest.raises(gs.InputError, match=cause):
        gs.from_formula("y ~ .", TABLE.assign(**{column: values}), "poisson", exposure="years")


def test_a_linear_model_reports_its_exact_posterior():
    found = gs.fit(gs.from_formula("y ~ dose + arm", TABLE, "linear", 3.0, noise_scale=0.5))
    cov = np.linalg.inv(4 * DESIGN.T @ DESIGN + np.eye(3) / 9)
    mean, sd = 4 * cov @ DESIGN.T @ TABLE.y, np.sqrt(np.diag(cov))
    evidence = stats.multivariate_normal(cov=9 * DESIGN @ DESIGN.T + np.eye(5) / 4).logpdf(TABLE.y)
    assert found.elbo == approx(evidence)
    summary = found.summary(level=0.9)
    assert [*summary.index] == found.names == ["Intercept", "dose", "arm[T.b]"]
    assert [*summary] == ["mean", "sd", "5%", "95%"]
    np.testing.assert_allclose(summary.T, [mean, sd, *stats.norm(mean, sd).interval(0.9)])
    assert found.sample(jax.random.key(0), 10_000)["dose"].std() == approx(sd[1], rel=0.03)

    figure = gs.plot_intervals(summary.rename(index={"dose": "$x_$"}), "$a_$")
    figure.draw_without_rendering()
    ends = np.array(figure.axes[0].collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, summary[["5%", "95%"]])


@pytest.mark.slow
def test_a_pytree_keeps_its_structure_and_chooses_the_mode():
    def logdensity(p):
        wells = jnp.logaddexp(-((p["a"] - 30) ** 2) / 2, -((p["a"] + 30) ** 2) / 2)
        return wells - 2 * jnp.sum((p["b"][0] - 1) ** 2)

    found = gs.fit(gs.from_logdensity(logdensity, {"a": -25, "b": [np.zeros((1, 1))]}))
    assert found.names == ["a", "b.0[0, 0]"]
    np.testing.assert_allclose(found.summary()[["mean", "sd"]], [[-30, 1], [1, 0.5]])
    assert found.sample(jax.random.key(0), 7)["b"][0].shape == (7, 1, 1)


def lognormal(y):
    """The posterior of log(rate) is N(Σ log y / (n + 1), 1 / (n + 1))."""
    rate = numpyro.sample("rate", dist.LogNormal(0.0, 1.0))
    numpyro.deterministic("double", 2 * rate)
    numpyro.sample("y", dist.Normal(jnp.log(rate), 1.0), obs=jnp.log(y))


Y = np.array([0.5, 3.0, 4.0])
CENTRE = np.log(Y).sum() / 4


def test_a_numpyro_model_reports_on_its_own_scale(caplog):
    found, truth = gs.fit(gs.from_numpyro(lognormal, Y)), stats.lognorm(0.5, scale=np.exp(CENTRE))
    assert found.elbo == approx(stats.multivariate_normal(cov=np.eye(3) + 1).logpdf(np.log(Y)))
    expected = np.array([truth.mean(), truth.std(), *truth.interval(0.95)])
    summary = found.summary()
    assert [*summary.index] == ["rate", "double"]
    np.testing.assert_allclose(summary, [expected, 2 * expected], rtol=3e-3)
    with jax.log_compiles():
        again = gs.fit(gs.from_numpyro(lognormal, 2 * Y))
    assert "Compiling" not in caplog.text
    assert again.gaussian.mean[0] == approx(CENTRE + 0.75 * np.log(2))


@pytest.mark.slow
@pytest.mark.parametrize(("tail", "cut"), [(0.3, np.inf), (0.9, np.inf), (0.9, 1.0)])
def test_khat_is_the_shape_of_pareto_weights_even_where_some_are_zero(tail, cut):
    def fn(x):
        # The weights are Φ(x)^-tail, a Pareto law of that shape, and 0 past the cut.
        return jnp.where(
            x[0] > cut, jnp.inf, x[0] ** 2 / 2 + tail * jax.scipy.stats.norm.logcdf(x[0])
        )

    found = pareto_khat(gs.FunctionPotential(fn, 1), jnp.zeros(1), jnp.eye(1), jax.random.key(0))
    assert found == approx(tail, abs=0.25)


@pytest.mark.slow
def test_a_scoped_name_reaches_arviz():
    def draws(start):
        return gs.fit(
            gs.from_logdensity(lambda p: -sum(x**2 for x in p.values()), start)
        ).to_arviz()

    assert list(draws({"a/b": 0.0}).posterior.data_vars) == ["a.b"]
    with pytest.raises(gs.InputError, match="one name"):
        draws({"a/b": 0.0, "a.b": 0.0})


@pytest.mark.slow
def test_conversions_and_khat():
    found = gs.fit(gs.from_numpyro(lognormal, Y), khat=True)
    assert found.khat == -np.inf
    assert found.to_numpyro().log_prob(jnp.ones(1)) == approx(stats.norm.logpdf(1, CENTRE, 0.5))
    draws = found.to_arviz(draws=5000, chains=2).posterior
    assert draws["double"].shape == (2, 5000)
    assert np.log(draws["rate"]).mean().item() == approx(CENTRE, abs=0.02)

    def khat(share):
        def fn(x):
            return jnp.sum(share * jnp.log1p(x**2) + (1 - share) * x**4)

        return gs.fit(gs.FunctionPotential(fn, 3), khat=True).khat

    # The weights are bounded under quartic tails, and have no mean square under Cauchy's.
    light, heavy = jax.vmap(khat)(jnp.array([0.0, 1.0]))
    assert light < 0.5 and heavy > 0.7


@pytest.mark.slow
def test_a_numpyro_model_has_derivatives_flows_and_studies():
    slope = jax.grad(lambda y: gs.fit(gs.from_numpyro(lognormal, y)).gaussian.mean[0])(Y)
    np.testing.assert_allclose(slope, 1 / (4 * Y), rtol=1e-6)
    V = gs.from_numpyro(lognormal, Y) + gs.Quadratic([CENTRE], [[0.25]])
    found, expected = (
        gs.study(target, standard(1), [8], 4) for target in (V, gs.Quadratic([CENTRE], [[0.125]]))
    )
    np.testing.assert_allclose(found.sup_w2_squared, expected.sup_w2_squared, rtol=2e-3)


def two_rates(y):
    with numpyro.plate("groups", 2):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        numpyro.sample("y", dist.Poisson(rate), obs=y)


COUNTS = np.array([1.0, 4.0])
# In log(rate), each of these is 2 exp(x) - (y + 2) x.
SAME_MODEL = {
    "own loss": lambda: gs.GLM(np.eye(2), COUNTS, lambda u, y: 2 * jnp.exp(u) - (y + 2) * u, None),
    "log density": lambda: gs.from_logdensity(
        lambda p: jnp.sum((COUNTS + 2) * p["x"] - 2 * jnp.exp(p["x"])), {"x": np.zeros(2)}
    ),
    "NumPyro": lambda: gs.from_numpyro(two_rates, COUNTS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SAME_MODEL)
def test_every_kind_of_model_has_a_sup_and_a_study(name):
    V, start = SAME_MODEL[name](), standard(2)
    exact = gs.GLM(np.eye(2), COUNTS + 2, "poisson", None, offset=np.log([2, 2]))
    points = start.sample(jax.random.key(0), 8)
    found, expected = (gs.sup_w2_squared(target, points, start) for target in (V, exact))
    assert abs(found.value - expected.value) <= found.error + expected.error
    found, expected = (gs.study(target, start, [8], 4) for target in (V, exact))
    np.testing.assert_allclose(found.sup_w2_squared, expected.sup_w2_squared, rtol=2e-3)


@pytest.mark.slow
def test_shapes_that_constraints_and_data_decide():
    def model(group):
        shares = numpyro.sample("shares", dist.Dirichlet(jnp.ones(len(np.unique(group)))))
        numpyro.sample("group", dist.Categorical(shares), obs=group)

    counts = np.array([100, 300, 600])
    found = gs.fit(gs.from_numpyro(model, np.repeat([0, 1, 2], counts)))
    truth, summary = stats.dirichlet(counts + 1), found.summary()
    assert found.gaussian.dim == 2
    np.testing.assert_allclose(summary["mean"], truth.mean(), rtol=1e-3)
    np.testing.assert_allclose(summary["sd"], np.sqrt(truth.var()), rtol=1e-2)


def test_models_that_no_gaussian_describes(monkeypatch):
    def subsampled():
        with numpyro.plate("rows", 10, subsample_size=2):
            numpyro.sample("x", dist.Normal())

    for model, cause in (
        (lambda: numpyro.sample("coin", dist.Bernoulli(0.5)), "'coin' is discrete"),
        (subsampled, "'rows' subsamples"),
        (lambda: None, "no latent site"),
    ):
        with pytest.raises(gs.InputError, match=cause):
            gs.from_numpyro(model)
    monkeypatch.setitem(sys.modules, "numpyro", None)
    with pytest.raises(ModuleNotFoundError, match=r"gsvgd_jax\[numpyro\]"):
        gs.from_numpyro(lognormal, Y)


# The finer rule's size, and bounds on the bias: of a mean, in sds, and of the ratio of sds.
POSTERIORS = {
    "eight_schools": (20, 0.2, 0.25),
    "kidiq": (17, 0.05, 0.05),
    "earnings": (17, 0.05, 0.05),
    "arK": (18, 0.05, 0.05),
    "garch": (17, 0.1, 0.2),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", POSTERIORS)
def test_posteriordb(name):
    folder, (power, shift, stretch) = data_file("posteriordb"), POSTERIORS[name]
    V = gs.from_numpyro(posteriordb.MODELS[name], **posteriordb.load(folder, name))
    found = gs.fit(V, khat=True)
    error = kl(found.gaussian.mean, found.gaussian.cov, *finer_optimum(V, found.gaussian, power))
    draws = json.loads(next(folder.glob(f"{name}-*.reference.json")).read_text())
    truth = pd.DataFrame({column: draws[column] for column in ("mean", "sd")})
    # Stan counts from 1.
    truth.index = truth.index.str.replace(r"\[(\d)\]", lambda m: f"[{int(m[1]) - 1}]", regex=True)
    summary = found.summary().loc[truth.index]
    shifts, ratios = abs(summary["mean"] - truth["mean"]) / truth.sd, summary.sd / truth.sd
    print(
        f"{name}: d {V.dim}, KL {error:.1e}, k-hat {found.khat:.2f},",
        f"means within {shifts.max():.2f} sd ({shifts.idxmax()}),",
        f"sds {ratios.min():.2f} ({ratios.idxmin()}) to {ratios.max():.2f}",
    )
    assert error < 1e-3
    assert shifts.max() < shift and abs(ratios - 1).max() < stretch


def test_stateful_transforms_find_their_columns():
    x = np.array([1.0, 2.0, 4.0, 9.0])
    data = {"y": [0, 1, 0, 1], "x": x, "a b": x**2}
    V = gs.from_formula("y ~ scale(x) + I(center(`a b`) ** 2) - 1", data)
    expected = (x - x.mean()) / x.std(ddof=1), (x**2 - np.mean(x**2)) ** 2
    np.testing.assert_allclose(V.features, np.column_stack(expected))
    assert gs.from_formula("y ~ poly(x, 2)", data).dim == 3
    with pytest.raises(gs.InputError, match="no column 'z'"):
        gs.from_formula("y ~ center(z)", data)


@pytest.mark.parametrize("name", ["scale", "center", "log", "C"])
def test_a_column_may_share_a_name_with_a_transform(name):
    data = {name: [1.0, 2.0, 4.0], "x": [0.0, 1.0, 5.0], "y": [0, 1, 1]}
    model = gs.from_formula(f"y ~ np.sqrt({name})", data)
    np.testing.assert_allclose(model.features[:, 1], np.sqrt(data[name]))


def test_an_unread_column_does_not_hide_a_transform():
    data = {"center": ["a", "b", "c"], "x": [0.0, 1.0, 5.0], "y": [0, 1, 1]}
    model = gs.from_formula("y ~ center(x)", data)
    np.testing.assert_allclose(model.features[:, 1], [-2, -1, 3])
