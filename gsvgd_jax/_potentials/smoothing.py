"""Gaussian expectations of a smooth loss f and its derivatives, one for each row.

By Stein's identities, E f⁽ᵏ⁾ has the derivative E f⁽ᵏ⁺¹⁾ in the mean and E f⁽ᵏ⁺²⁾ / 2 in the
variance. So no loop over nodes is ever differentiated, and each may be as short as its rows allow.
"""

import functools
from collections.abc import Callable

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

Rows = Float[Array, " n"]
Triple = tuple[Rows, Rows, Rows]
# From the highest order wanted, the means and the variances, to E f, E f′ and so on.
Smoother = Callable[[int, Rows, Rows], tuple[Rows, ...]]

# Gauss–Hermite orders, and the variance up to which each is good to 1e-11 on softplus.
_ORDERS = np.array([3, 4, 6, 8, 12, 18])
_VARIANCES = np.array([6e-4, 4.5e-3, 0.031, 0.08, 0.22, 0.5])


def sum_nodes(
    term: Callable[[Int[Array, ""], Rows], Triple],
    first: Int[ArrayLike, ""],
    last: Int[ArrayLike, ""],
    order: int,
    mean: Rows,
) -> tuple[Rows, ...]:
    """The sums over nodes of `term(node, mean)`, then of its last entry's derivatives in `mean`."""

    def extend(lower: Callable) -> Callable:
        def higher(at: Rows) -> tuple[Rows, ...]:
            values, slopes = jax.jvp(lower, (at,), (jnp.ones_like(at),))
            return *values, slopes[-1]

        return higher

    def add(node: Int[Array, ""], sums: tuple) -> tuple:
        terms: Callable = functools.partial(term, node)
        for _ in range(order - 2):
            terms = extend(terms)
        return tuple(map(jnp.add, sums, terms(mean), strict=True))

    return lax.fori_loop(first, last, add, (jnp.zeros_like(mean),) * (order + 1))


@functools.cache
def _hermite_rules() -> np.ndarray:
    rules = [np.polynomial.hermite_e.hermegauss(order) for order in _ORDERS]
    return np.concatenate([np.column_stack([z, w / w.sum()]) for z, w in rules])


def by_width(
    loss: Callable[[Rows], Triple],
    wide: Smoother,
    margin: float,
    order: int,
    mean: Rows,
    variance: Rows,
) -> tuple[Rows, ...]:
    """The shortest Gauss–Hermite rule that suits `margin` times each variance, or else `wide`."""
    widest = margin * variance.max(initial=0)
    tier = eqxi.unvmap_max(sum((widest > limit).astype(int) for limit in _VARIANCES))

    def narrow() -> tuple[Rows, ...]:
        starts, sd = jnp.asarray(np.cumsum(np.append(0, _ORDERS))), jnp.sqrt(variance)

        def term(node: Int[Array, ""], mean: Rows) -> Triple:
            z, weight = jnp.asarray(_hermite_rules())[node]
            value, slope, curvature = loss(mean + z * sd)
            return weight * value, weight * slope, weight * curvature

        return sum_nodes(term, starts[tier], starts[tier + 1], order, mean)

    return lax.cond(tier < len(_ORDERS), narrow, lambda: wide(order, mean, variance))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def smoothed(smoother: Smoother, order: int, mean: Rows, variance: Rows) -> tuple[Rows, ...]:
    """`smoother(order, mean, variance)`, with derivatives of every order."""
    return smoother(order, mean, variance)


@smoothed.defjvp
def _smoothed_jvp(smoother: Smoother, order: int, primals: tuple, tangents: tuple) -> tuple:
    found, (mean, variance) = smoothed(smoother, order + 2, *primals), tangents
    moved = (found[k + 1] * mean + found[k + 2] / 2 * variance for k in range(order + 1))
    return found[: order + 1], tuple(moved)
