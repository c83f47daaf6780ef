"""A Tsit5 step in the form that Radau steps share, from diffrax's tableau and interpolant.

`dfx.Tsit5.step` has either a forward derivative or a fast reverse one; this scan has both.
"""

from collections.abc import Callable

import diffrax as dfx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .collocation import NODES, combine
from .system import States

_TSIT5 = dfx.Tsit5.tableau
_ROWS = np.array([np.pad(row, (0, 7 - len(row))) for row in _TSIT5.a_lower])


def tsit5_step(
    field: Callable[[States], States], y: States, slope: States, h: Float[Array, ""]
) -> tuple[Float[Array, "5 d d+1 *members"], States, States]:
    """From y, where the field is `slope`: the stages, the error and the end's slope."""

    def stage(slopes: Array, row: tuple) -> tuple[Array, None]:
        return slopes.at[row[0]].set(field(y + h * combine(row[1], slopes))), None

    slopes = jnp.zeros((7, *y.shape)).at[0].set(slope)
    slopes, _ = lax.scan(stage, slopes, (np.arange(1, 7), _ROWS))
    basis = dfx.Tsit5.interpolation_cls(t0=0.0, t1=1.0, y0=jnp.zeros(7), y1=None, k=jnp.eye(7))
    weights = jnp.concatenate([jax.vmap(basis.evaluate)(jnp.asarray(NODES[:-1])), _ROWS[-1:]])
    return h * combine(weights, slopes), h * combine(_TSIT5.b_error, slopes), slopes[-1]
