"""Potentials from NumPyro models."""

import collections
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from .._inputs import require_x64
from .._potentials.function import FunctionPotential
from .._potentials.layout import AbstractLayout, entry_names
from .._results import InputError
from .densities import Shapes, split
from .optional import optional


class _Call(eqx.Module):
    """A model with its arguments. Their arrays are leaves, so new data compile nothing."""

    arrays: list[Array | None]
    rest: tuple = eqx.field(static=True)
    structure: Any = eqx.field(static=True)
    model: Callable = eqx.field(static=True)

    def __call__(self) -> None:
        leaves = eqx.combine(self.arrays, list(self.rest))
        args, kwargs = self.structure.unflatten(leaves)
        self.model(*args, **kwargs)


def _bind(model: Callable, args: tuple, kwargs: dict) -> _Call:
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays, rest = eqx.partition(leaves, _is_data)
    return _Call(jax.tree.map(jnp.asarray, arrays), tuple(rest), structure, model)


def _is_data(leaf: object) -> bool:
    numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    return numeric or isinstance(leaf, jax.Array | float)


def _survey(call: _Call) -> tuple[dict[str, tuple[int, ...]], tuple[str, ...]]:
    """Each latent site's unconstrained shape, and the names of all the sites worth reporting."""
    numpyro, shapes, reported = optional("numpyro"), {}, []

    def origin(site: dict) -> Array | None:
        name = site["name"]
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise InputError(f"The plate {name!r} subsamples, but a potential needs all the data.")
        if site["type"] != "sample" or site["is_observed"]:
            return None
        if site["fn"].support.is_discrete:
            raise InputError(
                f"The site {name!r} is discrete and not observed. A Gaussian cannot describe it: "
                "pass its data, or sum it out."
            )
        transform = numpyro.distributions.biject_to(site["fn"].support)
        return transform(
            jnp.zeros(transform.inverse_shape(site["fn"].shape(site["kwargs"]["sample_shape"])))
        )

    def run(call: _Call) -> None:
        handlers = numpyro.handlers
        model = handlers.substitute(handlers.seed(call, 0), substitute_fn=origin)
        for name, site in handlers.trace(model).get_trace().items():
            latent = site["type"] == "sample" and not site["is_observed"]
            if latent:
                transform = numpyro.distributions.biject_to(site["fn"].support)
                shapes[name] = tuple(transform.inverse_shape(jnp.shape(site["value"])))
            if latent or site["type"] == "deterministic":
                reported.append(name)

    jax.eval_shape(run, call)
    return shapes, tuple(reported)


class _Model(AbstractLayout):
    """A model's latent sites on their unconstrained scales, end to end. Calling it gives V."""

    rearranges: ClassVar[bool] = False

    call: _Call
    sites: tuple[str, ...] = eqx.field(static=True)
    shapes: Shapes = eqx.field(static=True)
    reported: tuple[str, ...] = eqx.field(static=True)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(
            n for site in zip(self.sites, self.shapes, strict=True) for n in entry_names(*site)
        )

    def _arguments(self, x: Float[Array, " d"]) -> tuple:
        seeded = optional("numpyro").handlers.seed(self.call, 0)
        return seeded, (), {}, dict(zip(self.sites, split(x, self.shapes), strict=True))

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return optional("numpyro").infer.util.potential_energy(*self._arguments(x))

    def parameters(self, x: Float[Array, " d"]) -> PyTree:
        constrain = optional("numpyro").infer.util.constrain_fn
        found = constrain(*self._arguments(x), return_deterministic=True)
        # JAX sorts the keys of a plain dict, and would lose the model's order.
        return collections.OrderedDict((name, found[name]) for name in self.reported)


def _potential(call: _Call, rtol: float | None) -> FunctionPotential:
    shapes, reported = _survey(call)
    if not (dim := sum(map(math.prod, shapes.values()))):
        raise InputError("The model has no latent site to fit.")
    layout = _Model(call, tuple(shapes), tuple(shapes.values()), reported)
    return FunctionPotential(layout, dim, rtol=rtol, layout=layout)


def from_numpyro(
    model: Callable, /, *args: object, rtol: float | None = None, **kwargs: object
) -> FunctionPotential:
    """The negative log joint density of `model(*args, **kwargs)`, on the unconstrained scale.

    Constraints are removed by NumPyro's own bijections, with their Jacobians. A `Fit` gives its
    draws and summaries on the original scale, deterministic sites included. `rtol` is
    `FunctionPotential`'s.

    >>> import numpyro, numpyro.distributions as dist
    >>> def model(y):
    ...     sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    ...     numpyro.sample("y", dist.Normal(0.0, sigma), obs=y)
    >>> gs.from_numpyro(model, jnp.array([0.3, -1.2, 0.8])).layout.names
    ('sigma',)
    """
    require_x64()
    if not callable(model):
        raise InputError(f"`model` must be a function, not {type(model).__name__}.")
    call = _bind(model, args, kwargs)
    if all(isinstance(part, Hashable) for part in (model, *call.rest)):
        try:
            return _potential(call, rtol)
        except jax.errors.JAXTypeError, jax.errors.JAXIndexError:
            pass
    # The model reads the values of its data, as in len(np.unique(group)), so they stay constants.
    return _potential(_bind(functools.partial(model, *args, **kwargs), (), {}), rtol)
