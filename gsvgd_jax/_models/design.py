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
from formulaic.parser.types import Factor
from formulaic.transforms import TRANSFORMS
from formulaic.utils.variables import Variable, get_required_variables

from .._results import InputError
from .tables import file_cells, frame_cells, interpret, refuse, tidy

_QUOTED = re.compile(r"`([^`]+)`")
_AS_CATEGORIES = re.compile(r"\bC\(\s*(?:`([^`]+)`|(\w+))\s*[,)]")


class Design(NamedTuple):
    """Features (n, d) with their names, and the response and other columns with their rows."""

    names: list[str]
    features: np.ndarray
    response: pd.Series
    columns: dict[str, pd.Series]


def _spelled(name: str) -> str:
    """A column's name for formulaic, which takes "1" for the intercept."""
    return "1 " if name == "1" else name


def _variables(columns: list[str], *sides: Any) -> set[str]:
    """The columns that these sides of a formula read, whether or not they are among `columns`.

    formulaic's own list omits a column that shares a transform's name, or that stands within a
    stateful transform such as scale(x), and it cuts names at a dot.
    """
    names = set()
    for factor in (factor for side in sides for term in side for factor in term.factors):
        if factor.eval_method is Factor.EvalMethod.PYTHON:
            names.update(_QUOTED.findall(factor.expr))
            factor = Factor(_QUOTED.sub("(0)", factor.expr), eval_method="python")
            for variable in get_required_variables(factor.expr, {}):
                shadows = variable in columns and Variable.Role.VALUE in variable.roles
                if shadows or variable.root not in TRANSFORMS:
                    names.add(str(variable.root))
        names.update(map(str, factor.required_variables))
    return {name.strip() for name in names}


def _parse(formula: str, columns: list[str], others: set[str]) -> Any:
    """`formula`, where a dot stands for `columns` less the response and `others`."""

    def parsed(dot: list[str]) -> Any:
        context = {"__formulaic_variables_available__": [_spelled(name) for name in dot]}
        return formulaic.Formula(formula.replace("`1`", "`1 `"), _context=context)  # pyright: ignore[reportAbstractUsage]

    plain = parsed([])
    if not hasattr(plain, "lhs"):
        raise InputError(f'The formula needs a response, as in "y ~ {formula}".')
    if isinstance(plain.lhs, tuple) or isinstance(plain.rhs, tuple):
        raise InputError("A formula cannot hold a bar; write group effects in NumPyro.")
    taken = others | _variables(columns, plain.lhs)
    return parsed([name for name in columns if name not in taken])


def _cells(formula: str, data: object, others: set[str]) -> pd.DataFrame:
    def needs(header: list[str]) -> set[str]:
        parsed = _parse(formula, header, others)
        return others | _variables(header, parsed.lhs, parsed.rhs)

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
    parsed = _parse(formula, [*frame], set(others.values()))
    if "Intercept" in _variables([*frame], parsed.rhs) and "1" in parsed.rhs:
        raise InputError('a column is named "Intercept"; add "- 1" to the formula to use it.')
    table = frame.rename(columns=_spelled).reset_index(drop=True)
    with np.errstate(all="ignore"):
        sides = formulaic.model_matrix(parsed, table, context={}, na_action="ignore")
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
    names = [str(name).strip() for name in features]
    return Design(names, features.to_numpy(float), response.iloc[:, 0].astype(float), columns)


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
