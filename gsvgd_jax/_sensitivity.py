"""How a GLM's ρ* depends on its prior and on each row of its data."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ._compile import bulk_jit
from ._fit import fit
from ._gaussian import Gaussian
from ._potentials.glm import GLM
from ._results import RESULTS, InputError, deliver

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sensitivity(NamedTuple):
    """ρ* as `gaussian`, and the derivatives of its means and sds.

    `prior_mean` and `prior_sd` (d,) are with respect to the log of a factor on the prior's sds.
    `row_mean` and `row_sd` (n, d) are with respect to the log of each row's weight, so removing row
    i moves the mean by about `-row_mean[i]`.
    """

    gaussian: Gaussian
    prior_mean: Float[Array, " d"]
    prior_sd: Float[Array, " d"]
    row_mean: Float[Array, "n d"]
    row_sd: Float[Array, "n d"]


@bulk_jit
def _sensitivity(potential: GLM) -> tuple[Sensitivity, RESULTS]:
    def summary(log_scale: Array, log_weights: Array) -> tuple[Array, tuple]:
        weights = potential.weights * jnp.exp(log_weights)
        model = eqx.tree_at(lambda V: V.weights, potential, weights)
        if (scale := potential.prior_scale) is not None:
            model = eqx.tree_at(lambda V: V.prior_scale, model, scale * jnp.exp(log_scale))
        found = fit(model, throw=False)
        rho = found.gaussian
        return jnp.concatenate([rho.mean, jnp.sqrt(jnp.diagonal(rho.cov))]), (rho, found.result)

    origin = jnp.zeros(()), jnp.zeros_like(potential.weights)
    _, pull_back, (rho, result) = jax.vjp(summary, *origin, has_aux=True)
    # One output at a time: each needs as much memory as the data.
    prior, rows = jax.lax.map(pull_back, jnp.eye(2 * potential.dim))
    return Sensitivity(rho, *jnp.split(prior, 2), *jnp.split(rows.T, 2, axis=1)), result


def sensitivity(V: GLM) -> Sensitivity:
    """The derivatives of the means and sds of a GLM's ρ* in its prior and in each data row.

    >>> V = gs.GLM([[1.0], [1.0], [1.0]], [0.0, 1.0, 5.0], "linear", 1e6, noise_scale=1.0)
    >>> (3 * gs.sensitivity(V).row_mean[:, 0]).round(6).tolist()  # each row's residual
    [-2.0, -1.0, 3.0]
    """
    if not isinstance(V, GLM):
        raise InputError(
            f"`sensitivity` takes a GLM, not {type(V).__name__}; use jax.jacrev on fit."
        )
    return deliver(*_sensitivity(V), throw=True)


def plot_sensitivity(found: Sensitivity, names: Sequence[str] | None = None) -> "Figure":
    """A matplotlib figure of `sensitivity`'s result, in units of ρ*'s sds.

    >>> V = gs.GLM([[1.0], [1.0], [1.0]], [0.0, 1.0, 5.0], "linear", 1e6, noise_scale=1.0)
    >>> gs.plot_sensitivity(gs.sensitivity(V), ["level"]).savefig("sensitivity.png")
    """
    from matplotlib.figure import Figure

    cov, shifts = np.asarray(found.gaussian.cov), np.asarray(found.row_mean)
    sd, places = np.sqrt(np.diag(cov)), np.arange(len(cov))
    figure = Figure(figsize=(10, max(3.6, 0.25 * len(cov))), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(2, 3))

    left.barh(places - 0.2, np.asarray(found.prior_mean) / sd, 0.4, label="mean")
    left.barh(places + 0.2, np.asarray(found.prior_sd) / sd, 0.4, label="sd")
    left.set_yticks(places, names or [f"x{k}" for k in places], parse_math=False)
    left.axvline(0, color="k", linewidth=0.8)
    left.invert_yaxis()
    left.set(title="The prior", xlabel="change per unit of log scale, in sds")
    left.legend(frameon=False)

    influence = np.linalg.norm(np.linalg.solve(np.linalg.cholesky(cov), shifts.T), axis=0)
    right.vlines(np.arange(len(influence)), 0, influence, linewidth=0.8)
    for row in np.argsort(influence)[-3:]:
        right.annotate(str(row), (row, influence[row]), ha="center", va="bottom", fontsize=8)
    right.set_ylim(0, 1.1 * influence.max(initial=1e-300))
    right.set(title="The data", xlabel="row", ylabel="shift of the mean if removed, whitened")
    return figure
