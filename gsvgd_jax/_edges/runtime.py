"""What only the command may do to its process: the compilation cache, signals and the cluster."""

import argparse
import contextlib
import os
import signal
import threading
from collections.abc import Iterator

import jax
import platformdirs

from .._results import InputError

_CACHE_BYTES = 2**30


def keep_compilations() -> None:
    """Cache compiled code for the next run, unless the user has set JAX's cache up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        folder = platformdirs.user_cache_path("gsvgd")
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)


def join_cluster(args: argparse.Namespace) -> None:
    """Connect to the study's other processes, if there are any."""
    explicit = args.coordinator, args.processes, args.process_id
    given = [value is not None for value in explicit]
    if not (args.distributed or any(given)):
        return
    if not (args.distributed or all(given)):
        raise InputError("Give all of --coordinator, --processes and --process-id.")
    if all(given) and not 0 <= args.process_id < args.processes:
        raise InputError("--process-id counts from 0, and must be below --processes.")
    host, _, port = (args.coordinator or "host:1").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator must be HOST:PORT, not {args.coordinator!r}.")
    # JAX would listen on every interface, even for a study that stays on this machine.
    bind = args.coordinator if host in ("127.0.0.1", "localhost", "[::1]") else None
    try:
        jax.distributed.initialize(*explicit, coordinator_bind_address=bind)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"Cannot join the other processes: {error} Outside SLURM or Open MPI, give "
            "--coordinator, --processes and --process-id."
        ) from None


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Treat SIGTERM, which a scheduler sends before it kills a job, as Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
