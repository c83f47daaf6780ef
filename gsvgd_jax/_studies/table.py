"""A study's results as plain arrays, while it runs, and as a dataset."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._results import NAMES
from .blocks import VARIABLES

if TYPE_CHECKING:
    import xarray as xr

NOT_RUN = -1
_MEANINGS = ("not_run", *NAMES)


class Results(NamedTuple):
    """The `values` (n, variables) and `status` (n,) of some replicates of one size.

    `part` is the position of their value in a sweep, and 0 in a plain study.
    """

    part: int
    size: int
    indices: np.ndarray
    values: np.ndarray
    status: np.ndarray


def _as_run(indices: np.ndarray) -> np.ndarray | slice:
    """Consecutive indices as a slice, which needs no copy."""
    consecutive = len(indices) > 0 and (np.diff(indices) == 1).all()
    return slice(indices[0], indices[-1] + 1) if consecutive else indices


class Table:
    """`values` (variables, sizes, replicates) and `status` (sizes, replicates)."""

    def __init__(self, sizes: Sequence[int], replicates: int):
        self.sizes = list(sizes)
        self.values = np.full((len(VARIABLES), len(sizes), replicates), np.nan)
        self.status = np.full((len(sizes), replicates), NOT_RUN, np.int8)

    def record(
        self, size: int, indices: np.ndarray, values: np.ndarray, status: np.ndarray
    ) -> None:
        """Enter the results of some replicates."""
        row = self.sizes.index(size)
        columns = _as_run(indices)
        self.values[:, row][:, columns], self.status[row, columns] = values.T, status

    def finished(self, part: int) -> list[Results]:
        """Every result that has been entered."""
        rows = zip(self.sizes, self.values.transpose(1, 2, 0), self.status, strict=True)
        return [
            Results(part, size, ran := np.flatnonzero(status != NOT_RUN), values[ran], status[ran])
            for size, values, status in rows
        ]

    def absorb(self, block: "xr.Dataset") -> None:
        """Enter what a stored block holds of this table's sizes and replicates."""
        size, indices = int(block["N"].item()), block["replicate"].to_numpy()
        if size not in self.sizes:
            return
        # Codes are matched by name, so that they are free to change between releases.
        flags = block["status"].attrs
        codes = [_MEANINGS.index(name) + NOT_RUN for name in flags["flag_meanings"].split()]
        status = np.array(codes)[np.searchsorted(flags["flag_values"], block["status"][0])]
        values = np.stack([block[name].to_numpy()[0] for name in VARIABLES], axis=-1)
        inside = indices < self.status.shape[1]
        self.record(size, indices[inside], values[inside], status[inside])

    def to_dataset(
        self, attrs: dict, size: int | None = None, indices: np.ndarray | None = None
    ) -> "xr.Dataset":
        """The whole table, or some replicates of one size."""
        import xarray as xr

        rows = slice(None) if size is None else slice(row := self.sizes.index(size), row + 1)
        columns = slice(None) if indices is None else _as_run(indices)
        dims = ("N", "replicate")
        variables: dict = {
            name: (dims, self.values[k][rows, columns], {"long_name": meaning})
            for k, (name, meaning) in enumerate(VARIABLES.items())
        }
        flags = {
            "long_name": "0 for success",
            "flag_values": np.arange(len(_MEANINGS), dtype=np.int8) + NOT_RUN,
            "flag_meanings": " ".join(_MEANINGS),
        }
        variables["status"] = (dims, self.status[rows, columns], flags)
        coords = {"N": self.sizes[rows], "replicate": np.arange(self.status.shape[1])[columns]}
        return xr.Dataset(variables, coords, attrs)
