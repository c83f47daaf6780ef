"""Right answers in NumPy and SciPy. They read a potential's arrays, and call none of its code."""

import sys
from pathlib import Path

import numpy as np
from scipy import integrate, linalg, special

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from helpers import product_grid, w2_on_line, whitened_error  # noqa: F401

# Every target here has settled by then.
HORIZON = 80.0


def relative(found, truth):
    """The largest error over the largest entry."""
    return float(np.max(np.abs(np.asarray(found) - truth)) / np.max(np.abs(truth)))


def integrals(V):
    """For a CosineSum, the function from (μ, Σ) to E V, m and Γ."""
    fields = V.precision, V.center, V.amplitudes, V.frequencies, V.phases
    Q, c, a, w, phase = map(np.asarray, fields)

    def at(mean, cov):
        waves = a * np.exp(1j * (w @ mean + phase) - np.sum((w @ cov) * w, axis=1) / 2)
        value = ((mean - c) @ Q @ (mean - c) + np.sum(Q * cov)) / 2 + waves.real.sum()
        return value, Q @ (mean - c) - waves.imag @ w, Q - (w.T * waves.real) @ w

    return at


def velocity(at, mean, root):
    """The rates of change of μ and of B, where BBᵀ = Σ."""
    cov = root @ root.T
    _, m, Gamma = at(mean, cov)
    C = np.eye(len(mean)) - Gamma @ cov - np.outer(m, mean)
    return C @ mean - m, C @ root


def flow(V, mean, cov, ts, rtol=1e-11):
    """μ, Σ and B at the times `ts`, by DOP853. B starts as the Cholesky factor."""
    at, dim, ts = integrals(V), len(mean), np.minimum(ts, HORIZON)

    def field(t, y):
        return np.append(*velocity(at, y[:dim], y[dim:].reshape(dim, dim)))

    start = np.append(mean, np.linalg.cholesky(cov))
    y = integrate.solve_ivp(field, (0, ts[-1]), start, "DOP853", ts, rtol=rtol, atol=rtol).y.T
    root = y[:, dim:].reshape(-1, dim, dim)
    return y[:, :dim], root @ root.mT, root


def particles(V, points, ts, rtol=1e-11):
    centred = np.asarray(points) - (mean := np.asarray(points).mean(axis=0))
    cov = centred.T @ centred / len(centred)
    means, _, roots = flow(V, mean, cov, ts, rtol)
    return means[:, None] + np.linalg.solve(np.linalg.cholesky(cov), centred.T).T @ roots.mT


def curve(V, points, rho, ts):
    """W₂² from a cloud on the line to its mean field."""
    means, _, sds = flow(V, rho.mean, rho.cov, ts)
    states = particles(V, points, ts)[..., 0], means.ravel(), sds.ravel()
    return np.array(list(map(w2_on_line, *states, strict=True)))


def sup(V, points, rho):
    return curve(V, points, rho, np.append(0, np.geomspace(1e-3, HORIZON, 600))).max()


def flat(u, H):
    rows, columns = np.triu_indices(len(u))
    return np.append(u, np.asarray(H)[rows, columns] * np.where(rows == columns, 1, np.sqrt(2)))


def energy_gradient(V, mean, A):
    _, m, Gamma = integrals(V)(mean, A @ A)
    return flat(m, (Gamma @ A + A @ Gamma) / 2 - np.linalg.inv(A))


def flow_field(V, mean, A):
    u, change = velocity(integrals(V), mean, A)
    return flat(u, linalg.solve_sylvester(A, A, change @ A + A @ change.T))


def position(rho):
    """q = (μ, Σ^½)."""
    return np.asarray(rho.mean), linalg.sqrtm(np.asarray(rho.cov))


def slope(function, V, rho, u, H, h=1e-6):
    """The derivative of `function` along (u, H), by central differences."""
    mean, A = position(rho)
    ahead, behind = (function(V, mean + s * np.asarray(u), A + s * np.asarray(H)) for s in (h, -h))
    return (ahead - behind) / (2 * h)


def bures(a, b):
    mean, A = position(a)
    cross = linalg.sqrtm(A @ np.asarray(b.cov) @ A)
    return np.sum((mean - np.asarray(b.mean)) ** 2) + np.trace(
        A @ A + np.asarray(b.cov) - 2 * cross
    )


def logistic_residual(x, y, mean, cov, prior_scale=5.0):
    """‖[LᵀΓL - I | Lᵀm]‖_F for a logistic posterior, which vanishes at ρ*."""
    x, y, mean, root = np.asarray(x), np.asarray(y), np.asarray(mean), np.linalg.cholesky(cov)
    nodes, weights = special.roots_hermitenorm(300)
    weights /= weights.sum()
    p = special.expit((x @ mean)[:, None] + np.linalg.norm(x @ root, axis=1)[:, None] * nodes)
    m = x.T @ (p @ weights - y) + mean / prior_scale**2
    Gamma = (x.T * ((p * (1 - p)) @ weights)) @ x + np.eye(len(mean)) / prior_scale**2
    return float(np.linalg.norm(np.append(root.T @ Gamma @ root - np.eye(len(mean)), root.T @ m)))
