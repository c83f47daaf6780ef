"""What the rest of the library asks of a potential."""

import abc
from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float, Int

from .._compile import light_jit
from .._inputs import as_array, check_finite, require_x64
from .._linalg import matmul, matvec, symmetrise
from .._results import RESULTS, InputError
from .layout import AbstractLayout


class Expectations(NamedTuple):
    """E V, m = E ∇V and Γ = E ∇²V under one Gaussian."""

    value: Float[Array, ""]
    gradient: Float[Array, " d"]
    hessian: Float[Array, "d d"]


class AbstractPotential(eqx.Module):
    """The V of a target exp(-V). A subclass gives `dim`, `__call__` and `expectations`.

    Potentials add, and scale by a non-negative number: `V + 0.5 * W`.
    """

    # NumPy's scalars then leave a product to `__rmul__`.
    __array_ufunc__ = None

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

    def whitened(self, mean: Float[Array, " d"], factor: Float[Array, "d d"]) -> Expectations:
        """E V, Lᵀm and LᵀΓL, for the lower Cholesky factor L.

        Forming Γ squares the condition number, so a potential that can avoid it overrides this.
        """
        value, m, gamma = self.expectations(mean, factor)
        curvature = symmetrise(matmul(factor.T, matmul(gamma, factor)))
        return Expectations(value, matvec(factor.T, m), curvature)

    @property
    def layout(self) -> AbstractLayout | None:
        """The names and constraints of the coordinates, or None if they have none."""
        return None

    @property
    def log_constant(self) -> Float[ArrayLike, ""]:
        """The c for which exp(c - V) is the model's joint density. The ELBO includes it."""
        return 0.0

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

    @property
    def fit_tolerance(self) -> float:
        """The quadrature error, in each dimension, that `fit` settles for on the finest rule."""
        return self.tolerance

    def at_level(self, level: Int[Array, ""]) -> AbstractPotential:
        """This potential, ready for a solver's many calls: one fixed rule, and no set-up left."""
        return self

    def check(self) -> RESULTS:
        """Whether the parameters make sense. Traced ones have not been checked yet."""
        return check_finite(self)

    def __add__(self, other: object) -> AbstractPotential:
        from .sums import add

        # The built-in `sum` starts from 0.
        return self if isinstance(other, int) and other == 0 else add(self, as_potential(other))

    def __radd__(self, other: object) -> AbstractPotential:
        return self + other

    def __mul__(self, factor: object) -> AbstractPotential:
        from .sums import scale

        return scale(self, factor)

    def __rmul__(self, factor: object) -> AbstractPotential:
        return self * factor

    def __truediv__(self, divisor: object) -> AbstractPotential:
        return self * (1 / as_array(divisor, "divisor"))


@light_jit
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
