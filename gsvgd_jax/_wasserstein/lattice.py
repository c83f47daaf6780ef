"""Randomly shifted lattice rules for N(0, I), made on the device a chunk at a time.

Point k is Φ⁻¹({k z / n + shift}). The objective is piecewise linear, and on it a good lattice has a
third of the error of scrambled Sobol points in two or three dimensions, and the same in ten.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy import fft

CHUNK = 256


def _prime_below(n: int) -> int:
    return next(p for p in range(n, 1, -1) if np.all(p % np.arange(2, math.isqrt(p) + 1)))


def _cyclic_order(prime: int) -> np.ndarray:
    """1, g, g², ... mod `prime`, for a g that reaches every residue."""
    for g in range(2, prime):
        powers = np.ones(1, np.int64)
        while len(powers) < prime - 1:
            powers = np.append(powers, powers * pow(g, len(powers), prime) % prime)
        if np.count_nonzero(powers[: prime - 1] == 1) == 1:
            return powers[: prime - 1]
    raise AssertionError(f"{prime} is not an odd prime")


def _generator(prime: int, dim: int) -> np.ndarray:
    """z, one component at a time, each of least worst-case error in a weighted Korobov space.

    In the order of a primitive root, the errors of all candidates are one circular correlation.
    The kernel is even, so half of the cycle is enough.
    """
    residues = _cyclic_order(prime)[: prime // 2]
    x = residues / prime
    kernel = 1 + min(0.2, 1.5 / dim) * 2 * np.pi**2 * (x**2 - x + 1 / 6)
    size = fft.next_fast_len(2 * len(x), real=True)
    spectrum = np.fft.rfft(np.tile(kernel, 2), size)
    product, chosen = kernel, [0]
    for _ in range(dim - 1):
        errors = np.fft.irfft(spectrum * np.fft.rfft(product, size).conj(), size)[: len(x)]
        errors[chosen] = np.inf
        # Candidates tie in pairs; rounding the errors keeps the choice off the FFT's last bits.
        chosen.append(int(np.argmin(np.round(errors / product.sum(), 12))))
        product = product * np.roll(kernel, -chosen[-1])
    return x[chosen]


@functools.cache
def _table(dim: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Lattices of 1, 2, ..., 8, 10, 12, ... chunks: those counts, each n, and each z / n."""
    chunks = np.unique([m << k for m in range(1, 8) for k in range(8 if dim <= 12 else 4)])
    primes = [_prime_below(CHUNK * int(count)) for count in chunks]
    return chunks, np.array(primes), np.array([_generator(prime, dim) for prime in primes])


class Lattice(NamedTuple):
    """One rule under several independent shifts. Past the largest rule, it repeats under more."""

    chunks: Int[Array, ""]
    period: Int[Array, ""]
    size: Int[Array, ""]
    generator: Float[Array, " d"]
    shifts: Float[Array, "2 d groups"]

    def chunk(self, index: Int[Array, ""], sd: float = 1.0) -> tuple[Float[Array, "d m"], Array]:
        """CHUNK float32 points from each group in turn, and which are not padding."""
        lap, k = lax.div(index, self.period), lax.rem(index, self.period) * CHUNK
        k = (k + jnp.arange(CHUNK)).astype(float)
        shift = self.shifts[0] + lap.astype(float) * self.shifts[1]
        x = shift[:, :, None] + self.generator[:, None, None] * k[None, None, :]
        # erf⁻¹ is six times cheaper in float32, which reaches 5.3 sd.
        uniform = (2 * (x - jnp.floor(x)) - 1).astype(jnp.float32) * (1 - 2.0**-23)
        points = sd * math.sqrt(2) * lax.erf_inv(uniform)
        return points.reshape(len(x), -1), jnp.tile(k < self.size.astype(float), x.shape[1])


def draw_shifts(key: PRNGKeyArray, dim: int, groups: int) -> Float[Array, "2 d groups"]:
    """Independent shifts of a lattice."""
    return jax.random.uniform(key, (2, dim, groups))


def lattice(least: Int[Array, ""] | int, shifts: Float[Array, "2 d groups"]) -> Lattice:
    """The smallest rule of at least `least` chunks."""
    counts, sizes, generators = map(jnp.asarray, _table(shifts.shape[1]))
    level = jnp.sum(counts[:-1] < least)
    period = counts[level]
    return Lattice(-(-least // period) * period, period, sizes[level], generators[level], shifts)
