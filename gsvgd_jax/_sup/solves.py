"""Transport problems along one path: solving one, and remembering it for the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._linalg import Matrix, inverse, matmul, nuclear_norm
from .._wasserstein.engines import Hint, Method, match
from .._wasserstein.problem import Goal, Matching, Points

_REMEMBERED = 8


class Memory(NamedTuple):
    """The last few of the problems `solved`, as warm starts."""

    solved: Int[Array, ""]
    stretches: Float[Array, "solves 2 d d"]  # M and its inverse
    details: Float[Array, "solves N"]
    efforts: Float[Array, " solves"]

    @classmethod
    def empty(cls, shape: Points) -> Memory:
        count, dim = shape.shape
        sizes = ((2, dim, dim), (count,), ())
        return cls(jnp.zeros((), int), *(jnp.zeros((_REMEMBERED, *size)) for size in sizes))

    def hint(self, stretch: Matrix) -> Hint:
        """From the solve whose M is nearest in shape, unless none is near."""
        forward = jnp.sum((self.stretches[:, 1] @ stretch) ** 2, axis=(1, 2))
        backward = jnp.sum((inverse(stretch) @ self.stretches[:, 0]) ** 2, axis=(1, 2))
        solved = jnp.arange(_REMEMBERED) < self.solved
        distortion = jnp.where(solved, forward * backward / len(stretch) ** 2, jnp.inf)
        nearest = jnp.argmin(distortion)
        detail = jnp.where(distortion[nearest] < 1.3, self.details[nearest], jnp.nan)
        # Only a very similar problem leaves so small a gap that one full pass can finish.
        effort = self.efforts[nearest] * jnp.where(distortion[nearest] < 1.04, 1, 0.3)
        return Hint(detail, True, effort)


def solve_stretched(
    shape: Points, stretch: Matrix, goal: Goal, method: Method, key: PRNGKeyArray, memory: Memory
) -> tuple[Matching, Matrix, Memory]:
    """h(M) for the standardised cloud `shape`, its coupling K, and the updated memory."""
    subkey, slot = jax.random.fold_in(key, memory.solved), memory.solved % _REMEMBERED
    found, detail = match(matmul(shape, stretch), None, goal, method, subkey, memory.hint(stretch))
    coupling = shape.T @ found.moments
    # Scaled to agree with the solve, K's own error touches only how its bound varies.
    coupling = coupling * found.h / nuclear_norm(stretch.T @ coupling)
    memory = Memory(
        memory.solved + 1,
        memory.stretches.at[slot].set(jnp.stack([stretch, inverse(stretch)])),
        memory.details.at[slot].set(detail),
        memory.efforts.at[slot].set(found.effort),
    )
    return found, coupling, memory
