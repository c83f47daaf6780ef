"""Blocks of replicates on this process's devices and cores."""

import functools
import importlib
import itertools
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
import threadpoolctl

from .blocks import run_block
from .plan import Plan, workers_per_device
from .table import Results

_PATIENCE = 0.5


class Task(NamedTuple):
    """The block `indices` of one `part` of a study, of which the positions `wanted` are missing."""

    part: int
    size: int
    indices: np.ndarray
    wanted: np.ndarray


@functools.cache
def _blas() -> threadpoolctl.ThreadpoolController:
    # JAX takes its LAPACK from SciPy, and a controller sees only what is loaded already.
    importlib.import_module("scipy.linalg")
    return threadpoolctl.ThreadpoolController()


def compute(plans: list[Plan], tasks: Iterable[Task]) -> Generator[list[Results]]:
    """The results of `tasks` as they finish; an empty list now and then while none does.

    Each device takes whole blocks. Their costs differ, and a sharded call waits for its slowest.
    """
    x64, devices = jax.config.read("jax_enable_x64"), jax.local_devices()

    @functools.cache
    def placed(part: int, device: int) -> Plan:
        arrays, rest = eqx.partition(plans[part], eqx.is_array)
        return eqx.combine(jax.device_put(arrays, devices[device]), rest)

    def run(task: Task, device: int) -> Results:
        # A caller's `jax.enable_x64` block holds only in the caller's own thread.
        with jax.enable_x64(x64):
            found = run_block(placed(task.part, device), *task[1:])
        return Results(task.part, task.size, task.indices[task.wanted], *found)

    pools = [ThreadPoolExecutor(workers_per_device()) for _ in devices]
    queue, running = iter(tasks), {}

    def submit(device: int) -> None:
        for task in itertools.islice(queue, 1):
            running[pools[device].submit(run, task, device)] = device

    # Each worker calls LAPACK, whose own threads would spin on the cores that the others need.
    limit = _blas().limit(limits=1, user_api="blas")
    try:
        for _, device in itertools.product(range(4 * workers_per_device()), range(len(devices))):
            submit(device)
        while running:
            finished = wait(running, _PATIENCE, FIRST_COMPLETED).done
            for future in finished:
                submit(running.pop(future))
            yield [future.result() for future in finished if future.exception() is None]
            for future in finished:
                future.result()
    finally:
        for pool in pools:
            pool.shutdown(wait=False, cancel_futures=True)
        limit.restore_original_limits()
