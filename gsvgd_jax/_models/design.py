"""A design matrix from a formula and a table."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError

from .._results import InputError
from .tables import file_cells, frame_cells, interpret, refuse, tidy

_AS_CATEGORIES = re.compile(r"\bC\(\s*(?:`([^`]+)`|(\w+))\s*[,)]")


class Design(NamedTuple):
    """Features (n, d) with their names, and the response and other columns with their rows."""

    names: list[str]
    features: np.ndarray
    response: pd.Series
    columns: dict[str, pd.Series]


def _variables(formula: str, columns: list[str]) -> set[str]:
    """The columns that `formula` reads, where a dot stands for all of `columns`."""
    parsed: Any = formulaic.Formula(  # pyright: ignore[reportAbstractUsage]
        formula, _context={"__formulaic_variables_available__": columns}
    )
    if not hasattr(parsed, "lhs"):
        raise InputError(f'The formula needs a response, as in "y ~ {formula}".')
    if "|" in formula and isinstance(parsed.rhs, tuple):
        raise InputError("A formula has one right-hand side; write group effects in NumPyro.")
    return {str(name) for name in parsed.required_variables}


def _cells(formula: str, data: object, others: set[str]) -> pd.DataFrame:
    def needs(header: list[str]) -> set[str]:
        return others | _variables(formula, [name for name in header if name not in others])

    if isinstance(data, str | os.PathLike):
        return file_cells(Path(data), needs)
    if isinstance(data, Mapping):
        try:
            data = pd.DataFrame(dict(data))
        except ValueError as error:
            raise InputError(f"`data` is not a table: {error}") from None
    if not isinstance(data, pd.DataFrame):
        kinds = "a pandas DataFrame, a dict of columns or the path of a CSV file"
        raise InputError(f"`data` must be {kinds}, not {type(data).__name__}.")
    return frame_cells(data, needs)


def _build(formula: str, cells: pd.DataFrame, others: dict[str, str]) -> Design:
    frame = interpret(cells, {a or b for a, b in _AS_CATEGORIES.findall(formula)})
    columns: dict[str, Any] = {option: frame[name] for option, name in others.items()}
    for column in columns.values():
        refuse(column, np.full(len(column), column.dtype != float), "is not a number.")
    # A dot leaves out the columns that hold weights and the like.
    unused = set(others.values()) - _variables(formula, [])
    predictors = frame.drop(columns=list(unused)).reset_index(drop=True)
    with np.errstate(all="ignore"):
        sides = formulaic.model_matrix(formula, predictors, context={}, na_action="ignore")
    response, features = (pd.DataFrame(side.__wrapped__).set_axis(frame.index) for side in sides)
    if response.shape[1] != 1:
        raise InputError(
            f"the response must be one column of numbers, or of yes and no, not {[*response][:5]}. "
            "To model one category, write I(y == 'name') ~ ..."
        )
    if features.shape[1] == 0:
        raise InputError(f"the formula {formula!r} has no feature and no intercept.")
    for name, column in (*response.items(), *features.items(), *columns.items()):
        for row in frame.index[~np.isfinite(column.to_numpy(float))][:1]:
            raise InputError(f"row {row}: {name} is not finite.")
    return Design([*features], features.to_numpy(float), response.iloc[:, 0].astype(float), columns)


def source(data: object) -> str:
    """How a message about a cell of `data` begins."""
    return f"{data}, " if isinstance(data, str | os.PathLike) else "In the table, "


def design(formula: str, data: object, others: dict[str, str]) -> Design:
    """The model `formula` on `data`, with the column that each entry of `others` names."""
    formula, others = tidy(formula), {option: tidy(name) for option, name in others.items()}
    try:
        cells = _cells(formula, data, set(others.values()))
        try:
            return _build(formula, cells, others)
        except InputError as error:
            raise InputError(f"{source(data)}{error}") from None
    except (FormulaicError, SyntaxError) as error:
        raise InputError(f"Bad formula {formula!r}: {str(error).splitlines()[0]}") from None
