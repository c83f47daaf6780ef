"""What the subcommands' tables and figures share."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from .._results import InputError


def columns(table: dict[str, list[str]]) -> str:
    """Right-aligned text, under the names."""
    padded = [
        [cell.rjust(max(map(len, [name, *cells]))) for cell in (name, *cells)]
        for name, cells in table.items()
    ]
    return "\n".join("  ".join(row) for row in zip(*padded, strict=True))


def formatted(values: object, spec: str) -> list[str]:
    return [format(value, spec) for value in np.asarray(values)]


def unused_figure_path(command: str) -> Path:
    """A name in the current folder that overwrites no earlier figure."""
    numbered = (f"gsvgd-{command}-{k}.png" for k in itertools.count(2))
    names = itertools.chain([f"gsvgd-{command}.png"], numbered)
    return next(Path(name) for name in names if not Path(name).exists())


def _require_writable(folder: Path, demand: str, make: bool = False) -> None:
    try:
        if make:
            folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"{demand} ({error.strerror}).") from None


def make_folder(folder: Path) -> None:
    """Make the folder of --out, and learn before any work whether it can be written to."""
    demand = f"--out must name a folder that can be written to, not {folder}"
    _require_writable(folder, demand, make=True)


def require_file(file: Path, flag: str) -> None:
    """Learn before any work whether `file` can be written."""
    demand = f"{flag} must name a file in a folder that exists and can be written to, not {file}"
    if file.is_dir():
        raise InputError(f"{demand}.")
    _require_writable(file.resolve().parent, demand)


def require_figure(command: str) -> None:
    """Learn before any work whether the current folder can take the command's figure."""
    require_file(unused_figure_path(command), "Without --out, the figure")
