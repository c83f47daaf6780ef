"""A benchmark case for every public function.

A case makes a `Job` from a size and a random generator. Members of a batch share the first one's
`call`, so whatever is random belongs in `args`.
"""

import functools
import inspect
import io
import os
import pickle
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import truths
from common import gs, ripples, standard
from filelock import FileLock
from scipy import optimize, spatial, special
from truths import relative

EVERY_MODE = ("eager", "jit", "vmap", "grad")
NO_GRAD, EAGER = EVERY_MODE[:3], EVERY_MODE[:1]
TS = np.array([0.3, 2.0, np.inf])


class Job(NamedTuple):
    """`error` judges the result of `call(*args)`, and `peer` does the same job another way."""

    call: Callable
    args: tuple
    error: Callable | None = None
    peer: Callable | None = None


class Case(NamedTuple):
    """The job needs time of order size ** `power`. A case that is not `quick` is a variant."""

    make: Callable[..., Job]
    axis: str
    sizes: dict[str, float]
    power: float
    modes: tuple[str, ...]
    quick: bool


CASES: dict[str, Case] = {}


def case(name, axis, small, usual, power=1.0, modes=EVERY_MODE, quick=True, **options):
    """Register a case. Its name is that of the function, and then perhaps a comma and a variant.

    `make` receives the `options`, and that function too if it has a parameter `function`.
    """

    def register(make):
        sizes = {"small": small, "usual": usual, "large": 10 * usual}
        wanted = "function" in inspect.signature(make).parameters

        def build(size, rng):
            return make(size, rng, **options, **{"function": getattr(gs, name)} if wanted else {})

        CASES[name] = Case(build, axis, sizes, power, modes, quick)
        return make

    return register


def uncovered():
    """The public functions that have no case."""
    values = {name: getattr(gs, name) for name in gs.__all__}
    functions = {name for name, f in values.items() if callable(f) and not isinstance(f, type)}
    return sorted(functions - {name.split(",")[0] for name in CASES})


def once(make):
    """Share a costly input between the processes of one run."""

    def load():
        file = Path(os.environ["GSVGD_BENCH_SCRATCH"]) / make.__name__
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                file.write_bytes(pickle.dumps(make()))
        return pickle.loads(file.read_bytes())

    return load


def against(call, args, truth, peer=False):
    """A job whose result should be `truth()`, which may also be its peer."""
    return Job(call, args, lambda found: relative(found, truth()), truth if peer else None)


def target(rng, dim):
    return ripples(dim, rng.integers(2**32))


def law(rng, dim):
    factor = rng.normal(size=(dim, 3 * dim + 2))
    return gs.Gaussian(rng.normal(size=dim) / np.sqrt(2 * dim), factor @ factor.T / factor.shape[1])


def cloud(rng, rho, count):
    return rng.multivariate_normal(np.asarray(rho.mean), np.asarray(rho.cov), count)


def tangent(rng, dim):
    H = rng.normal(size=(dim, dim))
    return rng.normal(size=dim), H + H.T


def table(rng, rows, columns=8):
    """Features in mixed units, the first a constant, and a logistic response."""
    z = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    y = rng.random(rows) < special.expit(z @ rng.normal(size=columns) / 2)
    return z * np.geomspace(1, 50, columns), y.astype(float)


# Geometry.


@case("cosine_example", "d", 1, 10, 3, EAGER)
def _(dim, rng):
    x, epsilon = rng.normal(size=dim), rng.uniform(0, 0.3)
    truth = np.sum(x**2 / 2 + epsilon * (1 + np.cos(x)))
    return Job(lambda e: gs.cosine_example(e, dim), (epsilon,), lambda V: relative(V(x), truth))


@case("expectations", "d", 2, 10, 3, call=lambda *a: gs.expectations(*a).gradient, part=1)
@case("moments", "d", 2, 10, 3, call=lambda *a: gs.moments(*a)[1], part=2)
def _(dim, rng, call, part):
    V, rho = target(rng, dim), law(rng, dim)
    at, state = truths.integrals(V), (np.asarray(rho.mean), np.asarray(rho.cov))
    return against(call, (V, rho), lambda: at(*state)[part])


def _energy(V, mean, A):
    return truths.integrals(V)(mean, A @ A)[0] - np.linalg.slogdet(A)[1]


@case("energy", "d", 2, 10, 3, truth=_energy)
@case("energy_gradient", "d", 2, 10, 3, truth=truths.energy_gradient)
@case("flow_field", "d", 2, 10, 3, truth=truths.flow_field)
def _(dim, rng, function, truth):
    V, rho = target(rng, dim), law(rng, dim)
    return against(function, (V, rho), lambda: truth(V, *truths.position(rho)))


@case("energy_hessian", "d", 2, 10, 3, of=truths.energy_gradient)
@case("flow_jacobian", "d", 2, 10, 3, of=truths.flow_field)
def _(dim, rng, function, of):
    V, rho, v = target(rng, dim), law(rng, dim), tangent(rng, dim)
    return against(
        lambda V, rho, v: function(V, rho).mv(v),
        (V, rho, truths.flat(*v)),
        lambda: truths.slope(of, V, rho, *v),
    )


@case("mobility_operator", "d", 2, 10, 3)
def _(dim, rng):
    V, rho = target(rng, dim), law(rng, dim)
    q = truths.position(rho)
    args = rho, truths.energy_gradient(V, *q)
    return against(
        lambda rho, v: gs.mobility_operator(rho).mv(v), args, lambda: -truths.flow_field(V, *q)
    )


@case("to_flat", "d", 2, 10, 2)
def _(dim, rng):
    v = tangent(rng, dim)
    return against(gs.to_flat, v, lambda: truths.flat(*v))


@case("from_flat", "d", 2, 10, 2)
def _(dim, rng):
    u, H = tangent(rng, dim)
    return against(lambda v: gs.from_flat(v)[1], (truths.flat(u, H),), lambda: H)


@case("vector_field", "d", 2, 10, 3)
def _(dim, rng):
    V, (mean, A) = target(rng, dim), truths.position(law(rng, dim))
    truth = np.column_stack(truths.velocity(truths.integrals(V), mean, A)[::-1])
    args = V, np.column_stack([A, mean])
    return against(lambda V, y: gs.vector_field(0.0, y, V), args, lambda: truth)


# Distances. The peers of `w2_squared` need tuning, and are in w2.py.


@case("bures_w2_squared", "d", 2, 10, 3)
def _(dim, rng):
    a, b = law(rng, dim), law(rng, dim)
    return against(gs.bures_w2_squared, (a, b), lambda: truths.bures(a, b), peer=True)


@case("w2_squared, d = 1", "N", 16, 10_000, 1.1, dim=1)
@case("w2_squared, d = 2", "N", 16, 256, 1.1, dim=2)
@case("w2_squared, d = 3", "N", 27, 256, 1.5, quick=False, dim=3)
@case("w2_squared, d = 5", "N", 32, 256, 1.5, dim=5)
def _(count, rng, dim):
    side = round(count ** (1 / dim))
    counts = [side] * (dim - 1) + [round(count / side ** (dim - 1))]
    points, rho, truth = truths.product_grid(rng, counts, 3.0)
    return against(lambda *a: gs.w2_squared(*a).value, (points, rho), lambda: truth)


@case("cloud_w2_squared", "N", 8, 50, 3)
def _(count, rng):
    x, y = (cloud(rng, law(rng, 3), count) for _ in range(2))

    def assignment():
        cost = spatial.distance.cdist(x, y, "sqeuclidean")
        return cost[optimize.linear_sum_assignment(cost)].mean()

    return against(lambda *a: gs.cloud_w2_squared(*a).value, (x, y), assignment, peer=True)


@case("design_cloud", "N", 8, 32, 2)
def _(count, rng):
    rho, key = law(rng, 2), jax.random.key(0)

    def error(x):
        return truths.whitened_error(np.mean(x, 0), np.cov(x.T, ddof=0), rho.mean, rho.cov)

    return Job(lambda rho: gs.design_cloud(rho, count, key=key), (rho,), error)


# Flows. The peer is DOP853 in a NumPy loop, at the library's default tolerance.


@case("solve_moments", "d", 1, 5, 3)
def _(dim, rng):
    V, rho = target(rng, dim), law(rng, dim)
    solve = functools.partial(truths.flow, V, rho.mean, rho.cov, TS)

    def call(V, rho):
        flow = gs.solve_moments(V, rho, TS)
        return flow.mean, flow.cov

    return Job(
        call, (V, rho), lambda q: truths.whitened_error(*q, *solve()[:2]), lambda: solve(1e-7)
    )


@case("solve_particles", "N", 8, 1000, call=lambda *a: gs.solve_particles(*a).points, ts=TS)
@case("solve_literal_particles", "N", 8, 100, call=gs.solve_literal_particles)
def _(count, rng, call, ts=TS[:-1]):
    V, points = target(rng, 3), cloud(rng, law(rng, 3), count)
    solve = functools.partial(truths.particles, V, points, ts)
    job = against(lambda V, points: call(V, points, ts), (V, points), solve)
    return job._replace(peer=lambda: solve(1e-7))


def problem(rng, count, dim=1):
    V, rho = target(rng, dim), law(rng, dim)
    return V, cloud(rng, rho, count), rho


@case("sup_w2_squared, d = 1", "N", 8, 256, 1.1, dim=1)
@case("sup_w2_squared, d = 2", "N", 8, 256, 1.1, quick=False, dim=2)
@case("sup_w2_squared, d = 3", "N", 8, 256, 1.5, quick=False, dim=3)
def _(count, rng, dim):
    V, points, rho = problem(rng, count, dim)
    # A gradient is checked in the first array, and a sup at t = 0 does not depend on V.
    job = against(
        lambda points, V, rho: gs.sup_w2_squared(V, points, rho).value,
        (points, V, rho),
        lambda: truths.sup(V, points, rho),
    )
    return job if dim == 1 else job._replace(error=None)


@case("w2_curve", "times", 5, 100, modes=NO_GRAD)
def _(count, rng):
    args, ts = problem(rng, 256), np.linspace(0, 8, count)
    return against(lambda *a: gs.w2_curve(*a, ts).value, args, lambda: truths.curve(*args, ts))


# Models.


@case("fit", "rows", 50, 3000)
def _(rows, rng):
    x, y = table(rng, rows)

    def call(V):
        found = gs.fit(V).gaussian
        return found.mean, found.cov

    return Job(call, (gs.GLM(x, y),), lambda q: truths.logistic_residual(x, y, *q))


@case("sensitivity", "rows", 50, 3000, modes=NO_GRAD)
def _(rows, rng):
    x, y = table(rng, rows)
    cov = np.linalg.inv(x.T @ x + np.eye(x.shape[1]) / 25)
    truth = (y - x @ (cov @ (x.T @ y)))[:, None] * (x @ cov)
    V = gs.GLM(x, y, "linear", noise_scale=1.0)
    return against(lambda V: gs.sensitivity(V).row_mean, (V,), lambda: truth)


def _from_formula(x, y):
    columns = {f"x{k}": x[:, k] for k in range(1, x.shape[1])}
    return gs.from_formula("y ~ .", columns | {"y": y})


def _from_logdensity(x, y):
    def logdensity(b):
        return jnp.sum(y * (x @ b) - jnp.logaddexp(0, x @ b)) - b @ b / 50

    return gs.from_logdensity(logdensity, np.zeros(x.shape[1]))


def _regression(x, y):
    import numpyro
    from numpyro import distributions

    b = numpyro.sample("b", distributions.Normal(0, 5).expand([x.shape[1]]))
    numpyro.sample("y", distributions.Bernoulli(logits=x @ b), obs=y)


@case("from_formula", "rows", 50, 3000, modes=EAGER, build=_from_formula)
@case("from_logdensity", "rows", 50, 3000, modes=EAGER, build=_from_logdensity)
@case("from_numpyro", "rows", 50, 3000, 1, EAGER, build=lambda *a: gs.from_numpyro(_regression, *a))
def _(rows, rng, build):
    x, y = table(rng, rows)
    b = rng.normal(size=x.shape[1]) / 50
    truth = np.sum(np.logaddexp(0, x @ b) - np.log(2) - y * (x @ b)) + b @ b / 50
    return Job(lambda: build(x, y), (), lambda V: relative(V(b) - V(0 * b), truth))


# The constants and the bounds.


def optimum(V):
    mean, cov, _ = truths.flow(V, np.zeros(V.dim), np.eye(V.dim), TS)
    return gs.Gaussian(mean[-1], cov[-1])


@case("stability_constants, d = 1", "R", 0.1, 1.0, modes=NO_GRAD)
def _(R, rng):
    V = target(rng, 1)

    def error(found):
        along = ([1.0], [[0.0]]), ([0.0], [[1.0]])
        Df = np.array([truths.slope(truths.flow_field, V, optimum(V), *v) for v in along])
        return relative(found[0], np.linalg.eigvals(-Df).real.min())

    def call(V):
        found = gs.stability_constants(V, R)
        return found.slowest_rate, found.sharp_S_R, found.log_S_R, found.sharp_T_R

    return Job(call, (V,), error)


@case("energy_radius", "d", 1, 5, 3)
def _(dim, rng):
    V, rho = target(rng, dim), law(rng, dim)
    start, end = (_energy(V, *truths.position(q)) for q in (rho, optimum(V)))
    return against(gs.energy_radius, (V, rho), lambda: start - end)


@once
def constants():
    return [gs.stability_constants(ripples(1, 71), R) for R in (0.5, 1.0, 2.0)]


@case("energy_decay_bound", "times", 5, 1000, squared=True)
@case("distance_decay_bound", "times", 5, 1000, squared=False)
def _(count, rng, function, squared):
    found, ts = constants()[1], np.sort(rng.uniform(0, 100, count))
    decay = np.exp(-float(found.alpha * found.p_R) * ts)
    truth = decay**2 if squared else np.sqrt(2 / float(found.alpha)) * decay
    return against(lambda ts: function(found, ts), (ts,), lambda: truth)


@case("oracle_bound", "replicates", 5, 1000)
def _(count, rng):
    found, args = constants()[1], tuple(rng.random((2, count)))
    truth = 2 * float(found.sharp_S_R) ** 2 * args[0] + 2 * float(found.b_R) ** 2 * args[1]
    return against(functools.partial(gs.oracle_bound, found), args, lambda: truth)


@case("lifting_bound", "d", 1, 5, 3)
@case("floor_bound", "d", 1, 5, 3)
def _(dim, rng, function):
    V, shape = target(rng, dim), rng.random(100)
    cov = optimum(V).cov
    args = V if function is gs.floor_bound else cov, shape
    truth = np.outer(np.linalg.eigvalsh(cov)[[0, -1]], shape)
    return against(function, args, lambda: truth)


@case("rate", "sizes", 5, 1000, modes=EAGER)
def _(count, rng):
    n = rng.integers(4, 10**6, count)
    return against(lambda: gs.rate(n, 2), (), lambda: (1 + np.log(n)) ** 2 / n)


# Studies. Their peers are in study.py.


def first_sup(V, rho):
    return truths.sup(V, gs.replicate_points(rho, 64, 0), rho)


@case("replicate_points", "N", 8, 1000)
def _(count, rng):
    return Job(lambda rho: gs.replicate_points(rho, count, 3), (law(rng, 3),))


@case("study, d = 1", "replicates", 10, 1000, modes=EAGER, dim=1)
@case("study, d = 2", "replicates", 8, 100, modes=EAGER, quick=False, dim=2)
def _(count, rng, dim):
    V, rho = target(rng, dim), law(rng, dim)

    def error(data):
        return relative(data.sup_w2_squared.sel(N=64)[0], first_sup(V, rho))

    return Job(lambda: gs.study(V, rho, [8, 64, 512], count), (), error if dim == 1 else None)


@case("replicate_sup", "replicates", 2, 100)
def _(count, rng):
    args = target(rng, 1), law(rng, 1)
    return Job(
        lambda V, rho: gs.replicate_sup(V, rho, 64, jnp.arange(count)).value,
        args,
        lambda found: relative(found[0], first_sup(*args)),
    )


@case("expected_sup_gradient", "replicates", 8, 256, modes=EAGER)
def _(count, rng):
    V, variance = target(rng, 1), rng.uniform(0.5, 2)

    def model(s):
        return V, gs.Gaussian([0.0], [[s]])

    call = functools.partial(gs.expected_sup_gradient, model, n=64, replicates=count)

    def error(found):
        difference = call(variance + 1e-4).value - call(variance - 1e-4).value
        return relative(found.gradient, difference / 2e-4)

    return Job(call, (variance,), error)


@once
def stored():
    """A folder for each size of the cases that read a study."""
    folders = {}
    for count in CASES["open_study"].sizes.values():
        folders[count] = tempfile.mkdtemp(dir=os.environ["GSVGD_BENCH_SCRATCH"])
        gs.study(ripples(1, 71), standard(1), [8, 64, 512], count, out=folders[count])
    return folders


@case("open_study", "replicates", 300, 1000, modes=EAGER)
def _(count, rng):
    return Job(gs.open_study, (stored()[count],))


@case("summary_table", "replicates", 300, 1000, modes=EAGER)
def _(count, rng):
    data = gs.open_study(stored()[count])
    truth = data.sup_w2_squared.values.mean(axis=1)
    return Job(lambda: gs.summary_table(data), (), lambda found: relative(found.sup_mean, truth))


@case("size_and_time_for", "replicates", 300, 1000, modes=EAGER)
def _(count, rng):
    V, data = ripples(1, 71), gs.open_study(stored()[count])
    return Job(lambda: gs.size_and_time_for(V, data, 0.05), ())


# Plots, with their rendering.


def drawn(plot, *args):
    return Job(lambda: plot(*args).savefig(io.BytesIO(), format="png"), ())


@case("plot_rate", "replicates", 300, 1000, modes=EAGER)
@case("plot_tail", "replicates", 300, 1000, modes=EAGER)
def _(count, rng, function):
    return drawn(function, gs.open_study(stored()[count]))


@case("plot_cloud", "N", 8, 500, modes=EAGER, moving=False)
@case("animate_cloud", "N", 8, 500, modes=EAGER, moving=True)
def _(count, rng, moving):
    flow = gs.solve_particles(*problem(rng, count, 2)[:2], TS)
    if moving:
        return Job(lambda: gs.animate_cloud(flow).to_jshtml(), ())
    return drawn(gs.plot_cloud, flow)


@case("plot_curve", "times", 5, 100, modes=EAGER)
def _(count, rng):
    return drawn(gs.plot_curve, gs.w2_curve(*problem(rng, 64), np.linspace(0, 8, count)))


@case("plot_intervals", "d", 1, 10, modes=EAGER)
def _(dim, rng):
    return drawn(gs.plot_intervals, gs.fit(target(rng, dim)).summary())


@case("plot_sensitivity", "rows", 50, 3000, modes=EAGER)
def _(rows, rng):
    return drawn(gs.plot_sensitivity, gs.sensitivity(gs.GLM(*table(rng, rows))))


@case("plot_constants", "radii", 2, 3, modes=EAGER)
def _(count, rng):
    return drawn(gs.plot_constants, (constants() * count)[:count])


@case("plot_phase_portrait", "R", 0.1, 1.0, modes=EAGER)
def _(R, rng):
    return drawn(gs.plot_phase_portrait, target(rng, 1), R)
