"""The paper's inequalities as functions. Each broadcasts over its array arguments."""

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from .._fit import fit
from .._inputs import as_array
from .._potentials.base import AbstractPotential
from .._results import InputError
from .constants import Constants

Values = Float[Array, "..."]


def _as_sizes(value: object, name: str) -> Values:
    """An array of any shape, with no negative entry. NaN, as of a failed replicate, passes."""
    array = as_array(value, name, *np.shape(value))  # pyright: ignore
    if not isinstance(array, Tracer) and (np.asarray(array) < 0).any():
        raise InputError(f"`{name}` must not be negative.")
    return array


def _as_constants(constants: object) -> Constants:
    if not isinstance(constants, Constants):
        raise InputError(
            f"Expected the result of stability_constants, not {type(constants).__name__}."
        )
    return constants


def oracle_bound(
    constants: Constants,
    moment_mismatch: object,
    shape_error: object,
    *,
    sharp: bool = True,
    log: bool = False,
) -> Values:
    """The bound (2.10) on sup_t W₂²: 2 S_R² `moment_mismatch` + 2 b_R² `shape_error`.

    The arguments are a study's variables of those names. It holds if both starts lie in K_R.
    `sharp=False` takes the paper's S_R, which overflows unless `log=True` asks for the logarithm.

    >>> found = gs.stability_constants(gs.cosine_example(0.1), 1.0)
    >>> round(float(gs.oracle_bound(found, 0.01, 0.02)), 3)
    0.249
    """
    found, mismatch = _as_constants(constants), _as_sizes(moment_mismatch, "moment_mismatch")
    log_S = found.log_sharp_S_R if sharp else found.log_S_R
    moments = jnp.where(mismatch == 0, -jnp.inf, 2 * log_S + jnp.log(2 * mismatch))
    shape = jnp.log(2 * found.b_R**2 * _as_sizes(shape_error, "shape_error"))
    total = jnp.logaddexp(*jnp.broadcast_arrays(moments, shape))
    return total if log else jnp.exp(total)


def _decay(constants: Constants, ts: object) -> Values:
    """exp(-λ_R t), which is 0 at t = ∞ even where λ_R underflows."""
    return jnp.exp(-jnp.exp(_as_constants(constants).log_lambda_R + jnp.log(_as_sizes(ts, "ts"))))


def energy_decay_bound(constants: Constants, ts: object, gap: object = None) -> Values:
    """The bound (4.13) on F(q_t) - F* at the times `ts`: `gap` exp(-2 α p_R t).

    `gap` is that of the start, at most R, and defaults to R.

    >>> found = gs.stability_constants(gs.cosine_example(0.1), 1.0)
    >>> gs.energy_decay_bound(found, [0.0, 1e4]).round(2).tolist()
    [1.0, 0.13]
    """
    return _decay(constants, ts) ** 2 * (constants.R if gap is None else _as_sizes(gap, "gap"))


def distance_decay_bound(constants: Constants, ts: object) -> Values:
    """The bound (4.14) on ‖q_t - q*‖, and so on W₂(ρ_t, ρ*): √(2R/α) exp(-α p_R t).

    >>> found = gs.stability_constants(gs.cosine_example(0.1), 1.0)
    >>> gs.distance_decay_bound(found, [0.0, 1e4]).round(2).tolist()
    [1.49, 0.54]
    """
    return _decay(constants, ts) * jnp.sqrt(2 * constants.R / constants.alpha)


def lifting_bound(cov: object, shape_error: object) -> tuple[Values, Values]:
    """The bounds (6.12) on W₂² from a cloud to the Gaussian with its own moments.

    They are `shape_error` times the least and the greatest eigenvalue of `cov` (..., d, d).

    >>> [float(side) for side in gs.lifting_bound([[1.0, 0.0], [0.0, 4.0]], 0.5)]
    [0.5, 2.0]
    """
    shape = np.shape(cov)  # pyright: ignore
    side = shape[-1] if shape else "d"
    variances = jnp.linalg.eigvalsh(as_array(cov, "cov", *shape[:-2], side, side))
    least, error = _as_sizes(variances[..., 0], "cov"), _as_sizes(shape_error, "shape_error")
    least, most, error = jnp.broadcast_arrays(least, variances[..., -1], error)
    return least * error, most * error


def floor_bound(V: AbstractPotential, shape_error: object) -> tuple[Values, Values]:
    """The bounds (2.20) on W₂² from the limit cloud to ρ*: `lifting_bound` at Σ*.

    >>> [round(float(side), 6) for side in gs.floor_bound(gs.Quadratic([0.0], [[4.0]]), 0.5)]
    [2.0, 2.0]
    """
    return lifting_bound(fit(V).gaussian.cov, shape_error)
