"""The jit of a compiled core, with the XLA options that suit it on a CPU.

Only an outermost jit may set options, so under a transformation these are plain jits.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jax.extend.core import find_top_trace

# XLA otherwise leaves AVX-512 unused. Its region analysis for copies is also faster, but has been
# seen to miscompile the dense output of a flow.
_WIDE = {"xla_cpu_prefer_vector_width": 512}
_SERIAL = {**_WIDE, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
_LIGHT = {**_WIDE, "xla_backend_optimization_level": 1}


def on_cpu() -> bool:
    """Whether JAX computes on the CPU by default."""
    return jax.default_backend() == "cpu"


@functools.cache
def _applies(name: str, value: Any) -> bool:
    """Whether this backend, in this version, has the option."""
    if not on_cpu():
        return False
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _with_options[**P, T](
    function: Callable[P, T], options: dict, jit: Callable = eqx.filter_jit
) -> Callable[P, T]:
    plain = jit(function)

    @functools.cache
    def tuned() -> Any:
        known = {name: value for name, value in options.items() if _applies(name, value)}
        return jit(function, compiler_options=known)

    @functools.wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> T:
        eager = type(find_top_trace(())).__name__ == "EvalTrace"
        return (tuned() if eager else plain)(*args, **keywords)

    return call


def tuned_jit[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For a core that loops over kernels of microseconds: XLA would split each between threads."""
    return _with_options(function, _SERIAL)


def brisk_jit[**P, T](*static: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """`tuned_jit`, less 0.1 ms a call: all leaves but the `static` arguments must be arrays."""
    jit = functools.partial(jax.jit, static_argnames=static)
    return lambda function: _with_options(function, _SERIAL, jit)


def bulk_jit[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For a core whose kernels may be large enough to share between threads."""
    return _with_options(function, _WIDE)


def light_jit[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For a core of many small kernels: they compile sooner, and run about as fast."""
    return _with_options(function, _LIGHT)
