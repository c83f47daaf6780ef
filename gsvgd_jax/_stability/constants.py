"""The stability constants as one result. Those that follow from others are computed on demand."""

import equinox as eqx
import jax.numpy as jnp
from jax.core import Tracer
from jaxtyping import Array

from .._gaussian import Gaussian
from .._operators import Flat
from .._results import RESULTS
from .landscape import Operator, Scalar

_EXACT, _BELOW, _ABOVE = "exact", "estimate from below", "estimate from above"
_EXTRAPOLATED = "estimate, extrapolated in the narrowest width"

# Each figure's meaning, and how it is known. A search can only fall short of a supremum, and each
# formula is monotone in what it is built from.
FIGURES = {
    "R": ("the energy gap of K_R", _EXACT),
    "alpha": ("lower bound on the Hessian of V", ""),
    "beta": ("upper bound on the Hessian of V", ""),
    "cond_H_star": ("condition number of H*", _EXACT),
    "kappa_star": ("least eigenvalue of P* times that of H*", _EXACT),
    "slowest_rate": ("the true slowest rate of Df(q*)", _EXACT),
    "kappa_R": ("Lemma 5.1's eventual rate", _EXACT),
    "M_R": ("largest |mean| in K_R", _BELOW),
    "a_R": ("least sd in K_R", _ABOVE),
    "b_R": ("largest sd in K_R", _BELOW),
    "p_R": ("lower bound on the mobility; (4.12) for K1", _ABOVE),
    "lambda_R": ("the proven rate, alpha p_R", _ABOVE),
    "rho": ("radius of the contracting ellipsoid (5.3)", _ABOVE),
    "T_R": ("the paper's time to enter half of it (5.6)", _BELOW),
    "sharp_T_R": ("the latest true entry", _BELOW),
    "ell_R": ("sup of |Df| over the box C_R", _BELOW),
    "log_S_R": ("log of the paper's S_R (5.8)", _BELOW),
    "log_D_R": ("log of Lemma 5.1's D_R", _BELOW),
    "sharp_S_R": ("the least valid S_R", _BELOW),
}
# The field that keeps a figure's logarithm, for when the figure itself leaves float64.
LOGARITHMS = {
    "a_R": "log_a_R",
    "p_R": "log_p_R",
    "lambda_R": "log_lambda_R",
    "T_R": "log_T_R",
    "log_S_R": "log_log_S_R",
    "log_D_R": "log_log_S_R",
    "sharp_S_R": "log_sharp_S_R",
}


def _exponential_of(name: str) -> property:
    return property(lambda self: jnp.exp(getattr(self, name)), doc=f"exp({name}).")


class Constants(eqx.Module):
    """The constants of one target on one sublevel K_R; `print` shows them as a table.

    `kinds` says of each whether it is exact, a proven bound, given, or a search's estimate and from
    which side. `attained` maps each searched figure to the `(mean, cov)` that attains it, or for α
    and β to the point x. `sharp_S_R` is attained at `sharp_time`, along `sharp_direction` (n,).
    `H_star` is (n, n); both are in the coordinates of `to_flat`.

    A figure that can leave float64 has a finite logarithm: `log_a_R`, `log_p_R`, `log_lambda_R`,
    `log_T_R`, `log_log_S_R` and `log_sharp_S_R`.
    """

    R: Scalar
    optimum: Gaussian
    alpha: Scalar
    beta: Scalar
    H_star: Operator
    kappa_star: Scalar
    slowest_rate: Scalar
    M_R: Scalar
    log_a_R: Scalar
    b_R: Scalar
    log_p_R: Scalar
    rho: Scalar
    ell_R: Scalar
    log_sharp_S_R: Scalar
    sharp_time: Scalar
    sharp_direction: Flat
    sharp_T_R: Scalar
    extrapolated: dict[str, Array]
    attained: dict[str, tuple[Array, Array] | Array]
    quadrature_error: Scalar
    result: RESULTS
    curvature_kinds: tuple[tuple[str, str], ...] = eqx.field(static=True)

    a_R = _exponential_of("log_a_R")
    p_R = _exponential_of("log_p_R")
    lambda_R = _exponential_of("log_lambda_R")
    T_R = _exponential_of("log_T_R")
    log_S_R = _exponential_of("log_log_S_R")
    log_D_R = _exponential_of("log_log_S_R")
    sharp_S_R = _exponential_of("log_sharp_S_R")

    @property
    def cond_H_star(self) -> Scalar:
        """λ_max(H*) / λ_min(H*)."""
        return jnp.linalg.cond(self.H_star)

    @property
    def kappa_R(self) -> Scalar:
        """κ* / 2."""
        return self.kappa_star / 2

    @property
    def log_lambda_R(self) -> Scalar:
        """log(α p_R)."""
        return jnp.log(self.alpha) + self.log_p_R

    @property
    def log_T_R(self) -> Scalar:
        """The logarithm of (5.6); -inf if K_R lies in the half-radius ellipsoid already."""
        stiffest = jnp.linalg.eigvalsh(self.H_star)[..., -1]
        folds = jnp.maximum(jnp.log(8 * stiffest * self.R / (self.alpha * self.rho**2)), 0)
        return jnp.log(folds / 2) - self.log_lambda_R

    @property
    def log_log_S_R(self) -> Scalar:
        """log log S_R, where S_R = √cond(H*) exp(ℓ_R T_R)."""
        local = jnp.log(jnp.log(self.cond_H_star) / 2)
        return jnp.logaddexp(local, jnp.log(self.ell_R) + self.log_T_R)

    @property
    def kinds(self) -> dict[str, str]:
        """How each figure is known."""
        kinds = {name: kind for name, (_, kind) in FIGURES.items()} | dict(self.curvature_kinds)
        return kinds | {name: _EXTRAPOLATED for name, far in self.extrapolated.items() if far.any()}

    def text(self, name: str) -> str:
        """One figure in print, as a power of e if it has left float64."""
        value = float(getattr(self, name))
        log = float(getattr(self, LOGARITHMS[name])) if name in LOGARITHMS else 0.0
        return f"e^{log:.6g}" if 700 < abs(log) < float("inf") else f"{value:.6g}"

    def __str__(self) -> str:
        if self.R.ndim or isinstance(self.R, Tracer) or isinstance(self.rho, Tracer):
            return repr(self)
        kinds = self.kinds
        rows = [(name, self.text(name), kinds[name], FIGURES[name][0]) for name in FIGURES]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows
        )
