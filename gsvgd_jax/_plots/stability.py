"""The phase portrait with its sublevels, and the constants against R."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._geometry import pack
from .._inputs import as_array, dynamic
from .._kernels import AbstractKernel
from .._potentials.base import AbstractPotential, as_potential
from .._results import InputError
from .._stability.api import optimum_of, survey
from .._stability.constants import Constants
from .._stability.landscape import Landscape
from .._stability.sublevel import chart
from .canvas import canvas, legend

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@eqx.filter_jit
def _boundary(land: Landscape, R: Array) -> tuple[Array, Array]:
    def point(angle: Array) -> tuple[Array, Array]:
        found = chart(land, R, jnp.array([jnp.cos(angle), jnp.sin(angle), 1, 0]), boundary=True)
        return found.mean[0], found.root()[0, 0]

    return jax.vmap(point)(jnp.linspace(0, 2 * jnp.pi, 241))


@eqx.filter_jit
def _velocities(land: Landscape, means: Array, sds: Array) -> Array:
    def at(pair: Array) -> Array:
        return land.velocity(pack(pair[:1], pair[None, 1:]))[0, ::-1]

    grid = jnp.stack(jnp.meshgrid(means, sds), axis=-1)
    return jax.lax.map(jax.vmap(at), grid)


def plot_phase_portrait(
    V: AbstractPotential,
    R: object = 1.0,
    title: str | None = None,
    *,
    kernel: AbstractKernel | None = None,
) -> "Figure":
    """A figure of the flow of (mean, sd) for a target on the line, with K_R for each R given.

    >>> gs.plot_phase_portrait(gs.cosine_example(0.1), [0.1, 1.0]).savefig("portrait.png")
    """
    if as_potential(V).dim != 1:
        raise InputError(f"A phase portrait needs d = 1, where q is a plane, but d = {V.dim}.")
    radii = np.sort(as_array(np.atleast_1d(np.asarray(R)), "R", "k"))
    if len(radii) == 0 or not (radii[0] > 0 and np.isfinite(radii[-1])):
        raise InputError("`R` must be one or more positive, finite numbers.")
    land, _ = survey(V, optimum_of(V).gaussian, dynamic(radii[-1]), kernel)
    figure, (axes,) = canvas(1, title)
    curves = np.array([_boundary(land, dynamic(radius)) for radius in radii])
    for k, (radius, curve) in enumerate(zip(radii, curves, strict=True)):
        axes.fill(*curve, color=f"C{k}", alpha=0.1, linewidth=0)
        axes.plot(*curve, color=f"C{k}", label=f"$K_R$, R = {radius:g}")
    low, high = curves[-1].min(axis=1), curves[-1].max(axis=1)
    low, high = low - (high - low) / 5, high + (high - low) / 5
    means, sds = np.linspace((low[0], max(low[1], high[1] / 200)), high, 60).T
    u, v = np.moveaxis(np.asarray(_velocities(land, dynamic(means), dynamic(sds))), -1, 0)
    axes.streamplot(means, sds, u, v, color="0.5", linewidth=0.6, arrowsize=0.8, density=1.1)
    axes.plot(land.mean, land.root[0], "k*", markersize=11, label="$q^*$")
    axes.set(xlabel="mean", ylabel="sd", xlim=means[[0, -1]], ylim=sds[[0, -1]])
    axes.grid(False)
    legend(axes, loc="upper right")
    return figure


def plot_constants(constants: Sequence[Constants], title: str | None = None) -> "Figure":
    """A figure of one target's constants against R, from a result of `stability_constants` each.

    >>> V = gs.cosine_example(0.1)
    >>> gs.plot_constants([gs.stability_constants(V, R) for R in (0.5, 1, 2)]).savefig("R.png")
    """
    listed = isinstance(constants, Sequence) and all(isinstance(c, Constants) for c in constants)
    if not listed or not constants:
        raise InputError("`constants` must be a list of results of stability_constants.")
    ordered = sorted(constants, key=lambda c: float(c.R))

    def logs(name: str) -> np.ndarray:
        values = np.array([getattr(c, name) for c in ordered])
        with np.errstate(divide="ignore"):
            return values / np.log(10) if name.startswith("log_") else np.log10(values)

    panels = {
        "stability": {"log_log_S_R": r"the paper's $\ln S_R$", "log_sharp_S_R": "the sharp $S_R$"},
        "time to enter the ellipsoid": {"log_T_R": "the paper's $T_R$", "sharp_T_R": "sharp"},
        "rate of decay": {"log_lambda_R": r"the paper's $\lambda_R$", "slowest_rate": "at $q^*$"},
        "extent of $K_R$": {"M_R": "$M_R$", "log_a_R": "$a_R$", "b_R": "$b_R$"},
    }
    figure, grid = canvas(2, title, rows=2)
    radii = np.array([c.R for c in ordered])
    for axes, (heading, series) in zip(grid, panels.items(), strict=True):
        for name, label in series.items():
            axes.plot(radii, logs(name), "o-", markersize=4, label=label)
        axes.set(title=heading, xlabel="R", ylabel=r"$\log_{10}$")
        if radii[0] > 0 and radii[-1] > 30 * radii[0]:
            axes.set_xscale("log")
        legend(axes)
    return figure
