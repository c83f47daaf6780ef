"""Timing and reporting for every benchmark."""

import os
import platform
import time
from pathlib import Path

import jax
import numpy as np

jax.config.update("jax_enable_x64", True)

import gsvgd_jax as gs  # noqa: E402

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
ON_CPU = jax.default_backend() == "cpu"


def timed(function, repeats=3):
    """The result, the time of the first call, and the median time of the next ones."""
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return result, times[0], float(np.median(times[1:] or times))


def side_by_side(*functions, seconds=4.0):
    """The median time of each warm function, called in turn so that all meet the same noise."""
    rounds, until = [], time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < until:
        rounds.append([timed(function, 0)[1] for function in functions])
    return np.median(rounds, axis=0).tolist()


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def standard(dim):
    return gs.Gaussian(np.zeros(dim), np.eye(dim))


def ripples(dim, seed):
    """A random, mildly anisotropic, strongly convex CosineSum."""
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    precision = (rotation * rng.uniform(0.5, 2.0, dim)) @ rotation.T
    frequencies = rng.normal(size=(3, dim))
    amplitudes = 0.12 / np.sum(frequencies**2, axis=1)
    centre = rng.normal(size=dim) / (2 * np.sqrt(dim))
    return gs.CosineSum(precision, centre, amplitudes, frequencies, rng.uniform(0, 6.28, 3))


def heading(*columns):
    """Print the machine, and the head of a Markdown table."""
    device = jax.devices()[0].device_kind
    print(f"{platform.machine()}, {os.cpu_count()} cores, {device}, jax {jax.__version__}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("| " + " | ".join(map(_cell, cells)) + " |", flush=True)


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return str(value)
