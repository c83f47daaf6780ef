"""Measure one case of cases.py at one size, in each of its modes."""

import functools
import resource
import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from cases import CASES
from common import timed
from truths import relative

BATCH = 4
# Warm calls are repeated for about this many seconds.
PATIENCE = 0.3


def loss(call, args):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(call(*args)))


def gradient_error(call, args, gradient, h=1e-3):
    """Against central differences, as the first array in `args` is scaled."""
    first, *others = jax.tree.leaves(args)
    structure = jax.tree.structure(args)
    values = [
        loss(call, jax.tree.unflatten(structure, [first * (1 + k * h), *others]))
        for k in (-2, -1, 1, 2)
    ]
    slope = np.dot([1, -8, 8, -1], values) / (12 * h)
    return relative(jnp.vdot(jax.tree.leaves(gradient)[0], first), slope)


def transformed(mode, call, members):
    """The function for a mode, and the arguments of each call that it takes to cover `members`."""
    if mode == "vmap":
        batch = jax.tree.map(lambda *x: jnp.stack(x) if eqx.is_array(x[0]) else x[0], *members)
        return eqx.filter_jit(eqx.filter_vmap(call)), [batch]
    if mode == "grad":
        gradient = eqx.filter_jit(eqx.filter_grad(functools.partial(loss, call)))
        return gradient, [(args,) for args in members]
    return eqx.filter_jit(call) if mode == "jit" else call, members


def least_times(calls):
    """The least time of each, called in turn so that all meet the same noise."""
    rounds, until = [], time.perf_counter() + PATIENCE
    while not rounds or time.perf_counter() < until + 4 * PATIENCE * (len(rounds) < 3):
        rounds.append([timed(call, 0)[1] for call in calls.values()])
    return dict(zip(calls, np.min(rounds, axis=0), strict=True))


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (
        30 if sys.platform == "darwin" else 20
    )


def measure(name, scale, modes, seed):
    """A record for each mode. Warm times are for one problem; the peak is the process's so far."""
    case, count = CASES[name], BATCH if "vmap" in modes else 1
    jobs = [case.make(case.sizes[scale], np.random.default_rng([seed, k])) for k in range(count)]
    job, records, results, calls = jobs[0], {}, {}, {}
    members = jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, [j[1] for j in jobs])
    for mode in modes:
        function, inputs = transformed(mode, job.call, members)
        results[mode], cold, _ = timed(functools.partial(function, *inputs[0]), 0)
        calls[mode] = lambda f=function, inputs=inputs: [f(*args) for args in inputs]
        records[mode] = {"mode": mode, "cold_s": cold, "peak_gib": peak_gib()}
    if job.peer is not None:
        calls["peer"] = lambda: [member.peer() for member in jobs]
    warm = least_times(calls)
    for mode, found in results.items():
        records[mode]["warm_s"] = warm[mode] / count
        if mode == "grad":
            records[mode]["error"] = gradient_error(job.call, members[0], found)
            continue
        if job.error is not None:
            first = jax.tree.map(lambda x: x[0], found) if mode == "vmap" else found
            records[mode]["error"] = float(job.error(first))
        if job.peer is not None:
            records[mode]["peer_ratio"] = warm["peer"] / warm[mode]
    size = {"axis": case.axis, "size": case.sizes[scale], "power": case.power}
    return [size | record for record in records.values()]
