"""The error of a pass of the sampled engine, from the pass itself.

Add up the integrand at each place in a square. The Fourier transform of those sums sorts the
integrand's frequencies into side² classes. The rule's error is the class at the origin, which the
lattice was built to make the weakest, so the typical size of the others bounds it. That takes a
fraction of the points that the spread over many shifts would.

The constants are fitted to the worst of the clouds in benchmarks/honesty.py.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

from .problem import PerSite, Scalar


def model_error(masses: PerSite, weights: PerSite, step: PerSite) -> Scalar:
    """The part of the gap that may be wrong: H is estimated, and holds only near these masses."""
    misfit = jnp.where(weights > 0, (masses - weights) ** 2 / weights, 0.0)
    # Where an outlier's cell holds much of the gap, the errors of H do not average out.
    parts = abs((masses - weights) * step)
    # The faces of nearly empty cells are mostly a guess at how they will grow.
    starved = jnp.where(masses < 0.1 * weights, weights, 0.0)
    return (
        0.27
        + 0.4 * jnp.sqrt(misfit.sum())
        + 0.7 * jnp.sqrt(starved.sum())
        + jnp.maximum(parts.max() / (parts.sum() + 1e-300) - 0.25, 0)
    )


def aliasing(gap: Scalar, margin: Scalar, axes: Scalar) -> Scalar:
    """What of the gap may be the lattice's own, for a cloud that spans so many `axes`.

    Along a line a lattice has few distinct points, and its two shifts can fall almost in step.
    """
    return jnp.clip(2 - axes, 0, 1) * jnp.clip(gap, 0, 1.5 * margin)


def _coverage(chunks: Scalar, dim: int) -> Scalar:
    """The more dimensions or points, the less the origin's class can be trusted to be weak."""
    return jnp.maximum(2.3 * (dim - 0.4) / (dim + 17.5), jnp.minimum(0.17 * chunks**0.32, 1.2))


def coarseness(chunks: Scalar, dim: int) -> Scalar:
    """How much worse than its classes suggest a small lattice can be along one side."""
    return 1 + 10 / math.sqrt(dim) / chunks


def margin_of(sums: Float[Array, "2 side side"], chunks: Scalar, dim: int) -> Scalar:
    """What the error of the two shifts' mean stays under 99 times in 100."""
    roots = jnp.sqrt(abs(jnp.fft.fft2(sums)))
    # The classes on the edges hold what varies along one side alone.
    inner, even, odd = (x.mean() ** 4 for x in (roots[:, 1:, 1:], roots[:, 1:, 0], roots[:, 0, 1:]))
    typical = jnp.sqrt((inner + coarseness(chunks, dim) ** 2 * (even + odd)) / 2)
    return jnp.hypot(_coverage(chunks, dim) * typical, (sums[0].sum() - sums[1].sum()) / 2)
