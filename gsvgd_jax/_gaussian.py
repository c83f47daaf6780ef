"""The Gaussian law."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from ._compile import light_jit
from ._control import envelope, frozen
from ._inputs import as_array, as_count, check_finite, check_positive_definite, require_x64
from ._linalg import matmul
from ._results import RESULTS, InputError, blank_unless, deliver, first_failure, raise_if_known


class Gaussian(eqx.Module):
    """The law N(mean, cov), with `mean` of shape (d,) and `cov` of shape (d, d).

    >>> rho = gs.Gaussian([0.0, 1.0], [[2.0, 0.5], [0.5, 1.0]])
    >>> rho.sample(jax.random.key(0), 5).shape
    (5, 2)
    """

    mean: Float[Array, " d"]
    cov: Float[Array, "d d"]

    def __init__(self, mean: object, cov: object):
        self.mean = as_array(mean, "mean", "d")
        if self.dim == 0:
            raise InputError("`mean` is empty: the dimension must be at least 1.")
        self.cov = as_array(cov, "cov", self.dim, self.dim)
        raise_if_known(_check(self.mean, self.cov), "Gaussian(mean, cov): ")

    @property
    def dim(self) -> int:
        """The dimension d."""
        return self.mean.shape[-1]

    @property
    def root(self) -> Float[Array, "d d"]:
        """The lower triangular L with LLᵀ = cov."""
        return jnp.linalg.cholesky(self.cov)

    def check(self) -> RESULTS:
        """Whether this is a law. One built from traced values has not been checked yet."""
        return _check(self.mean, self.cov)

    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n d"]:
        """`n` independent draws."""
        require_x64()
        return self.from_standard(jax.random.normal(key, (as_count(n, "n", 0), self.dim)))

    def from_standard(self, z: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """mean + Lz for each row z: the image of points drawn for N(0, I)."""
        return _from_standard(self, z)

    def log_prob(self, x: object) -> Float[Array, "..."]:
        """The log density at `x`, of shape (..., d)."""
        batch = jnp.shape(jnp.asarray(x))[:-1]
        rows = as_array(x, "x", *batch, self.dim).reshape(-1, self.dim)
        root = self.root
        z = solve_triangular(root, (rows - self.mean[None, :]).T, lower=True)
        constant = jnp.sum(jnp.log(jnp.diagonal(root))) + self.dim * math.log(2 * math.pi) / 2
        return (-jnp.sum(z**2, axis=0) / 2 - constant).reshape(batch)


@jax.jit
def _from_standard(rho: Gaussian, z: Float[Array, "n d"]) -> Float[Array, "n d"]:
    return rho.mean[None, :] + matmul(z, rho.root.T)


@light_jit
def _check(mean: Float[Array, " d"], cov: Float[Array, "d d"]) -> RESULTS:
    return first_failure(check_finite(mean), check_positive_definite(cov))


def as_gaussian(rho: object, name: str, dim: int | None = None) -> Gaussian:
    """`rho` itself, once it is known to be one Gaussian of dimension `dim`."""
    require_x64()
    if not isinstance(rho, Gaussian):
        raise InputError(f"`{name}` must be a Gaussian, not {type(rho).__name__}.")
    if rho.mean.ndim != 1:
        raise InputError(f"`{name}` is a batch of Gaussians; map over it with jax.vmap.")
    if dim is not None and rho.dim != dim:
        raise InputError(f"`{name}` has dimension {rho.dim}, but {dim} is needed.")
    return rho


@jax.jit
def _bures(a: Gaussian, b: Gaussian) -> tuple[Float[Array, ""], RESULTS]:
    first, second = a.root, b.root
    # The best rotation of one root onto the other; a sum of squares keeps a small distance exact.
    left, _, right = jnp.linalg.svd(frozen(jnp.nan_to_num(second.T @ first)))
    value = jnp.sum((a.mean - b.mean) ** 2) + jnp.sum((first - second @ left @ right) ** 2)
    result = first_failure(a.check(), b.check())
    return blank_unless(result, envelope(frozen(value), value)), result


def bures_w2_squared(a: Gaussian, b: Gaussian, *, throw: bool = True) -> Float[Array, ""]:
    """W₂² between two Gaussians, |μ₁ - μ₂|² + tr(Σ₁ + Σ₂ - 2(Σ₁^½ Σ₂ Σ₁^½)^½), exact to rounding.

    >>> float(gs.bures_w2_squared(gs.Gaussian([0.0], [[1.0]]), gs.Gaussian([3.0], [[9.0]])))
    13.0
    """
    value, result = _bures(as_gaussian(a, "a"), as_gaussian(b, "b", a.dim))
    return deliver(value, result, throw)
