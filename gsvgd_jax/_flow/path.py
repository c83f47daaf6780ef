"""A solved flow that can be evaluated at any time."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .collocation import StepPolynomial


class Path(eqx.Module):
    """The first `count` steps: step i runs from `ts[i]` to `ts[i + 1]`. The rest is padding."""

    ts: Float[Array, " steps+1"]
    knots: Float[Array, "steps 6 d d+1 *members"]
    stiff: Bool[Array, " steps"]
    count: Int[Array, ""]
    horizon: Float[Array, ""]

    @property
    def end(self) -> Float[Array, ""]:
        """When the solve stopped."""
        return self.ts[self.count]

    def locate(self, t: Float[ArrayLike, ""]) -> tuple[Float[Array, ""], Int[Array, ""]]:
        """t, or the end if that is earlier, and the step that it falls in."""
        t = jnp.where(t < self.end, t, self.end)
        return t, jnp.clip(jnp.searchsorted(self.ts, t, side="right") - 1, 0, self.count - 1)

    def evaluate(self, t: Float[ArrayLike, ""]) -> Float[Array, "d d+1 *members"]:
        """The states at time t. Past the end, where the flow has settled, they stay put."""
        t, step = self.locate(t)
        return StepPolynomial(self.ts[step], self.ts[step + 1], self.knots[step]).evaluate(t)

    def members(self, which: Int[ArrayLike, ""]) -> Path:
        """The path of one of the members."""
        return Path(self.ts, self.knots[..., which], self.stiff, self.count, self.horizon)
