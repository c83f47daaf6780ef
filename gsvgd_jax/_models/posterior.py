"""Draws, summaries and diagnostics of N(mean, root rootᵀ), in a model's own parameters."""

import warnings
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree
from scipy import special

from .._control import frozen
from .._potentials.base import AbstractPotential
from .._potentials.layout import AbstractLayout, entry_names, named_leaves
from .._results import InputError
from .optional import optional

if TYPE_CHECKING:
    import pandas as pd

Mean = Float[Array, " d"]
Root = Float[Array, "d d"]

_PSIS_DRAWS = 4000


@eqx.filter_jit
def parameters_at(
    layout: AbstractLayout | None, mean: Mean, root: Root, z: Float[Array, "n d"]
) -> PyTree:
    """The parameters at mean + root z, for each row z."""
    points = mean[None, :] + z @ root.T
    return points if layout is None else jax.vmap(layout.parameters)(points)


def summarise(
    layout: AbstractLayout, mean: Mean, root: Root, level: float, draws: int
) -> "pd.DataFrame":
    """A row for each parameter: its mean, its sd, and the ends of its central interval."""
    import pandas as pd

    if not 0 < level < 1:
        raise InputError(f"`level` must lie between 0 and 1, not {level!r}.")
    ends = np.array([1 - level, 1 + level]) / 2
    if layout.rearranges:
        names, centre, sd = layout.names, np.asarray(mean), np.linalg.norm(root, axis=1)
        columns = [centre, sd, *(centre + special.ndtri(end) * sd for end in ends)]
    else:
        from scipy.stats import qmc

        uniform = qmc.Sobol(len(mean), rng=0).random_base2((draws - 1).bit_length())
        found = parameters_at(layout, mean, root, jnp.asarray(special.ndtri(uniform + 2.0**-31)))
        leaves = named_leaves(jax.device_get(found))
        names = [n for name, leaf in leaves.items() for n in entry_names(name, leaf.shape[1:])]
        values = np.hstack([leaf.reshape(len(leaf), -1) for leaf in leaves.values()], dtype=float)
        columns = [values.mean(axis=0), values.std(axis=0), *np.quantile(values, ends, axis=0)]
    headings = ["mean", "sd", *(f"{100 * end:g}%" for end in ends)]
    return pd.DataFrame(dict(zip(headings, columns, strict=True)), index=pd.Index(names))


def in_chains(draws: dict[str, Array], shape: tuple[int, int]) -> dict[str, Array]:
    """Draws as (chain, draw, ...), under names that a `DataTree` takes: it reads "/" as a path."""
    renamed = {name.replace("/", "."): x.reshape(*shape, *x.shape[1:]) for name, x in draws.items()}
    if len(renamed) < len(draws):
        raise InputError(f'ArviZ needs "." for "/", and two of {list(draws)} then have one name.')
    return renamed


@eqx.filter_jit
def _log_weights(
    potential: AbstractPotential, mean: Mean, root: Root, key: PRNGKeyArray
) -> tuple[Float[Array, " n"], Float[Array, ""]]:
    z = jax.random.normal(key, (_PSIS_DRAWS, len(mean)))
    values = jax.lax.map(lambda z: potential(mean + root @ z), z, batch_size=16)
    return jnp.sum(z**2, axis=1) / 2 - values, jnp.abs(values).min()


def pareto_khat(
    potential: AbstractPotential, mean: Mean, root: Root, key: PRNGKeyArray
) -> Float[Array, ""]:
    """The Pareto shape of the weights target / Gaussian; -inf if the target is that Gaussian."""
    optional("arviz")
    from arviz_stats.base import array_stats  # pyright: ignore[reportPrivateImportUsage]

    def shape(log_weights: np.ndarray, magnitude: np.ndarray) -> np.ndarray:
        weights = np.array(log_weights)
        if np.isnan(weights).any():
            return np.array(np.nan)
        # Equal weights have no tail, and a Pareto law fitted to their rounding would mean nothing.
        if np.ptp(weights) < 1e-6 + 1e-13 * float(magnitude):
            return np.array(-np.inf)
        # ArviZ takes the negated logs, and no infinite one. A tail that it cannot fit is NaN.
        with warnings.catch_warnings(action="ignore"):
            khat = array_stats.psislw(np.minimum(weights.max() - weights, 700))[1]
        return np.asarray(np.inf if np.isnan(khat) else khat, float)

    found = _log_weights(*frozen((potential, mean, root)), key)
    scalar = jax.ShapeDtypeStruct((), jnp.float64)
    return jax.pure_callback(shape, scalar, *found, vmap_method="sequential")
