"""Batched multi-start ascent, and the crossing of a level along a ray."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from .._control import frozen
from .landscape import Scalar

Parameters = Float[Array, " p"]


class Round(NamedTuple):
    """The best `starts` so far each take `steps` steps, whose length falls from `rate`.

    `tolerance` is for objectives that are themselves approximate. `momentum` helps along a ridge.
    """

    starts: Any
    steps: Any
    rate: Any = 0.0
    tolerance: Any = 0.0
    momentum: Any = 0.6


# It gives a value, its gradient and any by-products. One step needs no gradient.
Objective = Callable[[Parameters, Round], tuple[Scalar, Parameters, Any]]

POOL = 256
THOROUGH = (Round(POOL, 1), Round(32, 50, 0.4), Round(8, 100, 0.2), Round(8, 60, 0.02))
_DECAY = 0.03


def with_gradient(function: Callable[[Parameters], tuple[Scalar, Any]]) -> Objective:
    """The objective for a function that returns a value and by-products."""

    def objective(x: Parameters, _: Round) -> tuple[Scalar, Parameters, Any]:
        (value, extra), gradient = jax.value_and_grad(function, has_aux=True)(x)
        return value, gradient, extra

    return objective


def maximise(
    objective: Objective,
    pool: Float[Array, "starts p"],
    rounds: Sequence[Round] = THOROUGH,
    width: int = 8,
    niche: Callable[[Any], Float[Array, " k"]] | None = None,
) -> tuple[Scalar, Any]:
    """The greatest value found, or NaN if there is none, and its by-products.

    Starts climb `width` at a time. All rounds share one loop, so `objective` compiles once. `niche`
    maps by-products to a place: a start within 1 of a better one yields to those elsewhere.
    """
    evaluate = jax.jit(jax.vmap(objective, (0, None)))
    plan = jax.tree.map(lambda *column: jnp.array(column), *rounds)
    shapes = evaluate.eval_shape(pool[:width], jax.tree.map(lambda x: x[0], plan))[2]
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    unknown = jnp.full(width, -jnp.inf, float)

    def climb(x: Array, this: Round) -> tuple:
        # Short memories: the gradient is exact, and shrinks by decades on the way up.
        adam = optax.scale_by_adam(b1=this.momentum, b2=0.9, eps=1e-30)

        def step(k: Array, carry: tuple) -> tuple:
            x, state, best = carry
            value, gradient, extra = evaluate(x, this)
            better = jnp.isfinite(value) & (value > best[0])
            best = jax.tree.map(
                lambda new, old: jnp.where(better.reshape(-1, *(1,) * (new.ndim - 1)), new, old),
                (value, x, extra),
                best,
            )
            update, state = adam.update(jnp.where(jnp.isfinite(gradient), gradient, 0), state)
            moved = x + this.rate * _DECAY ** (k / this.steps) * jnp.asarray(update)
            return jnp.where(jnp.isfinite(value)[:, None], moved, (x + best[1]) / 2), state, best

        return lax.fori_loop(0, this.steps, step, (x, adam.init(x), (unknown, x, blank)))[2]

    def play(table: tuple, this: Round) -> tuple[tuple, None]:
        def batch(k: Array, table: tuple) -> tuple:
            found = climb(lax.dynamic_slice_in_dim(table[1], k * width, width), this)
            return jax.tree.map(
                lambda old, new: lax.dynamic_update_slice_in_dim(old, new, k * width, 0),
                table,
                found,
            )

        table = (jnp.full_like(table[0], -jnp.inf), *table[1:])
        table = lax.fori_loop(0, this.starts // width, batch, table)
        rivals = jnp.zeros(len(pool), int)
        if niche is not None:
            places = jax.vmap(niche)(table[2])
            near = jnp.sum((places[:, None] - places[None, :]) ** 2, axis=-1) < 1
            rivals = jnp.sum(near & (table[0][:, None] < table[0][None, :]), axis=1)
        order = jnp.lexsort((-table[0], jnp.where(table[0] > -jnp.inf, rivals, len(pool))))
        return jax.tree.map(lambda x: x[order], table), None

    extras = jax.tree.map(lambda x: jnp.zeros((len(pool), *x.shape[1:]), x.dtype), blank)
    values, _, extras = lax.scan(play, (jnp.zeros(len(pool)), pool, extras), plan)[0]
    best = jnp.where(jnp.isfinite(values[0]), values[0], jnp.nan)
    return best, jax.tree.map(lambda x: x[0], extras)


def crossing(
    excess: Callable[[Parameters, Scalar], Scalar], x: Parameters, guess: Scalar, tolerance: float
) -> Scalar:
    """The s near `guess` at which `excess(x, s)` rises through 0, with its derivative in x.

    It walks until it has a bracket, and then uses the Illinois rule. NaN counts as above.
    """
    fixed = frozen(x)

    def unfinished(carry: tuple) -> Array:
        _, ends, _, last, count = carry
        return ~(abs(last) < tolerance) & (ends[1] - ends[0] > tolerance) & (count < 100)

    def narrow(carry: tuple) -> tuple:
        _, ends, values, last, count = carry
        (low, high), (below, above) = ends, values
        secant = (low * above - high * below) / (above - below)
        s = jnp.where((low < secant) & (secant < high), secant, (low + high) / 2)
        stride = 0.3 * (1 + count)
        s = jnp.where(jnp.isinf(high), low + stride, jnp.where(jnp.isinf(low), high - stride, s))
        s = jnp.where(count == 0, frozen(guess), s)
        value = jnp.arcsinh(jnp.nan_to_num(excess(fixed, s), nan=1e3))
        side = jnp.array([value <= 0, value > 0])
        values = jnp.where(value * last > 0, values / 2, values)
        return s, jnp.where(side, s, ends), jnp.where(side, value, values), value, count + 1

    far = jnp.array([-jnp.inf, jnp.inf])
    s = lax.while_loop(unfinished, narrow, (jnp.zeros(()), far, far, far[1], 0))[0]
    in_x, in_s = jax.grad(excess, (0, 1))(fixed, s)
    return s - jnp.nan_to_num(in_x / in_s, posinf=0, neginf=0) @ (x - fixed)
