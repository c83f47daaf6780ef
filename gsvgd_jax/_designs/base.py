"""What a study asks of a start design."""

import abc
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from .._compile import tuned_jit
from .._gaussian import Gaussian, as_gaussian
from .._inputs import as_count, require_enough_points

Points = Float[Array, "N d"]


class AbstractDesign(eqx.Module):
    """A way to place N particles for a Gaussian. A subclass gives `place`."""

    # Whether, on a line, the points come in increasing order.
    ordered: ClassVar[bool] = False

    @abc.abstractmethod
    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        """The cloud, for arguments that have been checked."""

    def require(self, n: int, dim: int) -> None:
        """Raise `InputError` unless this design has a cloud of this shape that can flow."""
        require_enough_points(n, dim)

    def fingerprint(self, rho: Gaussian) -> Float[Array, " k"]:
        """Numbers by which a stored study knows this design again."""
        return _place(self, rho, 2 * rho.dim + 2, jax.random.key(0, impl="threefry2x32"))[:, -1]

    def draw(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        """A cloud (n, d) for `rho`."""
        self.require(n := as_count(n, "n"), as_gaussian(rho, "rho").dim)
        return _place(self, rho, n, key)


@tuned_jit
def _place(design: AbstractDesign, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
    return design.place(rho, n, key)


def standardise(points: Points) -> Points:
    """The nearest cloud with mean 0 and covariance I."""
    centred = points - points.mean(axis=0)[None, :]
    if points.shape[1] == 1:
        return centred / centred.std()
    left, _, right = jnp.linalg.svd(centred, full_matrices=False)
    return len(points) ** 0.5 * left @ right


def standard_law(dim: int) -> Gaussian:
    """N(0, I)."""
    return Gaussian(jnp.zeros(dim), jnp.eye(dim))
