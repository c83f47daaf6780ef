"""The bilinear kernels K(x, y) = (x - c)ᵀW(y - c) + 1, whose c and W may follow the Gaussian."""

import abc
import math
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from ._gaussian import Gaussian, as_gaussian
from ._inputs import as_array
from ._linalg import Matrix, inverse, matmul
from ._results import RESULTS, InputError, raise_if_known, require

Scalar = Float[Array, ""]
Columns = Float[Array, "d k"]


class AbstractKernel(eqx.Module):
    """K(x, y) = (x - c)ᵀW(y - c) + 1 under N(μ, Σ). It moves a particle with the velocity

        (I - ΓΣ - m(μ - c)ᵀ) W (x - c) - m.

    A subclass gives `weigh`. The centre c is μ.
    """

    centred: ClassVar[bool] = True
    # Where this is false, W = I, and the solvers skip it.
    weighted: ClassVar[bool] = True

    @abc.abstractmethod
    def weigh(self, root: Matrix, columns: Columns) -> Columns:
        """W `columns` at Σ = root rootᵀ. W = w(Σ), where w > 0 and s w(s) never falls."""

    def offset(self, mean: Float[Array, "*s d"]) -> Float[Array, "*s d"]:
        """μ - c."""
        return jnp.zeros_like(mean) if self.centred else mean

    def log_weight(self, sd: Scalar) -> Scalar:
        """log w(sd²)."""
        return jnp.log(self.weigh(sd.reshape(1, 1), jnp.ones((1, 1))))[0, 0]

    def singularity(self, sd: Scalar) -> Scalar:
        """The whole power k for which w grows as sd⁻ᵏ, on an axis that narrow."""
        return jnp.round(self.log_weight(sd / math.e) - self.log_weight(sd))

    def log_least_mobility(self, M: Scalar, log_a: Scalar, b: Scalar) -> Scalar:
        """log p, for a p with P ⪰ pI wherever |μ| ≤ M and aI ≤ A ≤ bI.

        With c = μ, the eigenvalues of P are 1 and 2(aᵢ⁴wᵢ + aⱼ⁴wⱼ) / (aᵢ + aⱼ)² ≥ a² w(a²).
        """
        # `a` itself may underflow.
        known = jnp.maximum(log_a, -200.0)
        sd = jnp.exp(known)
        log_w = self.log_weight(sd) + self.singularity(sd) * (known - log_a)
        return jnp.minimum(0, 2 * log_a + log_w)

    def check(self) -> RESULTS:
        """Whether the parameters make sense. Traced ones have not been checked yet."""
        return RESULTS.successful

    def __call__(self, x: object, y: object, rho: Gaussian) -> Scalar:
        """K(x, y) under `rho`."""
        centre = as_gaussian(rho, "rho").mean - self.offset(rho.mean)
        x, y = as_array(x, "x", rho.dim) - centre, as_array(y, "y", rho.dim) - centre
        return x @ self.weigh(rho.root, y[:, None])[:, 0] + 1


class BilinearKernel(AbstractKernel):
    """K₁(x, y) = xᵀy + 1: the paper's kernel, and the default. Its flow depends on the origin.

    >>> float(gs.BilinearKernel()([2.0], [3.0], gs.Gaussian([1.0], [[4.0]])))
    7.0
    """

    centred: ClassVar[bool] = False
    weighted: ClassVar[bool] = False

    def weigh(self, root: Matrix, columns: Columns) -> Columns:
        return columns

    def log_least_mobility(self, M: Scalar, log_a: Scalar, b: Scalar) -> Scalar:
        divisor = 2 * (1 + M**2) * jnp.maximum(1, 4 * b**2)
        return jnp.minimum(0, math.log(4) + 4 * log_a) - jnp.log(divisor)  # (4.12)


class CentredKernel(AbstractKernel):
    """K(x, y) = (x - μ)ᵀ(y - μ) + 1. Its flow commutes with shifts.

    >>> float(gs.CentredKernel()([2.0], [3.0], gs.Gaussian([1.0], [[4.0]])))
    3.0
    """

    weighted: ClassVar[bool] = False

    def weigh(self, root: Matrix, columns: Columns) -> Columns:
        return columns


class BuresWassersteinKernel(AbstractKernel):
    """K(x, y) = (x - μ)ᵀΣ⁻¹(y - μ) + 1: the gradient flow of F in the W₂ metric.

    >>> float(gs.BuresWassersteinKernel()([2.0], [3.0], gs.Gaussian([1.0], [[4.0]])))
    1.5
    """

    def weigh(self, root: Matrix, columns: Columns) -> Columns:
        whitening = inverse(root)
        return matmul(whitening.T, matmul(whitening, columns))


class RegularisedKernel(AbstractKernel):
    """K(x, y) = (x - μ)ᵀ((1 - ν)Σ + νI)⁻¹(y - μ) + 1: Bures–Wasserstein at ν = 0, centred at 1.

    >>> float(gs.RegularisedKernel(0.5)([2.0], [3.0], gs.Gaussian([1.0], [[4.0]])))
    1.8
    """

    nu: Scalar

    def __init__(self, nu: object = 0.5):
        self.nu = as_array(nu, "nu")
        raise_if_known(self.check())

    def weigh(self, root: Matrix, columns: Columns) -> Columns:
        blend = (1 - self.nu) * matmul(root, root.T) + self.nu * jnp.eye(len(root))
        return matmul(inverse(blend), columns)

    def check(self) -> RESULTS:
        return require((self.nu >= 0) & (self.nu <= 1), RESULTS.bad_nu)


def as_kernel(kernel: object) -> AbstractKernel:
    """`kernel` itself, once it is known to be one; K₁ for None."""
    if kernel is None:
        return BilinearKernel()
    if not isinstance(kernel, AbstractKernel):
        raise InputError(
            f"`kernel` must be a kernel such as gs.BuresWassersteinKernel(), not {kernel!r}."
        )
    return kernel
