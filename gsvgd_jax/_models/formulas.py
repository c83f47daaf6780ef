"""GLMs from formulas."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from .._gaussian import Gaussian
from .._inputs import as_array, require_x64
from .._potentials.families import FAMILIES, AbstractSuccesses
from .._potentials.glm import GLM, PRIOR_SCALE
from .._results import InputError

if TYPE_CHECKING:
    from .design import Design

ROW_OPTIONS = ("weights", "offset", "exposure", "trials")


def _check_cells(found: "Design", family: object, has_trials: bool) -> None:
    """Name a bad cell by its row and column, which `GLM` cannot."""
    from .tables import refuse

    for option, column in found.columns.items():
        if option == "exposure":
            refuse(column, column <= 0, "is not positive, as an exposure must be.")
        elif option != "offset":
            refuse(column, column < 0, f"is negative, which {option} cannot be.")
    if not isinstance(family, str) or family not in FAMILIES:
        return
    y, rows, trials = found.response, FAMILIES[family], found.columns.get("trials")
    if not has_trials and family != "binomial":
        accepted, needed = rows.accepts(jnp.asarray(y.to_numpy()), None), rows.responses
    elif trials is not None and isinstance(rows, AbstractSuccesses):
        accepted = rows.accepts(jnp.asarray(y.to_numpy()), jnp.asarray(trials.to_numpy()))
        needed = f"a count of at most {trials.name!r}, itself a count"
    else:
        return
    for row, value in y.loc[~np.asarray(accepted)].iloc[:1].items():
        raise InputError(
            f"row {row}, column {y.name!r}: the response is {value:g}, but the {family} family "
            f"needs {needed}. Correct it, or choose another family."
        )


def from_formula(
    formula: str,
    data: object,
    family: str | Callable = "logistic",
    prior_scale: object = PRIOR_SCALE,
    *,
    noise_scale: object = None,
    prior: Gaussian | None = None,
    weights: object = None,
    offset: object = None,
    exposure: object = None,
    trials: object = None,
) -> GLM:
    """The `GLM` of a formula such as "y ~ dose + age", with named coefficients and an intercept.

    `data` is a pandas DataFrame, a dict of columns, or the path of a CSV file. `weights`, `offset`,
    `exposure` and `trials` are each a column's name or an array; an exposure adds its log to the
    offset. No row is dropped: a missing or non-numeric cell is an error that names it.

    >>> data = {"dose": [1.0, 2.0, 4.0], "arm": ["a", "b", "a"], "y": ["no", "yes", "yes"]}
    >>> gs.from_formula("y ~ dose + arm", data).names
    ('Intercept', 'dose', 'arm[T.b]')
    """
    from .design import design, source

    require_x64()
    if not isinstance(formula, str):
        raise InputError(f'`formula` must be text such as "y ~ x", not {type(formula).__name__}.')
    rows: dict[str, Any] = dict(zip(ROW_OPTIONS, (weights, offset, exposure, trials), strict=True))
    found = design(formula, data, {k: name for k, name in rows.items() if isinstance(name, str)})
    try:
        _check_cells(found, family, trials is not None)
    except InputError as error:
        raise InputError(f"{source(data)}{error}") from None
    rows |= found.columns
    if (exposure := rows.pop("exposure")) is not None:
        if offset is not None:
            raise InputError("Give `offset` or `exposure`, not both.")
        rows["offset"] = jnp.log(as_array(exposure, "exposure", len(found.features)))
    options = {"noise_scale": noise_scale, "prior": prior, "names": found.names}
    return GLM(found.features, found.response, family, prior_scale, **options, **rows)
