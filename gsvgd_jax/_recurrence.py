"""Derivatives of a recurrence that has been solved, at a cost that follows its length.

JAX cannot transpose a loop whose length is traced, and a scan over the longest possible length is
slow to compile and to run. So a first derivative is a linear primitive, with one loop for each
direction. Only higher derivatives go through a scan.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Int, PyTree

from ._control import moving_parts, scan_prefix

Index = Int[Array, ""]
Step = Callable[[PyTree, PyTree, Array, Index], tuple[Array, Array]]
Linear = Callable[[list[Array], list[Array]], list[Array]]


class _Map(NamedTuple):
    """A map `fast(point, vectors)`, linear in the vectors. `smooth` is the same, differentiably."""

    fast: Linear
    smooth: Linear
    shapes: tuple[tuple[int, ...], ...]


def _bind(point: list, vectors: list, ahead: _Map, back: _Map) -> list[Array]:
    return _linear.bind(*point, *vectors, split=len(point), ahead=ahead, back=back)


def _apply(*args: Array, split: int, ahead: _Map, back: _Map) -> list[Array]:
    return ahead.fast(list(args[:split]), list(args[split:]))


def _outputs(*args: Any, split: int, ahead: _Map, back: _Map) -> list:
    return [ShapedArray(shape, jnp.float64) for shape in ahead.shapes]


def _transpose(cotangents: list, *args: Any, split: int, ahead: _Map, back: _Map) -> list:
    found = _bind(list(args[:split]), list(map(ad.instantiate_zeros, cotangents)), back, ahead)
    pairs = zip(args[split:], found, strict=True)
    return [None] * split + [x if ad.is_undefined_primal(arg) else None for arg, x in pairs]


def _jvp(primals: tuple, tangents: tuple, *, split: int, ahead: _Map, back: _Map) -> tuple:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    varied, held = eqx.partition(list(primals), moving)

    def smooth(varied: list) -> list[Array]:
        args = eqx.combine(varied, held)
        return ahead.smooth(args[:split], args[split:])

    return jax.jvp(
        smooth, (varied,), ([t if m else None for t, m in zip(tangents, moving, strict=True)],)
    )


def _batch(args: tuple, axes: tuple, *, split: int, ahead: _Map, back: _Map) -> tuple:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    vectors = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args[split:], axes[split:], strict=True)
    ]

    def mapped(one: _Map) -> _Map:
        fast, smooth = (jax.vmap(f, (list(axes[:split]), 0)) for f in (one.fast, one.smooth))
        return _Map(fast, smooth, tuple((size, *shape) for shape in one.shapes))

    found = _bind(list(args[:split]), vectors, mapped(ahead), mapped(back))
    return found, [0] * len(found)


_linear = Primitive("recurrence_derivative")
_linear.multiple_results = True
_linear.def_impl(_apply)
_linear.def_abstract_eval(_outputs)
mlir.register_lowering(_linear, mlir.lower_fun(_apply))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _jvp
batching.primitive_batchers[_linear] = _batch


class _Linearised(NamedTuple):
    """A recurrence as a function of its moving arrays `varied`; the start is the last of them."""

    step: Callable[..., tuple[Array, Array]]
    varied: list[Array]
    length: Index
    limit: int
    shape: tuple[int, ...]

    def push(self, tangents: list[Array]) -> list[Array]:
        def body(index: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            step = functools.partial(self.step, index=index)
            y, term = jax.jvp(step, (self.varied, self.varied[-1]), (tangents, carry[0]))[1]
            return y, carry[1] + term

        start = tangents[-1], jnp.zeros(self.shape)
        return [lax.fori_loop(0, eqxi.unvmap_max(self.length), body, start)[1]]

    def pull(self, cotangents: list[Array]) -> list[Array]:
        count = eqxi.unvmap_max(self.length)

        def body(done: Index, carry: tuple[list[Array], Array]) -> tuple[list[Array], Array]:
            step = functools.partial(self.step, index=count - 1 - done)
            found, y = jax.vjp(step, self.varied, self.varied[-1])[1]((carry[1], cotangents[0]))
            return list(map(jnp.add, carry[0], found, strict=True)), y

        zeros = list(map(jnp.zeros_like, self.varied))
        found, y = lax.fori_loop(0, count, body, (zeros, zeros[-1]))
        return [*found[:-1], y]

    def _total(self, varied: list[Array]) -> list[Array]:
        def body(index: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            y, term = self.step(varied, carry[0], index)
            return y, carry[1] + term

        start = varied[-1], jnp.zeros(self.shape)
        return [scan_prefix(body, start, self.length, self.limit)[1]]

    def push_smoothly(self, tangents: list[Array]) -> list[Array]:
        return jax.jvp(self._total, (self.varied,), (tangents,))[1]

    def pull_smoothly(self, cotangents: list[Array]) -> list[Array]:
        return jax.vjp(self._total, self.varied)[1](cotangents)[0]


def recurrence_sum(
    step: Step,
    total: Callable[[PyTree, PyTree], Array],
    parameters: PyTree,
    solution: PyTree,
    start: Array,
    count: Index,
    limit: int,
) -> Array:
    """The sum of the first `count` ≤ `limit` terms of y, term = step(parameters, solution, y, k).

    `total(parameters, solution)` is that sum, so the steps run only for its derivatives with
    respect to `parameters` and `start`. `step` reads the value of y from `solution`, and takes only
    derivatives from its argument. Under vmap it also runs past `count`, and must do no harm there.
    Neither function may close over a traced value.
    """
    arrays, rest = eqx.partition(parameters, eqx.is_array)

    @jax.custom_jvp
    def call(arrays: PyTree, start: Array, solution: PyTree, count: Index) -> Array:
        return total(eqx.combine(arrays, rest), solution)

    def rule(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
        value = call(*primals)
        varied, held, moved = moving_parts(primals[0], tangents[0])
        (varied, layout), shape = jax.tree.flatten(varied), value.shape
        point, packing = jax.tree.flatten(([*varied, primals[1]], held, *primals[2:]))

        def at(method: Callable) -> Linear:
            def linear(point: list[Array], vectors: list[Array]) -> list[Array]:
                varied, held, solution, count = packing.unflatten(point)

                def one(varied: list[Array], y: Array, index: Index) -> tuple[Array, Array]:
                    parameters = eqx.combine(layout.unflatten(varied[:-1]), held, rest)
                    return step(parameters, solution, y, index)

                return method(_Linearised(one, varied, count, limit, shape), vectors)

            return linear

        still = isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        vectors = [*jax.tree.leaves(moved), jnp.zeros_like(primals[1]) if still else tangents[1]]
        ahead = _Map(at(_Linearised.push), at(_Linearised.push_smoothly), (shape,))
        shapes = tuple(jnp.shape(vector) for vector in vectors)
        back = _Map(at(_Linearised.pull), at(_Linearised.pull_smoothly), shapes)
        return value, _bind(point, vectors, ahead, back)[0]

    call.defjvp(rule, symbolic_zeros=True)
    return call(arrays, start, solution, count)
