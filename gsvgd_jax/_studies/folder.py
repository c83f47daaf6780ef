"""A running study's hold on its folder: the lock, repairs, and storing results as they come."""

import collections
import contextlib
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from .._results import InputError
from .store import PARTIAL, read_blocks, write_block
from .table import NOT_RUN, Results, Table

_STORE_EVERY = 30.0


class DamagedBlockWarning(UserWarning):
    """A stored block could not be read. It was set aside, and its replicates are run again."""


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold `folder` against other runs. The system lets go if this process dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or give this one its own folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


class Store:
    """The folder of each part of a study, with that part's attributes, and its table to fill."""

    def __init__(self, folders: list[Path], attrs: list[dict], tables: list[Table]):
        self._parts = list(zip(folders, attrs, tables, strict=True))
        self._unsaved: dict[tuple[int, int], list[np.ndarray]] = collections.defaultdict(list)
        self._missing: dict[tuple[int, int], int] = {}
        self._load()
        self._saved_at = time.monotonic()

    def _load(self) -> None:
        """Fill the tables. Nothing is touched if a block belongs to another study."""
        damaged: list[Path] = []
        for part, (folder, attrs, table) in enumerate(self._parts):
            for block in read_blocks(folder, attrs, damaged):
                table.absorb(block)
            for size, status in zip(table.sizes, table.status, strict=True):
                self._missing[part, size] = int((status == NOT_RUN).sum())
        for file in damaged:
            aside = file.replace(file.with_suffix(".damaged"))
            message = f"{file} is damaged. It is now {aside.name}, and its part is run again."
            warnings.warn(message, DamagedBlockWarning, stacklevel=2)
        for folder, _, _ in self._parts:
            for leftover in folder.glob(f".*{PARTIAL}"):
                leftover.unlink()

    def note(self, results: list[Results]) -> None:
        """Store what is waiting, if `results` finish a size or it is time to."""
        due = time.monotonic() > self._saved_at + _STORE_EVERY
        for part, size, indices, _, _ in results:
            self._unsaved[part, size].append(indices)
            self._missing[part, size] -= len(indices)
            due |= self._missing[part, size] == 0
        if due:
            self.save()

    def save(self) -> None:
        """Store every result that is waiting."""
        for part, size in list(self._unsaved):
            folder, attrs, table = self._parts[part]
            indices = np.sort(np.concatenate(self._unsaved[part, size]))
            write_block(folder, table.to_dataset(attrs, size, indices))
            del self._unsaved[part, size]
        self._saved_at = time.monotonic()
