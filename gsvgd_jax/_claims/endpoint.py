"""Proposition 7.3 and Remark 7.4: the least number of particles."""

import numpy as np
from scipy import special

from .._plots.canvas import canvas, legend
from .lab import Lab
from .paper import Paper
from .verdicts import SIGMAS, Finding, holds_if, within

_RANK_TRIALS = 32


def _tail_index(values: np.ndarray) -> tuple[float, float]:
    """Hill's estimate of a in P(X > x) ~ x⁻ᵃ, and its standard error. E X is finite if a > 1."""
    count = max(int(len(values) ** 0.6), 2)
    top = np.sort(values)[-count - 1 :]
    index = 1 / np.mean(np.log(top[1:] / top[0]))
    return index, index / count**0.5


def _variances(rng: np.random.Generator, count: int, size: int, dim: int) -> np.ndarray:
    """The eigenvalues of S (6.7), from the points themselves, which keeps the least one exact."""
    points = rng.normal(size=(count, size, dim))
    return np.linalg.svdvals(points - points.mean(axis=1, keepdims=True)) ** 2 / size


def endpoint(lab: Lab, paper: Paper) -> Finding:
    bench, rng = lab.bench(2), lab.rng()
    d, count = bench.dim, lab.count(40_000)
    size = paper.least_size(d)

    def spanning(size: int) -> int:
        clouds = rng.normal(size=(_RANK_TRIALS, size, d))
        return int(
            np.sum(np.linalg.matrix_rank(clouds - clouds.mean(1, keepdims=True), 1e-10) == d)
        )

    enough, fewer = spanning(size), spanning(size - 1)
    variances = _variances(rng, count, size, d)
    inverse, logs = np.sum(1 / variances, axis=1), np.sum(np.log(variances), axis=1)
    # Bartlett's decomposition (7.17).
    halves = np.arange(1, d + 1) / 2
    mean = np.sum(special.digamma(halves) + np.log(2 / (d + 1)))
    expected = mean**2 + np.sum(special.polygamma(1, halves))
    found, error = np.mean(logs**2), np.std(logs**2) / count**0.5

    sups = bench.study["sup_w2_squared"].sel(N=d + 1).to_numpy()
    finite = sups[np.isfinite(sups)]
    checks = [
        holds_if(
            f"N = {size} points span, and {size - 1} do not",
            f"{enough} and {fewer} of {_RANK_TRIALS} clouds",
            (enough, fewer) == (_RANK_TRIALS, 0),
        ),
        within("E tr S⁻¹ is infinite: tail index", *_tail_index(inverse), 0, 1),
        holds_if(
            "E (log det S)² is finite, and is Bartlett's",
            f"{found:.4g} ± {(SIGMAS + 1) * error:.2g}; Bartlett's is {expected:.4g}",
            abs(found - expected) <= (SIGMAS + 1) * error,
        ),
        holds_if(
            f"every cloud of {d + 1} points flows for all time",
            f"{len(finite):,} of {len(sups):,}, with E sup W₂² = {finite.mean():.3g}",
            len(finite) == len(sups),
        ),
    ]

    figure, (left, right) = canvas(2)
    seen = np.unique(np.geomspace(10, count, 400).astype(int))
    left.loglog(seen, np.cumsum(inverse)[seen - 1] / seen)
    left.set(xlabel="clouds", ylabel=r"running mean of $\mathrm{tr}\,S^{-1}$")
    right.semilogx(seen, np.cumsum(logs**2)[seen - 1] / seen)
    right.axhline(expected, color="k", linestyle="--", linewidth=1, label="Bartlett")
    right.set(xlabel="clouds", ylabel=r"running mean of $(\log\det S)^2$")
    legend(right)
    method = (
        f"{count:,} standard normal clouds of {size} points in d = {d}. The tail index is Hill's."
    )
    return Finding(method, checks, figure)
