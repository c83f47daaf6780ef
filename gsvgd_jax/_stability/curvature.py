"""α and β of assumption (2.1), αI ≤ ∇²V ≤ βI: known, given or searched for."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float, PRNGKeyArray

from .._compile import light_jit
from .._gaussian import Gaussian
from .._inputs import as_array
from .._potentials.base import AbstractPotential
from .._results import RESULTS, InputError, first_failure, require
from .landscape import Scalar
from .search import POOL, Parameters, maximise, with_gradient

# In sds of ρ*. An extreme that still changes fourfold between the two has no bound.
_NEAR, _FAR = 1e3, 1e6
_TREND = 4.0
_RUNAWAY = 1e12
_ROUNDING = 1e-9


class Curvature(NamedTuple):
    """α and β, how each is known, and the least and greatest eigenvalue found, if searched for."""

    alpha: Scalar
    beta: Scalar
    kinds: dict[str, str]
    found: Float[Array, " 2"] | None
    points: Float[Array, "2 d"] | None
    result: RESULTS

    def raise_if_broken(self) -> None:
        """Say where (2.1) fails, unless that is still to be computed."""
        if self.found is None or self.points is None or isinstance(self.found, Tracer):
            return
        for k, failure in enumerate((RESULTS.not_strongly_convex, RESULTS.curvature_unbounded)):
            if self.result == failure:
                place = ", ".join(f"{x:.6g}" for x in np.asarray(self.points[k]))
                raise InputError(
                    f"{RESULTS[failure]} At x = [{place}] the Hessian of V has the eigenvalue "
                    f"{float(self.found[k]):.6g}."
                )


@light_jit
def _scan(V: AbstractPotential, around: Gaussian, key: PRNGKeyArray) -> tuple[Array, Array]:
    """The least and the greatest eigenvalue of ∇²V, each near and far, and where they lie."""
    spread = jnp.geomspace(0.3, 10, POOL)[:, None]
    pool, root = spread * jax.random.normal(key, (POOL, V.dim)), around.root

    def search(case: Array) -> tuple[Scalar, Array]:
        sign, reach = case

        def extreme(p: Parameters) -> tuple[Scalar, tuple]:
            x = around.mean + root @ jnp.sinh(jnp.clip(p, -reach, reach))
            value = jnp.linalg.eigvalsh(sign * jax.hessian(V.__call__)(x))[-1]
            return jnp.arcsinh(value * jnp.trace(around.cov)), (sign * value, x)

        best, found = maximise(with_gradient(extreme), pool)
        return found[0] + 0 * best, found[1]

    cases = [(sign, math.asinh(reach)) for sign in (-1, 1) for reach in (_NEAR, _FAR)]
    return jax.lax.map(search, jnp.array(cases))


def _is_known(bound: Scalar | None) -> bool:
    return bound is not None and (isinstance(bound, Tracer) or bool(bound > 0))


def curvature_bounds(
    V: AbstractPotential, alpha: object, beta: object, around: Gaussian, key: PRNGKeyArray
) -> Curvature:
    """The user's bounds, else V's own, else a search's. A search also tests the user's."""
    bounds, kinds = [], {}
    for name, given, side in (("alpha", alpha, "above"), ("beta", beta, "below")):
        own = getattr(V, name) if given is None else as_array(given, name)
        if given is not None and not (isinstance(own, Tracer) or 0 < own < math.inf):
            raise InputError(f"`{name}` must be positive and finite, not {float(own):g}.")
        bounds.append(own if _is_known(own) else None)
        known = "proven bound" if given is None else "given"
        kinds[name] = f"estimate from {side}" if bounds[-1] is None else known
    low, high = bounds
    if set(kinds.values()) == {"proven bound"}:
        return Curvature(
            low, high, kinds, None, None, require(low > 0, RESULTS.not_strongly_convex)
        )

    values, places = _scan(V, around, key)
    picks = jnp.array([jnp.argmin(values[:2]), 2 + jnp.argmax(values[2:])])
    least, most = found = values[picks]
    if high is None:
        typical = jnp.linalg.norm(jnp.linalg.inv(around.cov))
        high, bounded = most, most <= jnp.minimum(_TREND * abs(values[2]), _RUNAWAY * typical)
    else:
        bounded = most <= high * (1 + _ROUNDING)
    if low is None:
        low, convex = least, least > jnp.maximum(values[0] / _TREND, 0)
    else:
        convex = least >= low * (1 - _ROUNDING) - 1e-14 * most
    result = first_failure(
        # Beside a huge eigenvalue, a small negative one may be rounding.
        require(convex | ~(bounded | (least < -1e-14 * most)), RESULTS.not_strongly_convex),
        require(bounded, RESULTS.curvature_unbounded),
    )
    return Curvature(low, high, kinds, found, places[picks], result)
