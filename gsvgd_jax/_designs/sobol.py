"""Sobol points, scrambled on the device so that each replicate has its own."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import PRNGKeyArray

from .._control import staged
from .._gaussian import Gaussian
from .base import AbstractDesign, Points


class SobolDesign(AbstractDesign):
    """The first N Sobol points, under a random linear scramble and digital shift, through Φ⁻¹.

    Each point has the Gaussian's law. They are best balanced when N is a power of two.

    >>> points = gs.SobolDesign().draw(gs.Gaussian([0.0], [[1.0]]), 8, jax.random.key(0))
    >>> int((points > 0).sum())
    4
    """

    def place(self, rho: Gaussian, n: int, key: PRNGKeyArray) -> Points:
        from scipy.stats import qmc

        depth = max(n - 1, 1).bit_length()
        # Among the first 2ᵏ points, only the k leading binary digits are set.
        plain = qmc.Sobol(rho.dim, scramble=False).random_base2(depth)[:n]
        digits = jnp.asarray(plain * 2**depth, jnp.uint32)
        noise = jax.random.bits(key, (depth + 1, 1, rho.dim), jnp.uint32)
        scrambled = noise[depth]
        for k in range(depth):
            # Each digit flips itself, and a random set of the digits after it.
            column = (noise[k] | np.uint32(2**31)) >> k
            scrambled = scrambled ^ ((digits >> (depth - 1 - k)) & 1) * column
        levels = (scrambled.astype(float) + 0.5) / 2**32
        return rho.from_standard(staged(lambda: ndtri(levels)))
