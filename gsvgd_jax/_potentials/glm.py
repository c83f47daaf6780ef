"""Posteriors of generalised linear models."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jaxtyping import Array, Float, Int

from .._control import frozen
from .._gaussian import Gaussian, as_gaussian
from .._inputs import all_finite, as_array, as_count
from .._linalg import matmul, symmetrise
from .._results import RESULTS, InputError, first_failure, raise_if_known, require
from .base import AbstractPotential, Expectations, check_potential
from .families import FAMILIES, AbstractFamily, AbstractSuccesses, OwnLoss
from .layout import AbstractLayout, Columns
from .levels import level_for
from .quadratic import Quadratic, QuadraticForm
from .quadrature import as_scalar_function
from .rules import LOOSEST, default_tolerance, ladder
from .smoothing import Rows

PRIOR_SCALE = 5.0
# Larger tables go a block of rows at a time, so that no temporary is as large as the data.
_WHOLE_ENTRIES, _BLOCK_ENTRIES = 2**21, 2**18


class _Table(NamedTuple):
    features: Float[Array, "n d"]
    response: Rows
    weights: Rows
    offset: Rows | None
    trials: Rows | None


def _sum_blocks[T](part: Callable[[_Table], T], table: _Table) -> T:
    """`part(table)`, for a `part` that is a weighted sum over rows."""
    rows, dim = table.features.shape
    size = max(_BLOCK_ENTRIES // dim, 256)
    if rows * dim <= _WHOLE_ENTRIES or rows <= size:
        return part(table)

    @jax.jit
    def block(first: Int[Array, ""]) -> T:
        # The last block reaches back over rows that have been counted, and gives them no weight.
        start = jnp.minimum(first, rows - size)
        piece = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), table)
        return part(piece._replace(weights=piece.weights * (start + jnp.arange(size) >= first)))

    firsts = jnp.arange(0, rows, size)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(block, firsts[0]))
    return lax.scan(lambda sums, k: (jax.tree.map(jnp.add, sums, block(k)), None), zero, firsts)[0]


def _choose_family(family: object, has_noise: bool, has_trials: bool) -> AbstractFamily:
    if callable(family):
        chosen = OwnLoss(as_scalar_function(family, "The loss", (), ()))
    elif isinstance(family, str) and family in FAMILIES:
        chosen = FAMILIES[family]
    else:
        known = ", ".join(FAMILIES)
        raise InputError(f"Unknown family {family!r}; choose from {known}, or give a loss(u, y).")
    if (family == "linear") != has_noise:
        raise InputError("The linear family needs `noise_scale`, and no other takes it.")
    if family == "binomial" and not has_trials:
        raise InputError("The binomial family needs `trials`.")
    if has_trials and not isinstance(chosen, AbstractSuccesses):
        raise InputError("Only the binomial, logistic and probit families take `trials`.")
    return chosen


def _one_or_each(value: object, name: str, size: int) -> Float[Array, "..."]:
    single = np.isscalar(value) or getattr(value, "ndim", None) == 0
    return as_array(value, name) if single else as_array(value, name, size)


class GLM(AbstractPotential):
    """The negative log posterior of a GLM's coefficients.

    `features` is (n, d) and gets no intercept; `response` is (n,). With u = features @ x + offset,
    a row adds its loss, times its entry of `weights` (n,):

    - "logistic": softplus(u) - yu. "binomial": trials softplus(u) - yu.
    - "probit": -y log Φ(u) - (trials - y) log Φ(-u), where `trials` defaults to 1.
    - "poisson": exp(u) - yu. "linear": (u - y)² / (2 noise_scale²).
    - A JAX function `loss(u, y)` of two scalars, integrated by quadrature along each row.

    The prior is N(0, diag(prior_scale²)), for one scale or d of them; or any `Gaussian` given as
    `prior`; or flat, if `prior_scale` is None. `names` label the coefficients in a `Fit`. Moments
    of the named families are exact, to 1e-10 a row.

    >>> V = gs.GLM([[1.0, 0.5], [1.0, -2.0], [1.0, 3.0]], [1, 0, 1], family="logistic")
    >>> V.dim, round(float(V.alpha), 2)
    (2, 0.04)
    """

    features: Float[Array, "n d"]
    response: Rows
    weights: Rows
    offset: Rows | None
    trials: Rows | None
    # A `prior` given whole is `_prior_form`, and then `prior_scale` is a factor of 1 on its sds.
    prior_scale: Float[Array, "..."] | None
    noise_scale: Float[Array, ""] | None
    family: str = eqx.field(static=True)
    names: tuple[str, ...] | None = eqx.field(static=True)
    _likelihood: AbstractFamily
    _prior_form: QuadraticForm | None

    def __init__(
        self,
        features: object,
        response: object,
        family: str | Callable = "logistic",
        prior_scale: object = PRIOR_SCALE,
        *,
        noise_scale: object = None,
        weights: object = None,
        offset: object = None,
        trials: object = None,
        prior: Gaussian | None = None,
        names: Sequence[str] | None = None,
    ):
        self.features = as_array(features, "features", "n", "d")
        rows, dim = len(self.features), as_count(self.features.shape[1], "features.shape[1]")
        self._likelihood = _choose_family(family, noise_scale is not None, trials is not None)
        self.family = family if isinstance(family, str) else "custom"
        self.response = as_array(response, "response", rows)
        self.weights = as_array(np.ones(rows) if weights is None else weights, "weights", rows)
        self.offset, self.trials = (
            None if value is None else jnp.broadcast_to(_one_or_each(value, name, rows), rows)
            for name, value in (("offset", offset), ("trials", trials))
        )
        self.noise_scale = None if noise_scale is None else as_array(noise_scale, "noise_scale")
        self._prior_form = None
        if prior is not None:
            if prior_scale is not PRIOR_SCALE:
                raise InputError("Give `prior` or `prior_scale`, not both.")
            law = as_gaussian(prior, "prior", dim)
            self._prior_form, prior_scale = Quadratic(law.mean, law.cov).form(), 1.0
        self.prior_scale = (
            None if prior_scale is None else _one_or_each(prior_scale, "prior_scale", dim)
        )
        self.names = None if names is None else tuple(map(str, names))
        if self.names is not None and not len(self.names) == len(set(self.names)) == dim:
            raise InputError(f"`names` must be {dim} different names, not {list(self.names)}.")

    def __check_init__(self) -> None:
        try:
            raise_if_known(check_potential(self), "GLM: ")
        except InputError as error:
            raise InputError(f"{error}{self._culprit()}") from None

    def _culprit(self) -> str:
        """A sentence that points at the first bad value, where that is known."""
        if any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(self)):
            return ""
        for name in ("features", "weights", "offset", "trials"):
            if (values := getattr(self, name)) is not None:
                for index in np.argwhere(~np.isfinite(values))[:1]:
                    return f" {name}{index.tolist()} is {float(values[*index])}."
        accepted = self._likelihood.accepts(self.response, self.trials)
        for row in np.flatnonzero(~np.asarray(accepted))[:1]:
            found = f"response[{row}] is {float(self.response[row]):g}"
            if self.trials is not None:
                return f" It counts successes, but {found} in {float(self.trials[row]):g} trials."
            return f" A {self.family} response is {self._likelihood.responses}, but {found}."
        return (
            " Check `prior_scale`, `noise_scale` and `weights`; prior_scale=None is a flat prior."
        )

    @property
    def dim(self) -> int:
        return self.features.shape[-1]

    @property
    def layout(self) -> AbstractLayout | None:
        return None if self.names is None else Columns(self.names)

    @property
    def _table(self) -> _Table:
        weights = self.weights if self.noise_scale is None else self.weights / self.noise_scale**2
        return _Table(self.features, self.response, weights, self.offset, self.trials)

    @property
    def _prior_diagonal(self) -> Float[Array, " d"]:
        return jnp.zeros(self.dim) + (0 if self.prior_scale is None else self.prior_scale**-2)

    @property
    def _prior(self) -> QuadraticForm:
        if self._prior_form is None:
            return QuadraticForm(jnp.diag(self._prior_diagonal), jnp.zeros(self.dim))
        form = self._prior_form
        return QuadraticForm(form.precision * self._prior_diagonal[0], form.center)

    @property
    def log_constant(self) -> Float[Array, ""]:
        total = self.weights @ self._likelihood.log_constant(self.response, self.trials)
        if self.noise_scale is not None:
            total -= self.weights.sum() * jnp.log(self.noise_scale)
        if self.prior_scale is not None:
            total += jnp.log(self._prior_diagonal / (2 * math.pi)).sum() / 2
        if self._prior_form is not None:
            total += jnp.linalg.slogdet(self._prior_form.precision)[1] / 2
        return total

    def _bound(self, which: int) -> Float[Array, ""] | None:
        if (curvature := self._likelihood.curvature[which]) is None:
            return None
        weights = self._table.weights * (1 if self.trials is None else self.trials)
        gram, prior = self.features.T @ (weights[:, None] * self.features), self._prior.precision
        # Rounding in the Gram matrix must not take the bound below the prior's own.
        least = jnp.linalg.eigvalsh(prior)[which]
        return jnp.maximum(jnp.linalg.eigvalsh(prior + curvature * gram)[which], least)

    @property
    def alpha(self) -> Float[Array, ""] | None:
        return self._bound(0)

    @property
    def beta(self) -> Float[Array, ""] | None:
        return self._bound(-1)

    @property
    def num_levels(self) -> int:
        unset = isinstance(self._likelihood, OwnLoss) and self._likelihood.level is None
        return len(ladder(1).starts) - 1 if unset else 1

    @property
    def tolerance(self) -> float:
        return default_tolerance(1) if self.num_levels > 1 else 0.0

    @property
    def fit_tolerance(self) -> float:
        return LOOSEST if self.num_levels > 1 else 0.0

    def at_level(self, level: Int[Array, ""]) -> AbstractPotential:
        if not isinstance(self._likelihood, OwnLoss):
            return self
        return eqx.tree_at(lambda V: V._likelihood, self, OwnLoss(self._likelihood.fn, level))

    def _counted(self, values: Rows, weights: Rows) -> Rows:
        """`values`, or 0 on a row of no weight whose loss could overflow and make the sum NaN."""
        return values if self.family != "poisson" else jnp.where(weights > 0, values, 0.0)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        x = as_array(x, "x", self.dim)
        u = self.features @ x if self.offset is None else self.features @ x + self.offset
        losses = self._likelihood.loss(self._counted(u, self.weights), self.response, self.trials)
        return self._table.weights @ losses + self._prior(x)

    def _data_terms(
        self, mean: Float[Array, " d"], root: Float[Array, "d d"], whiten: bool
    ) -> Expectations:
        def part(table: _Table) -> Expectations:
            # Rows run along the last axis, where XLA vectorises.
            columns, weights = table.features.T, table.weights
            centres, spreads = matmul(mean[None, :], columns)[0], matmul(root.T, columns)
            centres = centres if table.offset is None else centres + table.offset
            loss, slope, curvature = self._likelihood.expected(
                self._counted(centres, weights),
                self._counted(jnp.sum(spreads**2, axis=0), weights),
                table.response,
                table.trials,
            )
            basis = spreads if whiten else columns
            hessian = symmetrise((basis * (weights * curvature)[None, :]) @ basis.T)
            return Expectations(weights @ loss, basis @ (weights * slope), hessian)

        return _sum_blocks(part, self._table)

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        if self.num_levels > 1:
            level, _ = level_for(*frozen((self, mean, root)))
            return self.at_level(level).expectations(mean, root)
        if self._prior_form is None:
            diagonal = self._prior_diagonal
            value = jnp.sum(diagonal * (mean**2 + jnp.sum(root**2, axis=1))) / 2
            prior = Expectations(value, diagonal * mean, diagonal[:, None] * jnp.eye(self.dim))
        else:
            prior = self._prior.expectations(mean, root)
        return jax.tree.map(jnp.add, self._data_terms(mean, root, False), prior)

    def whitened(self, mean: Float[Array, " d"], factor: Float[Array, "d d"]) -> Expectations:
        if self.num_levels > 1:
            return super().whitened(mean, factor)
        prior = self._prior.whitened(mean, factor)
        return jax.tree.map(jnp.add, self._data_terms(mean, factor, True), prior)

    def check(self) -> RESULTS:
        # A loss may hold infinite bounds on purpose; its values are checked where they are used.
        scales = [scale for scale in (self.prior_scale, self.noise_scale) if scale is not None]
        numbers = self._table._replace(weights=self.weights), self._prior_form, scales
        accepted = self._likelihood.accepts(self.response, self.trials)
        return first_failure(
            require(all_finite(numbers), RESULTS.not_finite),
            *(require((scale > 0).all(), RESULTS.not_positive) for scale in scales),
            require((self.weights >= 0).all(), RESULTS.bad_weights),
            require(accepted.all(), RESULTS.bad_response),
        )
