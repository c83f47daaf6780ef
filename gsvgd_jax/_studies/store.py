"""A study on disk: a folder of netCDF files, each a finished block of one N."""

import functools
import os
import uuid
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .._gaussian import Gaussian
from .._potentials.base import AbstractPotential
from .._results import InputError
from .blocks import Plan
from .summary import with_summary
from .table import Table

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 1
_PATTERN = "N*_*.nc"
# Blocks belong to one study if they agree on these.
_IDENTITY = ("dim", "seed", "rtol", "method", "start_mean", "start_cov", "potential_fingerprint")


@eqx.filter_jit
def _fingerprint(potential: AbstractPotential, rho0: Gaussian) -> Float[Array, " 32"]:
    """V at fixed points around the start. Unlike a hash, it sees a change to a user's code."""
    index = np.arange(1.0, 32 * rho0.dim + 1).reshape(32, rho0.dim)
    points = np.sin(index**2) * np.geomspace(1e-4, 8, 32)[:, None]
    return jax.lax.map(potential, rho0.from_standard(jax.numpy.asarray(points)))


def specification(plan: Plan) -> dict:
    """The attributes of a study."""
    return {
        "format_version": FORMAT_VERSION,
        "dim": plan.rho0.dim,
        "seed": plan.seed,
        "rtol": plan.rtol,
        "method": plan.method or "default",
        "start_mean": np.asarray(plan.rho0.mean),
        "start_cov": np.asarray(plan.rho0.cov).ravel(),
        "potential": type(plan.potential).__name__,
        "potential_fingerprint": np.asarray(_fingerprint(plan.potential, plan.rho0)),
        "versions": _versions(),
    }


@functools.cache
def _versions() -> str:
    return ", ".join(f"{name} {metadata.version(name)}" for name in ("gsvgd_jax", "jax", "diffrax"))


def _same(a: object, b: object) -> bool:
    x, y = np.ravel(np.asarray(a)), np.ravel(np.asarray(b))
    if x.shape != y.shape or x.dtype.kind != "f":
        return np.array_equal(x, y)
    return np.allclose(x, y, rtol=1e-11, atol=0, equal_nan=True)


def read_blocks(folder: Path, expected: dict | None = None) -> Iterator["xr.Dataset"]:
    """The blocks in `folder`, which must all be of the `expected` study, or of the first one's."""
    import xarray as xr

    for file in sorted(folder.glob(_PATTERN)):
        try:
            block = xr.load_dataset(file, engine="h5netcdf")
        except (OSError, ValueError, KeyError) as error:
            raise InputError(
                f"{file} is damaged ({error}). Remove it and run the study again to redo its part."
            ) from None
        version = block.attrs.get("format_version")
        if version != FORMAT_VERSION:
            raise InputError(
                f"{file} has format version {version}; this release reads {FORMAT_VERSION}."
            )
        expected = block.attrs if expected is None else expected
        if differing := [key for key in _IDENTITY if not _same(expected[key], block.attrs[key])]:
            raise InputError(
                f"{file} belongs to a different study: it differs in {', '.join(differing)}. "
                "Give each study its own folder."
            )
        yield block


def write_block(folder: Path, block: "xr.Dataset") -> None:
    """Store a block, which appears whole or not at all."""
    indices = block["replicate"].to_numpy()
    name = f"N{block['N'].item()}_{indices[0]}-{indices[-1]}.nc"
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as stream:
            stream.write(block.to_netcdf(engine="h5netcdf"))
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(folder / name)
    finally:
        partial.unlink(missing_ok=True)


def open_study(path: str | os.PathLike) -> "xr.Dataset":
    """The dataset of the study stored in the folder `path`, as `study` returns it.

    The study may be unfinished or still running: a replicate that has not run has `status` -1.

    >>> V, rho0 = gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]])
    >>> _ = gs.study(V, rho0, sizes=[8], replicates=10, out="runs/a")
    >>> int(gs.open_study("runs/a").completed.sel(N=8))
    10
    """
    blocks = list(read_blocks(Path(path)))
    if not blocks:
        raise InputError(f"{path} is not a folder that holds a study: it has no {_PATTERN} file.")
    sizes = sorted({int(block["N"].item()) for block in blocks})
    table = Table(sizes, 1 + max(int(block["replicate"].max()) for block in blocks))
    for block in blocks:
        table.absorb(block)
    return with_summary(table.to_dataset(blocks[0].attrs))
