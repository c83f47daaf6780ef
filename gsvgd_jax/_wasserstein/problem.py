"""The one problem that every engine solves.

With yᵢ = Lᵀ(xᵢ - x̄) and LLᵀ = Σ, W₂² = |x̄ - μ|² + tr Σ + tr Σ̂ - 2h, where

    h = min over ψ of E maxᵢ(⟨Z, yᵢ⟩ - ψᵢ) + Σᵢ wᵢψᵢ,    Z ~ N(0, I).

The cell of site i is where it attains the maximum. At the optimum its mass is wᵢ.
"""

from typing import NamedTuple

from jaxtyping import Array, Float, Int

from .._results import RESULTS

Scalar = Float[Array, ""]
PerSite = Float[Array, " N"]
Points = Float[Array, "N d"]

# The ψ of a site that takes no part: it wins nowhere.
ABSENT = 1e30


class Matching(NamedTuple):
    """A solution. `moments` holds E[Z; Z in cell i], which is also ∂h/∂yᵢ.

    `effort` tells a later solve of a similar problem how many points to start with.
    """

    h: Scalar
    error: Scalar
    psi: PerSite
    moments: Points
    num_steps: Int[Array, ""]
    result: RESULTS
    effort: Scalar | float = 0.0


class Goal(NamedTuple):
    """The accuracy asked for, where W₂² = offset - 2h."""

    offset: Scalar
    rtol: Scalar

    def budget(self, h: Scalar) -> Scalar:
        """The error that h may have."""
        return self.rtol * (self.offset / 2 - h)


def rounding(offset: Scalar) -> Scalar:
    """The rounding error of offset - 2h."""
    return 4e-15 * offset
