"""What the rest of the library asks of a potential."""

import abc
from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Float, Int

from .._inputs import check_finite, require_x64
from .._results import RESULTS, InputError


class Expectations(NamedTuple):
    """E V, m = E ∇V and Γ = E ∇²V under one Gaussian."""

    value: Float[Array, ""]
    gradient: Float[Array, " d"]
    hessian: Float[Array, "d d"]


class AbstractPotential(eqx.Module):
    """The V of a target exp(-V). A subclass gives `dim`, `__call__` and `expectations`."""

    @property
    @abc.abstractmethod
    def dim(self) -> int:
        """The dimension d."""

    @abc.abstractmethod
    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        """V(x)."""

    @abc.abstractmethod
    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        """E V, m and Γ under N(mean, root rootᵀ). `root` is any square root."""

    @property
    def alpha(self) -> Float[Array, ""] | None:
        """A proven α with αI ≤ ∇²V everywhere, or None if none is known."""
        return None

    @property
    def beta(self) -> Float[Array, ""] | None:
        """A proven β with ∇²V ≤ βI everywhere, or None if none is known."""
        return None

    @property
    def num_levels(self) -> int:
        """How many quadrature rules there are, from coarse to fine; 1 if moments are exact."""
        return 1

    @property
    def tolerance(self) -> float:
        """The quadrature error that the choice of level aims for."""
        return 0.0

    def at_level(self, level: Int[Array, ""]) -> "AbstractPotential":
        """This potential, ready for a solver's many calls: one fixed rule, and no set-up left."""
        return self

    def check(self) -> RESULTS:
        """Whether the parameters make sense. Traced ones have not been checked yet."""
        return check_finite(self)


@eqx.filter_jit
def check_potential(potential: AbstractPotential) -> RESULTS:
    """`potential.check()`, compiled as one piece."""
    return potential.check()


def as_potential(potential: object) -> AbstractPotential:
    """`potential` itself, once it is known to be one."""
    require_x64()
    if not isinstance(potential, AbstractPotential):
        raise InputError(
            f"Expected a potential, not {type(potential).__name__}. Wrap a plain function as "
            "FunctionPotential(fn, dim)."
        )
    return potential
