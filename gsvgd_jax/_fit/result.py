"""What `fit` returns."""

from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._gaussian import Gaussian
from .._inputs import as_count, key_or_default
from .._models import posterior
from .._models.optional import optional
from .._potentials.layout import AbstractLayout, named_leaves, numbered
from .._results import RESULTS, InputError, raise_if_known

if TYPE_CHECKING:
    import pandas as pd


class Fit(eqx.Module):
    """ρ* as `gaussian`, over the coordinates `names`, with its Cholesky factor `root` (d, d).

    - `energy` is F, and `elbo` the lower bound on the log evidence.
    - `residual` is ‖[LᵀΓL - I | Lᵀm]‖_F, which vanishes at ρ*; `num_steps` counts passes over V.
    - `quadrature_error` is separate from it: about √KL between the optima under the last two
      rules, and 0 for exact moments.
    - `khat` is PSIS's k̂ if `fit` was asked for it, and otherwise None.
    - After a failure `gaussian` is NaN, `result` says why, and `last` is the last iterate.
    """

    gaussian: Gaussian
    energy: Float[Array, ""]
    residual: Float[Array, ""]
    quadrature_error: Float[Array, ""]
    num_steps: Int[Array, ""]
    result: RESULTS
    elbo: Float[Array, ""]
    root: Float[Array, "d d"]
    last: Gaussian
    khat: Float[Array, ""] | None = None
    layout: AbstractLayout | None = None

    @property
    def names(self) -> list[str]:
        """A name for each coordinate of `gaussian`."""
        return list((self.layout or numbered(self.gaussian.dim)).names)

    def _law(self) -> tuple[Float[Array, " d"], Float[Array, "d d"]]:
        if self.root.ndim != 2:
            raise InputError("This is a batch of fits; pick one with jax.tree.map.")
        raise_if_known(self.result, "This fit failed. ")
        return self.gaussian.mean, self.root

    def sample(self, key: PRNGKeyArray, n: int) -> PyTree:
        """`n` draws of the model's parameters on their original scale, along a leading axis.

        They have the model's own structure: a dict for NumPyro or a formula, a pytree for a log
        density, and an (n, d) array for a potential without names.
        """
        z = jax.random.normal(key, (as_count(n, "n", 0), self.gaussian.dim))
        return posterior.parameters_at(self.layout, *self._law(), z)

    def summary(self, level: float = 0.95, draws: int = 2**14) -> "pd.DataFrame":
        """Each parameter's mean, sd and central interval, on its original scale.

        They are exact without constraints, and otherwise come from at least `draws` Sobol points.
        """
        layout = self.layout or numbered(self.gaussian.dim)
        return posterior.summarise(layout, *self._law(), level, as_count(draws, "draws", 2))

    def to_numpyro(self) -> Any:
        """ρ* as NumPyro's `MultivariateNormal`, over the unconstrained coordinates `names`."""
        mean, root = self._law()
        return optional("numpyro").distributions.MultivariateNormal(mean, scale_tril=root)

    def to_arviz(self, key: PRNGKeyArray | None = None, draws: int = 1000, chains: int = 4) -> Any:
        """A `DataTree` for ArviZ, whose posterior holds independent draws from `sample`."""
        arviz, shape = optional("arviz"), (as_count(chains, "chains"), as_count(draws, "draws"))
        leaves = named_leaves(jax.device_get(self.sample(key_or_default(key), chains * draws)))
        return arviz.from_dict({"posterior": posterior.in_chains(leaves, shape)})
