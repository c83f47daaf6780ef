"""`stability_constants` and `energy_radius`."""

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, PRNGKeyArray

from .._control import select
from .._fit import Fit, fit
from .._flow.cloud import as_cloud, whiten
from .._gaussian import Gaussian, as_gaussian
from .._geometry import energy, unpack
from .._inputs import all_finite, as_array, dynamic, key_or_default
from .._kernels import AbstractKernel, as_kernel
from .._potentials.base import AbstractPotential, as_potential, check_potential
from .._potentials.levels import level_for
from .._results import (
    RESULTS,
    InputError,
    blank_unless,
    deliver,
    first_failure,
    raise_if_known,
    require,
    succeeded,
)
from .constants import Constants
from .curvature import Curvature, curvature_bounds
from .landscape import Landscape, Scalar
from .local import contraction_radius, lipschitz_constant
from .sharp import sharp_search
from .sublevel import extremes, log_scale

MAX_DIM = 16


def optimum_of(V: AbstractPotential, throw: bool = True) -> Fit:
    """ρ*, to the accuracy that a small ellipsoid about it needs."""
    return fit(V, rtol=1e-12, throw=throw)


def _gap(V: AbstractPotential, start: object, least: Scalar, throw: bool) -> Scalar:
    if isinstance(start, Gaussian):
        return energy(V, as_gaussian(start, "start", V.dim), throw=throw) - least
    state, _, spanning = whiten(as_cloud(start, V.dim))
    mean, root = unpack(deliver(blank_unless(spanning, state), spanning, throw))
    return V.expectations(mean, root).value - jnp.linalg.slogdet(root)[1] - least


def energy_radius(V: AbstractPotential, *starts: object, throw: bool = True) -> Scalar:
    """The least R whose sublevel K_R holds every start: the largest of their gaps F - F*.

    A start is a `Gaussian`, or a cloud (N, d), which counts by its mean and covariance.

    >>> V = gs.Quadratic([0.0], [[1.0]])
    >>> round(float(gs.energy_radius(V, gs.Gaussian([1.0], [[1.0]]), [[1.0], [3.0]])), 9)
    2.0
    """
    if not starts:
        raise InputError("`energy_radius` needs at least one Gaussian or cloud.")
    least = optimum_of(as_potential(V), throw).energy
    return jnp.maximum(jnp.array([_gap(V, start, least, throw) for start in starts]).max(), 0)


@eqx.filter_jit
def survey(
    V: AbstractPotential, optimum: Gaussian, R: Scalar, kernel: AbstractKernel | None = None
) -> tuple[Landscape, Scalar]:
    """The landscape, under a rule that suits the wide end of K_R too, and that rule's error."""
    widths = jnp.exp(log_scale(jnp.array([0, jnp.sqrt(2 * R)])))
    levels, errors = jax.lax.map(lambda s: level_for(V, optimum.mean, s * optimum.root), widths)
    rule = V.at_level(levels.max())
    if V.num_levels > 1:
        # q* must be the rest point of this very rule.
        optimum = fit(rule, start=optimum, rtol=1e-12, throw=False).gaussian
    return Landscape(rule, as_kernel(kernel), optimum, V.num_levels == 1), errors.max()


def check_assumptions(
    V: AbstractPotential,
    alpha: object = None,
    beta: object = None,
    key: PRNGKeyArray | None = None,
    throw: bool = True,
) -> tuple[Fit, Gaussian, Curvature]:
    """The fit, ρ* or a stand-in for it, and the bounds of (2.1), which the target must keep."""
    best = optimum_of(V, throw=False)
    # A target with no optimum still deserves to be told where it breaks (2.1).
    standard = Gaussian(jnp.zeros(V.dim), jnp.eye(V.dim))
    optimum = select(succeeded(best.result), best.gaussian, standard)
    curvature = curvature_bounds(V, alpha, beta, optimum, key_or_default(key))
    if throw:
        curvature.raise_if_broken()
        raise_if_known(best.result)
    return best, optimum, curvature


def _as_radius(V: AbstractPotential, R: object, throw: bool) -> Scalar:
    if isinstance(R, Gaussian | list | tuple) or getattr(R, "ndim", 0) > 0:
        return energy_radius(V, R, throw=throw)
    radius = as_array(R, "R")
    if throw and not isinstance(radius, Tracer) and not 0 <= radius < jnp.inf:
        raise InputError(f"{RESULTS[RESULTS.bad_radius][:-1]}, but it is {float(radius):g}.")
    return radius


def _member(tree: tuple[Array, Array], k: int) -> tuple[Array, Array]:
    return tree[0][k], tree[1][k]


def stability_constants(
    V: AbstractPotential,
    R: object = 1.0,
    *,
    key: PRNGKeyArray | None = None,
    kernel: AbstractKernel | None = None,
    alpha: object = None,
    beta: object = None,
    throw: bool = True,
) -> Constants:
    """The paper's constants on K_R = {F - F* ≤ R}, beside the sharp ones, as `Constants`.

    `R` is a number, or a `Gaussian` or cloud (N, d) whose own gap is used. `alpha` and `beta` bound
    ∇²V; they default to V's own, or else to a search's estimates. A target that breaks (2.1) is
    refused, with the point where it does. Each supremum comes from a multi-start search, typically
    within 1e-3 and never proven; `key` draws the starts. The dimension is at most 16. The call
    composes with `jit` and `vmap`, and has no derivative. With a `kernel`, the constants are those
    of its flow, and its own bound on the mobility replaces (4.12).

    >>> found = gs.stability_constants(gs.cosine_example(0.1), 1.0)
    >>> round(float(found.log_S_R), -3), round(float(found.sharp_S_R), 2)
    (493000.0, 1.78)
    """
    if as_potential(V).dim > MAX_DIM:
        raise InputError(f"The stability constants are limited to d <= {MAX_DIM}, but d = {V.dim}.")
    if throw:
        raise_if_known(check_potential(V), "The potential: ")
    gap, keys = _as_radius(V, R, throw), jax.random.split(key_or_default(key), 6)
    kernel, message = as_kernel(kernel), "stability_constants has no derivative."
    V, gap, moving = eqxi.nondifferentiable((V, gap, kernel), msg=message)
    best, optimum, curvature = check_assumptions(V, alpha, beta, keys[0], throw)
    sound = require((gap >= 0) & jnp.isfinite(gap), RESULTS.bad_radius)
    valid = first_failure(curvature.result, best.result, sound, kernel.check())
    radius = jnp.where(succeeded(valid), gap, 0.0)
    land, error = survey(V, optimum, radius, moving)
    valid = first_failure(valid, require(error <= V.tolerance, RESULTS.quadrature_inaccurate))
    if throw:
        raise_if_known(valid)
    (M, log_inverse_a, b), corners = extremes(land, radius, keys[1])
    rho, edge = contraction_radius(land, keys[2])
    ell, steepest = lipschitz_constant(land, M, -log_inverse_a, b, keys[3])
    stretch, (worst, time, direction, beyond) = sharp_search(
        land, radius, rho, keys[4], dynamic(False)
    )
    entry, (latest, _, _, later) = sharp_search(land, radius, rho, keys[5], dynamic(True))

    attained: dict = {name: _member(corners, k) for k, name in enumerate(("M_R", "a_R", "b_R"))}
    attained |= {"rho": edge, "ell_R": steepest, "sharp_S_R": worst, "sharp_T_R": latest}
    if curvature.points is not None:
        attained |= {"alpha": curvature.points[0], "beta": curvature.points[1]}
    figures = {
        "alpha": curvature.alpha,
        "beta": curvature.beta,
        "H_star": land.hessian,
        "kappa_star": land.kappa,
        "slowest_rate": land.slowest_rate,
        "M_R": jnp.where(M > 1e-149, M, 0 * M),
        "log_a_R": -log_inverse_a,
        "b_R": b,
        "log_p_R": kernel.log_least_mobility(M, -log_inverse_a, b),
        "rho": rho,
        "ell_R": ell,
        # Dφ₀ is the identity.
        "log_sharp_S_R": jnp.maximum(stretch, 0),
        "sharp_time": jnp.where(stretch > 0, time, 0),
        "sharp_direction": direction,
        "sharp_T_R": entry,
    }
    result = first_failure(valid, require(all_finite(figures), RESULTS.constants_not_found))
    found = Constants(
        R=gap,
        optimum=best.gaussian,
        extrapolated={"sharp_S_R": beyond > 0, "sharp_T_R": later > 0},
        attained=attained,
        quadrature_error=error,
        result=result,
        curvature_kinds=tuple(curvature.kinds.items()),
        **blank_unless(result, figures),
    )
    return deliver(found, result, throw)
