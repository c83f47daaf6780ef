"""Proposition 2.6 and Corollary 2.7: the limit cloud, and the shape that it keeps."""

import numpy as np
from scipy import integrate, stats

from .._flow.system import vector_field
from .._gaussian import Gaussian
from .._inputs import dynamic
from .._plots.canvas import canvas, legend
from .._stability.bounds import lifting_bound
from .lab import W2_RTOL, Bench, Lab, cloud_moments, matrix_power, shape_error, w2
from .paper import Paper
from .verdicts import Check, Finding, agrees, at_most, holds_if, late_rate, within

_MODE, _WIDTH = 0.95, (1 - 0.95**2) ** 0.5
# Laws of mean 0 and variance 1, as mixtures of equal parts.
_LAWS = {
    "uniform": [stats.uniform(-(3**0.5), 12**0.5)],
    "Laplace": [stats.laplace(0, 0.5**0.5)],
    "bimodal": [stats.norm(-_MODE, _WIDTH), stats.norm(_MODE, _WIDTH)],
}


def _limit_from(bench: Bench, cloud: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The limit (2.17) for the whitening root⁻¹, by SciPy's integrator."""
    mean = cloud.mean(axis=0)
    start = np.column_stack([root, mean])

    def field(t: float, y: np.ndarray) -> np.ndarray:
        return np.ravel(vector_field(0.0, dynamic(y.reshape(start.shape)), bench.V))

    span, least = (0, 2 * bench.times[-2]), 1e-11 * np.linalg.svdvals(root)[-1]
    solved = integrate.solve_ivp(field, span, start.ravel(), "LSODA", rtol=1e-10, atol=least)
    end = solved.y[:, -1].reshape(start.shape)
    return end[:, -1] + np.linalg.solve(root, (cloud - mean).T).T @ end[:, :-1].T


def limit_cloud(lab: Lab, paper: Paper) -> Finding:
    bench, rng = lab.bench(2), lab.rng()
    d, ts, optimum = bench.dim, bench.times[:-1], bench.optimum
    clouds = bench.draw(rng.normal(size=(lab.count(8), bench.cloud_size, d)))
    paths = np.array([bench.flow(*cloud_moments(x)).carry(x) for x in clouds])
    whiten = matrix_power(optimum.cov, -0.5)
    limits = (paths[:, -1] - np.asarray(optimum.mean)) @ whiten
    moments = [np.column_stack(cloud_moments(x)[::-1]) for x in limits]

    gaps = np.sqrt(np.mean(np.sum((paths[:, :-1] - paths[:, -1:]) ** 2, axis=-1), axis=-1))
    slowest = min(late_rate(ts, gap) for gap in gaps)
    proven = float(bench.constants.lambda_R)
    floors = np.array([w2(x, optimum) for x in paths[:, -1]])
    shapes = np.array([shape_error(x) for x in clouds])
    low, high = map(np.asarray, paper.floor(bench.V, shapes))
    field = bench.flow(bench.start.mean, bench.start.cov)
    late = Gaussian(field.mean[-2], field.cov[-2])

    cov = cloud_moments(clouds[0])[1]
    turn, symmetric = np.linalg.qr(rng.normal(size=(d, d)))[0], matrix_power(cov, 0.5)
    roots = [symmetric, -np.linalg.cholesky(cov), symmetric @ turn]
    others = [(_limit_from(bench, clouds[0], root) - np.asarray(optimum.mean)) for root in roots]
    checks = [
        agrees("the limit cloud has the moments of ρ*", moments, np.eye(d, d + 1), 1e-6),
        holds_if(
            "it is reached at least at the rate λ_R (2.18)",
            f"rate {slowest:.4g}; λ_R = {proven:.3g}",
            slowest >= proven,
        ),
        within(
            "in fact at the slowest rate at q*: ratio", slowest / bench.slowest_rate, 0, 0.9, np.inf
        ),
        agrees(
            "W₂²(particles, mean field) tends to the floor (2.19)",
            [w2(x, late) for x in paths[:, -2]] / floors,
            1.0,
            3 * W2_RTOL,
        ),
        at_most("the floor's lower bound (2.20)", low, floors, 2 * W2_RTOL),
        at_most("the floor's upper bound (2.20)", floors, high, 2 * W2_RTOL),
        agrees("three whitenings give one limit", np.array(others) @ whiten, limits[0], 1e-5),
    ]

    figure, (left, right) = canvas(2)
    left.semilogy(ts, gaps.T**2, color="C0", linewidth=0.8, alpha=0.7)
    for rate, label, style in (
        (proven, r"$\lambda_R$", "C3--"),
        (bench.slowest_rate, "slowest rate", "k--"),
    ):
        left.plot(ts, gaps.max() ** 2 * np.exp(-2 * rate * ts), style, linewidth=1, label=label)
    left.set(xlabel="time, t", ylabel="mean squared distance to the limit cloud")
    legend(left, loc="lower left")
    grid = np.array([0, 1.1 * shapes.max()])
    for side, label in zip(lifting_bound(optimum.cov, grid), ("lower", "upper"), strict=True):
        right.plot(grid, side, "k--" if label == "lower" else "C1:", label=f"{label} bound")
    right.plot(shapes, floors, "o", label="clouds")
    right.set(xlabel="shape error at the start", ylabel=r"$W_2^2$(limit cloud, $\rho^*$)")
    legend(right)
    method = (
        f"{len(clouds)} iid clouds of {bench.cloud_size} points in d = {d}. The distance to the "
        "limit pairs each particle with its own limit, which bounds W₂ from above. Each whitening "
        "is flowed separately, by SciPy's LSODA."
    )
    return Finding(method, checks, figure)


def _distance_to_normal(parts: list) -> float:
    """D₀² = 2 - 2 E[X Φ⁻¹(F(X))] = 2 - 2 ∫ φ(Φ⁻¹(F(x))) dx, for a law of unit variance."""
    x = np.linspace(-20, 20, 400_001)
    below = np.mean([part.cdf(x) for part in parts], axis=0)
    return 2 - 2 * float(np.trapezoid(stats.norm.pdf(stats.norm.ppf(below)), x))


def non_gaussian_starts(lab: Lab, paper: Paper) -> Finding:
    bench, rng = lab.bench(1), lab.rng()
    d, count = bench.dim, lab.count(8 if bench.dim == 1 else 2)
    sizes = [*bench.sizes[1:], 2**17] if d == 1 else bench.sizes[1:]
    variances = np.linalg.eigvalsh(bench.optimum.cov)[[0, -1]]

    def limit_errors(parts: list) -> np.ndarray:
        def one(size: int) -> float:
            draws = np.array([part.rvs((size, d), random_state=rng) for part in parts])
            which = rng.integers(len(parts), size=(1, size, d))
            cloud = bench.draw(np.take_along_axis(draws, which, 0)[0])
            track = bench.flow(*cloud_moments(cloud))
            return w2(track._make(x[[0, -1]] for x in track).carry(cloud)[-1], bench.optimum)

        return np.array([np.mean([one(size) for _ in range(count)]) for size in sizes])

    figure, (axes,) = canvas()
    control, checks = limit_errors([stats.norm()]), []
    # By the triangle inequality, a finite cloud moves W₂ by about the Gaussian start's own.
    noise = 1.5 * control[-1] ** 0.5
    for k, (name, parts) in enumerate(_LAWS.items()):
        errors, squared = limit_errors(parts), d * _distance_to_normal(parts)
        low, high = paper.limit_error(variances, squared)
        statement = f"{name}: the error tends to σ*²D₀², or lies between the bounds (2.21)"
        limit = f"{low:.4g}" if np.isclose(low, high) else f"{low:.4g} to {high:.4g}"
        measured = f"{errors[-1]:.4g} at N = {sizes[-1]:,}; the limit is {limit}"
        check = holds_if(
            statement, measured, low**0.5 - noise <= errors[-1] ** 0.5 <= high**0.5 + noise
        )
        if check.verdict == "holds" and noise > low**0.5 / 3:
            check = Check(statement, f"{measured}; sampling error hides it at this N", "undecided")
        checks.append(check)
        axes.loglog(sizes, errors, "o-", color=f"C{k}", label=name)
        axes.axhspan(low, high, color=f"C{k}", alpha=0.1)
        axes.hlines([low, high], sizes[0], sizes[-1], f"C{k}", "--", linewidth=1)
    axes.loglog(sizes, control, "o-", color="0.4", label="Gaussian")
    axes.set(xlabel="particles, N", ylabel=r"$W_2^2$(limit cloud, $\rho^*$)")
    axes.set_title("dashed: the limits", fontsize=10)
    legend(axes, loc="lower left")
    method = (
        f"The mean of {count} clouds of each law and size in d = {d}, with independent "
        f"coordinates. D₀ is by quadrature. W₂ may differ from its limit by {noise:.2g}, which is "
        "1.5 times that of a Gaussian start."
    )
    return Finding(method, checks, figure)
