"""Sums and multiples of potentials. Each term keeps its own way to its moments."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._inputs import as_array, check_finite
from .._results import RESULTS, InputError, first_failure, raise_if_known, require
from .base import AbstractPotential, Expectations
from .layout import AbstractLayout


class Sum(AbstractPotential):
    """Σₖ scales[k] terms[k]."""

    terms: tuple[AbstractPotential, ...]
    scales: tuple[Float[Array, ""], ...]

    def _total[T](self, part: Callable[[AbstractPotential], T]) -> T:
        def combine(*leaves: Array) -> Array:
            first, *rest = (c * leaf for c, leaf in zip(self.scales, leaves, strict=True))
            return sum(rest, start=first)

        return jax.tree.map(combine, *map(part, self.terms))

    def _bound(self, name: str) -> Float[Array, ""] | None:
        bounds = {id(term): getattr(term, name) for term in self.terms}
        known = all(bound is not None for bound in bounds.values())
        return self._total(lambda term: bounds[id(term)]) if known else None

    @property
    def _inexact(self) -> list[AbstractPotential]:
        return [term for term in self.terms if term.num_levels > 1]

    @property
    def dim(self) -> int:
        return self.terms[0].dim

    @property
    def alpha(self) -> Float[Array, ""] | None:
        return self._bound("alpha")

    @property
    def beta(self) -> Float[Array, ""] | None:
        return self._bound("beta")

    @property
    def layout(self) -> AbstractLayout | None:
        layouts = [term.layout for term in self.terms if term.layout is not None]
        # One that holds constraints knows more than one that holds names alone.
        return min(layouts, key=lambda layout: layout.rearranges, default=None)

    @property
    def log_constant(self) -> Float[Array, ""]:
        return self._total(lambda term: jnp.asarray(term.log_constant))

    @property
    def num_levels(self) -> int:
        return min((term.num_levels for term in self._inexact), default=1)

    @property
    def tolerance(self) -> float:
        return min((term.tolerance for term in self._inexact), default=0.0)

    @property
    def fit_tolerance(self) -> float:
        return min((term.fit_tolerance for term in self._inexact), default=0.0)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        return self._total(lambda term: term(x))

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        return self._total(lambda term: term.expectations(mean, root))

    def whitened(self, mean: Float[Array, " d"], factor: Float[Array, "d d"]) -> Expectations:
        return self._total(lambda term: term.whitened(mean, factor))

    def at_level(self, level: Int[Array, ""]) -> AbstractPotential:
        # Every inexact term moves up with each level, or the gap between two would miss its error.
        top = max(self.num_levels - 1, 1)
        terms = (term.at_level(level * (term.num_levels - 1) // top) for term in self.terms)
        return Sum(tuple(terms), self.scales)

    def check(self) -> RESULTS:
        return first_failure(*map(_check_scale, self.scales), *(t.check() for t in self.terms))


@jax.jit
def _check_scale(factor: Float[Array, ""]) -> RESULTS:
    return first_failure(check_finite(factor), require(factor >= 0, RESULTS.not_positive))


def _as_sum(potential: AbstractPotential) -> Sum:
    return potential if isinstance(potential, Sum) else Sum((potential,), (jnp.ones(()),))


def add(first: AbstractPotential, second: AbstractPotential) -> Sum:
    """first + second."""
    if first.dim != second.dim:
        raise InputError(f"Potentials of dimensions {first.dim} and {second.dim} cannot be added.")
    if first.layout is not None and second.layout is not None:
        for ours, theirs in zip(first.layout.names, second.layout.names, strict=True):
            if ours != theirs:
                raise InputError(f"One term calls a coordinate {ours!r}, and the other {theirs!r}.")
    a, b = _as_sum(first), _as_sum(second)
    return Sum(a.terms + b.terms, a.scales + b.scales)


def scale(potential: AbstractPotential, factor: object) -> Sum:
    """factor × potential."""
    if isinstance(factor, AbstractPotential):
        raise InputError("Potentials do not multiply; add them to multiply their densities.")
    by, whole = as_array(factor, "factor"), _as_sum(potential)
    raise_if_known(_check_scale(by), "factor * potential: ")
    return Sum(whole.terms, tuple(by * c for c in whole.scales))
