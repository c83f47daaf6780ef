"""A sweep: one study for each value of a parameter, along a further dimension of the dataset."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._inputs import as_array
from .._results import InputError
from .summary import with_summary
from .table import Table

if TYPE_CHECKING:
    import xarray as xr


class Sweep(NamedTuple):
    """The parameter's name and its increasing values. A plain study has no name, and one value."""

    name: str | None
    values: list[float]

    def folders(self, root: Path) -> list[Path]:
        """Where each value's study is stored."""
        return [root if self.name is None else root / f"{self.name}={x!r}" for x in self.values]

    def join(self, tables: list[Table], attrs: list[dict]) -> "xr.Dataset":
        """The dataset of the whole study, with its summary."""
        import xarray as xr

        parts = [with_summary(t.to_dataset(a)) for t, a in zip(tables, attrs, strict=True)]
        if self.name is None:
            return parts[0]
        along = xr.DataArray(self.values, dims=self.name, name=self.name)
        data = xr.concat(parts, along, data_vars="all", combine_attrs="drop_conflicts")
        return data.assign_attrs(sweep=self.name)


NO_SWEEP = Sweep(None, [math.nan])


def as_sweep(sweep: object) -> Sweep:
    """The argument of `study`, checked."""
    if sweep is None:
        return NO_SWEEP
    if not isinstance(sweep, Mapping) or len(sweep) != 1:
        raise InputError('`sweep` must name one parameter, as in {"epsilon": [0.0, 0.1]}.')
    [(name, given)] = sweep.items()
    blank = with_summary(Table([2], 1).to_dataset({"dim": 1}))
    if not (isinstance(name, str) and name.isidentifier()) or name in blank.variables:
        raise InputError(
            f"A swept parameter needs a Python name that the dataset does not use, not {name!r}."
        )
    values = np.sort(np.asarray(as_array(given, name, "values"))) + 0.0
    if len(values) == 0 or not np.isfinite(values).all() or (np.diff(values) == 0).any():
        raise InputError(f"The values of {name} must be finite and distinct, and at least one.")
    return Sweep(name, values.tolist())


def parts_of(data: "xr.Dataset") -> list[tuple[str, "xr.Dataset"]]:
    """Each study in `data`, with a label such as "epsilon = 0.1"; a plain study's is empty."""
    if (name := data.attrs.get("sweep")) not in data.dims:
        return [("", data)]
    return [(f"{name} = {x:.12g}", data.sel({name: x})) for x in data[name].to_numpy()]
