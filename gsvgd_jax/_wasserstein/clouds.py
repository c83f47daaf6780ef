"""W₂² between two clouds."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._compile import bulk_jit, on_cpu
from .._control import envelope, frozen
from .._inputs import as_array, as_count, as_tolerance, check_finite, dynamic
from .._results import RESULTS, InputError, blank_unless, deliver, first_failure, require, succeeded
from .api import DEFAULT_RTOL, normalised
from .problem import PerSite, Points, Scalar, rounding
from .with_ott import ott_assignment, ott_plan

MAX_PAIRS = 2**24


class CloudW2(eqx.Module):
    """W₂² as `value`, certainly within `error` of the truth, and a `plan` (N, M) of that cost."""

    value: Scalar
    error: Scalar
    plan: Float[Array, "N M"]
    result: RESULTS


def _host_assignment(cost: Float[Array, "N N"]) -> Float[Array, "N N"]:
    """`ott_assignment` by SciPy, which is many times faster on a CPU."""
    from scipy.optimize import linear_sum_assignment

    def partners(cost: np.ndarray) -> np.ndarray:
        return linear_sum_assignment(np.nan_to_num(cost))[1].astype(np.int32)

    shape = jax.ShapeDtypeStruct(cost.shape[:1], jnp.int32)
    found = jax.pure_callback(partners, shape, cost, vmap_method="sequential")
    return jax.nn.one_hot(found, len(cost), dtype=float) / len(cost)


@bulk_jit
def _between(x: Points, y: Points, a: PerSite | None, b: PerSite | None, rtol: Scalar) -> CloudW2:
    one_to_one = a is None and b is None and len(x) == len(y)
    (a, first), (b, second) = normalised(a, len(x)), normalised(b, len(y))
    valid = first_failure(check_finite((x, y)), first, second)
    # The means' part is known, and would only spoil the precision of the rest.
    shift = jnp.sum((a @ x - b @ y) ** 2)
    x, y = x - (a @ x)[None, :], y - (b @ y)[None, :]
    cost = jnp.sum((x[:, None, :] - y[None, :, :]) ** 2, axis=-1)
    fixed = frozen(jnp.where(succeeded(valid), cost, 0.0))
    # Sinkhorn's plan is never sharp, so a distance near zero is only held to this.
    floor = (1 if one_to_one else 1e6) * rounding(frozen(a @ cost @ b))
    if one_to_one:
        plan, gap, duals = (_host_assignment if on_cpu() else ott_assignment)(fixed), 0.0, 0.0
    else:
        plan, gap, f, g = ott_plan(fixed, *frozen((a, b, rtol, rtol * shift + floor)))
        duals = a @ f + b @ g
    value = shift + jnp.sum(plan * cost)
    accurate = require(gap <= rtol * value + floor, RESULTS.transport_not_converged)
    result = first_failure(valid, accurate)
    outputs = envelope(frozen(value), value + duals), gap + floor, plan
    return CloudW2(*blank_unless(result, outputs), result)


def cloud_w2_squared(
    points: object,
    others: object,
    *,
    weights: object = None,
    other_weights: object = None,
    rtol: float = DEFAULT_RTOL,
    throw: bool = True,
) -> CloudW2:
    """The squared Wasserstein distance between `points` (N, d) and `others` (M, d).

    It is exact for unweighted clouds of one size. Otherwise ott-jax's Sinkhorn ε is lowered until a
    feasible plan and feasible potentials bracket the truth within `rtol`.

    >>> float(gs.cloud_w2_squared([[0.0], [2.0]], [[3.0], [1.0]]).value)
    1.0
    """
    x = as_array(points, "points", "N", "d")
    y = as_array(others, "others", "M", x.shape[1])
    if as_count(len(x), "len(points)") * as_count(len(y), "len(others)") > MAX_PAIRS:
        raise InputError(
            f"Two clouds are limited to N M <= {MAX_PAIRS:,}, not {len(x) * len(y):,}."
        )
    a = None if weights is None else as_array(weights, "weights", len(x))
    b = None if other_weights is None else as_array(other_weights, "other_weights", len(y))
    found = _between(x, y, a, b, dynamic(as_tolerance(rtol)))
    return deliver(found, found.result, throw)
