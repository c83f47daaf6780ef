"""The columns of a CSV file or a data frame. No row is dropped, and no number is guessed."""

import csv
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import chardet
import clevercsv
import numpy as np
import pandas as pd

from .._results import InputError

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", ".", "-", "?"}
_FILL = "is a missing value. Fill it in, or remove the row."
_TRUTH = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = r"[+-]?(?:\d+{0}?\d*|{0}\d+)(?:[eE][+-]?\d+)?"
_WITH_POINT, _WITH_COMMA = (re.compile(_NUMBER.format(mark)) for mark in (r"\.", ","))
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
MAX_CATEGORIES = 2000
# A table has too few words to tell one code page from another, so there is only one to choose.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_RESAVE = "Text is read as Unicode or Windows-1252; save any other encoding as UTF-8."

# From a table's column names to those that a model reads.
Needs = Callable[[list[str]], set[str]]


def tidy(cell: str) -> str:
    """`cell` with no padding, and one spelling of accents and of the minus sign."""
    return unicodedata.normalize("NFC", cell).strip().replace("\u2212", "-")


def _positions(header: list[str], needs: Needs, source: object) -> dict[str, int]:
    """Where each column that the model reads is."""
    used = needs([name for name in header if name])
    if unknown := sorted(used.difference(header)):
        hint = f" {_RESAVE}" if isinstance(source, Path) and not unknown[0].isascii() else ""
        raise InputError(f"{source} has no column {unknown[0]!r}. Its columns are {header}.{hint}")
    if repeated := [name for name in used if header.count(name) > 1]:
        raise InputError(f"{source} has more than one column named {repeated[0]!r}.")
    return {name: k for k, name in enumerate(header) if name in used}


def frame_cells(frame: pd.DataFrame, needs: Needs) -> pd.DataFrame:
    """The columns of `frame` that the model reads."""
    columns = _positions([tidy(str(name)) for name in frame.columns], needs, "The table")
    if frame.empty:
        raise InputError("The table has no rows.")
    return frame.iloc[:, list(columns.values())].set_axis(list(columns), axis=1)


def file_cells(path: Path, needs: Needs) -> pd.DataFrame:
    """The text of the columns that the model reads, indexed by row in the file."""
    data = path.read_bytes()
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    try:
        table = clevercsv.read_table(path, encoding=found["encoding"], num_chars=20_000)
    except UnicodeError:
        raise InputError(f"{path} cannot be read as a CSV file. {_RESAVE}") from None
    except (clevercsv.Error, clevercsv.exceptions.NoDetectionResult, csv.Error) as e:
        raise InputError(f"{path} cannot be read as a CSV file. {e}") from None
    rows = {n: cells for n, row in enumerate(table, 1) if any(cells := [tidy(c) for c in row])}
    if not rows:
        raise InputError(f"{path} is empty.")
    # A title may stand above the header, which is the first row to name the most variables.
    named = needs([])
    spelled = {name.casefold(): name for name in named}
    top = max(rows, key=lambda n: len(spelled.keys() & map(str.casefold, rows[n])))
    # A name may differ from the formula's in case, unless the exact one is there too.
    respelled = {key: name for key, name in spelled.items() if name not in rows[top]}
    header = [name if name in named else respelled.get(name.casefold(), name) for name in rows[top]]
    columns = _positions(header, needs, path)
    body = {n: cells for n, cells in rows.items() if n > top}
    if not body:
        raise InputError(f"{path} has no rows under its header.")
    width = max(k for k, name in enumerate(header) if name) + 1
    for n, cells in body.items():
        if len(cells) < width or any(cells[len(header) :]):
            raise InputError(f"{path}, row {n}: {len(cells)} cells, but the header has {width}.")
    return pd.DataFrame(
        {name: [cells[k] for cells in body.values()] for name, k in columns.items()}, index=[*body]
    )


def refuse(cells: pd.Series, where: object, problem: str) -> None:
    """Raise for the first cell at which `where` holds, naming its row and column."""
    for row, cell in cells.loc[np.asarray(where)].iloc[:1].items():
        shown = f"{cell:g}" if isinstance(cell, float) else repr(cell)
        raise InputError(f"row {row}, column {cells.name!r}: {shown} {problem}")


def _has_decimal_comma(cells: pd.Series) -> pd.Series:
    return cells.str.contains(",") & cells.str.fullmatch(_WITH_COMMA)


def _as_categories(cells: pd.Series) -> pd.Series:
    plain = cells.str.normalize("NFKC").str.casefold().str.rstrip(".,; ")
    first = cells.groupby(plain.to_numpy()).transform("first")
    refuse(cells, cells != first, "is another spelling of an earlier category. Use one spelling.")
    if cells.nunique() > MAX_CATEGORIES:
        raise InputError(f"column {cells.name!r} has more than {MAX_CATEGORIES} categories.")
    return cells.astype("category")


def _read_text(cells: pd.Series, comma_elsewhere: bool, may_be_labels: bool) -> pd.Series:
    """A column of text as numbers, or as categories if it holds nothing like one."""
    lower = cells.str.lower()
    refuse(cells, lower.isin(_MISSING), _FILL)
    if lower.isin(_TRUTH).all():
        return lower.map(_TRUTH)
    numbers = cells.str.fullmatch(_WITH_POINT)
    points = numbers & cells.str.contains(".", regex=False)
    commas = _has_decimal_comma(cells).any() and not points.any()
    numbers = cells.str.fullmatch(_WITH_COMMA) if commas else numbers
    if not cells.str.match(r"\W*\d").any() or (may_be_labels and not numbers.all()):
        return _as_categories(cells)
    hint = "If they are labels, wrap its name in C()."
    refuse(cells, ~numbers, f"is not a plain number, but the column holds numbers. {hint}")
    marked = cells.str.contains("[.,]")
    if commas != comma_elsewhere and cells.loc[marked].str.fullmatch(_THOUSANDS).all():
        refuse(
            cells, marked, "may hold a decimal or a thousands mark. Write it without the latter."
        )
    return cells.str.replace(",", ".").astype(float)


def interpret(cells: pd.DataFrame, labels: set[str]) -> pd.DataFrame:
    """Every column as floats or as categories. Those in `labels` may be categories like "18-24"."""
    found, texts = {}, {}
    for name, column in cells.items():
        refuse(column, column.isna(), _FILL)
        if isinstance(column.dtype, pd.CategoricalDtype):
            found[name] = column
        elif column.dtype.kind in "biuf":
            found[name] = column.astype(float)
        else:
            texts[name] = column.map(lambda cell: tidy(str(cell)))
    commas = any(
        (_has_decimal_comma(text) & ~text.str.fullmatch(_THOUSANDS)).any()
        for text in texts.values()
    )
    found |= {name: _read_text(text, commas, name in labels) for name, text in texts.items()}
    return pd.DataFrame({name: found[name] for name in cells})
