"""What a potential's coordinates mean to the person who wrote the model."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PyTree


class AbstractLayout(eqx.Module):
    """The map from the vector x, which the solvers see, to a model's own parameters."""

    # Whether `parameters` only rearranges x, so that each parameter is exactly Gaussian.
    rearranges: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def names(self) -> tuple[str, ...]:
        """A name for each coordinate of x."""

    @abc.abstractmethod
    def parameters(self, x: Float[Array, " d"]) -> PyTree:
        """The parameters at x, on their original scale."""

    @property
    def guess(self) -> Float[Array, " d"] | None:
        """Where a search should begin, if the model says."""
        return None


class Columns(AbstractLayout):
    """One scalar parameter for each coordinate."""

    labels: tuple[str, ...] = eqx.field(static=True)

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels

    def parameters(self, x: Float[Array, " d"]) -> dict[str, Float[Array, ""]]:
        return dict(zip(self.labels, x, strict=True))


def numbered(dim: int) -> Columns:
    """The layout of a potential that has none."""
    return Columns(tuple(f"x{k}" for k in range(dim)))


def named_leaves(tree: PyTree) -> dict[str, Array]:
    """The leaves of `tree` by their paths, such as "layer.weight"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "x": leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def entry_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """A name for each entry of an array, in the order of `ravel`: "beta[0]", "beta[1]"."""
    return [f"{name}{list(index)}" if shape else name for index in np.ndindex(shape)]
