"""Conversion of arguments to float64 arrays, and the checks that they share."""

import functools
from collections.abc import Callable
from typing import cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Bool, Float, PRNGKeyArray, PyTree

from ._results import RESULTS, InputError, first_failure, require

# Wide enough for a matrix that was inverted, or stored in float32.
_ASYMMETRY = 1e-6


def require_x64() -> None:
    """Refuse to run in float32, where a stiff flow or a small W₂² is rounding noise."""
    if not jax.config.read("jax_enable_x64"):
        raise InputError(
            "gsvgd_jax needs float64, and JAX's x64 mode is off. Add this line at the top of "
            'your program: jax.config.update("jax_enable_x64", True)'
        )


def as_array(value: object, name: str, *shape: int | str) -> Float[Array, "..."]:
    """`value` as a float64 array. A string in `shape` names an axis of any length."""
    return jnp.asarray(as_operand(value, name, *shape))


def as_operand(value: object, name: str, *shape: int | str) -> Float[Array, "..."]:
    """`as_array` for an argument of a jitted core, which takes in NumPy arrays faster itself."""
    require_x64()
    if not isinstance(value, jax.Array):
        traced = any(isinstance(leaf, Tracer) for leaf in _python_leaves(value))
        try:
            value = jnp.asarray(value) if traced else np.asarray(value)
            if value.dtype.kind in "OSU":
                value = value.astype(float)
        except (TypeError, ValueError) as error:
            raise InputError(f"`{name}` is not a rectangular array of numbers: {error}") from None
    if value.dtype.kind == "c":
        raise InputError(f"`{name}` must be real, but it is complex.")
    if value.ndim != len(shape) or any(
        isinstance(want, int) and want != have
        for want, have in zip(shape, value.shape, strict=True)
    ):
        wanted = str(shape).replace("'", "")
        raise InputError(f"`{name}` must have shape {wanted}, but it has shape {value.shape}.")
    if isinstance(value, np.ndarray):
        return cast(Array, value.astype(float))
    return jnp.asarray(value, dtype=jnp.float64)


def _python_leaves(value: object) -> list[object]:
    return jax.tree.leaves(value) if isinstance(value, list | tuple) else []


def as_count(value: object, name: str, least: int = 1) -> int:
    """`value` as a Python integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"`{name}` must be an integer of at least {least}, not {value!r}.")
    return int(value)


def as_tolerance(value: float, name: str = "rtol", least: float = 1e-12) -> float:
    """`value` as a Python float in [least, 1)."""
    if not least <= value < 1:
        raise InputError(f"`{name}` must be at least {least:g} and below 1, not {value!r}.")
    return float(value)


def require_enough_points(count: int, dim: int) -> None:
    """Refuse a cloud that is too small to span."""
    if count <= dim:
        raise InputError(
            f"N = {count} points cannot span d = {dim} dimensions: the flow needs N >= d + 1 "
            "(Proposition 7.3)."
        )


def as_tree(fn: Callable) -> Callable:
    """A bare function is no valid leaf for jax.jit or jax.grad, so it moves to the structure."""
    return jax.tree_util.Partial(fn) if jax.tree_util.all_leaves([fn]) else fn


def dynamic(value: float | np.ndarray) -> Array:
    """`value` as an argument that a jitted core traces, so that a new one never recompiles."""
    return cast(Array, np.asarray(value))


@functools.lru_cache(64)
def kept(value: float) -> Array:
    """`dynamic` for a setting that recurs: it stays on the device, which spares a copy a call."""
    with jax.ensure_compile_time_eval():
        return jnp.asarray(value, jnp.float64)


def key_or_default(key: PRNGKeyArray | None) -> PRNGKeyArray:
    """A fixed key stands in where the key only scrambles quadrature points."""
    return _fixed_key() if key is None else key


@functools.cache
def _fixed_key() -> PRNGKeyArray:
    with jax.ensure_compile_time_eval():
        return jax.random.key(0)


def count_numbers(tree: PyTree) -> int:
    """How many entries the arrays in `tree` have."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf))


def all_finite(tree: PyTree) -> Bool[Array, ""]:
    """Whether every float in `tree` is finite."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if eqx.is_inexact_array(leaf)]
    return jnp.array([jnp.isfinite(leaf).all() for leaf in leaves], dtype=bool).all()


def check_finite(tree: PyTree) -> RESULTS:
    """Whether `tree` is free of NaN and infinities."""
    return require(all_finite(tree), RESULTS.not_finite)


def check_positive_definite(matrix: Float[Array, "d d"]) -> RESULTS:
    """Whether `matrix` is symmetric positive definite, whatever the units of its axes."""
    scale = jnp.sqrt(jnp.diagonal(matrix))
    unit = matrix / jnp.outer(scale, scale)
    symmetric = jnp.max(jnp.abs(unit - unit.T)) <= _ASYMMETRY
    # A singular matrix often factors, with a pivot that is pure rounding.
    definite = jnp.all(jnp.diagonal(jnp.linalg.cholesky(unit)) ** 2 > 1e-15)
    return first_failure(
        check_finite(matrix), require(symmetric & definite, RESULTS.not_positive_definite)
    )
