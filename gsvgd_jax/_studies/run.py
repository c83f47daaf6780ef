"""`study`: the Monte Carlo estimate of E sup W₂² against N."""

import collections
import functools
import importlib
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
import threadpoolctl

from .._flow.cloud import require_enough_points
from .._gaussian import Gaussian, as_gaussian
from .._inputs import as_count, as_tolerance
from .._potentials.base import AbstractPotential, as_potential, check_potential
from .._results import InputError, raise_if_known
from .._sup.api import LEAST_RTOL
from .._wasserstein.api import DEFAULT_RTOL
from .._wasserstein.engines import Method
from .blocks import Plan, run_block
from .draws import as_seed
from .figure import plot_rate
from .store import read_blocks, specification, write_block
from .summary import describe_failures, with_summary
from .table import NOT_RUN, Table

if TYPE_CHECKING:
    import xarray as xr

FIGURE = "rate.png"
MAX_RESULTS = 50_000_000
_STORE_EVERY = 30.0


class FailedReplicatesWarning(UserWarning):
    """Some replicates of a study failed, and its statistics leave them out."""


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    # JAX takes its LAPACK from SciPy, and a controller sees only what is loaded already.
    importlib.import_module("scipy.linalg")
    return threadpoolctl.ThreadpoolController()


def _results(plan: Plan, table: Table) -> Iterator[tuple[int, np.ndarray, np.ndarray, np.ndarray]]:
    """Compute what `table` lacks, in order, with a block on each core and few waiting."""
    x64 = jax.config.read("jax_enable_x64")

    def compute(size: int, indices: np.ndarray, wanted: np.ndarray) -> tuple:
        # A caller's `jax.enable_x64` block holds only in the caller's own thread.
        with jax.enable_x64(x64):
            return size, indices[wanted], *run_block(plan, size, indices, wanted)

    workers, waiting = _cores(), collections.deque()
    pool = ThreadPoolExecutor(workers)
    # Each worker calls LAPACK, whose own threads would spin on the cores that the others need.
    limit = _blas().limit(limits=1, user_api="blas")
    try:
        for size, status in zip(table.sizes, table.status, strict=True):
            width = plan.block_size(size)
            for first in range(0, len(status), width):
                wanted = np.flatnonzero(status[first : first + width] == NOT_RUN)
                if len(wanted):
                    waiting.append(pool.submit(compute, size, first + np.arange(width), wanted))
                if len(waiting) > 2 * workers:
                    yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        limit.restore_original_limits()


def _as_sizes(sizes: Sequence[int], plan: Plan) -> list[int]:
    if np.ndim(sizes) != 1 or len(sizes) == 0:
        raise InputError(f"`sizes` must be a list of at least one N, not {sizes!r}.")
    counts = [as_count(size, "sizes") for size in np.asarray(sizes).tolist()]
    if len(set(counts)) < len(counts):
        raise InputError(f"`sizes` repeats a value: {counts}.")
    for count in counts:
        require_enough_points(count, plan.rho0.dim)
        plan.method_for(count)
    return sorted(counts)


def study(
    V: AbstractPotential,
    rho0: Gaussian,
    sizes: Sequence[int] = (8, 64, 512),
    replicates: int = 1000,
    seed: int = 0,
    out: str | os.PathLike | None = None,
    *,
    rtol: float = DEFAULT_RTOL,
    method: Method | None = None,
    progress: bool = False,
    title: str | None = None,
) -> "xr.Dataset":
    """Estimate E sup_t W₂²(particles, mean field) for clouds of each size, drawn iid from `rho0`.

    Returns an xarray dataset. Over (N, replicate) it has `sup_w2_squared` with its `sup_time` and
    numerical `error`, `initial_w2_squared`, `final_w2_squared`, `shape_error`, `moment_mismatch`
    and `status`; each W₂² is within `rtol`. Over N it has `sup_mean`, `sup_standard_error`,
    `sup_quantile`, `rate`, `ratio`, `completed` and `failed`. `slope` is that of log `sup_mean` on
    log N, with the 95% interval `slope_low` to `slope_high`.

    A failed replicate is NaN, is counted, and raises a warning. With `out`, results are stored in
    that folder as they come, with the figure under `title`; the same call resumes or extends them.

    >>> data = gs.study(gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]]), [8, 64], 500)
    >>> data.sup_w2_squared.shape, round(float(data.slope), 1)
    ((2, 500), -0.9)
    """
    from tqdm.auto import tqdm

    rho0 = as_gaussian(rho0, "rho0", as_potential(V).dim)
    raise_if_known(check_potential(V), "The potential: ")
    raise_if_known(rho0.check(), "rho0: ")
    plan = Plan(V, rho0, as_seed(seed), as_tolerance(rtol, least=LEAST_RTOL), method)
    sizes, replicates = _as_sizes(sizes, plan), as_count(replicates, "replicates")
    if len(sizes) * replicates > MAX_RESULTS:
        raise InputError(f"A study is limited to {MAX_RESULTS:,} replicates over all its sizes.")
    table, attrs = Table(sizes, replicates), specification(plan)
    folder = None if out is None else Path(out)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        for block in read_blocks(folder, attrs):
            table.absorb(block)

    unsaved: dict[int, list[np.ndarray]] = {}

    def save() -> None:
        while folder is not None and unsaved:
            size, indices = unsaved.popitem()
            write_block(folder, table.to_dataset(attrs, size, np.concatenate(indices)))

    done, saved_at = int((table.status != NOT_RUN).sum()), time.monotonic()
    with tqdm(
        total=table.status.size, initial=done, unit=" replicates", disable=not progress
    ) as bar:
        try:
            for size, indices, values, status in _results(plan, table):
                table.record(size, indices, values, status)
                bar.set_description(f"N = {size}", refresh=False)
                bar.update(len(indices))
                if folder is not None:
                    unsaved.setdefault(size, []).append(indices)
                if indices[-1] == replicates - 1 or time.monotonic() > saved_at + _STORE_EVERY:
                    save()
                    saved_at = time.monotonic()
        finally:
            save()

    data = with_summary(table.to_dataset(attrs))
    if folder is not None:
        plot_rate(data, title).savefig(folder / FIGURE)
    if failures := describe_failures(data):
        warnings.warn(failures, FailedReplicatesWarning, stacklevel=2)
    return data
