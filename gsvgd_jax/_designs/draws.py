"""Designs that draw at random, or take the user's points."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, PRNGKeyArray

from .._control import frozen, staged
from .._gaussian import Gaussian
from .._inputs import as_array, as_tree, check_finite
from .._results import InputError, raise_if_known
from .base import AbstractDesign, Points, standard_law, standardise


class IIDDesign(AbstractDesign):
    """Independent draws: the paper's start, and the default.

    >>> gs.IIDDesign().draw(gs.Gaussian([0.0], [[1.0]]), 8, jax.random.key(0)).shape
    (8, 1)
    """

    ordered: ClassVar[bool] = True

    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        if rho.dim > 1:
            return rho.sample(key, n)
        # Normalised partial sums of exponentials are sorted uniforms, and XLA sorts slowly.
        sums = jnp.cumsum(
            staged(lambda: -jnp.log(jax.random.uniform(key, (n + 1,), minval=1e-300)))
        )
        levels = sums[:-1] / sums[-1]
        return rho.from_standard(staged(lambda: ndtri(levels))[:, None])


class AntitheticDesign(AbstractDesign):
    """Independent draws, each with its reflection in the mean. An odd N leaves one unpaired.

    >>> points = gs.AntitheticDesign().draw(gs.Gaussian([3.0], [[1.0]]), 8, jax.random.key(0))
    >>> round(float(points.mean()), 9)
    3.0
    """

    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        z = jax.random.normal(key, (-(-n // 2), rho.dim))
        return rho.from_standard(jnp.concatenate([z, -z])[:n])

    def require(self, n: int, dim: int) -> None:
        super().require(n, dim)
        if n < 2 * dim - 1:
            raise InputError(
                f"N = {n} antithetic points cannot span d = {dim} dimensions: a pair adds one "
                "direction, so they need N >= 2d - 1."
            )


class MomentMatchedDesign(AbstractDesign):
    """The shape of a `base` design, iid by default, with exactly the Gaussian's own moments.

    >>> points = gs.MomentMatchedDesign().draw(gs.Gaussian([3.0], [[4.0]]), 8, jax.random.key(0))
    >>> round(float(points.mean()), 9), round(float(points.var()), 9)
    (3.0, 4.0)
    """

    base: AbstractDesign

    def __init__(self, base: AbstractDesign | None = None):
        self.base = as_design(base, "base")

    @property
    def ordered(self) -> bool:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.base.ordered

    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        shape = self.base.place(standard_law(rho.dim), n, key)
        return rho.from_standard(standardise(frozen(shape)))

    def require(self, n: int, dim: int) -> None:
        self.base.require(n, dim)

    def fingerprint(self, rho: Gaussian) -> Float[Array, " k"]:
        return self.base.fingerprint(rho)


class SamplerDesign(AbstractDesign):
    """The points `sampler(key, n)`, of shape (n, d), from any JAX function. They ignore the law.

    >>> design = gs.SamplerDesign(lambda key, n: jax.random.uniform(key, (n, 1)))
    >>> design.draw(gs.Gaussian([0.5], [[1 / 12]]), 8, jax.random.key(0)).shape
    (8, 1)
    """

    sampler: Callable[[PRNGKeyArray, int], Points]

    def __init__(self, sampler: Callable[[PRNGKeyArray, int], Points]):
        if not callable(sampler):
            raise InputError(f"`sampler` must be a function, not {type(sampler).__name__}.")
        self.sampler = as_tree(sampler)

    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        return as_array(self.sampler(key, n), "sampler(key, n)", n, rho.dim)

    def require(self, n: int, dim: int) -> None:
        super().require(n, dim)
        eqx.filter_eval_shape(self.place, standard_law(dim), n, jax.random.key(0))


class GivenDesign(AbstractDesign):
    """The first N rows of `points`, whatever the law and the key. So one replicate is enough.

    >>> design = gs.GivenDesign([[1.0], [-1.0], [0.5]])
    >>> design.draw(gs.Gaussian([0.0], [[1.0]]), 2, jax.random.key(0)).tolist()
    [[1.0], [-1.0]]
    """

    points: Points

    def __init__(self, points: object):
        self.points = as_array(points, "points", "N", "d")
        raise_if_known(check_finite(self.points), "GivenDesign: ")

    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        return self.points[:n]

    def require(self, n: int, dim: int) -> None:
        super().require(n, dim)
        if n > len(self.points) or dim != self.points.shape[1]:
            raise InputError(
                f"The given cloud has shape {self.points.shape}, so it has no N = {n} points in "
                f"d = {dim}."
            )

    def fingerprint(self, rho: Gaussian) -> Float[Array, " k"]:
        entries = self.points.ravel()
        return jnp.cos(jnp.outer(jnp.arange(1.0, 5), jnp.arange(len(entries)))) @ entries


def as_design(design: object, name: str = "design") -> AbstractDesign:
    """`design` itself, once it is known to be one; iid draws for None."""
    if design is None:
        return IIDDesign()
    if not isinstance(design, AbstractDesign):
        raise InputError(
            f"`{name}` must be a design such as gs.SobolDesign(), not {type(design).__name__}. "
            "Wrap a cloud in GivenDesign, and a function in SamplerDesign."
        )
    return design
