"""KL to ρ* against time, beside BlackJAX and NumPyro tuned in hindsight.

    python benchmarks/fit.py [german] [breast] [german-box] [schools] [million]

Each race prints a table and writes fit-<case>.png. A peer gets the best of its optimiser, learning
rate, sample count and start for each time budget, and its tuning is not counted. Its Laplace fit
is. Cold times come from fresh processes, which have imported JAX and read the data, and have no
compilation cache. Races that are named without `million` keep one, so a second run is quicker.
"""

import functools
import itertools
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
from common import DATA, gs, heading, row, timed
from jax.experimental.compilation_cache import compilation_cache

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

GOAL = 1e-3
EXACT = ("german", "breast")
SAMPLES = (4, 32)
# Every setting is tried up to the first budget; after that, only those near the best.
FULL_GRID, LONGEST = 0.02, 1.5


def table(name, standardised=False):
    values = np.loadtxt(DATA / f"{name}.csv", delimiter=",", skiprows=1)
    x = values[:, :-1]
    x = (x - x.mean(axis=0)) / x.std(axis=0) if standardised else x
    return np.column_stack([np.ones(len(x)), x]), values[:, -1]


def logistic(x, y):
    def V(beta):
        u = x @ beta
        return jnp.sum(jax.nn.softplus(u) - y * u) + beta @ beta / 50

    V.dim = x.shape[1]
    return V


def schools():
    data = json.loads((DATA / "posteriordb" / "eight_schools.data.json").read_text())
    y, sigma = np.array(data["y"], float), np.array(data["sigma"], float)

    def V(x):
        mu, log_tau, z = x[0], x[1], x[2:]
        misfit = (y - mu - jnp.exp(log_tau) * z) / sigma
        prior = z @ z / 2 + mu**2 / 50 + jnp.log1p(jnp.exp(2 * log_tau) / 25) - log_tau
        return misfit @ misfit / 2 + prior

    V.dim = 10
    return V


@functools.cache
def load(case):
    """The plain function that the peers see, a builder of our potential, and the GLM's data."""
    if case == "schools":
        V, data = schools(), None
    else:
        data = table("breast_cancer", True) if case == "breast" else table("german_credit")
        V = logistic(*data)
    return V, lambda: gs.GLM(*data) if case in EXACT else gs.FunctionPotential(V, V.dim), data


def frame(dim, laplace_fit, scale):
    return laplace_fit or (np.zeros(dim), scale * np.eye(dim))


def tuned_curve(runs, dim, laplace_fit, error):
    """(seconds, KL, setting) of the best run at each budget, until one reaches the goal."""
    scales = [1.0] if laplace_fit else [1.0, 0.1]
    pace = {}
    for samples, run in runs.items():
        call = lambda run=run: run(*frame(dim, laplace_fit, 1.0), True, 1e-3, 50)  # noqa: E731
        pace[samples] = timed(call)[2] / 50

    def attempt(budget, samples, scale, adam, rate):
        steps = max(int(budget / pace[samples]), 1)
        (mean, root), seconds, _ = timed(
            lambda: runs[samples](*frame(dim, laplace_fit, scale), adam, rate, steps), 0
        )
        # A long run measures the pace without the cost of the call.
        if steps > 100:
            pace[samples] = seconds / steps
        return error(mean, root @ root.T), seconds, (samples, scale, adam, rate, steps)

    rates = [10 ** (-k / 2) for k in range(1, 7)]
    settings = list(itertools.product(SAMPLES, scales, (True, False), rates))
    budget, curve = 1e-3, []
    while budget < LONGEST and not (curve and curve[-1][1] <= GOAL):
        value, seconds, best = min(attempt(budget, *setting) for setting in settings)
        curve.append((seconds, value, best))
        samples, scale, adam, rate, _ = best
        budget *= 2 if value > 3 * GOAL else 1.3
        if budget > FULL_GRID:
            settings = [(samples, scale, adam, rate * factor) for factor in (1, 0.4, 2.5)]
            settings += [(other, scale, adam, rate) for other in SAMPLES if other != samples]
    return curve


@functools.cache
def cold(*words):
    """Seconds to a first answer in a fresh process."""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, __file__, "--cold", json.dumps(words)]
    return float(subprocess.check_output(command, env=environment))


def first_answer(case, whitened=None, setting=2000):
    V, build, _ = load(case)
    start = time.perf_counter()
    if isinstance(setting, int):
        jax.block_until_ready(gs.fit(build(), max_steps=setting, throw=False))
    else:
        import vi_peers

        samples, scale, *rest = setting
        laplace_fit = vi_peers.laplace(V)() if whitened else None
        run = vi_peers.with_blackjax(V, samples)
        jax.block_until_ready(run(*frame(V.dim, laplace_fit, scale), *rest))
    print(time.perf_counter() - start)


def draw(case, curves):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), dpi=110, layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.loglog([p[0] for p in curve], [max(p[1], 1e-10) for p in curve], ".-", label=name)
    axes.axhline(GOAL, color="k", linewidth=0.8, linestyle=":")
    axes.set(title=case, xlabel="seconds, warm", ylabel="KL to the optimal Gaussian")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(f"fit-{case}.png")


@functools.cache
def yardstick(target):
    """The function that gives a Gaussian's KL to ρ*."""
    from posteriordb import finer_optimum, kl

    V, build, data = load(target)
    if data is None:
        truth = finer_optimum(V, gs.fit(build()).gaussian, 20)
    else:
        truth = jax.tree.leaves(gs.fit(build(), rtol=1e-12).gaussian)

    def error(mean, cov):
        if not (np.abs(np.column_stack([mean, cov])) < 1e100).all():
            return np.inf
        with np.errstate(all="ignore"):
            return float(np.nan_to_num(kl(mean, cov, *truth), nan=np.inf))

    return error


@functools.cache
def peer_curves(target):
    import vi_peers

    V, error, curves = load(target)[0], yardstick(target), {}
    laplace_fit, _, laplace_time = timed(vi_peers.laplace(V))
    for library, make in vi_peers.LIBRARIES.items():
        runs = {samples: make(V, samples) for samples in SAMPLES}
        curves[library] = tuned_curve(runs, V.dim, None, error)
        whitened = tuned_curve(runs, V.dim, jax.device_get(laplace_fit), error)
        curves[f"{library}, whitened"] = [(t + laplace_time, *rest) for t, *rest in whitened]
    return curves


def our_curve(potential, error):
    """(seconds, KL, passes) of fits cut short, and last of the whole one."""
    curve = []
    for steps in itertools.count(2):
        call = functools.partial(gs.fit, potential, max_steps=steps, throw=False)
        part, first, _ = timed(call, 0)
        if part.result != gs.RESULTS.fit_not_converged:
            break
        curve.append((timed(call, 2)[2], error(part.last.mean, part.last.cov), steps))
        if first > 0.05 and curve[-1][1] <= GOAL:
            break
    found, seconds, _ = timed(lambda: gs.fit(potential), 0)
    seconds = seconds if seconds > 0.5 else timed(lambda: gs.fit(potential), 8)[2]
    return [*curve, (seconds, error(found.gaussian.mean, found.gaussian.cov), int(found.num_steps))]


def race(case):
    # The peers see a GLM as a black box already, so one race of theirs serves both of ours.
    target = case.removesuffix("-box")
    ours = our_curve(load(case)[1](), yardstick(target))
    whole, value, passes = ours[-1]
    row(case, "gsvgd_jax, whole fit", whole, value, f"{passes} passes", cold(case))
    curves = {"gsvgd_jax": ours, **peer_curves(target)}
    for name, curve in curves.items():
        reached = [point for point in curve if point[1] <= GOAL]
        seconds, value, setting = reached[0] if reached else curve[-1]
        if name == "gsvgd_jax":
            first = "" if case in EXACT else cold(case, None, setting)
            setting = f"{setting} passes"
        else:
            first = "" if "NumPyro" in name else cold(target, "whitened" in name, setting)
            samples, _, adam, rate, steps = setting
            setting = f"{'Adam' if adam else 'SGD'} {rate:.2g}, {steps} steps of {samples}"
        row(case, name, seconds if reached else f"not in {seconds:.2g}", value, setting, first)
    draw(case, curves)


def million():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1_000_000, 100))
    y = rng.random(len(x)) < 1 / (1 + np.exp(-x @ rng.normal(size=100) / 5))
    found, seconds, _ = timed(lambda: gs.fit(gs.GLM(x, y)), 0)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    facts = f"{found.num_steps} passes, residual {found.residual:.1e}, peak memory {peak:.2f} GiB"
    row("1,000,000 x 100", "gsvgd_jax, whole fit", "", "", facts, seconds)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--cold"]:
        first_answer(*json.loads(sys.argv[2]))
        sys.exit()
    heading("Case", "Method", "Warm s to KL 1e-3", "KL", "Setting", "Cold s")
    # The peak of memory is the process's, so that case goes first.
    cases = ("million", "german", "breast", "german-box", "schools")
    if unknown := set(sys.argv[1:]) - set(cases):
        sys.exit(f"Unknown case {unknown.pop()!r}; choose from {', '.join(cases)}.")
    # The million's one time is a cold one.
    if sys.argv[1:] and "million" not in sys.argv[1:]:
        compilation_cache.set_cache_dir(platformdirs.user_cache_dir("gsvgd_jax-benchmarks"))
    for case in (case for case in cases if case in sys.argv[1:] or not sys.argv[1:]):
        if case == "million":
            million()
        elif DATA.exists():
            race(case)
