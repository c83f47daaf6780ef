"""Theorem 2.1: the oracle inequality, on clouds of any origin."""

import numpy as np
from scipy import signal, stats

from .._plots.canvas import canvas, legend
from .._stability.api import energy_radius
from .lab import SUP_RTOL, Lab, cloud_moments, matrix_power, shape_error
from .paper import Paper
from .verdicts import Finding, at_most


def _designs(rng: np.random.Generator, size: int, dim: int, count: int) -> dict[str, list]:
    """Clouds for N(0, I), by kind."""

    def normal() -> np.ndarray:
        return rng.normal(size=(size, dim))

    def chain() -> np.ndarray:
        return np.asarray(signal.lfilter([0.8], [1, -0.6], normal(), axis=0))

    def antithetic() -> np.ndarray:
        half = normal()[: size // 2]
        return np.concatenate([half, -half])

    halton = stats.qmc.Halton(dim, scramble=False).random(size + 1)[1:]
    # Stretching and shifting a design gives it a moment mismatch too.
    changes = np.linspace((0.85, -0.4 / dim**0.5), (1.3, 0.2 / dim**0.5), count // 2)
    bases = stats.norm.ppf(halton), 12**0.5 * (halton - 0.5)
    return {
        "iid": [normal() for _ in range(count)],
        "dependent": [make() for make in (chain, antithetic) for _ in range(count // 2)],
        "deterministic": [scale * base + shift for base in bases for scale, shift in changes],
    }


def oracle(lab: Lab, paper: Paper) -> Finding:
    bench = lab.bench(2)
    V, start, constants = bench.V, bench.start, bench.constants
    figure, (axes,) = canvas()
    checks, everything, outside = [], [], 0
    for kind, designs in _designs(lab.rng(), bench.cloud_size, V.dim, lab.count(16)).items():
        rows = []
        for cloud in map(bench.draw, designs):
            if energy_radius(V, cloud) > constants.R:
                outside += 1
                continue
            mean, cov = cloud_moments(cloud)
            roots = matrix_power(cov, 0.5) - matrix_power(start.cov, 0.5)
            mismatch = np.sum((mean - np.asarray(start.mean)) ** 2) + np.sum(roots**2)
            rows.append((bench.sup(cloud).value, mismatch, shape_error(cloud)))
        sups, *terms = np.array(rows).reshape(-1, 3).T
        bound = np.asarray(paper.oracle(constants, *terms))
        checks.append(
            at_most(f"(2.10) with the sharp S_R, {kind} clouds", sups, bound, 2 * SUP_RTOL)
        )
        axes.loglog(bound, sups, "o", markersize=4, alpha=0.8, label=kind)
        everything += rows

    sups, *terms = np.array(everything).reshape(-1, 3).T
    loose = np.asarray(paper.oracle(constants, *terms, sharp=False, log=True))
    with np.errstate(over="ignore"):
        check = at_most("(2.10) with the paper's S_R", sups, np.exp(loose), 2 * SUP_RTOL)
    if len(sups):
        spare = np.min(loose - np.log(sups))
        check = check._replace(measured=f"the bound is at least e^{spare:.6g} times the sup")
        ends = [sups.min() / 1.5, max(sups.max(), axes.get_xlim()[1])]
        axes.plot(ends, ends, "k--", linewidth=1, label="equality")
    axes.set(xlabel="the bound, with the sharp $S_R$", ylabel=r"$\sup_t W_2^2$")
    legend(axes, loc="upper left")
    method = (
        f"Clouds of {bench.cloud_size} points in d = {V.dim}: iid; an autoregressive chain and "
        "antithetic pairs; Halton designs with normal and uniform margins. "
        f"R = {constants.R:g}, b_R = {constants.b_R:.4g}, and the sharp S_R is "
        f"{constants.sharp_S_R:.4g}. Clouds outside K_R, and so left out: {outside}."
    )
    return Finding(method, [*checks, check], figure)
