"""Where the search begins, and where else to try if V is not finite there."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Int

from .._gaussian import Gaussian
from .._geometry import pack, unpack
from .._potentials.base import AbstractPotential
from .steps import Point

# Wide starts overflow where V grows fast; a narrow one costs only a pass or two.
_SCALE = 1e-3
_NARROWINGS = (1.0, 0.25, 1e-3, 1e-6, 1e-10, 1e-15)
_DISTANCES, _PATTERNS = (1, 0.5, 0.1, 3, 10, 100, 1e3, 1e4, 1e6), 8
TRIES = len(_NARROWINGS) + len(_DISTANCES) * _PATTERNS


def _detours(dim: int) -> np.ndarray:
    """Shifts of the mean: near the diagonal, with no two entries equal, and then scattered."""
    rising = np.linspace(1, 1.5, dim)
    scattered = np.random.default_rng(0).uniform(-2, 2, (_PATTERNS - 3, dim))
    patterns = np.stack([rising, -rising, rising[::-1], *scattered])
    return np.concatenate([distance * patterns for distance in _DISTANCES])


def first_point(potential: AbstractPotential, start: Gaussian | None) -> Point:
    """`start`, or a narrow Gaussian at the model's own guess or at 0."""
    identity = jnp.eye(potential.dim)
    if start is not None:
        factor = start.root
        return Point(pack(start.mean, factor), solve_triangular(factor, identity, lower=True))
    guess = None if potential.layout is None else potential.layout.guess
    mean = jnp.zeros(potential.dim) if guess is None else guess
    if potential.num_levels > 1:
        # A symmetric rule would straddle a pole at the mean, and never leave it.
        mean += jnp.where(jnp.isfinite(potential(mean)), 0.0, _detours(potential.dim)[0])
    return Point(pack(mean, _SCALE * identity), identity / _SCALE)


def candidate(first: Point, failures: Int[Array, ""]) -> Point:
    """The start to try after so many failures: `first`, then narrower, then elsewhere."""
    mean, factor = unpack(first.state)
    detours, index = _detours(len(mean)), jnp.minimum(failures, TRIES - 1)
    shifts = jnp.asarray(np.concatenate([np.zeros((len(_NARROWINGS), len(mean))), detours]))
    width = jnp.asarray(np.concatenate([_NARROWINGS, np.full(len(detours), 0.1)]))[index]
    return Point(pack(mean + shifts[index], width * factor), first.inverse / width)
