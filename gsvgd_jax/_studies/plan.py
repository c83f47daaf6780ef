"""What a study's replicates depend on, and how many of them run together."""

import functools
import os
from typing import NamedTuple

import jax
import psutil

from .._compile import on_cpu
from .._designs.base import AbstractDesign
from .._flow.integrate import PATH_STEPS
from .._flow.system import System
from .._gaussian import Gaussian
from .._inputs import count_numbers
from .._wasserstein.engines import Method, choose_method
from .._wasserstein.sampled import workspace

_MOST_STORED = 2**26


def cores() -> int:
    """How many this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return count or 1


def workers_per_device() -> int:
    """A thread for each core, or for an accelerator, and one to launch a block as those run."""
    return 1 + (-(-cores() // jax.local_device_count()) if on_cpu() else 1)


@functools.cache
def memory_per_worker() -> int:
    """Bytes, from a device's whole memory: what is free would differ when a study resumes."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_limit"] // (2 * workers_per_device())
    return psutil.virtual_memory().total // (2 * workers_per_device() * jax.local_device_count())


class Plan(NamedTuple):
    """Everything that a replicate's result depends on, but for its N and its index."""

    system: System
    rho0: Gaussian
    design: AbstractDesign
    seed: int
    rtol: float
    method: Method | None
    batch_size: int | None = None

    def method_for(self, count: int) -> Method:
        return choose_method(self.method, count, self.rho0.dim, self.rtol)

    def on_line(self, count: int) -> bool:
        """Whether W₂² has its closed form."""
        return self.rho0.dim == 1 and self.method_for(count) == "exact"

    @property
    def is_cheap(self) -> bool:
        """Whether a flow takes few steps, whose expectations take next to no time."""
        potential, plain = self.system.potential, self.system.estimator is None
        small = count_numbers(potential) < 256 * self.rho0.dim and potential.num_levels == 1
        return small and plain and self.system.step_size is None

    @property
    def most_steps(self) -> int:
        return (8 if self.system.step_size is None else 128) * PATH_STEPS

    def _footprint(self, count: int) -> int:
        """About the bytes that a replicate needs: its path, its five stages, and its transport."""
        dim = self.rho0.dim
        path = 4 * 6 * dim * (dim + 1) * self.step_limits(count, 0)[0]
        solves = 0 if on_cpu() else workspace(count, dim)
        transport = 0 if self.on_line(count) else solves + dim * count
        # An estimator takes the potential at many points at once.
        copies = 20 if self.system.estimator is None else 20 * max(min(count, 2048), dim**2)
        return 8 * (path + copies * count_numbers(self.system.potential) + transport)

    def block_size(self, count: int) -> int:
        """Independent of how many replicates there are: those that share steps round together."""
        if self.batch_size is not None:
            return self.batch_size
        if self.on_line(count):
            best = 512 if self.is_cheap and count <= 2**13 else 16
        else:
            best = 1 if self.rho0.dim > 20 else 8
        # A CPU wants its block in cache, and an accelerator wants it wide.
        best = best if on_cpu() else 32 * best
        return min(
            best, 1 << max((memory_per_worker() // self._footprint(count)).bit_length() - 1, 0)
        )

    def step_limits(self, count: int, members: int) -> list[int]:
        """Ever larger limits on a flow's steps. Blank storage outweighs a cheap solve."""
        first = PATH_STEPS if not self.is_cheap else 64 if self.on_line(count) else 128
        first = first if self.system.step_size is None else 2 * PATH_STEPS
        size = 6 * self.rho0.dim * (self.rho0.dim + 1) * (members + 1)
        longer = [first * 8**k for k in (1, 2)]
        return [first, *(n for n in longer if n <= self.most_steps and n * size <= _MOST_STORED)]
