"""The attributes that say which study some results belong to."""

import functools
from collections.abc import Mapping
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._compile import light_jit
from .._designs.draws import IIDDesign
from .._gaussian import Gaussian
from .._kernels import BilinearKernel
from .._potentials.base import AbstractPotential
from .plan import Plan

FORMAT_VERSION = 1
# A study that lacks these attributes has these values: the paper's own setting.
PLAIN = {
    "kernel": "BilinearKernel",
    "kernel_fingerprint": 0.0,
    "step_size": 0.0,
    "estimator": "exact",
    "design": "IIDDesign",
    "design_fingerprint": 0.0,
}
_IDENTITY = ("dim", "seed", "rtol", "method", "start_mean", "start_cov", "potential_fingerprint")


@light_jit
def _fingerprint(potential: AbstractPotential, rho0: Gaussian) -> Float[Array, " 32"]:
    """V at fixed points around the start. Unlike a hash, it sees a change to a user's code."""
    index = np.arange(1.0, 32 * rho0.dim + 1).reshape(32, rho0.dim)
    points = np.sin(index**2) * np.geomspace(1e-4, 8, 32)[:, None]
    return jax.lax.map(potential, rho0.from_standard(jnp.asarray(points)))


def of_potential(potential: AbstractPotential, rho0: Gaussian) -> dict:
    """The attributes that describe the target."""
    return {
        "potential": type(potential).__name__,
        "potential_fingerprint": np.asarray(_fingerprint(potential, rho0)),
    }


def _variant(plan: Plan) -> dict:
    kernel, estimator, attrs = plan.system.kernel, plan.system.estimator, dict(PLAIN)
    if not isinstance(kernel, BilinearKernel):
        weights = jax.vmap(kernel.log_weight)(jnp.array([1e-3, 0.5, 1e3]))
        attrs |= {"kernel": type(kernel).__name__, "kernel_fingerprint": np.exp(weights)}
    if plan.system.step_size is not None:
        attrs["step_size"] = float(plan.system.step_size)
    if estimator is not None:
        attrs["estimator"] = type(estimator).__name__
    if not isinstance(plan.design, IIDDesign):
        marks = np.asarray(plan.design.fingerprint(plan.rho0))
        attrs |= {"design": type(plan.design).__name__, "design_fingerprint": marks}
    return attrs


def specification(plan: Plan, title: str | None) -> dict:
    """The attributes of a study."""
    return {
        "format_version": FORMAT_VERSION,
        "dim": plan.rho0.dim,
        "seed": plan.seed,
        "rtol": plan.rtol,
        "method": plan.method or "default",
        "start_mean": np.asarray(plan.rho0.mean),
        "start_cov": np.asarray(plan.rho0.cov).ravel(),
        **of_potential(plan.system.potential, plan.rho0),
        **_variant(plan),
        "title": title or "",
        "versions": _versions(),
    }


@functools.cache
def _versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("gsvgd_jax", "jax", "diffrax"))


def _same(a: object, b: object) -> bool:
    x, y = np.ravel(np.asarray(a)), np.ravel(np.asarray(b))
    if x.shape != y.shape or x.dtype.kind != "f":
        return np.array_equal(x, y)
    return np.allclose(x, y, rtol=1e-11, atol=0, equal_nan=True)


def differences(ours: Mapping, theirs: Mapping) -> list[str]:
    """The attributes that make these two different studies."""
    ours, theirs = PLAIN | dict(ours), PLAIN | dict(theirs)
    return [key for key in (*_IDENTITY, *PLAIN) if not _same(ours[key], theirs[key])]


def as_numbers(attrs: Mapping) -> np.ndarray:
    """The identity as one vector, for processes to compare."""
    values = (np.ravel(attrs[key]) for key in (*_IDENTITY, *PLAIN))
    parts = (x if x.dtype.kind in "fiu" else list(x[0].encode()) for x in values)
    return np.nan_to_num(np.concatenate(list(parts), dtype=float))
