"""Sums of a user's function over one level of a ladder of rules."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Int

from .._control import scan_prefix, with_derivative
from .._inputs import as_tree
from .._results import InputError
from .rules import Ladder, ladder


def as_scalar_function(fn: object, name: str, *sizes: int | tuple[()]) -> Callable:
    """`fn` as a pytree, once it is known to map arguments of these shapes to a scalar."""
    if not callable(fn):
        raise InputError(f"{name} must be a function, not {type(fn).__name__}.")
    points = [jax.ShapeDtypeStruct((n,) if n else (), jnp.float64) for n in sizes]
    traced, shape = jax.make_jaxpr(lambda *x: fn(*x), return_shape=True)(*points)
    if getattr(shape, "shape", None) != ():
        given = " and ".join(str(point.shape) for point in points)
        raise InputError(f"{name} must map shape {given} to a scalar, but it returns {shape}.")
    # Derivative rules see only a module's leaves, so traced values in a closure become leaves.
    leaves = {id(leaf) for leaf in jax.tree.leaves(fn)}
    if any(isinstance(c, Tracer) and id(c) not in leaves for c in traced.consts):
        return eqx.filter_closure_convert(lambda *x: fn(*x), *map(jnp.zeros_like, points))
    return as_tree(fn)


def sum_over_rule[T](
    terms: Callable[..., T],
    dim: int,
    level: Int[Array, ""],
    zero: T,
    *args: object,
    rules: Ladder | None = None,
) -> T:
    """The sum of `terms(nodes, weights, *args)` over the chunks of one rule for N(0, I).

    `terms` may not close over a traced value. `rules` is `ladder(dim)`, if the caller holds it.
    """

    def summand(level: Int[Array, ""], given: tuple) -> tuple[Callable, Int[Array, ""]]:
        rules, args = given
        nodes, weights, starts = map(jnp.asarray, rules or ladder(dim))
        first = starts[level]
        count = starts[level + 1] - first

        def add(index: Int[Array, ""], sums: T) -> T:
            chunk = first + jnp.minimum(index, count - 1)
            z, w = nodes[chunk], weights[chunk] * (index < count)
            found = terms(jnp.concatenate([z, -z]), jnp.concatenate([w, w]), *args)
            return jax.tree.map(jnp.add, sums, found)

        return add, count

    def plain(level: Int[Array, ""], zero: T, given: tuple) -> T:
        add, count = summand(level, given)
        return lax.fori_loop(0, count, add, zero)

    def smooth(level: Int[Array, ""], zero: T, given: tuple) -> T:
        add, count = summand(level, given)
        starts = ladder(dim).starts
        longest = int(starts[-1] - starts[-2])
        return scan_prefix(add, zero, count, longest)

    return with_derivative(plain, smooth, level, zero, (rules, args))
