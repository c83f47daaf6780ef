"""Status codes, and how a failed one reaches the caller."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Int


class InputError(ValueError):
    """The arguments do not describe a problem that has an answer."""


class SolverError(RuntimeError):
    """The problem is well formed, but the answer could not be had to the accuracy asked for."""


class RESULTS(eqx.Enumeration):
    """The status of a computation. `RESULTS[status]` is its message."""

    successful = ""
    not_finite = "An input holds NaN or an infinity."
    not_positive_definite = "A covariance or precision is not symmetric positive definite."
    not_positive = "A scale is not positive."
    bad_response = "The response does not suit the GLM's family."
    bad_times = "`ts` must increase and be non-negative, with no NaN; only its last may be inf."
    past_horizon = "A flow cannot be evaluated past the last time that it was solved for."
    bad_weights = "`weights` must be non-negative, with a positive sum."
    bad_nu = "`nu` must lie between 0 and 1."
    bad_step_size = "`step_size` must be positive and finite."
    not_spanning = (
        "The points do not span the space: they lie in a hyperplane, so their covariance is "
        "singular and the flow is not defined (Proposition 7.3)."
    )
    overflow = (
        "The Gaussian expectations of the potential overflow or are NaN at the start. If V grows "
        "fast, as a Poisson model on raw features does, use a narrower start; otherwise check "
        "that V is finite everywhere."
    )
    flow_stalled = (
        "The flow's step size fell to nothing: the expectations stopped being finite or smooth. "
        "The target may be improper, or V may not be finite everywhere."
    )
    flow_max_steps = (
        "The flow ran out of steps. If the target is improper it has no limit; otherwise raise "
        "`max_steps`."
    )
    euler_unstable = (
        "`step_size` is too large to be stable: a step raised the energy, or turned the cloud "
        "inside out. It must be below 2 over the flow's fastest rate, all along the way."
    )
    euler_max_steps = (
        "Euler's method ran out of steps before the last time, or before it settled. Take a larger "
        "`step_size`, or raise `max_steps` where the call has it."
    )
    literal_unsuited = (
        "The literal particle system needs finite times and a target that is not stiff; use "
        "solve_particles."
    )
    quadrature_inaccurate = (
        "The finest quadrature rule cannot integrate this potential to the accuracy asked "
        "for. Loosen `rtol`, use a narrower start, or use a potential with exact moments."
    )
    fit_unbounded = "The energy has no minimum: exp(-V) is improper, or V is not bounded below."
    fit_not_converged = (
        "The search for the optimal Gaussian did not converge within `max_steps`. Raise it, "
        "unless the target is improper. With `throw=False`, `.last` holds the last iterate, and "
        "can be the next `start`."
    )
    fit_no_start = (
        "V or its gradient is NaN or infinite at every start that was tried. Check the model's "
        "data for NaN, or pass a `start` where the density is positive."
    )
    fit_off_support = (
        "The search for the optimal Gaussian met a region where V or its gradient is not finite. "
        "A Gaussian has mass everywhere, so write a constrained parameter on an unconstrained "
        "scale, as `from_numpyro` does. With `throw=False`, `.last` holds the last iterate."
    )
    fit_stalled = (
        "The search for the optimal Gaussian did not converge: no step lowers the energy. "
        "Either the target is improper, or V has jumps, a wrong gradient or too much rounding "
        "error. With `throw=False`, `.last` holds the last iterate."
    )
    transport_not_converged = "The transport solver did not converge for this cloud."
    transport_too_costly = (
        "Sampling cannot reach this `rtol` within its budget of points. Loosen `rtol`; exact "
        "values exist only for d <= 3."
    )
    sup_not_converged = "The search over time did not reach `rtol`. Loosen it."
    bad_radius = "The energy gap R must be finite and not negative."
    not_strongly_convex = (
        "The target breaks assumption (2.1): its Hessian has no positive lower bound, or falls "
        "below the given `alpha`."
    )
    curvature_unbounded = (
        "The target breaks assumption (2.1): its Hessian has no upper bound, or exceeds the given "
        "`beta`."
    )
    constants_not_found = (
        "A search for a stability constant found no point at which it could be evaluated: the "
        "flow is too stiff there, or the expectations are not finite. Try a smaller R."
    )


# A stored study records a status by name, so the order here is free to change.
NAMES = tuple(name for name, item in vars(RESULTS)["_name_to_item"].items())
_BAD_INPUT = NAMES[1 : NAMES.index("overflow")]


def require(holds: Bool[ArrayLike, ""], otherwise: RESULTS) -> RESULTS:
    """Success where `holds`, and `otherwise` where it does not."""
    return RESULTS.where(holds, RESULTS.successful, otherwise)


def succeeded(result: RESULTS) -> Bool[Array, "..."]:
    """Whether `result` is a success."""
    return jnp.asarray(result == RESULTS.successful)


def first_failure(*results: RESULTS) -> RESULTS:
    """The first of `results` that is not a success, since later ones follow from it."""
    first = results[-1]
    for result in reversed(results[:-1]):
        first = RESULTS.where(succeeded(result), first, result)
    return first


def first_failure_in(results: RESULTS) -> RESULTS:
    """The first failure in a batch of results, or a success."""
    first = jnp.argmin(succeeded(results).ravel())
    return jax.tree.map(lambda codes: codes.ravel()[first], results)


def code(result: RESULTS) -> Int[Array, "..."]:
    """The position of `result` in `NAMES`."""
    return jax.tree.leaves(result)[0]


def blank_unless[T](result: RESULTS, tree: T) -> T:
    """Turn the floats in `tree` to NaN on failure. A product, so that derivatives are NaN too."""
    factor = jnp.where(succeeded(result), 1.0, jnp.nan)
    return jax.tree.map(lambda x: x * factor if eqx.is_inexact_array(x) else x, tree)


def raise_if_known(result: RESULTS, subject: str = "") -> None:
    """Raise for a failure. A traced status is not known yet, and passes."""
    position = code(result)
    if not isinstance(position, Tracer) and (name := NAMES[int(position)]) != "successful":
        kind = InputError if name in _BAD_INPUT else SolverError
        raise kind(subject + RESULTS[result])


def deliver[T](value: T, result: RESULTS, throw: bool) -> T:
    """Return `value`; with `throw`, a failure raises now, or at run time if it is traced."""
    if throw and isinstance(code(result), Tracer):
        return result.error_if(value, ~succeeded(result))
    if throw:
        raise_if_known(result)
    return value
