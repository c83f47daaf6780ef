"""The nodes of five-stage Radau IIA, and the polynomial on them that stands for every step."""

import diffrax as dfx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

STAGES = 5
# The zeros of P₅ - P₄, moved to (0, 1].
_ROOTS = np.sort(np.polynomial.legendre.legroots([0] * (STAGES - 1) + [-1, 1]).real)
NODES = np.append((_ROOTS[:-1] + 1) / 2, 1.0)
KNOTS = np.append(0.0, NODES)

VANDERMONDE = np.vander(NODES, increasing=True)
# Row i integrates, from 0 to node i, the polynomial through values at the nodes.
TABLEAU = (VANDERMONDE * NODES[:, None] / np.arange(1, STAGES + 1)) @ np.linalg.inv(VANDERMONDE)

_OTHERS = np.array([np.delete(KNOTS, k) for k in range(STAGES + 1)])
_NORMALISER = 1 / np.prod(KNOTS[:, None] - _OTHERS, axis=1)


def lagrange_weights(fraction: Float[ArrayLike, ""]) -> Float[Array | np.ndarray, " 6"]:
    """How the values at the knots combine at this fraction of a step."""
    weights = _NORMALISER
    for others in _OTHERS.T:
        weights = weights * (fraction - others)
    return weights


def combine(weights: Float[ArrayLike, "*rows s"], stack: Float[Array, "s *y"]) -> Array:
    """Σₛ weights[..., s] stack[s], as one fused loop."""
    weights = jnp.asarray(weights)
    rows, spread = weights.ndim - 1, (1,) * (stack.ndim - 1)
    terms = [
        weights[..., s].reshape(weights.shape[:-1] + spread) * stack[(None,) * rows + (s,)]
        for s in range(len(stack))
    ]
    return sum(terms[1:], start=terms[0])


def knot_values(start: Float[Array, "*y"], stages: Float[Array, "5 *y"]) -> Float[Array, "6 *y"]:
    """A step's values at the knots, from its start and its increments at the nodes."""
    return jnp.concatenate([start[None], start[None] + stages])


class StepPolynomial(dfx.AbstractLocalInterpolation):
    """The quintic through a step's values at the knots."""

    t0: Float[Array, ""]  # pyright: ignore[reportIncompatibleVariableOverride]
    t1: Float[Array, ""]  # pyright: ignore[reportIncompatibleVariableOverride]
    knots: Float[Array, "6 *y"]

    def evaluate(self, t0: ArrayLike, t1: ArrayLike | None = None, left: bool = True) -> Array:
        if t1 is not None:
            return self.evaluate(t1) - self.evaluate(t0)
        weights = lagrange_weights((t0 - self.t0) / (self.t1 - self.t0))
        return self.knots[0] + combine(weights[1:], self.knots[1:] - self.knots[:1])
