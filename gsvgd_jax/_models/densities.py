"""Potentials from log densities over pytrees."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._inputs import as_array, as_tree
from .._potentials.function import FunctionPotential
from .._potentials.layout import AbstractLayout, entry_names, named_leaves
from .._results import InputError

Shapes = tuple[tuple[int, ...], ...]


def split(x: Float[Array, " d"], shapes: Shapes) -> list[Array]:
    """`x` cut into arrays of these shapes."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    return [part.reshape(s) for part, s in zip(jnp.split(x, ends[:-1]), shapes, strict=True)]


class _Tree(AbstractLayout):
    """The leaves of a pytree, end to end, in the order of `ravel_pytree`."""

    position: Float[Array, " d"]
    structure: jax.tree_util.PyTreeDef = eqx.field(static=True)  # pyright: ignore[reportInvalidTypeForm]
    shapes: Shapes = eqx.field(static=True)

    @property
    def names(self) -> tuple[str, ...]:
        shapes = named_leaves(self.structure.unflatten(map(np.empty, self.shapes)))
        return tuple(n for name, leaf in shapes.items() for n in entry_names(name, leaf.shape))

    @property
    def guess(self) -> Float[Array, " d"]:
        return self.position

    def parameters(self, x: Float[Array, " d"]) -> PyTree:
        return self.structure.unflatten(split(x, self.shapes))


class _Negated(eqx.Module):
    logdensity: Callable
    layout: _Tree

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return -self.logdensity(self.layout.parameters(x))


def from_logdensity(
    logdensity_fn: Callable[[PyTree], Array], position: PyTree, *, rtol: float | None = None
) -> FunctionPotential:
    """The potential -logdensity_fn(parameters), for parameters shaped like the pytree `position`.

    This is BlackJAX's convention: every parameter ranges over the whole line. `fit` starts from
    `position`, and names its results by their paths. `rtol` is `FunctionPotential`'s.

    >>> def logdensity(p):
    ...     return -((p["a"] - 1) ** 2) / 2 - jnp.sum((p["b"] - p["a"]) ** 2) / 2
    >>> V = gs.from_logdensity(logdensity, {"a": 0.0, "b": jnp.zeros(2)})
    >>> V.layout.names, float(V([1.0, 1.0, 3.0]))
    (('a', 'b[0]', 'b[1]'), 2.0)
    """
    if not callable(logdensity_fn):
        raise InputError(f"`logdensity_fn` must be a function, not {type(logdensity_fn).__name__}.")
    leaves, structure = jax.tree.flatten(position)
    arrays = [as_array(leaf, "position", *np.shape(leaf)) for leaf in leaves]
    if not sum(array.size for array in arrays):
        raise InputError("`position` holds no parameters.")
    flat = jnp.concatenate(arrays, axis=None)
    layout = _Tree(flat, structure, tuple(array.shape for array in arrays))
    fn = _Negated(as_tree(logdensity_fn), layout)
    return FunctionPotential(fn, len(flat), rtol=rtol, layout=layout)
