"""`study`: the Monte Carlo estimate of E sup W₂² against N."""

import contextlib
import io
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .._designs.base import AbstractDesign
from .._designs.draws import as_design
from .._flow.system import System, as_system
from .._gaussian import Gaussian, as_gaussian
from .._inputs import as_count, as_tolerance
from .._kernels import AbstractKernel
from .._potentials.base import AbstractPotential, check_potential
from .._potentials.estimators import AbstractEstimator
from .._results import InputError, raise_if_known
from .._sup.api import LEAST_RTOL
from .._wasserstein.api import DEFAULT_RTOL
from .._wasserstein.engines import Method
from .draws import as_seed
from .figure import plot_rate
from .folder import Store, locked
from .hosts import Team
from .identity import as_numbers, specification
from .plan import Plan
from .store import read_blocks, stored_sweep, write_whole
from .summary import describe_failures, summary_table
from .sweeps import Sweep, as_sweep
from .table import NOT_RUN, Table
from .workers import Task, compute

if TYPE_CHECKING:
    import xarray as xr

FIGURE, SUMMARY = "rate.png", "summary.csv"
MAX_RESULTS = 50_000_000
MAX_BATCH = 2**16


class FailedReplicatesWarning(UserWarning):
    """Some replicates of a study failed, and its statistics leave them out."""


def _as_sizes(sizes: Sequence[int], plan: Plan) -> list[int]:
    if np.ndim(sizes) != 1 or len(sizes) == 0:
        raise InputError(f"`sizes` must be a list of at least one N, not {sizes!r}.")
    counts = [as_count(size, "sizes") for size in np.asarray(sizes).tolist()]
    if len(set(counts)) < len(counts):
        raise InputError(f"`sizes` repeats a value: {counts}.")
    for count in counts:
        plan.design.require(count, plan.rho0.dim)
        plan.method_for(count)
    return sorted(counts)


def _checked(system: System, rho0: Any) -> tuple[System, Gaussian]:
    start = as_gaussian(rho0, "rho0", system.potential.dim)
    raise_if_known(check_potential(system.potential), "The potential: ")
    raise_if_known(start.check(), "rho0: ")
    return system, start


def _require_one_study(root: Path, sweep: Sweep, attrs_at: Callable[[float], dict]) -> None:
    """Refuse a folder with another sweep, or whose other values come from another study."""
    if (stored := stored_sweep(root)) is None:
        return
    if stored.name != sweep.name:
        held = "has no sweep" if stored.name is None else f"sweeps {stored.name}"
        raise InputError(
            f"{root} holds a different study, which {held}. Give each study its own folder."
        )
    for value, folder in zip(stored.values, stored.folders(root), strict=True):
        if sweep.name is not None and value not in sweep.values:
            next(read_blocks(folder, attrs_at(value), damaged=[]), None)


def _tasks(plans: list[Plan], tables: list[Table], team: Team) -> Iterator[Task]:
    """This process's share of the blocks that `tables` lack."""
    turn = 0
    for row, size in enumerate(tables[0].sizes):
        for part, (plan, table) in enumerate(zip(plans, tables, strict=True)):
            width = plan.block_size(size)
            for first in range(0, table.status.shape[1], width):
                turn += 1
                wanted = np.flatnonzero(table.status[row, first : first + width] == NOT_RUN)
                if turn % team.size == team.rank and len(wanted):
                    yield Task(part, size, first + np.arange(width), wanted)


def _digest(plans: list[Plan], attrs: list[dict], table: Table) -> np.ndarray:
    """Two numbers on which the processes of one study agree."""
    counts = [(plan.seed, [plan.block_size(size) for size in table.sizes]) for plan in plans]
    numbers = np.concatenate(list(map(as_numbers, attrs)))
    text = repr((counts, table.sizes, table.status.shape))
    return np.array(
        [zlib.crc32(text.encode()), np.arcsinh(numbers) @ np.sqrt(1 + np.arange(len(numbers)))]
    )


def _fill(
    plans: list[Plan], tables: list[Table], team: Team, store: Store | None, progress: bool
) -> None:
    """Compute what `tables` lack, and store it as it comes."""
    from tqdm import tqdm

    if team.size > 1:
        stored = (table.finished(part) for part, table in enumerate(tables) if team.rank == 0)
        for results in team.pooled(stored):
            for part, *found in results:
                tables[part].record(*found)  # pyright: ignore[reportArgumentType]
    total = len(tables) * tables[0].status.size
    done = sum(int((table.status != NOT_RUN).sum()) for table in tables)
    bar = tqdm(total=total, initial=done, unit=" replicates", disable=not progress or team.rank > 0)
    with bar, contextlib.closing(compute(plans, _tasks(plans, tables, team))) as own:
        try:
            for results in team.pooled(own):
                for part, size, indices, values, status in results:
                    tables[part].record(size, indices, values, status)
                    bar.set_description(f"N = {size}", refresh=False)
                    bar.update(len(indices))
                if store is not None:
                    store.note(results)
        finally:
            if store is not None:
                store.save()


def study(
    V: AbstractPotential | Callable[[float], AbstractPotential],
    rho0: Gaussian | Callable[[float], Gaussian],
    sizes: Sequence[int] = (8, 64, 512),
    replicates: int = 1000,
    seed: int = 0,
    out: str | os.PathLike | None = None,
    *,
    rtol: float = DEFAULT_RTOL,
    method: Method | None = None,
    design: AbstractDesign | Callable[[float], AbstractDesign] | None = None,
    kernel: AbstractKernel | Callable[[float], AbstractKernel] | None = None,
    step_size: object = None,
    estimator: AbstractEstimator | None = None,
    sweep: Mapping[str, Sequence[float]] | None = None,
    batch_size: int | None = None,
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

    `design` places the particles in another way. `kernel`, `step_size` and `estimator` are those of
    `sup_w2_squared`.

    `sweep={"name": values}` adds that dimension, with the same random numbers for every value. Any
    of `V`, `rho0`, `design`, `kernel` and `step_size` is then a function of the value. The study
    uses every local device, and every process of `jax.distributed`; `batch_size` overrides how many
    replicates run together.

    >>> data = gs.study(gs.cosine_example(0.1), gs.Gaussian([0.0], [[1.0]]), [8, 64], 500)
    >>> data.sup_w2_squared.shape, round(float(data.slope), 1)
    ((2, 500), -0.9)
    """

    def plan_at(value: float) -> Plan:
        target, start, placing, moving, step = arguments_at(value)
        problem = _checked(as_system(target, moving, estimator, step), start)
        return Plan(*problem, as_design(placing), seed, rtol, method, batch_size)

    team = Team()
    with contextlib.ExitStack() as stack:
        stack.enter_context(team.together())
        swept, seed, rtol = as_sweep(sweep), as_seed(seed), as_tolerance(rtol, least=LEAST_RTOL)
        if (
            batch_size is not None
            and (batch_size := as_count(batch_size, "batch_size")) > MAX_BATCH
        ):
            raise InputError(f"`batch_size` is limited to {MAX_BATCH:,}, but it is {batch_size:,}.")
        arguments_at = swept.bind(V, rho0, design, kernel, step_size)
        plans = list(map(plan_at, swept.values))
        if len({plan.rho0.dim for plan in plans}) > 1:
            raise InputError(f"The dimension must not change with {swept.name}.")
        sizes, replicates = _as_sizes(sizes, plans[0]), as_count(replicates, "replicates")
        if len(plans) * len(sizes) * replicates > MAX_RESULTS:
            raise InputError(f"A study is limited to {MAX_RESULTS:,} replicates in all.")
        tables = [Table(sizes, replicates) for _ in plans]
        attrs = [specification(plan, title) for plan in plans]
        team.require_same(_digest(plans, attrs, tables[0]))

        root, store = None if out is None or team.rank > 0 else Path(out), None
        if root is not None:
            stack.enter_context(locked(root))
            _require_one_study(root, swept, lambda value: specification(plan_at(value), title))
            store = Store(swept.folders(root), attrs, tables)
        _fill(plans, tables, team, store, progress)

        data = swept.join(tables, attrs)
        if root is not None:
            plot_rate(data, title).savefig(figure := io.BytesIO(), format="png")
            write_whole(root / FIGURE, figure.getvalue())
            write_whole(root / SUMMARY, summary_table(data).to_csv().encode())
    if failures := describe_failures(data):
        warnings.warn(failures, FailedReplicatesWarning, stacklevel=2)
    return data
