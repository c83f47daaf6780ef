"""A design matrix from a CSV file and a formula. No row is dropped, and no number is guessed."""

import csv
import re
import unicodedata
from pathlib import Path
from typing import Any, NamedTuple

import clevercsv
import formulaic
import numpy as np
import pandas as pd
from formulaic.errors import FormulaicError

from .._results import InputError

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", ".", "-", "?"}
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = r"[+-]?(?:\d+{0}?\d*|{0}\d+)(?:[eE][+-]?\d+)?"
_WITH_POINT, _WITH_COMMA = (re.compile(_NUMBER.format(mark)) for mark in (r"\.", ","))
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


class Design(NamedTuple):
    """A model's features (n, d) with their names, and its response with its rows in the file."""

    names: list[str]
    features: np.ndarray
    response: pd.Series


def _tidy(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().replace("\u2212", "-")


def _variables(formula: str, columns: list[str]) -> set[str]:
    """The columns that `formula` reads, where a dot stands for all of `columns`."""
    parsed: Any = formulaic.Formula(  # pyright: ignore[reportAbstractUsage]
        formula, _context={"__formulaic_variables_available__": columns}
    )
    if not hasattr(parsed, "lhs"):
        raise InputError(f'The formula needs a response, as in "y ~ {formula}".')
    return {str(name) for name in parsed.required_variables}


def _read_cells(path: Path, formula: str) -> pd.DataFrame:
    """The text of the columns that the formula reads, indexed by row in the file."""
    try:
        table = clevercsv.read_table(path, num_chars=20_000)
    except (clevercsv.Error, clevercsv.exceptions.NoDetectionResult, csv.Error, UnicodeError) as e:
        raise InputError(f"{path} cannot be read as a CSV file. {e}") from None
    rows = {n: cells for n, row in enumerate(table, 1) if any(cells := [_tidy(c) for c in row])}
    if not rows:
        raise InputError(f"{path} is empty.")
    # A title may stand above the header, which is the first row to name the most variables.
    named = _variables(formula, [])
    spelled = {name.casefold(): name for name in named}
    top = max(rows, key=lambda n: len(spelled.keys() & map(str.casefold, rows[n])))
    # A name may differ from the formula's in case, unless the exact one is there too.
    respelled = {key: name for key, name in spelled.items() if name not in rows[top]}
    header = [name if name in named else respelled.get(name.casefold(), name) for name in rows[top]]
    if unknown := sorted(named.difference(header)):
        raise InputError(f"{path} has no column {unknown[0]!r}. Its columns are {header}.")
    body = {n: cells for n, cells in rows.items() if n > top}
    if not body:
        raise InputError(f"{path} has no rows under its header.")
    width = max(k for k, name in enumerate(header) if name) + 1
    for n, cells in body.items():
        if len(cells) < width or any(cells[len(header) :]):
            raise InputError(f"{path}, row {n}: {len(cells)} cells, but the header has {width}.")
    used = _variables(formula, [name for name in header if name])
    if repeated := [name for name in used if header.count(name) > 1]:
        raise InputError(f"{path} has more than one column named {repeated[0]!r}.")
    columns = {name: k for k, name in enumerate(header) if name in used}
    return pd.DataFrame(
        {name: [cells[k] for cells in body.values()] for name, k in columns.items()}, index=[*body]
    )


def _interpret(cells: pd.Series, comma_elsewhere: bool) -> pd.Series:
    """A column as numbers, or as categories if it holds nothing like one."""

    def refuse(where: pd.Series, problem: str) -> None:
        if where.any():
            row = where.idxmax()
            raise InputError(f"row {row}, column {cells.name!r}: {cells[row]!r} {problem}")

    lower = cells.str.lower()
    refuse(lower.isin(_MISSING), "is a missing value. Fill it in, or remove the row.")
    if lower.isin(_TRUTH).all():
        return lower.map(_TRUTH)
    if not cells.str.match(r"\W*\d").any():
        plain = cells.str.normalize("NFKC").str.casefold().str.rstrip(".,; ")
        first = cells.groupby(plain).transform("first")
        refuse(cells != first, "is another spelling of an earlier category. Use one spelling.")
        return cells.astype("category")
    commas = _has_decimal_comma(cells)
    pattern = (
        _WITH_COMMA
        if commas.any() and not cells.str.contains(".", regex=False).any()
        else _WITH_POINT
    )
    refuse(~cells.str.fullmatch(pattern), "is not a plain number, but the column holds numbers.")
    marked = cells.str.contains("[.,]")
    if (pattern is _WITH_COMMA) != comma_elsewhere and cells.loc[marked].str.fullmatch(
        _THOUSANDS
    ).all():
        refuse(marked, "may hold a decimal mark or a thousands mark. Write it without the latter.")
    return cells.str.replace(",", ".").astype(float)


def _has_decimal_comma(cells: pd.Series) -> pd.Series:
    return cells.str.contains(",") & cells.str.fullmatch(_WITH_COMMA)


def read_design(path: Path, formula: str) -> Design:
    """The model `formula`, such as "y ~ dose + age", on the table in `path`."""
    formula = _tidy(formula)
    try:
        cells = _read_cells(path, formula)
        commas = any(
            (_has_decimal_comma(column) & ~column.str.fullmatch(_THOUSANDS)).any()
            for _, column in cells.items()
        )
        try:
            frame = pd.DataFrame({name: _interpret(text, commas) for name, text in cells.items()})
        except InputError as error:
            raise InputError(f"{path}, {error}") from None
        with np.errstate(all="ignore"):
            response, features = formulaic.model_matrix(
                formula, frame, context={}, na_action="ignore"
            )
    except (FormulaicError, SyntaxError) as error:
        raise InputError(f"Bad formula {formula!r}: {str(error).splitlines()[0]}") from None
    if response.shape[1] != 1:
        raise InputError(
            f"The response must be one column of numbers, or of yes and no, not {[*response][:5]}."
        )
    if features.shape[1] == 0:
        raise InputError(f"The formula {formula!r} has no feature and no intercept.")
    for name, column in (*response.items(), *features.items()):
        if not (finite := np.isfinite(column.astype(float))).all():
            raise InputError(f"{path}, row {finite.idxmin()}: {name} is not finite.")
    return Design([*features], features.to_numpy(float), response.iloc[:, 0].astype(float))
