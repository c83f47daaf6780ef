"""Control flow and derivative rules that compose with vmap and with both modes of autodiff."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Float, Int

from ._compile import on_cpu

# For `.at[]`, whose checks of each index can cost more than the access.
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def if_any[T](needed: Bool[Array, ""], compute: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """A branch that stays a branch under vmap: a batch computes if any of its members needs to."""
    return lax.cond(eqxi.unvmap_any(needed), compute, otherwise)


def staged[T](compute: Callable[[], T]) -> T:
    """`compute()`, with what it reads and what it returns held in memory.

    On a CPU, XLA fuses a broadcast with the reshapes and slices around it, and then vectorises none
    of them. It also repeats a fused value for each use. It fuses nothing across a branch.
    """
    if not on_cpu():
        return compute()
    compute = jax.jit(compute)
    blank = functools.partial(jax.tree.map, jnp.zeros_like, compute.eval_shape())
    return lax.cond(lax.optimization_barrier(jnp.array(True)), compute, blank)


def accumulate[T](add: Callable[[Array, T], T], count: Int[Array, ""], zero: T, lanes: int) -> T:
    """The total of `add(index, total)` over `count` indices, of which `lanes` run side by side.

    The last lanes may run past `count`, and must add nothing there. Whole numbers are running
    maxima.
    """
    if lanes == 1:
        return lax.fori_loop(0, count, add, zero)

    def step(turn: Int[Array, ""], totals: T) -> T:
        return jax.vmap(add)(turn * lanes + jnp.arange(lanes), totals)

    zeros = jax.tree.map(lambda x: jnp.broadcast_to(x, (lanes, *x.shape)), zero)
    totals = lax.fori_loop(0, -(-count // lanes), step, zeros)
    return jax.tree.map(lambda x: x.sum(axis=0) if x.dtype.kind == "f" else x.max(axis=0), totals)


def on_host[T](function: Callable[[np.ndarray], T], like: T, x: Array) -> T:
    """`function(x)` in NumPy, whose result has the shapes and types of `like`."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), like)

    def in_place(_: object, outputs: T, x: object) -> None:
        found = function(np.asarray(x))
        jax.tree.map(lambda output, value: np.copyto(np.asarray(output), value), outputs, found)

    # A CPU can lend its buffers, which spares the copies that are most of a small call's time.
    return lax.platform_dependent(
        x,
        cpu=buffer_callback(in_place, shapes, vmap_method="sequential"),
        default=lambda x: jax.pure_callback(
            lambda x: function(np.asarray(x)), shapes, x, vmap_method="sequential"
        ),
    )


def one_at_a_time[T](function: Callable[..., T], *args: object) -> T:
    """`function(*args)`, for each member of a batch in turn. It may close over no traced value."""
    arrays, rest = eqx.partition(args, eqx.is_array)
    return jax.custom_batching.sequential_vmap(lambda a: function(*eqx.combine(a, rest)))(arrays)


def select[T](which: Bool[Array, ""], a: T, b: T) -> T:
    """`a` if `which`, else `b`, leaf by leaf."""
    return jax.tree.map(lambda x, y: jnp.where(which, x, y), a, b)


def frozen[T](tree: T) -> T:
    """`tree` with no derivative."""
    return jax.tree.map(lambda x: lax.stop_gradient(x) if eqx.is_array(x) else x, tree)


def scan_prefix[T](
    step: Callable[[Int[Array, ""], T], T], carry: T, count: Int[Array, ""], limit: int
) -> T:
    """Fold `step` over the first `count` of `limit` indices.

    Unlike a while loop this can be transposed. It skips unused indices a block at a time, and
    stores only carries. Under vmap `step` also runs past `count`, and must do no harm there.
    """
    width = math.isqrt(limit - 1) + 1

    def skipping(body: Callable) -> Callable:
        def guarded(carry: T, indices: Int[Array, "..."]) -> tuple[T, None]:
            wanted = indices.ravel()[0] < count
            return if_any(wanted, lambda: body(indices, carry), lambda: carry), None

        return guarded

    inner = jax.checkpoint(skipping(jax.jit(step)), prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    outer = skipping(jax.jit(lambda indices, carry: lax.scan(inner, carry, indices)[0]))
    blocks = -(-limit // width)
    return lax.scan(outer, carry, jnp.arange(blocks * width).reshape(blocks, width))[0]


def moving_parts[T](primals: T, tangents: T) -> tuple[T, T, T]:
    """Within a custom rule: the primals that move, the others, and the tangents of the first.

    Constants should stay out of a differentiation: a GLM's data would double its cost.
    """
    moving = jax.tree.map(
        lambda t: not isinstance(t, jax.custom_derivatives.SymbolicZero), tangents
    )
    return *eqx.partition(primals, moving), eqx.filter(tangents, moving)


def with_derivative[T](plain: Callable[..., T], smooth: Callable[..., T], *args: object) -> T:
    """`plain(*args)`, except under differentiation, where `smooth(*args)` takes its place.

    Both compute the same thing. Neither may close over a traced value.
    """
    arrays, rest = eqx.partition(args, eqx.is_array)

    @jax.custom_jvp
    def call(arrays: tuple) -> T:
        return plain(*eqx.combine(arrays, rest))

    def rule(primals: tuple, tangents: tuple) -> tuple[T, T]:
        varied, held, moved = moving_parts(primals[0], tangents[0])
        return jax.jvp(lambda varied: smooth(*eqx.combine(varied, held, rest)), (varied,), (moved,))

    call.defjvp(rule, symbolic_zeros=True)
    return call(arrays)


@jax.custom_jvp
def pinned(known: Float[Array, "*s"], same: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """`known`, with every derivative of `same`, whose equal value is then never computed."""
    return known


@pinned.defjvp
def _pinned_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    return pinned(*primals), tangents[1]


@jax.custom_jvp
def envelope(value: Float[Array, "*s"], surrogate: Float[Array, "*s"]) -> Float[Array, "*s"]:
    """`value`, with the first derivative of `surrogate`. A second derivative is refused.

    At an optimum, the objective with its optimiser held fixed has the right first derivative and
    the wrong second one.
    """
    return value


@envelope.defjvp
def _envelope_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    return envelope(*primals), tangents[1] * _first_order_only(primals[1])


@jax.custom_jvp
def _first_order_only(x: Float[Array, "*s"]) -> Float[Array, "*s"]:
    return jnp.ones_like(x)


@_first_order_only.defjvp
def _refuse(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    raise NotImplementedError("W₂² and its sup have first derivatives only.")


@jax.custom_jvp
def no_derivative(by_product: Float[Array, "*s"], value: Float[Array, "*v"]) -> Float[Array, "*s"]:
    """A frozen by-product of computing `value`, whose derivative must not pass for zero.

    Reverse mode raises if it needs that derivative. Forward mode cannot tell, and gives NaN.
    """
    return by_product


@no_derivative.defjvp
def _no_derivative_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    unknown = jnp.broadcast_to(jnp.nan * tangents[1].sum(), primals[0].shape)
    message = "This output has no derivative; only `.value` does."
    return no_derivative(*primals), eqxi.nondifferentiable_backward(unknown, msg=message)
