"""A study's replicates as a JAX function, and the pathwise gradient of their mean."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from .._compile import on_cpu, tuned_jit
from .._designs.base import AbstractDesign
from .._designs.draws import as_design
from .._gaussian import Gaussian, as_gaussian
from .._inputs import as_array, as_count
from .._kernels import AbstractKernel
from .._potentials.base import AbstractPotential
from .._potentials.estimators import AbstractEstimator
from .._results import RESULTS, InputError, deliver, first_failure_in
from .._sup.api import Sup, sup_w2_squared
from .._wasserstein.api import DEFAULT_RTOL
from .._wasserstein.engines import Method
from .draws import replicate_keys


def _over(function: Callable, indices: Int[Array, " K"]) -> PyTree:
    """Map over replicates: in turn on a CPU, where solves gain nothing from a batch."""
    return jax.lax.map(function, indices, batch_size=None if on_cpu() else 64)


@tuned_jit
def _replicates(
    potential: AbstractPotential,
    rho0: Gaussian,
    count: int,
    indices: Int[Array, "..."],
    seed: Int[Array, ""],
    design: AbstractDesign,
    options: dict,
) -> Sup:
    def one(index: Int[Array, ""]) -> Sup:
        draws, nodes = replicate_keys(seed, count, index)
        points = design.place(rho0, count, draws)
        return sup_w2_squared(potential, points, rho0, key=nodes, **options, throw=False)

    return one(indices) if indices.ndim == 0 else _over(one, indices)


def replicate_sup(
    V: AbstractPotential,
    rho0: Gaussian,
    n: int,
    replicate: Int[ArrayLike, "..."],
    seed: Int[ArrayLike, ""] = 0,
    *,
    rtol: float = DEFAULT_RTOL,
    method: Method | None = None,
    design: AbstractDesign | None = None,
    kernel: AbstractKernel | None = None,
    step_size: object = None,
    estimator: AbstractEstimator | None = None,
    throw: bool = True,
) -> Sup:
    """The sup of one replicate of a study at size `n`, or of a vector of them, as a JAX function.

    The clouds are those of `study` with the same seed and options. They move with `rho0`, so
    derivatives with respect to it are pathwise. Only `n`, `rtol` and `method` must be static.

    >>> V, rho0 = gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]])
    >>> gs.replicate_sup(V, rho0, 8, jnp.arange(5)).value.shape
    (5,)
    """
    design = as_design(design)
    design.require(n := as_count(n, "n"), as_gaussian(rho0, "rho0").dim)
    indices = jnp.asarray(replicate)
    if indices.ndim > 1 or indices.dtype.kind not in "iu":
        raise InputError("`replicate` must be an integer or a vector of integers.")
    step = None if step_size is None else as_array(step_size, "step_size")
    options = {
        "rtol": rtol,
        "method": method,
        "kernel": kernel,
        "step_size": step,
        "estimator": estimator,
    }
    found = _replicates(V, rho0, n, indices, jnp.asarray(seed), design, options)
    return deliver(found, first_failure_in(found.result), throw)


class SupGradient(NamedTuple):
    """Monte Carlo estimates of E sup W₂² and of its gradient, each with its standard error."""

    value: Float[Array, ""]
    standard_error: Float[Array, ""]
    gradient: PyTree
    gradient_standard_error: PyTree


@tuned_jit
def _gradients(
    model: Callable, params: PyTree, count: int, indices: Array, seed: Array, options: dict
) -> tuple[tuple[Array, RESULTS], PyTree]:
    def one(params: PyTree, index: Int[Array, ""]) -> tuple[Array, RESULTS]:
        potential, rho0 = model(params)
        found = replicate_sup(potential, rho0, count, index, seed, **options, throw=False)
        return found.value, found.result

    return _over(lambda index: eqx.filter_value_and_grad(one, has_aux=True)(params, index), indices)


def expected_sup_gradient(
    model: Callable[[PyTree], tuple[AbstractPotential, Gaussian]],
    params: PyTree,
    n: int,
    replicates: int = 256,
    seed: Int[ArrayLike, ""] = 0,
    **options: object,
) -> SupGradient:
    """E sup W₂² at size `n` for `(V, rho0) = model(params)`, and its gradient in `params`.

    The gradient and its standard error have the structure of `params`. A failed replicate raises.
    `options` are those of `replicate_sup`.

    >>> def model(s):  # The sup is at t = inf, where it is proportional to s.
    ...     return gs.Quadratic([0.0], [[s]]), gs.Gaussian([0.0], [[1.0]])
    >>> found = gs.expected_sup_gradient(model, 50.0, n=64, replicates=20)
    >>> bool(found.gradient > 0)
    True
    """
    params = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, float) else x, params)
    indices = jnp.arange(as_count(replicates, "replicates", 2))
    (values, results), gradients = _gradients(model, params, n, indices, jnp.asarray(seed), options)
    samples = deliver((values, gradients), first_failure_in(results), throw=True)
    means = jax.tree.map(lambda x: x.mean(axis=0), samples)
    errors = jax.tree.map(lambda x: x.std(axis=0, ddof=1) / math.sqrt(replicates), samples)
    return SupGradient(means[0], errors[0], means[1], errors[1])
