"""Theorems 2.2 and 2.4, Proposition 2.3 and Corollary 2.5: the error against N."""

from collections.abc import Callable

import numpy as np

from .._plots.canvas import canvas, legend
from .._plots.errors import plot_tail
from .._studies.summary import describe_failures, rate
from .lab import Bench, Lab, cloud_moments, w2
from .paper import Paper
from .verdicts import DRIFT, SIGMAS, Check, Finding, exponent, within

_RIVALS = {
    "1/N": lambda n: 1 / n,
    "log(N)/N": lambda n: np.log(n) / n,
    "N^(-2/3)": lambda n: n ** (-2 / 3),
    "N^(-1/2)": lambda n: n**-0.5,
    "N^(-1/3)": lambda n: n ** (-1 / 3),
    "N^(-1/5)": lambda n: n**-0.2,
}
_RESAMPLES = 100


def _resampled(statistic: Callable, rows: list[np.ndarray], rng: np.random.Generator) -> tuple:
    """A statistic of several samples, and its bootstrap standard error."""
    again = [statistic([rng.choice(row, len(row)) for row in rows]) for _ in range(_RESAMPLES)]
    return statistic(rows), np.std(again, axis=0)


def _failures(benches: list[Bench]) -> list[Check]:
    """Replicates that failed leave a claim undecided, since the statistics omit them."""
    texts = {bench.dim: describe_failures(bench.study) for bench in benches}
    return [
        Check(f"d = {d}: the study ran", text, "undecided") for d, text in texts.items() if text
    ]


def _sizes(sizes: object) -> str:
    return ", ".join(f"{n:,}" for n in np.asarray(sizes))


def expected_rate(lab: Lab, paper: Paper) -> Finding:
    benches = lab.benches(1, 2, 3, 5)
    figure, (left, right) = canvas(2)
    checks, notes, runs = _failures(benches), [], []
    for k, bench in enumerate(benches):
        d, data = bench.dim, bench.study
        sizes, means, errors = (data[v].to_numpy() for v in ("N", "sup_mean", "sup_standard_error"))
        rates = paper.rate(sizes, d)
        drift = exponent(sizes[1:], (means / rates)[1:], (errors / rates)[1:])
        ratios = ", ".join(f"{ratio:.3g}" for ratio in means / rates)
        above = within(f"d = {d}: E sup / r_d(N) does not grow (2.12)", *drift, -np.inf, DRIFT)
        below = within(f"d = {d}: nor does it vanish (2.13)", *drift, -DRIFT, np.inf)
        variances = np.linalg.eigvalsh(bench.optimum.cov)
        if below.verdict != "holds" and variances[-1] > 4 * variances[0]:
            # Until N resolves the narrow axes, the error falls as it would in fewer dimensions.
            on_line = exponent(sizes[1:], (means / rate(sizes, 1))[1:])[0]
            if on_line >= -DRIFT - SIGMAS * drift[1]:
                measured = f"{below.measured}; N is too small to resolve the target's narrow axes"
                below = Check(below.statement, measured, "undecided")
        checks += [above._replace(measured=f"ratios {ratios}; exponent {above.measured}"), below]

        if abs(drift[0]) > max(SIGMAS * drift[1], DRIFT / 4):
            notes.append(
                f"In d = {d}, the ratio to r_d(N) still {'rises' if drift[0] > 0 else 'falls'} "
                f"like N^{drift[0]:.2f}. These sizes do not show it level off."
            )
        large = sizes[1:].astype(float)
        alike = [
            name
            for name, rival in _RIVALS.items()
            if not np.allclose(rival(large), rates[1:])
            and abs(exponent(large, means[1:] / rival(large))[0]) <= DRIFT + SIGMAS * drift[1]
        ]
        if alike:
            notes.append(
                f"In d = {d}, this test at N ≤ {sizes[-1]:,} cannot tell the stated rate from "
                f"{', '.join(alike)}. The measured exponent is "
                f"{exponent(large, means[1:])[0]:.3f}, and the stated rate's is "
                f"{exponent(large, rates[1:])[0]:.3f}."
            )
        runs.append(f"d = {d}: {data.sizes['replicate']:,} clouds at N = {_sizes(sizes)}")
        style: dict = {"color": f"C{k}", "marker": "o", "markersize": 4, "capsize": 2}
        left.errorbar(sizes, means, SIGMAS * errors, linestyle="", label=f"d = {d}", **style)
        grid = np.geomspace(sizes[0], sizes[-1], 50)
        fitted = paper.rate(grid, d) * means[-1] / rates[-1]
        left.plot(grid, fitted, "--", color=f"C{k}", linewidth=1)
        right.errorbar(sizes, means / rates, SIGMAS * errors / rates, **style)
    left.set(xscale="log", yscale="log", xlabel="particles, N", ylabel=r"$E\,\sup_t W_2^2$")
    left.set_title("dashed: $r_d(N)$, through the last point", fontsize=10)
    right.set(xscale="log", yscale="log", xlabel="particles, N", ylabel="ratio to $r_d(N)$")
    legend(left)
    method = f"{'; '.join(runs)}. Exponents are slopes on log axes, fitted from the second size on."
    return Finding(method, checks, figure, tuple(notes))


def tail(lab: Lab, paper: Paper) -> Finding:
    bench = lab.bench(1)
    data = bench.study.isel(N=slice(1, None))
    sizes, sups = data["N"].to_numpy(), data["sup_w2_squared"].to_numpy()
    rows = [row[np.isfinite(row)] for row in sups]
    # At least ten replicates lie beyond the deepest level.
    x = np.linspace(1, max(np.log(min(map(len, rows)) / 10), 1.5), 12)
    scales = np.array([paper.rate(n, bench.dim) + paper.tail(x, n) for n in sizes])

    def statistics(rows: list[np.ndarray]) -> np.ndarray:
        ratios = np.array([np.quantile(row, 1 - np.exp(-x)) for row in rows]) / scales
        deeper = exponent(x[4:], np.exp(np.log(ratios[:, 4:]).mean(axis=0)))[0]
        return np.array([exponent(sizes, ratios.max(axis=1))[0], deeper, ratios.max()])

    found, errors = _resampled(statistics, rows, lab.rng())
    checks = [
        within("the least C does not grow with N: exponent", found[0], errors[0], -np.inf, DRIFT),
        within("nor in proportion to x: exponent", found[1], errors[1], -np.inf, 0.5),
    ]
    method = (
        f"{sups.shape[1]:,} clouds in d = {bench.dim} at N = {_sizes(sizes)}. C is the level that "
        f"the sup exceeds with probability e^-x, over r_d(N) + x/N. For x from 1 to {x[-1]:.1f}, "
        f"C = {found[2]:.3g} suffices. Errors are by the bootstrap."
    )
    notes = (f"Probabilities below {np.exp(-x[-1]):.1g} are out of reach of this many clouds.",)
    return Finding(method, _failures([bench]) + checks, plot_tail(data), notes)


def last_iterate(lab: Lab, paper: Paper) -> Finding:
    bench, rng = lab.bench(1), lab.rng()
    sizes, count = np.array(bench.sizes[1:4]), lab.count({1: 64, 2: 32}.get(bench.dim, 8))
    picked = [0, *range(25, 31, 2), *range(32, 62, 3), -1]
    ts, c = bench.times[picked], paper.last_iterate_rate(bench.slowest_rate)

    def curve(size: int) -> list[float]:
        cloud = bench.draw(rng.normal(size=(size, bench.dim)))
        return [
            w2(x, bench.optimum) for x in bench.flow(*cloud_moments(cloud)).carry(cloud)[picked]
        ]

    curves = [np.array([curve(int(size)) for _ in range(count)]) for size in sizes]
    rates = paper.rate(sizes, bench.dim)
    scales = rates[:, None] + np.exp(-2 * c * ts)

    def statistics(rows: list[np.ndarray]) -> np.ndarray:
        ratios = np.array([row.mean(axis=0) for row in rows]) / scales
        least = ratios.max(axis=1)
        return np.array([exponent(sizes, least)[0], exponent(sizes, ratios[:, -1])[0], least.max()])

    found, errors = _resampled(statistics, curves, rng)
    checks = [
        within("the least C does not grow with N: exponent", found[0], errors[0], -np.inf, DRIFT),
        within("the floor over r_d(N) does not: exponent", found[1], errors[1], -np.inf, DRIFT),
    ]
    figure, (axes,) = canvas()
    for k, (size, row, scale) in enumerate(zip(sizes, curves, scales, strict=True)):
        axes.semilogy(ts[:-1], row.mean(axis=0)[:-1], "o-", markersize=3, label=f"N = {size}")
        axes.plot(ts[:-1], found[2] * scale[:-1], "--", color=f"C{k}", linewidth=1)
    axes.set(xlabel="time, t", ylabel=r"$E\,W_2^2$(particles, $\rho^*$)")
    axes.set_title("dashed: $C\\,(r_d(N) + e^{-2ct})$", fontsize=10)
    legend(axes)
    method = (
        f"{count} clouds in d = {bench.dim} at N = {_sizes(sizes)}. With c = {c:.3g}, beside a "
        f"slowest rate at q* of {bench.slowest_rate:.3g}, C = {found[2]:.3g} suffices throughout."
    )
    return Finding(method, checks, figure)
