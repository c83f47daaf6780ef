"""Proposition 8.1 and Example 9.1, which are about their own potentials on the line."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy import integrate

from .._flow.system import vector_field
from .._gaussian import Gaussian
from .._mobility import SteinMobility
from .._plots.canvas import canvas, legend
from .._plots.stability import plot_phase_portrait
from .._potentials.base import AbstractPotential
from .._potentials.cosine import CosineSum, cosine_example
from .._stability.api import optimum_of
from .lab import TIMES, Bench, Lab
from .paper import Paper
from .verdicts import Finding, agrees, at_most, exponent, within

_KAPPA, _A, _K = 2.0, 1.0, 1.5


def _g(r: np.ndarray | float) -> np.ndarray:
    """(8.2)."""
    return r * (1 - r**2 * (_KAPPA - _A * np.exp(-((_K * r) ** 2) / 2)))


def no_global_constant(lab: Lab, paper: Paper) -> Finding:
    bench = Bench(CosineSum([[_KAPPA]], [0.0], [_A / _K**2], [[_K]], [0.0]), lab.full, lab.seed)
    end, starts = float(bench.optimum.root[0, 0]) / 2, np.geomspace(1e-1, 1e-8, 1 + lab.count(14))

    def hit(start: float) -> tuple[float, float]:
        """The sd at the time when (8.2) reaches `end`, and its derivative in the start."""
        low, high = np.log([start, end])
        time = integrate.quad(lambda s: np.exp(s) / _g(np.exp(s)), low, high, epsabs=1e-12)[0]
        ts, step = np.linspace(0, time, TIMES), 1e-4 * start
        below, above = (
            bench.flow([0.0], [[(start + s) ** 2]], ts).cov[-1, 0, 0] ** 0.5 for s in (-step, step)
        )
        return (below + above) / 2, (above - below) / (2 * step)

    reached, derivatives = np.array([hit(start) for start in starts]).T
    stated, narrow = paper.scalar_derivative(_g, starts, end), starts < 1e-3
    growth = exponent(starts[narrow], derivatives[narrow])
    checks = [
        agrees("the flow follows (8.2) to r_c", reached / end, 1.0, 1e-6),
        agrees("its derivative is g(r_c) / g(r₀) (8.3)", derivatives / stated, 1.0, 1e-4),
        within("which grows like 1/r₀: exponent", *growth, -1.01, -0.99),
    ]
    figure, (axes,) = canvas()
    axes.loglog(starts, stated, "k--", linewidth=1, label="$g(r_c)\\,/\\,g(r_0)$")
    axes.loglog(starts, derivatives, "o", markersize=4, label="measured")
    axes.set(xlabel="starting sd, $r_0$", ylabel=r"$D_r\phi_t(r_0)$, on reaching $r_c$")
    legend(axes)
    method = (
        f"The potential (8.1) with κ = {_KAPPA:g}, a = {_A:g} and k = {_K:g}, and r_c = r*/2. "
        "Central differences of the flow at a frozen time. "
        f"At r₀ = 1e-8 the derivative is {derivatives[-1]:.6g}."
    )
    return Finding(method, checks, figure)


@eqx.filter_jit
def _computed(V: AbstractPotential, points: Array) -> dict[str, Array]:
    """What the library gives at each (μ, s), with the points along the last axis."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)

    def energy(point: Array) -> Array:
        # By quadrature on V itself, so that no closed form is compared with itself.
        values = jax.vmap(V.__call__)((point[0] + jnp.sqrt(point[1]) * nodes)[:, None])
        return jnp.dot(weights, values) / weights.sum() - jnp.log(point[1]) / 2

    def at(point: Array) -> dict[str, Array]:
        (mean, s), gradient = point, jax.grad(energy)(point)
        spread, drift = vector_field(0.0, jnp.array([[jnp.sqrt(s), mean]]), V)[0]
        rho, units = Gaussian([mean], [[s]]), (([1.0], [[0.0]]), ([0.0], [[1.0]]))
        columns = [SteinMobility().in_covariance(rho, unit) for unit in units]
        return {
            "9.2": jnp.array([gradient[0], 2 * gradient[1] + 1 / s]),
            "9.3": jnp.array([drift, 2 * jnp.sqrt(s) * spread]),
            "9.4": energy(point),
            "9.5": jnp.array([[u[0], H[0, 0]] for u, H in columns]),
            "9.6": jax.hessian(energy)(point),
            "gradient": gradient,
        }

    return jax.vmap(at, out_axes=-1)(points)


def cosine_perturbation(lab: Lab, paper: Paper) -> Finding:
    epsilon = lab.epsilon if 0 < lab.epsilon <= 0.1 else 0.1
    V, rng, count = cosine_example(epsilon), lab.rng(), lab.count(1000)
    mean, s = rng.uniform(-7, 7, count), np.exp(rng.uniform(np.log(0.01), np.log(20), count))
    found = jax.tree.map(np.asarray, _computed(V, jnp.column_stack([mean, s])))
    stated, hessian = paper.example(epsilon, mean, s), found["9.6"]
    optimum = optimum_of(V).gaussian
    centre, variance = float(optimum.mean[0]), float(optimum.cov[0, 0])
    level = paper.example(epsilon, np.array(0.0), np.array(variance))["9.8"]
    descent = -np.einsum("ijk,jk->ik", stated["9.5"], found["gradient"])
    checks = [
        agrees("the moments m and Γ (9.2)", found["9.2"], stated["9.2"], 1e-9),
        agrees("the flow (9.3)", found["9.3"], stated["9.3"], 1e-9),
        agrees("the energy (9.4), plus ε", found["9.4"], stated["9.4"] + epsilon, 1e-9),
        agrees("the mobility (9.5)", found["9.5"], stated["9.5"], 1e-9),
        agrees("the flow is minus that times the gradient (9.5)", found["9.3"], descent, 1e-9),
        agrees("the Hessian (9.6)", hessian, stated["9.6"], 1e-9),
        at_most(
            "the positive bound on its Schur complement (9.7)",
            stated["9.7"],
            np.maximum(hessian[1, 1] - hessian[0, 1] ** 2 / hessian[0, 0], 1e-300),
        ),
        agrees(
            f"the optimum is (0, s*), s* = {variance:.10f} (9.8)", [centre, level], [0, 1], 1e-9
        ),
    ]
    method = (
        f"ε = {epsilon:g}, at {count:,} random points (μ, s). The energy is by Gauss–Hermite "
        "quadrature of V, and its derivatives by autodiff."
    )
    return Finding(method, checks, plot_phase_portrait(V, [0.1, 1.0]))
