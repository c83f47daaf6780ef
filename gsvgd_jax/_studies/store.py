"""A study on disk: a folder of netCDF files, each a finished block of one N."""

import contextlib
import io
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._results import InputError
from .identity import FORMAT_VERSION, differences
from .sweeps import NO_SWEEP, Sweep
from .table import Table

if TYPE_CHECKING:
    import xarray as xr

PARTIAL = ".partial"
_PATTERN = "N*_*.nc"


def read_blocks(
    folder: Path, expected: dict | None = None, damaged: list[Path] | None = None
) -> Iterator["xr.Dataset"]:
    """The blocks in `folder`, which must all be of the `expected` study, or of the first one's.

    A file that cannot be read is an error, unless there is a list of `damaged` ones to add it to.
    """
    import xarray as xr

    for file in sorted(folder.glob(_PATTERN)):
        # A file that may not be read is not a damaged one.
        content = file.read_bytes()
        try:
            block = xr.load_dataset(io.BytesIO(content), engine="h5netcdf")
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            if damaged is None:
                raise InputError(
                    f"{file} is damaged ({error}). Run the study again to redo its part."
                ) from None
            damaged.append(file)
            continue
        version = block.attrs.get("format_version")
        if version != FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {version}; this release reads {FORMAT_VERSION}."
            )
        expected = block.attrs if expected is None else expected
        if differing := differences(expected, block.attrs):
            raise InputError(
                f"{file} belongs to a different study: it differs in {', '.join(differing)}. "
                "Give each study its own folder."
            )
        yield block


def write_whole(file: Path, content: bytes | memoryview) -> None:
    """Write a file that appears whole or not at all."""
    partial = file.with_name(f".{uuid.uuid4().hex}{PARTIAL}")
    try:
        file.parent.mkdir(exist_ok=True)
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except OSError as error:
        advice = "What was stored before is kept; mend this, and run again to resume"
        raise OSError(error.errno, f"Cannot store {file}: {error.strerror}. {advice}.") from None
    finally:
        partial.unlink(missing_ok=True)


def write_block(folder: Path, block: "xr.Dataset") -> None:
    """Store a block, with a checksum on each variable."""
    indices = block["replicate"].to_numpy()
    encoding = {name: {"fletcher32": True} for name in block.variables}
    content = block.to_netcdf(engine="h5netcdf", encoding=encoding)
    write_whole(folder / f"N{block['N'].item()}_{indices[0]}-{indices[-1]}.nc", content)


def stored_sweep(root: Path) -> Sweep | None:
    """The sweep that has blocks under `root`: `NO_SWEEP` for a plain study, and None if none."""
    if any(root.glob(_PATTERN)):
        return NO_SWEEP
    found: dict[str, set[float]] = {}
    for file in root.glob(f"*=*/{_PATTERN}"):
        name, _, value = file.parent.name.partition("=")
        with contextlib.suppress(ValueError):
            number = float(value)
            found.setdefault(name, set()).add(number)
    if len(found) > 1:
        raise InputError(f"{root} holds sweeps over several parameters; give each its own folder.")
    return next((Sweep(name, sorted(values)) for name, values in found.items()), None)


def open_study(path: str | os.PathLike) -> "xr.Dataset":
    """The dataset of the study stored in the folder `path`, as `study` returns it.

    The study may be unfinished or still running: a replicate that has not run has `status` -1.

    >>> V, rho0 = gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]])
    >>> _ = gs.study(V, rho0, sizes=[8], replicates=10, out="runs/a")
    >>> int(gs.open_study("runs/a").completed.sel(N=8))
    10
    """
    if (sweep := stored_sweep(Path(path))) is None:
        raise InputError(f"{path} is not a folder that holds a study: it has no {_PATTERN} file.")
    parts = [list(read_blocks(folder)) for folder in sweep.folders(Path(path))]
    blocks = [block for part in parts for block in part]
    sizes = sorted({int(block["N"].item()) for block in blocks})
    replicates = 1 + max(int(block["replicate"].max()) for block in blocks)
    tables = [Table(sizes, replicates) for _ in parts]
    for table, part in zip(tables, parts, strict=True):
        for block in part:
            table.absorb(block)
    return sweep.join(tables, [part[0].attrs for part in parts])
