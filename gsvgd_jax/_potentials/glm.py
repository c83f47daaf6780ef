"""Posteriors of generalised linear models."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, Float

from .._inputs import as_array, as_count, check_finite
from .._linalg import matmul, symmetrise
from .._results import RESULTS, InputError, first_failure, raise_if_known, require
from .base import AbstractPotential, Expectations, check_potential
from .families import FAMILIES


class GLM(AbstractPotential):
    """The negative log posterior of a GLM's coefficients under the prior N(0, prior_scale² I).

    `features` is (n, d) and gets no intercept; `response` is (n,). With u = features @ x, a row
    adds softplus(u) - yu ("logistic"), exp(u) - yu ("poisson"), or (u - y)² / (2 noise_scale²)
    ("linear"), times its entry of `weights` (n,). Moments are exact, to 3e-11 a row for the
    logistic family.

    >>> V = gs.GLM([[1.0, 0.5], [1.0, -2.0], [1.0, 3.0]], [1, 0, 1], family="logistic")
    >>> V.dim, round(float(V.alpha), 2)
    (2, 0.04)
    """

    features: Float[Array, "n d"]
    response: Float[Array, " n"]
    weights: Float[Array, " n"]
    prior_scale: Float[Array, ""]
    noise_scale: Float[Array, ""] | None
    family: str = eqx.field(static=True)

    def __init__(
        self,
        features: object,
        response: object,
        family: str = "logistic",
        prior_scale: object = 5.0,
        *,
        noise_scale: object = None,
        weights: object = None,
    ):
        if family not in FAMILIES:
            raise InputError(f"Unknown family {family!r}; choose from {', '.join(FAMILIES)}.")
        if (family == "linear") != (noise_scale is not None):
            raise InputError("The linear family needs `noise_scale`, and no other takes it.")
        self.family = family
        self.features = as_array(features, "features", "n", "d")
        as_count(self.features.shape[1], "features.shape[1]")
        self.response = as_array(response, "response", len(self.features))
        rows = len(self.features)
        self.weights = as_array(np.ones(rows) if weights is None else weights, "weights", rows)
        self.prior_scale = as_array(prior_scale, "prior_scale")
        self.noise_scale = None if noise_scale is None else as_array(noise_scale, "noise_scale")

    def __check_init__(self) -> None:
        try:
            raise_if_known(check_potential(self), "GLM: ")
        except InputError as error:
            raise InputError(f"{error}{self._culprit()}") from None

    def _culprit(self) -> str:
        """A sentence that points at the first bad value, where that is known."""
        if isinstance(self.features, Tracer) or isinstance(self.response, Tracer):
            return ""
        for row, column in np.argwhere(~np.isfinite(self.features))[:1]:
            return f" features[{row}, {column}] is {float(self.features[row, column])}."
        family = FAMILIES[self.family]
        for row in np.flatnonzero(~np.asarray(family.accepts(self.response)))[:1]:
            found = f"response[{row}] is {float(self.response[row]):g}"
            return f" A {self.family} response is {family.responses}, but {found}."
        return " Check `prior_scale`, `noise_scale` and `weights`."

    @property
    def dim(self) -> int:
        return self.features.shape[-1]

    @property
    def _row_weights(self) -> Float[Array, " n"]:
        return self.weights if self.noise_scale is None else self.weights / self.noise_scale**2

    def _bound(self, curvature: float, which: int) -> Float[Array, ""]:
        gram = self.features.T @ (self._row_weights[:, None] * self.features)
        return self.prior_scale**-2 + curvature * jnp.maximum(jnp.linalg.eigvalsh(gram)[which], 0)

    @property
    def alpha(self) -> Float[Array, ""]:
        return self._bound(FAMILIES[self.family].curvature[0], 0)

    @property
    def beta(self) -> Float[Array, ""] | None:
        greatest = FAMILIES[self.family].curvature[1]
        return None if greatest is None else self._bound(greatest, -1)

    def __call__(self, x: Float[Array, " d"]) -> Float[Array, ""]:
        x = as_array(x, "x", self.dim)
        losses = FAMILIES[self.family].loss(self.features @ x, self.response)
        return self._row_weights @ losses + jnp.sum((x / self.prior_scale) ** 2) / 2

    def expectations(self, mean: Float[Array, " d"], root: Float[Array, "d d"]) -> Expectations:
        # Rows run along the last axis, where XLA vectorises.
        columns, weights, prior = self.features.T, self._row_weights, self.prior_scale**-2
        centres = matmul(mean[None, :], columns)[0]
        variances = jnp.sum(matmul(root.T, columns) ** 2, axis=0)
        loss, slope, curvature = FAMILIES[self.family].expected(centres, variances, self.response)
        hessian = symmetrise((columns * (weights * curvature)[None, :]) @ self.features)
        return Expectations(
            weights @ loss + prior * (jnp.sum(mean**2) + jnp.sum(root**2)) / 2,
            columns @ (weights * slope) + prior * mean,
            hessian + prior * jnp.eye(self.dim),
        )

    def check(self) -> RESULTS:
        noise = 1.0 if self.noise_scale is None else self.noise_scale
        return first_failure(
            check_finite(self),
            require((self.prior_scale > 0) & (noise > 0), RESULTS.not_positive),
            require((self.weights >= 0).all(), RESULTS.bad_weights),
            require(FAMILIES[self.family].accepts(self.response).all(), RESULTS.bad_response),
        )
