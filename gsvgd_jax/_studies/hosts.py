"""One study on several processes, joined by `jax.distributed`.

Each computes every P-th block. Every few seconds they all exchange what they have finished, so each
holds the whole table, only the first touches the disk, and none waits long in a collective.
"""

import contextlib
import time
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from .._results import InputError, SolverError
from .blocks import VARIABLES
from .table import Results

_ROUND = 2.0
_MOST_ROWS = 2**17
_WORKING, _DONE, _FAILED = range(3)


class ProcessLostError(SolverError):
    """Another process of the study died, so the rest cannot even shut down together."""


def _gather(values: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(multihost_utils.process_allgather(values))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ProcessLostError(
            "Another process of this study died or cannot be reached. What is stored is kept: "
            "run the same command to resume."
        ) from error


def _as_rows(results: list[Results]) -> np.ndarray:
    rows = [
        np.column_stack(
            [np.broadcast_to(r[:2], (len(r.indices), 2)), r.indices, r.status, r.values]
        )
        for r in results
    ]
    return np.concatenate([np.zeros((0, 4 + len(VARIABLES))), *rows])


def _as_results(rows: np.ndarray) -> list[Results]:
    runs = np.split(rows, 1 + np.flatnonzero(np.diff(rows[:, :2], axis=0).any(axis=1)))
    return [
        Results(int(r[0, 0]), int(r[0, 1]), r[:, 2].astype(int), r[:, 4:], r[:, 3].astype(int))
        for r in runs
        if len(r)
    ]


class Team:
    """This process among the study's. Every method is called by all of them together."""

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._failed = False

    def _roll_call(self, count: int, state: int) -> tuple[np.ndarray, np.ndarray]:
        # However this call ends but normally, the others know, and are past listening.
        self._failed = True
        counts, states = _gather(np.array([count, state])).T
        if state != _FAILED and (states == _FAILED).any():
            other = np.argmax(states == _FAILED)
            raise SolverError(f"Process {other} of this study stopped; its output says why.")
        self._failed = False
        return counts, states

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If this process fails within, the others stop too."""
        if self.size > 1:
            # The first collective allows only seconds for the others to come.
            self._roll_call(0, _WORKING)
        try:
            yield
        except BaseException as error:
            if self.size > 1 and not self._failed and not isinstance(error, ProcessLostError):
                self._roll_call(0, _FAILED)
            raise
        if self.size > 1:
            self._roll_call(0, _DONE)

    def require_same(self, digest: np.ndarray) -> None:
        """Refuse to go on unless every process has about the same `digest`."""
        if self.size > 1:
            self._roll_call(0, _WORKING)
            if not np.allclose(_gather(digest), digest[None], rtol=1e-11, atol=0):
                raise InputError(
                    "The processes were given different studies. Start each with the same command "
                    "and data; if their devices differ, also give a batch size."
                )

    def pooled(self, own: Iterator[list[Results]]) -> Iterator[list[Results]]:
        """Every process's results, from each one's `own`."""
        if self.size == 1:
            yield from own
            return
        states, exhausted = np.array([_WORKING]), False
        while (states != _DONE).any():
            fresh, until = [], time.monotonic() + _ROUND
            while not exhausted and time.monotonic() < until:
                exhausted = (found := next(own, None)) is None
                fresh += found or []
            rows = _as_rows(fresh)
            counts, states = self._roll_call(len(rows), _DONE if exhausted else _WORKING)
            # Few distinct widths mean few compilations.
            width = min(_MOST_ROWS, 4 ** -(-int(counts.max()).bit_length() // 2))
            for first in range(0, counts.max(), width):
                part = rows[first : first + width]
                parts = _gather(np.pad(part, ((0, width - len(part)), (0, 0))))
                sent = [p[: max(n - first, 0)] for p, n in zip(parts, counts, strict=True)]
                yield _as_results(np.concatenate(sent))
